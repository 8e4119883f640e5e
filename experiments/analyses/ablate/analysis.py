"""`geomjax ablate`: translates a test set without each head, and scores the change."""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.errors import InputError
from geomjax.interventions import Replace, chain
from geomjax.models import Intervention

from ....checkpoints.bundle import Checkpoint
from ...data.corpus import CorpusFile
from ...data.test_pairs import TestPair, read_test
from ...estimates.estimate import estimate, make_sums
from ...inference.means import mean_ablation
from ...inference.terms.budget import Budget
from ...inference.terms.preparing import tokenize
from ...inference.terms.request import Request, Sentence
from ...inference.writing import translate_sentences
from ..base import Analysis, Measured, Outcome, Saved, Unit
from ..translation import quality
from .options import KINDS, AblateOptions
from .report import make_page

_UNEDITED, _TOGETHER = "none", "together"


class Head(NamedTuple):
    attention: str
    layer: int
    head: int

    @property
    def name(self) -> str:
        return ".".join(map(str, self))


class TestSet(NamedTuple):
    pairs: list[TestPair]
    dropped: int  # Pairs with an empty side.


class Ablate(Analysis):
    """A unit is the test set's translations under one ablation."""

    name = "ablate"
    subject = "Translation with heads removed"
    Options = AblateOptions
    headline = (("table", "changes"), ("metric", "bleu"))

    @classmethod
    def read(cls, options: Any) -> TestSet:
        pairs = read_test(CorpusFile.parse(options.input), dropped := collections.Counter())
        return TestSet(pairs, dropped.total())

    @classmethod
    def flag_naming_heads(cls, options: Any) -> str:
        return "--heads" if any(name.count(".") == 2 for name in options.heads) else ""

    def __init__(self, options: Any, data: TestSet, checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        self._config = checkpoint.model.config
        if checkpoint.search is None:
            raise InputError("only an encoder-decoder can translate. For another model's heads, use geomjax heads.")
        self._beam_size = options.beam_size or checkpoint.search.beam_size
        heads = list(dict.fromkeys(head for name in options.heads for head in self._heads_named(name)))
        ablated = {_TOGETHER: heads} if options.together else {head.name: [head] for head in heads}
        self._ablated: dict[str, list[Head]] = {_UNEDITED: [], **ablated}
        self._references = [pair.reference for pair in data.pairs]
        is_auto = options.bleu_tokenizer == "auto"
        self._tokenizer = quality.tokenizer_for(self._references) if is_auto else options.bleu_tokenizer
        quality.check_tokenizer(self._tokenizer)
        request = Request.of(self._config, "sublayer")
        self._budget = Budget(request=request, itemsize=checkpoint.dtype.itemsize, option_prefix="--")
        sentences = [Sentence(where=pair.origin, source=pair.source) for pair in data.pairs]
        self._sentences = tokenize(checkpoint, request, sentences)
        self._replacing_all = functools.cache(self._replacement)

    def work(self) -> Iterator[Unit]:
        for name, heads in tqdm(self._ablated.items(), desc="Translating", unit="ablation", delay=3, mininterval=1):
            yield Unit(name, heads)

    def measure(self, piece: list[Head]) -> Measured:
        settings = self._intervention(piece), self.options.beam_size, self.options.length_factor
        found, translator = translate_sentences(self.inference, self._budget, self._sentences, *settings)
        return {"translations": pd.DataFrame({"translation": [one.text for one in found]}), "cut": translator.cut}

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        texts = {name: saved[name]["translations"]["translation"].tolist() for name in self._ablated}
        shares = {name: quality.pseudo_values(one, self._references, self._tokenizer) for name, one in texts.items()}
        unedited = shares.pop(_UNEDITED)
        scores = [_sums(values, metric, "scores", bounds=(0, 100)) for metric, values in unedited.items()]
        changes = [
            _sums(values - unedited[metric], metric, "changes", is_change=True, **self._labels(name))
            for name, of_metrics in shares.items()
            for metric, values in of_metrics.items()
        ]
        sums = {"changes": pd.concat(changes, ignore_index=True), "scores": pd.concat(scores, ignore_index=True)}
        if not self.options.together:  # Or beside the rows of the scores, which have no layer, it would be a float.
            sums["changes"] = sums["changes"].astype({"layer": "Int64"})
        tables = {name: estimate(one, by_label=True).drop(columns="table") for name, one in sums.items()}
        tables["scores"] = tables["scores"].drop(columns="p")
        pairs = pd.DataFrame([pair[:2] for pair in self.data.pairs], columns=["source", "reference"])
        pairs = pairs.reset_index(names="sentence")
        each = [pairs.assign(ablated=name, translation=own) for name, own in texts.items()]
        tables["translations.parquet"] = pd.concat(each, ignore_index=True)
        signatures = quality.score(texts[_UNEDITED], self._references, self._tokenizer).signatures
        cut = {name: saved[name]["cut"] for name in self._ablated if saved[name]["cut"]}
        facts = {"signatures": signatures, "cut": cut, "dropped": self.data.dropped}
        page = functools.partial(make_page, self.options, tables, **facts)
        return Outcome(tables, page, sums.values, facts | {"beam_size": self._beam_size})

    def _labels(self, name: str) -> dict[str, Any]:
        return {"heads": " ".join(self.options.heads)} if name == _TOGETHER else self._ablated[name][0]._asdict()

    def _heads_named(self, name: str) -> list[Head]:
        every = [
            Head(kind, layer + 1, head)
            for kind, (_, stack) in KINDS.items()
            for layer, head in np.ndindex(self._config.stack(stack).layers, self._config.stack(stack).heads)
        ]
        if found := [head for head in every if name == "all" or f"{head.name}.".startswith(f"{name}.")]:
            return found
        stack = self._config.stack(KINDS[name.partition(".")[0]][1])
        raise InputError(
            f"there is no {name}: layers run from 1 to {stack.layers}, and heads from 0 to {stack.heads - 1}."
        )

    def _intervention(self, heads: list[Head]) -> Intervention | None:
        """The choice of heads is an array, so all heads of a kind share one compiled search."""
        steps = []
        for kind in dict.fromkeys(head.attention for head in heads):
            every = self._replacing_all(kind)
            chosen_LH = np.zeros_like(every.chosen)
            for _, layer, head in (one for one in heads if one.attention == kind):
                chosen_LH[layer - 1, head] = True
            steps.append(every.replace(chosen=chosen_LH))
        return chain(*steps) if steps else None

    def _replacement(self, kind: str) -> Replace:
        site, stack = KINDS[kind]
        zero = Replace.of(site, self._config, stack=stack)
        if self.options.method == "zero":
            return zero
        sources = [pair.source for pair in self.data.pairs]
        return mean_ablation(self.checkpoint, sources, None if stack == "encoder" else self._references, zero)


def _sums(values: np.ndarray, metric: str, table: str, **others: Any) -> pd.DataFrame:
    rows = {"unit": range(len(values)), "total": values, "weight": 1.0}
    return make_sums(rows, "sentences", metric=metric, table=table, **others)
