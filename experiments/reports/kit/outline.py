"""What every form of a page shares: the order of its blocks, the names of its files and the text of its cells."""

import math
import numbers
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from ....checkpoints.paths import slug
from . import wording
from .blocks import Block, Details, Figure, Page, Section, Table


class Column(NamedTuple):
    name: str
    cells: list[str]
    look: str  # number, word or prose


def walk(blocks: Iterable[Block], headings: tuple[str, ...] = ()) -> Iterator[tuple[Block, tuple[str, ...]]]:
    """Every block at any depth, with the headings that it stands under."""
    for block in blocks:
        yield block, headings
        if isinstance(block, Section):
            yield from walk(block.blocks, (*headings, block.title))
        elif isinstance(block, Details):
            yield from walk(block.blocks, (*headings, block.summary))


def figures_of(page: Page) -> list[Figure]:
    """Each figure once, with the first screen's first."""
    blocks = [page.picture, *(block for block, _ in walk(page.sections))]
    return list({id(block): block for block in blocks if isinstance(block, Figure)}.values())


def safe_names(names: dict[int, str]) -> dict[int, str]:
    """Distinct names that are safe in paths and addresses, whatever text they came from."""
    safe: dict[int, str] = {}
    for key, name in names.items():
        base = candidate = slug(name) or "untitled"
        copies = 1
        while candidate in safe.values():
            copies += 1
            candidate = f"{base}-{copies}"
        safe[key] = candidate
    return safe


def columns_of(table: Table) -> list[Column]:
    columns = []
    for name, values in table.rows.head(table.max_rows).items():
        cells = [_cell(value, table.digits) for value in values]
        if all(re.match(r"[−<]? ?\d|–$", cell) for cell in cells):
            look = "number"
        else:
            look = "prose" if max(map(len, cells)) > 40 else "word"
        columns.append(Column(str(name), cells, look))
    return columns


def _cell(value: object, digits: int) -> str:
    if value is None or value is pd.NA:
        return wording.MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, numbers.Integral):
        return wording.number(int(value), 0) if abs(int(value)) >= 10_000 else str(value)
    if isinstance(value, numbers.Real):
        return wording.number(float(value), digits) if not math.isinf(value) else str(value)
    return str(value)
