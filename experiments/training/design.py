"""What a kind of study, translation or suppression, hands to the stages that all kinds share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import pandas as pd

from geomjax.beam_search import Search
from geomjax.models import TransformerConfig
from geomjax.training import Examples

from ...checkpoints.study import Run, StudyCheckpoints
from ...checkpoints.vocabulary import Vocabulary
from .settings import Learning


class BatchSource(Protocol):
    def at(self, step: int) -> Examples:
        """Arrays of shape (runs, rows, width) for a step, counted from 1."""
        ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingData:
    """A study's model and tokenised text, ready to train."""

    config: TransformerConfig
    search: Search | None
    vocabularies: Mapping[str | None, Vocabulary]  # Each task's source vocabulary, and under None the target's.
    runs: Sequence[Run]
    batches: Callable[[Sequence[Run], int], BatchSource]  # For these runs, with rows in multiples of that number.
    tokens_a_step: float  # Of one run, generously, and
    row_width: int  # of its widest row: both to estimate memory.
    counts: dict[str, dict[str, int]]  # What each task kept and dropped.
    test: pd.DataFrame  # reference, after any source.
    test_counts: dict[str, int]
    warnings: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """A study's flags and files, before any text is read."""

    kind: str
    settings: Learning
    hashes: dict[str, str]  # Of each file.
    contents: dict[str, Any]  # The same by flag. Files are known by their contents, so that they may move.
    prepare: Callable[[StudyCheckpoints], TrainingData]
    runs_together: int  # The most runs that can share a compiled step.
    measuring: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Where `measure` needs other defaults.
