"""Puts the report of a study or a sweep in its folder, and says on the page when it is out of date."""

import contextlib
import logging
from collections.abc import Iterator

from etils import epath

from ....checkpoints.paths import matching
from ....checkpoints.storage import save_bytes, sha256
from ...store.edited_files import OUT_OF_DATE, spare_edits
from ...store.folders import locking
from ...store.manifest import new_manifest, read_manifest
from ...store.results import PAGE, Store, open_store
from ...store.upgrade import list_report

_LOG = logging.getLogger(__name__)
_TABLES = ("geometry.csv", "quality.csv", "evaluations.csv")


@contextlib.contextmanager
def publishing(folder: epath.Path) -> Iterator[Store]:
    """Opens the store of a report. Its `results` then take the place of the earlier report in `folder`.

    It may be written while the study runs, so it has its own lock and manifest.
    """
    with locking(folder / ".report"):
        list_report(folder)
        with open_store(folder, "report", lock=False, manifest=".report.json") as store:
            store.begin(new_manifest(flags={}, inputs={}))
            yield store
            store.finish()


def mark_out_of_date(folder: epath.Path) -> None:
    """Says so at the top of the folder's page, if geomjax wrote one there."""
    html = (folder / PAGE).read_bytes() if (folder / PAGE).is_file() else b""
    if b"<footer>Written by geomjax" in html and OUT_OF_DATE not in html:
        save_bytes(html.replace(b"<main>", b"<main>" + OUT_OF_DATE, 1), folder / PAGE)
        _LOG.info(f"{folder / PAGE} is marked as out of date, until it is written again.")


@contextlib.contextmanager
def changing_tables(study: epath.Path) -> Iterator[None]:
    """Saves the user's edits to a study's tables, and marks its pages if the tables change, even by work that fails."""

    def state() -> list:
        return [_listed_tables(study), *map(sha256, matching(study, "training.csv"))]

    folders = [study, *matching(study, "evaluations/*")]
    for folder in folders:
        spare_edits(folder, _listed_tables(folder), {})
    before = state()
    try:
        yield
    finally:
        for folder in folders if state() != before else ():
            mark_out_of_date(folder)


def _listed_tables(folder: epath.Path) -> dict[str, str]:
    checksums = (read_manifest(folder) or {}).get("checksums", {})
    return {name: checksums[name] for name in _TABLES if name in checksums}
