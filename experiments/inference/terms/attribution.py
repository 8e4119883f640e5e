"""One logit, less the mean logit or another token's, as a sum of contributions."""

import base64
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from geomjax.attribution import Contributions
from geomjax.errors import InputError
from geomjax.ledger import Scheme
from geomjax.schemes import Components, Sublayer, Tokenwise

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.paths import locate
from ....checkpoints.storage import save_bytes
from ...reports import notebook
from .answers import decoder_units, units_of
from .backward import Query
from .result import LogitTerms
from .words import Words

# Terms are centred. A LayerNorm discards what a term adds equally to every channel, so that earns it no credit.
_SCHEMES = {
    "term": Sublayer(centred=True),
    "branch": Components(centred=True),
    "head": Components(per_head=True, centred=True),
    "expert": Components(per_expert=True, centred=True),
}
BY_BACKWARD_PASS = ("neuron", "token", "word")
_ORDER = ("input", "self_attention", "cross_attention", "feed_forward", "bias", "intervention")


def scheme_for(by: str) -> Scheme:
    """The scheme whose terms are the contributions; for the backward pass, one that needs as little memory."""
    if by not in (choices := (*_SCHEMES, *BY_BACKWARD_PASS)):
        raise InputError(f"there is no attribution by {by!r}. Choose from {', '.join(choices)}.")
    return _SCHEMES.get(by, Tokenwise())


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Attribution:
    """What each term adds to a logit.

    Attributes:
        of: The token whose logit is split, and any token whose logit is subtracted in place of the mean.
        position: Where it was read, from 0.
        logit: That difference, from the ordinary forward pass.
        contributions: By the terms' names. They sum to `logit`.
        term_tokens: The token or word that each term stands for. A word's term has its first token's number.
        has_softmax: False for a regression's score or a multi-label logit, from which no mean is subtracted.
    """

    of: tuple[str, ...]
    position: int
    logit: float
    contributions: pd.Series
    term_tokens: dict[str, str]
    has_softmax: bool = True

    @classmethod
    def at(cls, terms: LogitTerms, position: int, of: Sequence[str], has_softmax: bool = True) -> "Attribution":
        column = terms.positions.index(position)
        values = pd.Series(terms.contributions[:, column], pd.Index(terms.terms, name="term"), name="contribution")
        logit, term_tokens = float(terms.logits[column]), dict(terms.term_tokens)
        return cls(
            of=tuple(of),
            position=position,
            logit=logit,
            contributions=values,
            term_tokens=term_tokens,
            has_softmax=has_softmax,
        )

    @classmethod
    def of_split(cls, checkpoint: Checkpoint, query: Query, split: Contributions, by: str) -> "Attribution":
        parts = {name: np.asarray(part[0]) for name, part in split.parts.items()}
        values, term_tokens = {}, {}
        for side, words in ({} if by == "neuron" else _inputs(checkpoint, query, by)).items():
            terms = [f"{side}.{start}" for start in words.starts]
            values |= zip(terms, words.summed(parts.pop(side)), strict=True)
            term_tokens |= zip(terms, words.labels, strict=True)
        for name in (name for name in _ORDER if name in parts):
            kind = "neuron" if name == "feed_forward" else name
            for place, value in np.ndenumerate(parts[name]):  # Layers count from 1.
                values[".".join([kind, *(str(number + (axis == 0)) for axis, number in enumerate(place))])] = value
        return cls(
            of=tuple(checkpoint.logit_names([one for one in (*query.ids, query.versus) if one is not None])),
            position=query.positions[0],
            logit=float(split.logits[0]),
            contributions=pd.Series(values, name="contribution").rename_axis("term"),
            term_tokens=term_tokens,
            has_softmax=checkpoint.model.config.has_softmax,
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each term: term, kind, any layer, head, expert, neuron, position and token, and contribution."""
        rows = [{"term": term, **self._about(str(term))} for term in self.contributions.index]
        table = pd.DataFrame(rows).assign(contribution=self.contributions.to_numpy())
        numbers = ("layer", "head", "expert", "neuron", "position")
        return table.astype({name: "Int64" for name in numbers if name in table})

    def save(self, path: str | os.PathLike[str]) -> epath.Path:
        """Draws it, to a .png or a .pdf file."""
        file = locate(path)
        if file.suffix not in (".png", ".pdf"):
            raise InputError(f"a picture is saved as .png or .pdf, not as {file.name}.")
        save_bytes(self._pictures()[file.suffix[1:]], file)
        return file

    def __repr__(self) -> str:
        largest = self.contributions.iloc[np.argsort(-abs(self.contributions.to_numpy()))[:3]]
        listed = ", ".join(f"{term} {value:+.2f}" for term, value in largest.items())
        return f"<Attribution of {self._title()} = {self.logit:.2f}: {listed}, ...>"

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self._pictures()["png"]).decode()
        heading = notebook.paragraph(f"{self._title()} = {self.logit:.2f}")
        return f'{heading}<img style="max-width:100%" width="640" src="data:image/png;base64,{picture}">'

    def _title(self) -> str:
        named, *other = (f"logit({notebook.visible(token)})" for token in self.of)
        return f"{named} − {other[0] if other else 'mean logit'}" if other or self.has_softmax else named

    def _about(self, term: str) -> dict[str, Any]:
        kind, *numbers = term.split(".")
        if term in self.term_tokens:
            return {"kind": kind, "position": int(numbers[0]), "token": self.term_tokens[term]}
        names = ("layer", {"feed_forward": "expert", "neuron": "neuron"}.get(kind, "head"))
        return {"kind": kind, **dict(zip(names, map(int, numbers), strict=False))}

    def _pictures(self) -> dict[str, bytes]:
        from ...reports.heat_maps import contributions_figure  # Matplotlib loads only when a picture is wanted.
        from ...reports.kit.style import render

        return render(contributions_figure(self.to_frame(), self._title()))


def _inputs(checkpoint: Checkpoint, query: Query, by: str) -> dict[str, Words]:
    sentence = query.sentence
    target = units_of(checkpoint, sentence.ids, sentence.text, by)
    if sentence.source is None:
        return {"target": target}
    source = units_of(checkpoint, sentence.source_ids or (), sentence.source, by, source=True)
    return {"target": decoder_units(checkpoint, target), "source": source}
