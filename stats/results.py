"""Result rows, and the table that they make."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from .adjustment import adjusted
from .errors import TableError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """An estimate with its interval. Whatever is missing has its reason in `note`."""

    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    n_runs: int = 0
    n_units: float = 0
    generalises_over: str = ""
    n_dropped: int = 0
    note: str = ""

    def noting(self, *notes: str) -> "Result":
        return dataclasses.replace(self, note=join_notes(self.note, *notes))


NO_ROWS = "no row has all the values needed"


def join_notes(*notes: str) -> str:
    return "; ".join(dict.fromkeys(note for note in notes if note))


def result_table(labels: pd.DataFrame, rows: Sequence[Any]) -> pd.DataFrame:
    """Puts result rows (dataclasses) beside their groups' labels, with adjusted p-values after any `p`."""
    results = pd.DataFrame([vars(row) for row in rows])
    if "p" in results:
        results.insert(list(results).index("p") + 1, "p_adjusted", adjusted(results["p"].to_numpy(float)))
    return beside(labels, results)


def beside(labels: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    for name in labels.columns.intersection(results.columns):
        raise TableError(f"the result has a column {name!r} of its own. Rename the table's {name!r} column.")
    return pd.concat([labels, results], axis=1)
