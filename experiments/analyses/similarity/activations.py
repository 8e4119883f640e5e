"""One pass of a model over the sample. What it holds goes to scratch files, from which every pair is compared."""

import math
import pathlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from geomjax.errors import InputError
from geomjax.interventions import SITES, AtSite, chain
from geomjax.models import Batch, Tokens, Transformer

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.paths import locate
from ...inference.loop import Inference, in_chunks, rows_at_once
from ...inference.memory_budget import require_disk
from ...inference.packing import Placement, fill_batches, row_width
from ...inference.terms.request import Request
from .sample import Text

EMBEDDING = "embedding"
KINDS = {"head": "weights", "cross_head": "cross_weights", "neuron": "neurons"}  # And the site that describes each.
PROBED_ROWS = 512  # Neighbours and divergence are of so many rows.
_MOST_QUERIES = 64  # Of one text, for describing heads. All of a long one's would grow with the square of its length.


class Wanted(NamedTuple):
    """What all the models of a set can be compared in."""

    depth: int  # The shallowest's.
    terms: tuple[str, ...]
    kinds: tuple[str, ...]
    predictions: bool

    def layer_in(self, layers: int, layer: int) -> int:
        """The layer at the same share of the depth, in a model of so many."""
        return math.floor(layer * layers / self.depth + 0.5)


class Activations:
    """A model's rows for each layer and term, and for each layer's heads and neurons. `close` removes the files."""

    def __init__(
        self, name: str, checkpoint: Checkpoint, request: Request, texts: Sequence[Text], wanted: Wanted
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="geomjax-")
        self._folder, self._wanted = pathlib.Path(self._scratch.name), wanted
        self._widths: dict[str, int] = {}
        self._order: list[int] = []  # Of the texts in the files.
        self._lengths = {kind: np.zeros(len(texts), int) for kind in (EMBEDDING, *wanted.kinds)}
        stack, inference = checkpoint.model.config.stack(request.stack), Inference(checkpoint)
        a_row = (len(wanted.terms) + 1) * stack.width + stack.feed_forward_width * ("neuron" in wanted.kinds)
        need = 4 * a_row * (wanted.depth + 1) * sum(text.n_rows for text in texts)
        require_disk(locate(self._folder), need, f"the vectors of {name}", "Lower --tokens, or set TMPDIR.")
        for placement, batch in _batches(request, texts):
            vectors, readings = inference.run(_read, batch, static=(request, wanted))
            self._add(name, placement, texts, vectors, readings)
        if wanted.predictions:
            self._predict(inference)

    def vectors(self, layer: int, term: str) -> np.ndarray:
        """A row for each of the sample's, in its order."""
        return np.concatenate(self._by_text(f"{term}-{layer}", EMBEDDING))

    def halves(self, kind: str, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """What describes the units, a column each, on the even texts and on the odd."""
        texts = self._by_text(f"{kind}s of {layer}", kind)
        return np.concatenate(texts[::2]), np.concatenate(texts[1::2])

    def probabilities(self) -> np.ndarray:
        """Of the next token, at the probed rows."""
        return np.load(self._folder / "probabilities.npy", mmap_mode="r")

    def close(self) -> None:
        self._scratch.cleanup()

    def _add(self, name: str, placement: Placement, texts: Sequence[Text], vectors: Any, readings: Any) -> None:
        parts: dict[str, list[np.ndarray]] = {}
        for member, row, (source, start) in zip(placement.members, placement.rows, placement.columns.T, strict=True):
            text = texts[member]
            here, there = slice(start, start + len(text.ids)), slice(source, source + len(text.source_ids or ()))
            self._order.append(member)
            self._lengths[EMBEDDING][member] = text.n_rows
            for layer, by_term in enumerate(text.rows(vectors[row, :, :, here])):
                for term, rows in zip((EMBEDDING, *self._wanted.terms), by_term, strict=True):
                    parts.setdefault(f"{term}-{layer}", []).append(rows)
            for kind, values in readings.items():
                described_LNU = _described(kind, text, values[row], here, there)
                self._lengths[kind][member] = described_LNU.shape[1]
                for layer, rows in enumerate(described_LNU, 1):
                    parts.setdefault(f"{kind}s of {layer}", []).append(rows)
        for part, pieces in parts.items():
            rows = np.concatenate(pieces).astype(np.float32)
            if not np.isfinite(rows).all():
                raise InputError(f"{name} computes values that are not finite. Leave it out, or try --dtype=float64.")
            self._widths[part] = rows.shape[1]
            with self._file(part).open("ab") as file:
                rows.tofile(file)

    def _by_text(self, part: str, kind: str) -> list[np.ndarray]:
        rows = np.fromfile(self._file(part), np.float32).reshape(-1, self._widths[part])
        pieces = np.split(rows, self._lengths[kind][self._order].cumsum()[:-1])
        return [pieces[place] for place in np.argsort(self._order)]

    def _file(self, part: str) -> pathlib.Path:
        return self._folder / str(list(self._widths).index(part))  # A term's name may be no name for a file.

    def _predict(self, inference: Inference) -> None:
        """Applies the head to the last layer, a few rows at a time, since all the logits may not fit."""
        last = self.vectors(self._wanted.depth, EMBEDDING).astype(inference.checkpoint.dtype)
        self.predicted = in_chunks(lambda rows: inference.run(_logits, rows).argmax(-1), 256, last)
        logits = in_chunks(lambda rows: inference.run(_logits, rows), 256, last[probed(len(last))])
        np.save(self._folder / "probabilities.npy", special.softmax(logits, axis=-1).astype(np.float32))


def probed(n_rows: int) -> np.ndarray:
    """The rows for the measures that are too costly for all."""
    return np.sort(np.random.default_rng(0).permutation(n_rows)[:PROBED_ROWS])


def _described(kind: str, text: Text, values: np.ndarray, here: slice, there: slice) -> np.ndarray:
    """One text's part of what describes each layer's units, with a column for each."""
    if kind == "neuron":
        return text.rows(values[:, here])
    weights_LHTS = text.keys(values[:, :, here, here]) if kind == "head" else values[:, :, here, there]
    weights_LHNS = text.rows(weights_LHTS)[:, :, :: math.ceil(text.n_rows / _MOST_QUERIES)]
    return weights_LHNS.reshape(*weights_LHNS.shape[:2], -1).swapaxes(1, 2)


def _batches(request: Request, texts: Sequence[Text]) -> Iterator[tuple[Placement, Batch]]:
    """Packed batches of one shape."""
    lengths_2N = np.array([(len(text.source_ids or text.ids), len(text.ids)) for text in texts]).T
    width = row_width(int(lengths_2N.max()))
    shape = min(rows_at_once(width, None), len(texts), math.ceil(2 * lengths_2N.max(0).sum() / width)), width
    for placement in fill_batches(lengths_2N, lambda _: shape, alone=not request.can_share_rows):
        members = [texts[member] for member in placement.members]
        tokens = placement.lay_out([text.ids for text in members])
        if request.has_source:
            yield placement, Batch(tokens, placement.lay_out([text.source_ids or () for text in members], source=True))
        else:
            yield placement, Batch(Tokens.pad([], (shape[0], 1)), tokens) if request.is_source else Batch(tokens)


def _read(model: Transformer, request: Request, wanted: Wanted, params: Any, batch: Batch) -> Any:
    """The embedding and the terms as [rows, layers, 1 + terms, tokens, width], and the readings by kind."""
    reading = chain(*(AtSite(KINDS[kind], stack=request.stack) for kind in wanted.kinds))
    output: Any = model.without_head().apply(
        params, batch, scheme=request.scheme, reduce=_with_embedding, stack=request.stack, intervention=reading
    )
    split, layers = output.decomposition, model.config.stack(request.stack).layers
    chosen = np.array([wanted.layer_in(layers, layer) for layer in range(wanted.depth + 1)])
    terms = np.array([0, *(1 + split.names.index(term) for term in wanted.terms)])
    readings = {kind: output.readings[SITES[KINDS[kind]].reading][chosen[1:] - 1] for kind in wanted.kinds}
    return jnp.moveaxis(split.values[chosen][:, terms], 2, 0), {kind: x.swapaxes(0, 1) for kind, x in readings.items()}


def _with_embedding(z: Any, e: Any) -> Any:
    return jnp.concatenate([e[None], z])


def _logits(model: Transformer, params: Any, embedding: Any) -> Any:
    return model.apply(params, embedding, method=Transformer.logits)
