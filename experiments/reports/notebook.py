"""Shaded tables and text for notebooks. Every token is escaped, and kept from MathJax."""

import html
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RED, BLUE = "214,96,77", "67,147,195"
_MOST_ROWS, _MOST_COLUMNS = 80, 80
_PLAIN = 'class="tex2jax_ignore mathjax_ignore"'
_CELL = "padding:2px 6px;text-align:right;white-space:pre"


class Line(NamedTuple):
    """Words, each to be shaded by its value."""

    label: str
    words: Sequence[str] | np.ndarray
    values: Sequence[float] | np.ndarray
    divide: int | None = None  # A bar stands before the word of this number.


def visible(token: str) -> str:
    """A token with its spaces and control characters shown."""
    return "".join("␣" if c == " " else c if c.isprintable() else repr(c)[1:-1] for c in token)


def paragraph(text: str) -> str:
    return f"<p {_PLAIN}>{_escaped(text)}</p>"


def shaded_table(caption: str, values: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> str:
    if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        caption += f": the first of {len(rows)} rows and {len(columns)} columns; to_frame() has all"
    values, rows, columns = values[:_MOST_ROWS, :_MOST_COLUMNS], rows[:_MOST_ROWS], columns[:_MOST_COLUMNS]
    largest = float(np.abs(np.nan_to_num(values)).max()) or 1
    cells = [[_signed(value, largest) for value in row] for row in values]
    return table(caption, cells, rows, columns)


def shaded_text(lines: Sequence[Line]) -> str:
    """Each line has a scale of its own. A word shows its value when it is pointed at."""
    rows = []
    for label, words, values, divide in lines:
        largest = float(np.abs(values).max(initial=0)) or 1
        spans = [
            f'{"<b>|</b> " * (number == divide)}<span title="{value:+z.2f}" style="padding:1px 2px;white-space:nowrap;'
            f'background:rgba({RED if value > 0 else BLUE},{0.8 * abs(value) / largest:.2f})">{_escaped(word)}</span>'
            for number, (word, value) in enumerate(zip(words, values, strict=True))
        ]
        rows.append(f'<tr>{_heading(label)}<td style="text-align:left" dir="auto">{" ".join(spans)}</td></tr>')
    return (
        f'<div {_PLAIN} style="margin-bottom:1em"><table style="border-collapse:collapse">{"".join(rows)}</table></div>'
    )


def table(
    caption: str, cells: Sequence[Sequence[str]], rows: Sequence[str], columns: Sequence[str], corner: str = ""
) -> str:
    """`cells` come from `cell`."""
    lines = ["".join(map(_heading, [corner, *columns]))]
    lines += [_heading(label) + "".join(row) for label, row in zip(rows, cells, strict=True)]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return (
        f'<div {_PLAIN} style="overflow-x:auto;margin-bottom:1em"><b>{_escaped(caption)}</b>'
        f'<table style="border-collapse:collapse;font-size:85%;table-layout:auto">{body}</table></div>'
    )


def cell(text: str, color: str, opacity: float, title: str = "") -> str:
    hint = f' title="{html.escape(title)}"' if title else ""
    return f'<td style="{_CELL};background:rgba({color},{opacity:.2f})"{hint}>{_escaped(text)}</td>'


def _heading(text: str) -> str:
    return f'<th style="{_CELL}">{_escaped(text.replace(chr(10), "↵"))}</th>'


def _signed(value: float, largest: float) -> str:
    if np.isnan(value):
        return cell("–", BLUE, 0)
    return cell(f"{value:z.2f}", RED if value > 0 else BLUE, 0.8 * abs(value) / largest)


def _escaped(text: str) -> str:
    # Some notebooks ignore the classes above, but none pairs dollars across elements.
    return html.escape(text).replace("$", "<span>$</span>")
