"""What a task, built in or a user's own, hands to the stages that all tasks share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from geomjax.training import Objective

from ...checkpoints.study import Description, Group, Run, StudyCheckpoints
from ..data.direction import languages_in_order
from ..store.upgrade import name_columns
from .feeds import Feed
from .settings import RunOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingData:
    """A study's model and data, ready to train.

    Attributes:
        objective: For the runs of a variant.
        feed: For these runs, with rows in multiples of that number.
        weight_bytes: Of one run's parameters.
        working_bytes: What one run's step needs beside its state, generously.
        facts: For the manifest. Under `data`, what each task kept and dropped.
        check_resumed: Given the manifest and the furthest step reached, refuses what would have trained otherwise.
        save: Writes what else a new study's folder holds.
        columns: What training.csv says of a run at a step, beside the logged scalars.
        evaluations: Batches on which the objective is also taken at each checkpoint, by name.
        shared_bytes: Of what a device holds once for all its runs: frozen weights.
        parents: For forks, where each run's first state is stored.
        first_step: The step at which they were forked.
        is_untried: Whether the loss is a user's, and has trained no run yet.
    """

    description: Description
    runs: Sequence[Run]
    objective: Callable[[str | None], Objective]
    feed: Callable[[Sequence[Run], int], Feed]
    weight_bytes: int
    working_bytes: float
    facts: dict[str, Any]
    check_resumed: Callable[[dict[str, Any], int], None]
    save: Callable[[epath.Path], None] = lambda _: None
    columns: Callable[[Run, int], dict[str, float]] = lambda run, step: {}
    evaluations: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    warnings: Sequence[str] = ()
    shared_bytes: int = 0
    parents: Mapping[Run, tuple[Group, Run]] = dataclasses.field(default_factory=dict)
    first_step: int = 0
    is_untried: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """A study's flags and files, before any data is read."""

    kind: str
    settings: RunOptions
    prepare: Callable[[StudyCheckpoints, Any], TrainingData]  # Given the settings, with any `auto` resolved.
    runs_together: int  # The most runs that can share a compiled step.
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)  # Of each file.
    # The same by flag. Files are known by their contents, so that they may move.
    contents: dict[str, Any] = dataclasses.field(default_factory=dict)
    measuring: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Where `measure` needs other defaults.

    def changed_inputs(self, manifest: dict[str, Any]) -> dict[str, str]:
        """The flags whose files are not those of a manifest's study, each with a phrase that names those files."""
        name_columns(manifest, self.hashes, languages_in_order)
        files = ", ".join(path for path, digest in self.hashes.items() if digest not in manifest["inputs"].values())
        flags = [name for name, contents in self.contents.items() if contents != manifest["contents"][name]]
        return {name: files or f"a file of --{name}" for name in flags}
