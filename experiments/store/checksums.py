"""Tells whether a folder's files are still those that geomjax wrote."""

from collections.abc import Iterable, Mapping

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike, locate
from ...checkpoints.storage import DamagedFileError, sha256
from .manifest import read_manifest, update_manifest

_VOUCHED = "edited"  # What a user writes in the place of a checksum, to have an edited table read.


def checksums_of(folder: PathLike, names: Iterable[str]) -> dict[str, str]:
    return {name: sha256(locate(folder) / name) for name in names}


def changed_files(folder: PathLike, checksums: Mapping[str, str]) -> list[str]:
    """Lists the files that are missing, or hold something else."""
    paths = {name: locate(folder) / name for name in checksums}
    return [name for name, path in paths.items() if not path.exists() or sha256(path) != checksums[name]]


def record_files(folder: epath.Path, checksums: Mapping[str, str | None]) -> None:
    """Lists files in the manifest of a study, which writes them in place."""
    update_manifest(folder, checksums=(read_manifest(folder) or {}).get("checksums", {}) | checksums)


def record_checksums(folder: epath.Path, *names: str) -> None:
    record_files(folder, checksums_of(folder, names))


def list_files(folder: epath.Path, paths: Iterable[epath.Path]) -> None:
    """Lists files without a checksum, and forgets any such that are gone."""
    listed = (read_manifest(folder) or {}).get("checksums", {})
    names = dict.fromkeys(str(path.relative_to(folder)) for path in paths)
    staying = {name: one for name, one in listed.items() if one or name in names or (folder / name).exists()}
    update_manifest(folder, checksums=staying | names)


def is_own_table(path: PathLike) -> bool:
    """Whether geomjax wrote it. A report also takes tables that a user has laid out as a study's."""
    path = locate(path)
    return path.suffix == ".csv" and path.exists() and "versions" in (read_manifest(path.parent) or {})


def check_table(path: PathLike) -> None:
    """Refuses a table of ours that is cut short, or has changed without the user's word that it is an edit."""
    if not is_own_table(path := locate(path)):
        return
    hint = "Restore it from a copy; or remove it, and repeat the command that wrote it."
    with path.open("rb") as file:
        file.seek(max(path.stat().length - 1, 0))
        if file.read() != b"\n":
            raise DamagedFileError(path, "its last line has no end, so it may be cut short", hint)
    recorded = (read_manifest(path.parent) or {}).get("checksums", {}).get(path.name)
    if recorded not in (None, _VOUCHED) and recorded != sha256(path):
        raise InputError(
            f"{path} has changed since geomjax wrote it. If you edited it, set its entry under checksums in "
            f'manifest.json to "{_VOUCHED}". If a study is writing it now, try again. Otherwise it is damaged. {hint}'
        )
