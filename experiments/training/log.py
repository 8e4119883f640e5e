"""training.csv, which is written at every checkpoint, so that it describes a study that is still running."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from etils import epath

from ...checkpoints.study import Run, StudyCheckpoints
from ..inference import hosts
from ..store.files import read_own_table, save_table
from .curves import Curves


class TrainingLog:
    """Rows outlast their checkpoints. Only the first host writes.

    A diverged run keeps its rows, with no scalars in them, so that whatever reads the table sees it fail.
    """

    def __init__(
        self, folder: epath.Path, columns: Callable[[Run, int], dict[str, float]], curves: Curves | None
    ) -> None:
        self._path, self._columns, self._curves = folder / "training.csv", columns, curves
        self._table = pd.DataFrame({"run": [], "step": []})
        stored = StudyCheckpoints(folder)
        self._order = {run.name: place for place, run in enumerate(stored.runs())}
        if not hosts.is_leader():
            return
        if self._path.exists():
            self._table = read_own_table(self._path, str)
        missing = []
        for group in stored.groups():
            steps = group.steps()
            is_own = self._table.loc[:, "run"].isin([run.name for run in group.runs])
            logged = set(zip(self._table["run"], self._table["step"], strict=True))
            self._table = self._table.loc[~is_own | (self._table["step"] <= max(steps, default=-1))]
            # A copy of the table may have lost its last lines.
            for step in {step for step in steps for run in group.runs if (run.name, step) not in logged}:
                loss, diverged_at = group.record(step)
                rows = self._rows(group.runs, step, {"loss": loss}, diverged_at)
                missing += [row for row in rows if (row["run"], step) not in logged]
        self._write(missing)

    def add(self, runs: Sequence[Run], step: int, scalars: Mapping[str, np.ndarray], diverged_at: np.ndarray) -> None:
        if hosts.is_leader():
            self._write(self._rows(runs, step, scalars, diverged_at))

    def add_diverged(self, runs: Sequence[Run], steps: Sequence[int]) -> None:
        """The rows of the checkpoints that a group will not reach, since all its runs have diverged."""
        if hosts.is_leader():
            self._write([row for step in steps for row in self._rows(runs, step, {}, np.ones(len(runs)))])

    def _rows(
        self, runs: Sequence[Run], step: int, scalars: Mapping[str, np.ndarray], diverged_at: np.ndarray
    ) -> list[dict]:
        return [
            {"task": run.task, "run": run.name}
            | ({"variant": run.label} if run.label else {})
            | {"seed": run.seed, "step": step}
            | {name: np.nan if diverged_at[place] else float(values[place]) for name, values in scalars.items()}
            | self._columns(run, step)
            for place, run in enumerate(runs)
        ]

    def _write(self, rows: list[dict]) -> None:
        if rows:
            table = pd.concat([self._table, pd.DataFrame(rows)]) if len(self._table) else pd.DataFrame(rows)
            places = np.lexsort([table["step"], table["run"].map(self._order.get)])
            self._table = table.iloc[places].reset_index(drop=True)
            save_table(self._table, self._path)
        if self._curves and len(self._table):
            self._curves.add(self._table, "training")
