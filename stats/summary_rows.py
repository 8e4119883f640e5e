"""Rows of means, deviations or totals, which would pass for further runs."""

import logging
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from .cells import numbers_in
from .clustering import is_named_like_a_run
from .delimited import Cells, Texts, pc
from .errors import TableError

_LOG = logging.getLogger(__name__)

CHOICES = ("drop", "keep")
_TOTAL = "totals?|gesamt|summe|итого"
_SPREAD = r"std|stdev|stddev|stderr|sd|se|sem|var|variance|(std|st|standard)\W*(dev|deviation|err|error)"
_OTHER = "mean|average|avg|median|sum|min|max|minimum|maximum|count|overall|mittelwert|moyenne|среднее"
_WORD = rf"(grand )?({_TOTAL}|{_SPREAD}|{_OTHER})"
_SUMMARY = re.compile(rf"{_WORD}([\W_]+{_WORD})*\W*( ?\(.*\))?", re.IGNORECASE)
_TELLING = re.compile(rf"\b({_TOTAL})\b", re.IGNORECASE)
_MOST_UNDER = 12
_TASKS = re.compile(r"(task|game|env|environment|dataset|benchmark)s?([\W_]?(name|id))?", re.IGNORECASE)
_POOLED = {"mean", "median", "average", "avg", "overall", "total", "iqm"}  # A task may be to find the median, too.
_OF_TASKS = {"stats", "normalized", "normalised", "aggregate", "summary", "all", "tasks", "games"}


def without_summaries(cells: Cells, run: str | None, choice: str | None) -> Cells:
    """Drops those that can be nothing else. Those in doubt are refused, unless the user's `choice` settles it."""
    return cells.without(_summaries(cells, run, choice, "line"))


def frame_without_summaries(table: pd.DataFrame, run: str | None, choice: str | None) -> pd.DataFrame:
    """The same for JSON and Parquet. They are spelt out as cells, which is slow, only if a word gives cause."""
    labels = [cell for row in table.tail(1).to_numpy(object) for cell in row]
    for name, column in table.items():
        if column.dtype.kind == "O" and (name == run or is_named_like_a_run(name)):
            labels += list(column.dropna().astype(str).unique())
    tasks = [column for name, column in table.items() if column.dtype.kind == "O" and _TASKS.fullmatch(str(name))]
    has_pooled_task = any(_words(label) & _POOLED for column in tasks for label in column.dropna().astype(str).unique())
    if not has_pooled_task and not any(isinstance(label, str) and _SUMMARY.fullmatch(label) for label in labels):
        return table
    columns = [column.astype(object).map(str).mask(column.isna(), "") for _, column in table.items()]
    texts = [pa.array(column.tolist(), pa.string()) for column in columns]
    cells = Cells(list(map(str, table.columns)), texts, np.arange(1, len(table) + 1), "")
    return table.drop(index=_summaries(cells, run, choice, "row")).reset_index(drop=True)


def _summaries(cells: Cells, run: str | None, choice: str | None, unit: str) -> list[int]:
    if choice == "keep":
        return []
    certain, doubtful = set(), set()
    for name, column in zip(cells.header, cells.columns, strict=True):
        if (name == run or is_named_like_a_run(name)) and not pc.all(pc.ascii_is_decimal(column)).as_py():
            labels = pc.unique(column).to_pylist()
            words = [label for label in labels if _SUMMARY.fullmatch(label)]
            others = set(labels) - {"", *words}
            if words and others:
                rows = np.flatnonzero(np.isin(np.array(column, object), words)).tolist()
                (doubtful if numbers_in(others) is None else certain).update(rows)
        elif _TASKS.fullmatch(name):
            labels = pc.unique(column).to_pylist()
            pooled = [label for label in labels if _words(label) & _POOLED]
            for label in pooled if len(labels) - len(pooled) > 1 else []:
                rows = np.flatnonzero(np.array(pc.equal(column, label))).tolist()
                (certain if _words(label) & _OF_TASKS else doubtful).update(rows)
    doubtful = (doubtful | _under_the_table(cells)) - certain
    if doubtful and choice is None:
        raise TableError(
            f"{_named(cells, doubtful, unit)} may sum up the other rows. Pass --summary_rows=drop or "
            "--summary_rows=keep (in Python, summary_rows=), or edit the file."
        )
    if dropped := certain | doubtful:
        _LOG.warning("Leaving out %s, as a summary of the other rows.", _named(cells, dropped, unit))
    return sorted(dropped)


def _words(label: str) -> set[str]:
    return set(re.split(r"[\W_]+", label.lower()))


def _under_the_table(cells: Cells) -> set[int]:
    """The last rows, if they are headed by words such as `mean`, and something more sets them apart."""
    size = end = len(cells.lines)
    headings = []
    while end > max(1, size - _MOST_UNDER):
        row = ((column, column[end - 1].as_py()) for column in cells.columns)
        column, word = next(((column, cell) for column, cell in row if cell), (None, ""))
        if not _SUMMARY.fullmatch(word):
            break
        headings.append((column, word))
        end -= 1
    if not headings:
        return {size - 1} if _has_a_new_gap(cells, size - 1) and _adds_up(cells, size - 1) else set()
    # `mean` may as well be the name of a method, in a full row among other names.
    column, word = headings[-1]
    above = set(pc.unique(column[:end]).to_pylist()) - {""}
    is_apart = (
        any(_TELLING.search(word) for _, word in headings)
        or (len(headings) > 1 and any(re.fullmatch(_SPREAD, word.lower().rstrip(".:")) for _, word in headings))
        or numbers_in(above) is not None
        or _has_a_new_gap(cells, end)
        or _adds_up(cells, end)
    )
    return set(range(end, size)) if is_apart and word not in above else set()


def _has_a_new_gap(cells: Cells, row: int) -> bool:
    """Whether it is empty in a column that is full above it."""
    return row > 0 and any(pc.index(column, "").as_py() == row for column in cells.columns if not column[row].as_py())


def _adds_up(cells: Cells, row: int) -> bool:
    """Whether each number in it is the mean or the sum of those above, to the digits that it shows."""
    verdicts = [
        _is_mean_or_sum(column, row) for column in cells.columns if numbers_in([column[row].as_py()]) is not None
    ]
    return row > 1 and True in verdicts and False not in verdicts


def _is_mean_or_sum(column: Texts, row: int) -> bool | None:
    """None where the column cannot tell: it is constant, or holds other things than numbers."""
    numbers = numbers_in([cell for cell in column[: row + 1].to_pylist() if cell])
    if numbers is None or len(set(numbers.iloc[:-1])) < 2:
        return None
    above, last = numbers.to_numpy()[:-1], numbers.to_numpy()[-1]
    digits = re.search(r"[.,](\d*)$", column[row].as_py())
    rounding = 0.51 * 10 ** -len(digits[1]) if digits else 0
    return bool(np.isclose([above.mean(), above.sum()], last, rtol=1e-9, atol=rounding).any())


def _named(cells: Cells, rows: set[int], unit: str) -> str:
    def name(row: int) -> str:
        texts = [column[row].as_py() for column in cells.columns]
        labels = [*filter(_SUMMARY.fullmatch, texts), *(text for text in texts if _words(text) & _POOLED)]
        return f"{unit} {cells.lines[row]} ({next(iter(labels), 'without a label')})"

    more = f" and {len(rows) - 6} more" if len(rows) > 6 else ""
    return ", ".join(map(name, sorted(rows)[:6])) + more
