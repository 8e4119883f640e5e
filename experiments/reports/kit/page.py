"""Turns a `Page` into report.html and figures/."""

import base64
import io
import os
from collections.abc import Callable
from typing import NamedTuple

import jinja2
from etils import epath
from PIL import Image

import geomjax

from ....checkpoints.storage import save_bytes
from ...store.files import save_table as save_table  # The kit exports it.
from ..notebook import shaded_text
from . import style
from .blocks import Figure, Page, Section
from .looks import BESIDE, PAGE, Medium
from .outline import columns_of, figures_of, safe_names, walk
from .parallel import in_parallel
from .wording import tone


class _Picture(NamedTuple):
    files: dict[str, bytes]
    address: str
    inches: float


def write_page(page: Page, out: str | os.PathLike[str]) -> epath.Path:
    """Writes OUT/figures/ and a self-contained OUT/report.html, and returns the path of the page."""
    out = epath.Path(out)
    # A section that has nothing but the first screen's picture would be empty.
    top_sections = [one for one in page.sections if any(block is not page.picture for block in one.blocks)]
    sections = [block for block, _ in walk(top_sections) if isinstance(block, Section)]
    figures = figures_of(page)
    anchors = safe_names({id(section): section.title for section in sections})
    stems = safe_names({id(figure): figure.name for figure in figures})
    drawn = in_parallel(_picture, [(style.render, one, BESIDE if one is page.picture else PAGE) for one in figures])
    rendered = dict(zip(map(id, figures), drawn, strict=True))

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = (epath.Path(__file__).parent / "templates" / "page.html").read_text(encoding="utf-8")
    html = environment.from_string(template).render(
        page=page,
        top_sections=top_sections,
        version=geomjax.__version__,
        kind=lambda block: "Paragraph" if isinstance(block, str) else type(block).__name__,
        anchor=lambda section: anchors.get(id(section)),
        stem=lambda figure: stems[id(figure)],
        image=lambda figure: rendered[id(figure)].address,
        inches=lambda figure: rendered[id(figure)].inches,
        columns=columns_of,
        tone=tone,
        shaded=shaded_text,
    )

    for figure in figures:
        if figure.for_papers:
            for extension, content in rendered[id(figure)].files.items():
                save_bytes(content, out / "figures" / f"{stems[id(figure)]}.{extension}")
    save_bytes(html.encode(), out / "report.html")
    return out / "report.html"


def _picture(render: Callable[..., dict[str, bytes]], figure: Figure, medium: Medium) -> _Picture:
    """The page's own copy has a palette of 256 colours, which takes about a third of the space."""
    files, buffer = render(figure, medium), io.BytesIO()
    picture = Image.open(io.BytesIO(files["png"])).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png")
    address = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return _Picture(files, address, picture.width / style.DPI)
