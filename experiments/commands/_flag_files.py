"""Flag files: the user's own, and those that ship with geomjax."""

import os
import pathlib
from collections.abc import Iterable, Iterator

from geomjax.errors import InputError

_FOLDER = pathlib.Path(__file__).parent / "flags"
_DEEPEST = 20


def with_flag_files(arguments: Iterable[str], depth: int = 0) -> Iterator[str]:
    """Each `--flagfile` gives way to its lines. absl would do that, but not after a byte-order mark or in UTF-16."""
    arguments = iter(arguments)
    for argument in arguments:
        flag, equals, name = argument.partition("=")
        if flag in ("--flagfile", "-flagfile"):
            yield from with_flag_files(_lines(name if equals else next(arguments, ""), depth), depth + 1)
        else:
            yield argument


def _lines(name: str, depth: int) -> list[str]:
    """`tatoeba` names a shipped file, unless the user has a file of that name."""
    from .text import read_lines  # Not for help, which must be quick.

    if not name:
        raise InputError("--flagfile names no file. Write it as --flagfile=FILE.")
    if depth > _DEEPEST:
        raise InputError(f"the flag file {name} includes itself. Remove that --flagfile line.")
    shipped = _FOLDER / f"{name}.flags"
    lines = (
        line.strip() for _, line in read_lines(shipped if shipped.is_file() and not os.path.isfile(name) else name)
    )
    return [line for line in lines if line and not line.startswith(("#", "//"))]


def shipped_flags(name: str) -> list[str]:
    return _lines(str(_FOLDER / f"{name}.flags"), 0)
