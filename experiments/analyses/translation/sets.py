"""A trained study's evaluation sets, and the checkpoints that are measured on each."""

from typing import Any

from etils import epath

from ...store.files import read_parquet
from ...store.kinds import LANGUAGE_MODEL, MAIN_SET
from .measurement import TestSet


def set_folder(study: epath.Path, name: str) -> epath.Path:
    """Where a set's tables lie. A further set's folder is laid out as the study's own, and so has its own report."""
    return study if name == MAIN_SET else study / "evaluations" / name


def set_names(manifest: dict[str, Any]) -> list[str]:
    return [MAIN_SET, *manifest.get("evaluations", ())]


def reads_running_text(manifest: dict[str, Any]) -> bool:
    return manifest.get("kind") == LANGUAGE_MODEL or manifest["flags"].get("objective") == "causal"


def read_test_set(folder: epath.Path, *, is_running_text: bool = False) -> TestSet:
    table = read_parquet(folder / "test.parquet")
    sources = table["source"].tolist() if "source" in table else None
    return TestSet(sources, table["reference"].tolist(), is_running_text)


def checkpoint_steps(manifest: dict[str, Any]) -> list[int]:
    """All that the study saves, whether or not their weights are still there."""
    every, last = manifest["flags"]["checkpoint_every"], manifest["flags"]["steps"]
    return manifest.get("checkpoint_steps") or [*range(every, last, every), last]
