"""A user's function of a DataFrame, as a statistic that the resampler can call."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from .arrays import Floats, Ints
from .errors import TableError
from .resampling import Statistic


class OfTable(Statistic):
    """Builds each resample as a table.

    A run or sentence that is drawn twice must count twice in the user's `groupby`, so its further copies get
    labels of their own: `a`, `a#2`, `a#3`.
    """

    def __init__(
        self,
        function: Callable[[pd.DataFrame], float],
        table: pd.DataFrame,
        run: Ints,
        point: Ints,
        *,
        run_columns: list[str],
        point_columns: list[str],
    ) -> None:
        self._function, self._table = function, table.reset_index(drop=True)
        self._run, self._point = run, point
        self._run_labels = {name: _CopyLabels(table[name]) for name in run_columns}
        self._point_labels = {name: _CopyLabels(table[name]) for name in point_columns}
        self.estimate = self._apply(self._table.copy())
        self.scale, self.width = abs(self.estimate), len(table)

    def __call__(self, run_counts: Floats | None, point_counts: Floats | None) -> Floats:
        once = np.ones((1, len(self._table)), int)
        runs = once if run_counts is None else run_counts[:, self._run].astype(int)
        points = once if point_counts is None else point_counts[:, self._point].astype(int)
        both = zip(*np.broadcast_arrays(runs, points), strict=True)
        return np.array([self._apply(self._resample(*counts)) for counts in both])

    def without_each_point(self) -> Floats:
        remaining = (self._point != point for point in range(self._point.max() + 1))
        return np.array([self._apply(self._table.loc[rows].reset_index(drop=True)) for rows in remaining])

    def _resample(self, run_copies: Ints, point_copies: Ints) -> pd.DataFrame:
        copies = run_copies * point_copies
        rows = np.repeat(np.arange(len(copies)), copies)
        copy = np.arange(len(rows)) - (np.cumsum(copies) - copies)[rows]
        resample = self._table.take(rows).reset_index(drop=True)
        run_copy, point_copy = np.divmod(copy, point_copies[rows])
        for columns, number in ((self._run_labels, run_copy), (self._point_labels, point_copy)):
            for name, labels in columns.items():
                if number.any():
                    resample[name] = labels(rows, number)
        return resample

    def _apply(self, table: pd.DataFrame) -> float:
        value = self._function(table)
        if value is None or np.ndim(value) != 0 or isinstance(value, str):
            raise TableError(f"the statistic must return one number, not a {type(value).__name__}.")
        return np.nan if pd.isna(value) else float(value)


class _CopyLabels:
    def __init__(self, labels: pd.Series | pd.DataFrame) -> None:
        self._codes, distinct = pd.factorize(labels.to_numpy(object))
        self._names = np.array([distinct], object)  # [copies, labels]

    def __call__(self, rows: Ints, copy: Ints) -> np.ndarray:
        while len(self._names) <= copy.max():
            self._names = np.vstack([self._names, [f"{name}#{len(self._names) + 1}" for name in self._names[0]]])
        return self._names[copy, self._codes[rows]]
