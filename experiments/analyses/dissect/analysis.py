"""`geomjax dissect`: one encoder's tables, or several encoders' with their differences."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import digest, model_digest
from ....checkpoints.references import find_models
from ...data.sentences import Sentence
from ...estimates.frames import stacked
from ...options import MODEL_FLAGS, ModelChoice
from ..base import Analysis, Outcome, Saved, Unit
from . import tables
from .measuring import Measurement, choose_sentences, measure, tokenize_for
from .options import DissectOptions
from .report import make_page


class Dissect(Analysis):
    """A unit of work is one model's pass over the text."""

    name = "dissect"
    subject = "An encoder's terms"
    Options = DissectOptions
    headline = (("table", "importance"),)
    version = 2

    @classmethod
    def read(cls, options: Any) -> list[Sentence]:
        return choose_sentences(options.input, options)

    def __init__(self, options: DissectOptions, data: list[Sentence], checkpoint: Checkpoint) -> None:
        """`checkpoint` is the first model. The others, if any, are compared with it."""
        super().__init__(options, data, checkpoint)
        first, *others = options.choices()
        self._models = {_label(first): checkpoint}
        for choice in others:
            if _label(choice) in self._models:
                raise InputError(f"{_label(choice)} is given twice. Compare different models.")
            found = find_models(choice.model, revision=choice.revision, runs=choice.run, steps=choice.step)
            if found.is_set:
                raise InputError("a set of runs cannot be compared with a second --model. Give one or the other.")
            self._models[_label(choice)] = found.models[0].load()
        self._other_weights = [model_digest(self._models[_label(choice)]) for choice in others]
        self._ids = tokenize_for(self._models, data)

    def shared_settings(self) -> dict[str, Any]:
        return super().shared_settings() | {"weights for comparison": self._other_weights}

    def work(self) -> Iterator[Unit]:
        for number, label in enumerate(self._models):
            yield Unit(f"model-{number}", label, key=digest(self._ids[label], self._other_weights))

    def measure(self, piece: str) -> dict[str, Any]:
        return measure(self._models[piece], self._ids[piece], self.options.batch_size)._asdict()

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        seed = self.options.seed
        found = {label: Measurement(**unit) for label, unit in zip(self._models, saved.values(), strict=True)}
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
        error = max(about["max_reconstruction_error"] for about in facts.values())
        sums = functools.partial(tables.all_sums, next(iter(found.values())))
        page = functools.partial(make_page, made, facts)
        return Outcome(made, page, sums, {"max_reconstruction_error": error, "data": facts})


def _label(choice: ModelChoice) -> str:
    return "@".join(str(value) for name in MODEL_FLAGS if (value := getattr(choice, name)) is not None)
