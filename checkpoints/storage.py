"""Writes that leave the old content or the new, never half of one; and reading that content back. Loads no JAX."""

import contextlib
import hashlib
import json
import pathlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

import geomjax
from geomjax.errors import InputError

from .paths import PathLike, is_url, locate


class DamagedFileError(InputError):
    """A file that geomjax wrote is not as it was written. Whoever can rebuild it catches this."""

    def __init__(self, path: PathLike, cause: object, hint: str = "Restore it from a copy.") -> None:
        super().__init__(path, cause, hint)
        self.path, self.cause, self._hint = path, str(cause).strip().rstrip("."), hint

    def __str__(self) -> str:
        return f"{self.path} is damaged: {self.cause}. {self._hint}"


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only once it is whole."""
    path = locate(path)
    if is_url(path):  # A bucket shows an object only once it is uploaded, and renames slowly.
        with tempfile.NamedTemporaryFile() as local:
            yield local
            local.flush()
            epath.Path(local.name).copy(path, overwrite=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}. What was saved before is kept.") from error
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """A folder to fill, which then takes the place of an absent or empty one. For one process at a time."""
    unfinished = folder.with_name(f".{folder.name}.tmp")
    shutil.rmtree(unfinished, ignore_errors=True)  # Of a process that was killed.
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        unfinished.replace(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def save_bytes(content: bytes, path: PathLike) -> None:
    with atomic_write(path) as file:
        file.write(content)


def save_json(content: Any, path: PathLike, *, indent: int | None = 2) -> None:
    save_bytes(json.dumps(content, indent=indent, ensure_ascii=False).encode() + b"\n", path)


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    """Adds a checksum, which `read_json` checks. It is for files that nobody should edit."""
    return content | {"checksum": hashlib.sha256(json.dumps(content).encode()).hexdigest()}


def read_json(path: PathLike) -> Any:
    try:
        content = json.loads(locate(path).read_bytes())
    except ValueError as error:
        raise DamagedFileError(path, error) from error
    has_checksum = isinstance(content, dict) and "checksum" in content
    if has_checksum and content.pop("checksum") != with_checksum(content)["checksum"]:
        raise DamagedFileError(path, "it does not match its checksum")
    return content


def check_format(path: PathLike, stored: Any, known: int | str) -> None:
    """Refuses a file whose content, `stored`, lacks the known `format_version`."""
    found = stored.get("format_version") if isinstance(stored, dict) else None
    if found is None:
        raise DamagedFileError(path, "it has no format_version", "If geomjax wrote it, restore it from a copy.")
    if found != known:
        raise InputError(
            f"{path} has format_version {found}, but geomjax {geomjax.__version__} reads {known}. Upgrade geomjax."
        )


def sha256(path: PathLike) -> str:
    try:
        with locate(path).open("rb") as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 20):
                digest.update(block)
            return digest.hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
