"""Writes paper/. Its preview.tex shows every other file in it."""

import logging
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from .....checkpoints.storage import save_bytes
from ....store.files import csv_bytes
from ..blocks import Page, Table
from ..looks import COLUMN
from ..outline import figures_of, safe_names, walk
from ..parallel import in_parallel
from . import latex
from .methods import methods_paragraph
from .tables import table_floats

_LOG = logging.getLogger(__name__)
_PREVIEW = "paper/preview.tex"
_PREAMBLE = r"""% Written by geomjax: every table and figure of the report. Compile it in this folder.
\documentclass[twocolumn]{article}
\usepackage{booktabs,graphicx}
\begin{document}
\raggedbottom
\section*{Methods}
"""


def write_paper(page: Page, manifest: Mapping[str, Any], out: epath.Path) -> None:
    """Writes OUT/paper/. OUT is a draft, which the store then puts in place."""
    _LOG.info("Drawing the figures for a paper.")
    paragraph = latex.escaped(methods_paragraph(manifest, page.methods))
    files = {"methods.tex": latex.document_part(f"\\begin{{sloppypar}}\n{paragraph}\n\\end{{sloppypar}}").encode()}
    files |= {**dict(_figure_files(page)), **dict(_table_files(page))}
    # LaTeX holds back only so many floats at once.
    shown = [name for name in files if name.endswith(".tex")]
    inputs = [rf"\input{{{name}}}" + ("\n\\clearpage" if n % 8 == 0 else "") for n, name in enumerate(shown, 1)]
    preview = _PREAMBLE + "\n".join([*inputs, r"\end{document}", ""])

    save_bytes(preview.encode(), out / _PREVIEW)
    for name, content in files.items():
        save_bytes(content, out / "paper" / name)


def _figure_files(page: Page) -> Iterator[tuple[str, bytes]]:
    from .. import style  # Training imports this module, and draws nothing.

    above = {id(block): headings[:1] for block, headings in walk(page.sections)}
    found = [(part, above.get(id(figure), ())) for figure in figures_of(page) for part in figure.parts or [figure]]
    media = [(figure, style.medium_for_print(figure)) for figure, _ in found]
    names, pdfs = _names([figure.name for figure, _ in found]), in_parallel(style.printed, media)
    for (figure, headings), (_, medium), name, pdf in zip(found, media, names, pdfs, strict=True):
        body = [
            rf"\includegraphics[width=\linewidth,height=0.82\textheight,keepaspectratio]{{figures/{name}.pdf}}",
            latex.captioned(_caption(headings, figure.caption), f"fig:{name}"),
        ]
        yield f"figures/{name}.pdf", pdf
        yield f"figures/{name}.csv", csv_bytes(figure.table())
        yield (
            f"figures/{name}.tex",
            latex.document_part(latex.floating("figure", body, is_wide=medium != COLUMN)).encode(),
        )


def _table_files(page: Page) -> Iterator[tuple[str, bytes]]:
    found = [(block, above) for block, above in walk(page.sections) if isinstance(block, Table) and block.rows.size]
    names = _names([" ".join(dict.fromkeys([headings[0], headings[-1]])) for _, headings in found])
    for (table, headings), name in zip(found, names, strict=True):
        floats = table_floats(table, _caption(headings, table.caption), f"tab:{name}")
        yield f"tables/{name}.tex", latex.document_part(floats).encode()


def _caption(headings: Sequence[str], caption: str) -> str:
    """On the page, the headings say what a table or figure is about."""
    unsaid = [heading for heading in headings if not caption.startswith(heading)]
    return " ".join([*(heading if heading.endswith((".", "?")) else f"{heading}." for heading in unsaid), caption])


def _names(texts: Sequence[str]) -> list[str]:
    """In ASCII, which every LaTeX reads in a path and in a label."""
    plain = (unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode() for text in texts)
    return list(safe_names(dict(enumerate(plain))).values())
