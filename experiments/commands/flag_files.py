"""Flag files: the user's own, and those that ship with geomjax."""

import os
import pathlib
from collections.abc import Collection, Iterable, Iterator

from geomjax.errors import InputError

_FOLDER = pathlib.Path(__file__).parents[1] / "flags"
_DEEPEST = 20


def with_flag_files(
    arguments: Iterable[str], depth: int = 0, single: Collection[str] = (), listed: Collection[str] = ()
) -> Iterator[str]:
    """Each `--flagfile` gives way to its lines. absl would do that, but not after a byte-order mark or in UTF-16.

    A later flag overrules an earlier one. But the `single` flags name inputs, of which one would be lost without a
    word. So they may not differ within one command line or one file, though the line may overrule a file.
    Those that are `listed` take several inputs with commas between them, and their repeats are joined so.
    """
    arguments, seen = list(arguments), {}
    places = iter(range(len(arguments)))
    for place in places:
        flag, equals, value = arguments[place].partition("=")
        name = flag.lstrip("-") if flag.startswith("-") else ""
        if not equals and place + 1 < len(arguments):
            value = arguments[place + 1]
        if name in listed:
            if not equals:
                next(places, None)
            seen[name] = f"{seen[name]},{value}" if name in seen else value
            yield f"--{name}={seen[name]}"
            continue
        if name in single and seen.setdefault(name, value) != value:
            hint = f"Give several as --{name}={seen[name]},{value}" if name == "run" else "It takes one"
            raise InputError(f"--{name} is given twice, as {seen[name]} and {value}. {hint}.")
        if name != "flagfile":
            yield arguments[place]
            continue
        if not equals:
            next(places, None)
        yield from with_flag_files(_lines(value, depth), depth + 1, single, listed)


def _lines(name: str, depth: int) -> list[str]:
    """`tatoeba` names a shipped file, unless the user has a file of that name."""
    from ..data.text import read_lines  # Not for help, which must be quick.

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
