"""Turns a `Page` into report.html and figures/."""

import os

from etils import epath

import geomjax

from ....checkpoints.storage import save_bytes
from ...store.files import save_table as save_table  # The kit exports it.
from ..notebook import shaded_text
from .blocks import Page, Section
from .looks import BESIDE, PAGE
from .outline import columns_of, figures_of, safe_names, walk
from .parallel import in_parallel
from .wording import tone


def write_page(page: Page, out: str | os.PathLike[str]) -> epath.Path:
    """Writes OUT/figures/ and a self-contained OUT/report.html, and returns the path of the page."""
    import jinja2

    from . import style  # Training imports this module, and draws nothing.

    out = epath.Path(out)
    # A section that has nothing but the first screen's picture would be empty.
    top_sections = [one for one in page.sections if any(block is not page.picture for block in one.blocks)]
    sections = [block for block, _ in walk(top_sections) if isinstance(block, Section)]
    figures = figures_of(page)
    anchors = safe_names({id(section): section.title for section in sections})
    stems = safe_names({id(figure): figure.name for figure in figures})
    drawn = in_parallel(style.for_page, [(one, BESIDE if one is page.picture else PAGE) for one in figures])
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
