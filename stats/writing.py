"""CSV in which text stays text: a spreadsheet would run a cell that begins like a formula."""

import csv
import re
from typing import Any

import pandas as pd

# Apostrophes before a formula count too, so that adding one can always be undone.
_FORMULA = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)
_NUMBER = re.compile(r"[-+](inf|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)", re.ASCII)


def csv_text(table: pd.DataFrame, *, header: bool = True) -> str:
    """Writes CSV without the index, at full precision, with an apostrophe before each cell that would be run."""
    table = table.rename(columns=_marked)
    has_return = False
    for place, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            cells = table.iloc[:, place].astype(object)
            texts = [cell for cell in cells.unique() if isinstance(cell, str)]
            has_return |= any("\r" in text for text in texts)
            if any(_marked(text) != text for text in texts):
                table.isetitem(place, cells.map(_marked))
    # Before Python 3.13 a carriage return alone earns no quotes, and would end the row.
    quoting = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
    return table.to_csv(index=False, header=header, lineterminator="\n", quoting=quoting)


def unmarked(cell: str) -> str:
    """The text that `csv_text` was given."""
    return cell[1:] if cell.startswith("'") and _marked(cell[1:]) == cell else cell


def _marked(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
