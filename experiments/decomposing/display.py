"""Shaded tables for notebooks. Every token is escaped, and kept from MathJax."""

import html
from collections.abc import Mapping, Sequence

import numpy as np

_MOST_ROWS, _MOST_COLUMNS = 80, 80
PLAIN = 'class="tex2jax_ignore mathjax_ignore"'
CELL = "padding:2px 6px;text-align:right;white-space:pre"


def visible(token: str) -> str:
    """A token with its spaces and control characters shown."""
    return "".join("␣" if c == " " else c if c.isprintable() else repr(c)[1:-1] for c in token)


def term_labels(terms: Sequence[str], term_tokens: Mapping[str, str]) -> list[str]:
    return [f"{term} {visible(term_tokens[term])}" if term in term_tokens else term for term in terms]


def mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, leaving out what is undefined."""
    return np.ma.masked_invalid(values).mean(-1, dtype=np.float64).filled(np.nan)


def paragraph(text: str) -> str:
    return f"<p {PLAIN}>{escaped(text)}</p>"


def shaded_table(caption: str, values: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> str:
    if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        caption += f": the first of {len(rows)} rows and {len(columns)} columns; to_frame() has all"
    values, rows, columns = values[:_MOST_ROWS, :_MOST_COLUMNS], rows[:_MOST_ROWS], columns[:_MOST_COLUMNS]
    largest = float(np.abs(np.nan_to_num(values)).max()) or 1
    lines = ["".join(map(heading, ["", *columns]))]
    for label, row in zip(rows, values, strict=True):
        lines.append(heading(label) + "".join(_cell(value, largest) for value in row))
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return (
        f'<div {PLAIN} style="overflow-x:auto;margin-bottom:1em"><b>{escaped(caption)}</b>'
        f'<table style="border-collapse:collapse;font-size:85%;table-layout:auto">{body}</table></div>'
    )


def heading(text: str) -> str:
    return f'<th style="{CELL}">{escaped(text.replace(chr(10), "↵"))}</th>'


def _cell(value: float, largest: float) -> str:
    if np.isnan(value):
        return f'<td style="{CELL}">–</td>'
    color = "214,96,77" if value > 0 else "67,147,195"
    return f'<td style="{CELL};background:rgba({color},{0.8 * abs(value) / largest:.2f})">{value:z.2f}</td>'


def escaped(text: str) -> str:
    # Some notebooks ignore the classes above, but none pairs dollars across elements.
    return html.escape(text).replace("$", "<span>$</span>")
