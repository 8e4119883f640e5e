"""A study's evaluation sets, and where the measurements on each are stored."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from ....checkpoints.paths import file_name, matching
from ....checkpoints.references import ModelReference, model_of_run, models_in_study
from ....checkpoints.study import StudyCheckpoints
from ...store.files import read_parquet
from ...store.kinds import LANGUAGE_MODEL, MAIN_SET
from ...store.manifest import update_manifest
from ...store.units import UnitStore

WRITES = ("measurements", "sentences", "geometry.csv", "quality.csv")


@dataclasses.dataclass(frozen=True)
class TestSet:
    sources: Sequence[str] | None  # None for a language model.
    references: Sequence[str]
    is_running_text: bool = False  # The references are its lines, and are read in windows that span them.


def set_folder(study: epath.Path, name: str) -> epath.Path:
    """Where a set's tables lie. A further set's folder is laid out as the study's own, and so has its own report."""
    return study if name == MAIN_SET else study / "evaluations" / name


def share_manifest(study: epath.Path, name: str, manifest: Mapping[str, Any]) -> None:
    """Gives a further set's folder the study's manifest, with its own facts and its own list of files."""
    if name != MAIN_SET:
        shared = {key: one for key, one in manifest.items() if key not in ("evaluations", "checksums")}
        update_manifest(set_folder(study, name), **shared | {"test": manifest["evaluations"][name]})


def measured_models(
    study: epath.Path, manifest: Mapping[str, Any], is_measured: Callable[[str, int], bool]
) -> tuple[list[ModelReference], dict[str, int]]:
    """The measured checkpoints, even those whose weights are gone, in the tables' order; and the diverged runs."""
    tasks, diverged = list(manifest["data"]), models_in_study(study)[1]
    models = [
        model_of_run(study, run, step)
        for run in sorted(StudyCheckpoints(study).runs(), key=lambda run: tasks.index(run.task))
        for step in manifest["checkpoint_steps"]
        if step < diverged.get(run.name, math.inf) and is_measured(run.name, step)
    ]
    return models, diverged


def reads_running_text(manifest: dict[str, Any]) -> bool:
    return manifest.get("kind") == LANGUAGE_MODEL or manifest["flags"].get("objective") == "causal"


def read_test_set(folder: epath.Path, *, is_running_text: bool = False) -> TestSet:
    table = read_parquet(folder / "test.parquet")
    sources = table["source"].tolist() if "source" in table else None
    return TestSet(sources, table["reference"].tolist(), is_running_text)


def measurements_in(folder: epath.Path) -> UnitStore:
    """The units of one set. Their tables of sentences may be removed, to save room."""
    return UnitStore(folder, within="measurements", files_may_be_removed=True)


def has_measurements(study: epath.Path) -> bool:
    """Whether any of its sets has one. They all share the study's flags."""
    return bool(matching(study, "measurements/*.json", "evaluations/*/measurements/*.json"))


def unit_name(run: str, step: int) -> str:
    return f"{file_name(run)}-{step:07}"


def sentence_file(unit: str) -> str:
    return f"sentences/{unit}.parquet"
