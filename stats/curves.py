"""Unrolls curves that are stored as lists, such as {"seed": 0, "xs": [1, 2], "ys": [0.5, 0.7]}."""

import re
from collections.abc import Collection, Hashable

import numpy as np
import pandas as pd

from .cells import as_numbers
from .errors import TableError

_AXIS = re.compile(r"(.*[._/])?(xs?|(time)?steps?|epochs?|iter(ation)?s?|updates?|frames?)", re.IGNORECASE)


def unrolled(table: pd.DataFrame, numbers: Collection[str], text: Collection[str]) -> pd.DataFrame:
    """A row for each point, if a list is among `numbers` or holds steps. Any other, as of layers, is a label."""
    if not table.columns.is_unique:
        return table
    names = [name for name, cells in table.items() if _begins_with_a_list(cells)]
    leading = [name for name in names if name in numbers]
    is_asked = bool(leading)
    if not is_asked:
        leading = [name for name in names if _AXIS.fullmatch(str(name))][:1]
    if not leading or (not is_asked and (len(names) < 2 or any(name in table for name in numbers))):
        return table
    lists = {name: [_items(cell) for cell in table[name]] for name in names}
    lengths = np.max([list(map(len, lists[name])) for name in leading], axis=0)
    lengths = np.maximum(lengths, 1)  # A run with an empty curve is still a run.

    points: dict[Hashable, pd.Series] = {}
    for name, cells in lists.items():
        is_axis = _AXIS.fullmatch(str(name)) is not None
        misfits = [row for row, items in enumerate(cells) if len(items) not in (0, lengths[row])]
        if misfits and name in leading:
            raise TableError(
                f"in record {misfits[0] + 1}, {name!r} has {len(cells[misfits[0]])} numbers, but another list has "
                f"{lengths[misfits[0]]}. Give each point its step."
            )
        if misfits or (name in text and not is_axis):
            continue
        flat = [item for items, length in zip(cells, lengths, strict=True) for item in items or [""] * length]
        if (values := as_numbers(flat)) is not None:
            points[name] = values
    if len(points) < (1 if is_asked else 2):
        return table
    table = table.iloc[np.repeat(np.arange(len(table)), lengths)].reset_index(drop=True)
    for name, values in points.items():
        table[name] = values
    if not any(_AXIS.fullmatch(str(name)) for name in points) and "point" not in table:
        table["point"] = np.concatenate([np.arange(length) for length in lengths])
    return table


def _begins_with_a_list(cells: pd.Series) -> bool:
    if cells.dtype.kind != "O":
        return False
    first = next(iter(cells.head(100).dropna()), None)
    return isinstance(first, np.ndarray) or (isinstance(first, str) and first.startswith("[") and first.endswith("]"))


def _items(cell: object) -> list[str]:
    """Parquet has arrays. JSON's lists are text by now, as are those that pandas or NumPy printed into a CSV."""
    if isinstance(cell, np.ndarray):
        return list(map(str, cell.tolist()))
    if not isinstance(cell, str):
        return []
    return [item.strip("\"'") for item in re.findall(r"[^,\s]+", cell.removeprefix("[").removesuffix("]"))]
