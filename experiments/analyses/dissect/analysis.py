"""`geomjax dissect`: one encoder's tables, or several encoders' with their differences."""

import functools
from typing import Any

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.references import find_models
from ...data.sentences import Sentence
from ...estimates.frames import stacked
from ...options import MODEL_FLAGS, ModelChoice
from ...store.folders import figure_files
from ...store.store import Layout, Manifest, Store
from ..base import BaseAnalysis, Outcome
from . import tables
from .encoder import Encoder
from .measuring import choose_sentences, measure_all
from .options import DissectOptions
from .report import make_page


class Dissect(BaseAnalysis):
    Options = DissectOptions
    layout = Layout(
        "dissect",
        results=[
            *("importance.csv", "linearity.csv", "rank.csv", "anisotropy.csv", "differences.csv"),
            *figure_files("importance*", "linearity-and-rank*", "anisotropy*", "difference-in-*"),
        ],
        witness=("importance.csv", "estimate"),
    )
    headline = (("table", "importance"),)

    @classmethod
    def read(cls, options: Any) -> list[Sentence]:
        return choose_sentences(options.input, options)

    def __init__(self, options: DissectOptions, data: list[Sentence], checkpoint: Checkpoint) -> None:
        """`checkpoint` is the first model. The others, if any, are compared with it."""
        super().__init__(options, data, checkpoint)
        first, *others = options.choices()
        self._encoders = {_label(first): Encoder.of(checkpoint, options.batch_size)}
        for choice in others:
            if _label(choice) in self._encoders:
                raise InputError(f"{_label(choice)} is given twice. Compare different models.")
            found = find_models(choice.model, revision=choice.revision, runs=choice.run, steps=choice.step)
            if found.is_set:
                raise InputError("a set of runs cannot be compared with a second --model. Give one or the other.")
            self._encoders[_label(choice)] = Encoder.of(found.models[0].load(), options.batch_size)

    def record(self) -> Manifest:
        return {"weights": " ".join(encoder.fingerprint for encoder in self._encoders.values())}

    def run(self, store: Store) -> Outcome:
        """The pass over the text is cached, which is what resumes."""
        found, seed = measure_all(self._encoders, self.data), self.options.seed
        makers = {
            "importance": lambda one: tables.estimates(one, "importance", seed),
            "linearity": lambda one: tables.linearity_table(one, seed),
            "rank": tables.rank_table,
            "anisotropy": lambda one: tables.estimates(one, "anisotropy", seed),
        }
        made = {
            name: stacked({model: make(one) for model, one in found.items()}, "model") for name, make in makers.items()
        }
        if len(found) > 1:
            made["differences"] = tables.differences(found, seed)
        facts = {model: one.facts for model, one in found.items()}
        error = max(own["max_reconstruction_error"] for own in facts.values())
        sums = functools.partial(tables.all_sums, next(iter(found.values())))
        page = functools.partial(make_page, made, facts)
        return Outcome(made, page, sums, {"max_reconstruction_error": error, "data": facts})


def _label(choice: ModelChoice) -> str:
    return "@".join(str(value) for name in MODEL_FLAGS if (value := getattr(choice, name)) is not None)
