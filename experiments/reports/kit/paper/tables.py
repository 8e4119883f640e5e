"""A table as booktabs floats that fit the page. One that is too wide or too long is cut into several."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..blocks import Table
from ..outline import Column, columns_of
from . import latex

# In ems of \footnotesize, for a usual two-column page, and a tenth more: so little shrinking is better than a cut.
_COLUMN, _PAGE, _GAP = 31.0, 66.0, 1.0
_PROSE, _HEADING = 20.0, 7.0  # Wider cells and headings are broken into lines.
_MOST_LINES = 42


class _Sized(NamedTuple):
    column: Column
    width: float
    is_wrapped: bool


def table_floats(table: Table, caption: str, label: str) -> str:
    shown = min(len(table.rows), table.max_rows)
    if shown < len(table.rows):
        caption += f" These are the first {shown:,} of {len(table.rows):,} rows."
    groups = _side_by_side([_sized(column) for column in columns_of(table)])
    parts = [(group, rows) for group in groups for rows in _pages(group)]
    floats = []
    for number, (group, rows) in enumerate(parts, 1):
        which = f" Part {number} of {len(parts)}." if len(parts) > 1 else ""
        heading = latex.captioned(caption + which, label if number == 1 else f"{label}:{number}")
        floats.append(latex.floating("table", [heading, *_tabular(group, rows)], is_wide=_total(group) > _COLUMN))
    return "\n".join(floats)


def _sized(column: Column) -> _Sized:
    heading = max(map(latex.width, _heading_lines(column)), default=0)
    cells = max(map(latex.width, column.cells))
    return _Sized(column, max(heading, min(cells, _PROSE)), is_wrapped=cells > _PROSE)


def _heading_lines(column: Column) -> list[str]:
    room = min(max(_HEADING, *map(latex.width, column.cells)), _PROSE)
    lines: list[str] = []
    for word in column.name.split():
        if lines and latex.width(f"{lines[-1]} {word}") <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _total(columns: Sequence[_Sized]) -> float:
    return sum(one.width for one in columns) + _GAP * (len(columns) - 1)


def _side_by_side(columns: list[_Sized]) -> list[list[_Sized]]:
    """Groups of columns that fit across the page. Each begins with those that tell the rows apart."""
    keys = 1
    while keys < len(columns) and not _are_distinct(columns[:keys]):
        keys += 1
    if _total(columns[:keys]) > _PAGE - _PROSE:  # No room to repeat them, and a row without them says nothing.
        return [columns]
    groups = [columns[: keys + 1]]
    for column in columns[keys + 1 :]:
        is_end_of_interval = column.column.name.endswith(("low", "high"))
        if _total([*groups[-1], column]) > _PAGE and not is_end_of_interval:
            groups.append(columns[:keys])
        groups[-1].append(column)
    return groups


def _are_distinct(columns: Sequence[_Sized]) -> bool:
    rows = list(zip(*(one.column.cells for one in columns), strict=True))
    return len(set(rows)) == len(rows)


def _pages(columns: Sequence[_Sized]) -> Iterator[range]:
    """Rows that fit down the page. A longtable cannot stand in two columns."""
    start, used, n_rows = 0, 0, len(columns[0].column.cells)
    for row in range(n_rows):
        wrapped = [one.column.cells[row] for one in columns if one.is_wrapped]
        lines = max([1, *(math.ceil(1.2 * latex.width(cell) / _PROSE) for cell in wrapped)])
        if used and used + lines > _MOST_LINES:
            yield range(start, row)
            start, used = row, 0
        used += lines
    yield range(start, n_rows)


def _tabular(columns: Sequence[_Sized], rows: range) -> list[str]:
    return [
        rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{{_GAP / 2}em}}",
        # Widths are estimated, and journals' differ, so LaTeX has the last word.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{''.join(map(_alignment, columns))}@{{}}}}",
        r"\toprule",
        " & ".join(map(_heading, columns)) + r" \\",
        r"\midrule",
        *(" & ".join(_cell(one, row) for one in columns) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]


def _alignment(sized: _Sized) -> str:
    return "r" if sized.column.look == "number" and not sized.is_wrapped else "l"


def _heading(sized: _Sized) -> str:
    lines = list(map(latex.escaped, _heading_lines(sized.column)))
    if len(lines) < 2:
        return "".join(lines)
    return rf"\begin{{tabular}}[b]{{@{{}}{_alignment(sized)}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _cell(sized: _Sized, row: int) -> str:
    text = latex.escaped(sized.column.cells[row])
    return rf"\parbox[t]{{{_PROSE:g}em}}{{\raggedright {text}\strut}}" if sized.is_wrapped else text
