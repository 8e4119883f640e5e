"""A translation task of random sentences, through the code that a study uses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...checkpoints.study import Run
from ...checkpoints.vocabulary import PAD_ID
from ..inference.hardware import Hardware
from ..training.built_in import recipe_of
from ..training.trainer import Trainer
from ..training.translation.batches import Batches
from ..training.translation.design import marian
from ..training.translation.settings import TranslationOptions
from ..training.translation.token_store import Side, TokenStore

_TASK, _PAIRS, _LONGEST = "check", 4000, 24


@dataclasses.dataclass(frozen=True)
class Workload:
    settings: TranslationOptions
    hardware: Hardware

    def trainer(self, seeds: Sequence[int], on: Sequence[Any] | None = None) -> Trainer:
        """By default on all devices of all hosts."""
        settings, stores = self.settings, {_TASK: self._corpus()}
        objective = recipe_of(settings).objective(marian(settings, settings.target_vocabulary)[0])
        runs = [Run(_TASK, seed) for seed in seeds]
        return Trainer(
            objective, lambda runs, rows: Batches(runs, stores, settings, rows), runs, settings, self.hardware, on=on
        )

    def _corpus(self) -> TokenStore:
        """Each target copies its source, so there is something to learn."""
        generator = np.random.default_rng(0)
        starts = np.cumsum([0, *generator.integers(3, _LONGEST + 1, _PAIRS)])
        pieces = min(self.settings.source_vocabulary, self.settings.target_vocabulary)
        side = Side(generator.integers(PAD_ID + 1, pieces, starts[-1], np.int32), starts)
        return TokenStore(side, side, (_PAIRS,), {"pairs": _PAIRS}, (_LONGEST, _LONGEST))
