"""Result rows, and the table that they make."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .adjustment import adjusted
from .arrays import Floats
from .errors import TableError
from .failures import Failures
from .groups import Group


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
    next_low: float = math.nan  # Where the same result would fall with one new seed.
    next_high: float = math.nan
    seed_sd: float = math.nan  # The standard deviation of that, on the scale that runs are pooled on.

    def noting(self, *notes: str) -> "Result":
        return dataclasses.replace(self, note=join_notes(self.note, *notes))

    def about(self, group: Group) -> "Result":
        """Adds the group's counts and notes."""
        note = join_notes(*group.notes, self.note)
        return dataclasses.replace(self, n_runs=group.n_models, n_dropped=group.n_dropped, note=note)

    def mapped(self, function: Callable[[Floats], Floats]) -> "Result":
        """Applies a rising function to the estimate and to the ends of both intervals."""
        names = ("estimate", "low", "high", "next_low", "next_high")
        values = function(np.array([getattr(self, name) for name in names]))
        return dataclasses.replace(self, **dict(zip(names, values.tolist(), strict=True)))


NEXT_SEED = ["next_low", "next_high", "seed_sd"]
_CLAIMS = ["p", "p_family", "family_low", "family_high", "detectable", "next_low", "next_high"]
NO_ROWS = "no row has all the values needed"
MOSTLY_CUT = "a short run cuts off most of the others' points"


def join_notes(*notes: str) -> str:
    return "; ".join(dict.fromkeys(note for note in notes if note))


def result_table(labels: pd.DataFrame, rows: Sequence[Any], failures: Sequence[Failures]) -> pd.DataFrame:
    """Puts result rows (dataclasses) beside their groups' labels, with adjusted p-values after any `p`.

    Each row is told of its failed runs, and loses the claims that they bar.
    """
    results = pd.DataFrame([_told_of(failed, vars(row)) for row, failed in zip(rows, failures, strict=True)])
    if "p" in results:
        results.insert(list(results).index("p") + 1, "p_adjusted", adjusted(results["p"].to_numpy(float)))
    return beside(labels, results)


def _told_of(failed: Failures, row: dict[str, Any]) -> dict[str, Any]:
    barred = {name: math.nan for name in _CLAIMS if name in row and failed.bar_claims}
    return row | barred | {"note": join_notes(failed.note, row["note"]), "n_failed": failed.n_failed}


def beside(labels: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    for name in labels.columns.intersection(results.columns):
        raise TableError(f"the result has a column {name!r} of its own. Rename the table's {name!r} column.")
    return pd.concat([labels, results], axis=1)
