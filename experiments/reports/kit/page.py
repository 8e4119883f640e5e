"""Turns a `Page` into report.html and figures/."""

import base64
import io
import math
import numbers
import os
import re
from collections.abc import Iterable, Iterator

import jinja2
import pandas as pd
from etils import epath
from PIL import Image

import geomjax

from ....checkpoints.paths import slug
from ....checkpoints.storage import save_bytes
from . import style, wording
from .blocks import Block, Details, Figure, Page, Section, Table


def write_page(page: Page, out: str | os.PathLike[str]) -> epath.Path:
    """Writes OUT/figures/ and a self-contained OUT/report.html, and returns the path of the page."""
    out = epath.Path(out)
    blocks = list(_walk(page.sections))
    sections = [block for block in blocks if isinstance(block, Section)]
    figures = [block for block in blocks if isinstance(block, Figure)]
    anchors = _safe_names({id(section): section.title for section in sections})
    stems = _safe_names({id(figure): figure.name for figure in figures})
    rendered = {id(figure): style.render(figure) for figure in figures}

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = (epath.Path(__file__).parent / "templates" / "page.html").read_text(encoding="utf-8")
    html = environment.from_string(template).render(
        page=page,
        version=geomjax.__version__,
        kind=lambda block: "Paragraph" if isinstance(block, str) else type(block).__name__,
        anchor=lambda section: anchors.get(id(section)),
        stem=lambda figure: stems[id(figure)],
        image=lambda figure: _data_address(rendered[id(figure)]["png"]),
        columns=_columns,
    )

    for figure in figures:
        if figure.for_papers:
            for extension, content in rendered[id(figure)].items():
                save_bytes(content, out / "figures" / f"{stems[id(figure)]}.{extension}")
    save_bytes(html.encode(), out / "report.html")
    return out / "report.html"


def _walk(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        if isinstance(block, Section | Details):
            yield from _walk(block.blocks)


def _safe_names(names: dict[int, str]) -> dict[int, str]:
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


def _data_address(png: bytes) -> str:
    """The picture with a palette of 256 colours, which takes about a third of the space."""
    buffer = io.BytesIO()
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _columns(table: Table) -> list[dict[str, object]]:
    columns = []
    for name, values in table.rows.head(table.max_rows).items():
        cells = [_cell(value, table.digits) for value in values]
        if all(re.match(r"[−<]? ?\d|–$", cell) for cell in cells):
            look = "number"
        else:
            look = "prose" if max(map(len, cells)) > 40 else "word"
        columns.append({"name": name, "cells": cells, "look": look})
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
