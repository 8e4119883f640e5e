"""Before a file that geomjax wrote is replaced or removed, any edit of the user's is copied to the folder edited/."""

import hashlib
import itertools
import logging
from collections.abc import Mapping

from etils import epath

from ...checkpoints.storage import save_bytes, sha256

_LOG = logging.getLogger(__name__)

# The one change that geomjax itself makes to a page that it has written.
OUT_OF_DATE = (
    b'<p class="note" role="alert"><strong>Out of date.</strong> The study has changed since this page, and the files '
    b"that belong to it, were written. Repeat the command that wrote it, such as geomjax report --study.</p>"
)
_EDITABLE = (".tex", ".csv", ".html", ".pdf", ".png")


def spare_edits(folder: epath.Path, earlier: Mapping[str, str | None], new: Mapping[str, str]) -> list[str]:
    """Copies aside the earlier files that have changed, and returns those that may instead stay as they are.

    Both mappings give checksums by name: None where none was recorded. A file for a paper stays if it would be written
    as it was before, since the edit is then still up to date.
    """
    staying, copies = [], []
    for name, recorded in earlier.items():
        path = folder / name
        if not path.is_file() or (recorded is None and not name.endswith(_EDITABLE)):
            continue
        if _checksum(path) in (recorded, new.get(name)):
            continue
        if name.startswith("paper/") and recorded is not None and recorded == new.get(name):
            staying.append(name)
        elif copy := _copy_aside(folder, name):
            copies.append(copy)
            if recorded is not None:
                _LOG.warning(f"{path} has changed since geomjax wrote it. Your version is kept as {copy}.")
    if copies and None in earlier.values():
        _LOG.info(f"Earlier files that had no checksum may hold edits, and so are kept in {folder / 'edited'}.")
    return staying


def _checksum(path: epath.Path) -> str:
    if path.suffix == ".html":
        return hashlib.sha256(path.read_bytes().replace(OUT_OF_DATE, b"")).hexdigest()
    return sha256(path)


def _copy_aside(folder: epath.Path, name: str) -> epath.Path | None:
    """Saves a copy beside any earlier ones, and returns its path. None if one of those is the same."""
    content, first = (folder / name).read_bytes(), folder / "edited" / name
    for number in itertools.count(1):
        copy = first if number == 1 else first.with_name(f"{first.stem}-{number}{first.suffix}")
        if not copy.exists():
            save_bytes(content, copy)
            return copy
        if copy.read_bytes() == content:
            break
    return None
