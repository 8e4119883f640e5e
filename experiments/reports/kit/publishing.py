"""Puts the report of a study or a sweep in its folder, and says on the page when it is out of date.

Such a report may be written while the study runs, so it does not share the study's manifest or its lock. It lists its
own files, with their checksums, and replaces no others.
"""

import contextlib
import glob
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator

from etils import epath

from ....checkpoints.paths import matching
from ....checkpoints.storage import read_json, save_bytes, save_json, sha256
from ...store.checksums import checksums_of
from ...store.edited_files import OUT_OF_DATE, spare_edits
from ...store.folders import refuse_overwriting
from ...store.manifest import read_manifest
from ...store.store import PAGE, figures_of, files_in, inside, remove_files
from .paper.folder import paper_files

_LOG = logging.getLogger(__name__)
SAVED_IN = "The numbers behind this page are saved beside it, in"
_LISTING = ".report.json"


@contextlib.contextmanager
def publishing(folder: epath.Path, tables: Iterable[str] = ()) -> Iterator[epath.Path]:
    """An empty folder to write a report in, which then takes the place of the earlier report in `folder`.

    `tables` are patterns for the tables of an earlier report that lists its files nowhere.
    """
    earlier = _listed(folder, tables)
    refuse_overwriting(folder, {PAGE} - set(earlier))  # Now, and not after the work.
    with tempfile.TemporaryDirectory() as scratch:
        yield (draft := epath.Path(scratch))
        new = checksums_of(draft, files_in(draft))
        others = [name for name in new if name not in earlier and (folder / name).exists()]
        refuse_overwriting(folder, [glob.escape(name) for name in others if sha256(folder / name) != new[name]])
        staying = spare_edits(folder, earlier, new)
        # What is now left out would pass for a part of this report. The page goes first and comes last.
        remove_files(folder, sorted(set(earlier) - set(staying), key=lambda name: name != PAGE))
        save_json(new, folder / _LISTING)
        for name in sorted(set(new) - set(staying), key=lambda name: name == PAGE):
            save_bytes((draft / name).read_bytes(), folder / name)


def mark_out_of_date(folder: epath.Path) -> None:
    """Says so at the top of the folder's page, if geomjax wrote one there."""
    html = _own_page(folder)
    if html and OUT_OF_DATE not in html:
        save_bytes(html.replace(b"<main>", b"<main>" + OUT_OF_DATE, 1), folder / PAGE)
        _LOG.info(f"{folder / PAGE} is marked as out of date, until it is written again.")


@contextlib.contextmanager
def watching_tables(study: epath.Path) -> Iterator[None]:
    """Marks a study's pages as out of date if its tables change, even where the work then fails."""

    def state() -> list:
        return [(read_manifest(study) or {}).get("checksums"), *map(sha256, matching(study, "training.csv"))]

    pages = matching(study, PAGE, f"evaluations/*/{PAGE}")
    before = state() if pages else None
    try:
        yield
    finally:
        for page in pages if pages and state() != before else ():
            mark_out_of_date(page.parent)


def _listed(folder: epath.Path, tables: Iterable[str]) -> dict[str, str | None]:
    """The earlier report's files and their checksums. Without a list, its page and its paper name them."""
    if (folder / _LISTING).exists():
        listing = read_json(folder / _LISTING)
        return {name: listing[name] for name in inside(listing)}
    names = paper_files(folder)
    if html := _own_page(folder).decode(errors="replace"):
        saved = re.search(f"<p>{SAVED_IN} (.*)</p>", html)
        names += [PAGE, *figures_of(folder / PAGE), *(re.findall(r"\w+\.csv", saved[1]) if saved else [])]
        names += [path.name for path in matching(folder, *tables)]
    return dict.fromkeys(names)


def _own_page(folder: epath.Path) -> bytes:
    html = (folder / PAGE).read_bytes() if (folder / PAGE).is_file() else b""
    return html if b"<footer>Written by geomjax" in html else b""
