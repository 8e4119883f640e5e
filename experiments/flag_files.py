"""The flag files that ship with geomjax."""

import os
import pathlib

_FOLDER = pathlib.Path(__file__).parent / "flags"


def shipped_flag_file(name: str) -> pathlib.Path:
    return _FOLDER / f"{name}.flags"


def resolve_flag_file(argument: str) -> str:
    """Lets `--flagfile=tatoeba` name a shipped file, unless the user has a file of that name."""
    flag, _, name = argument.partition("=")
    if flag == "--flagfile" and not os.path.isfile(name) and shipped_flag_file(name).is_file():
        return f"{flag}={shipped_flag_file(name)}"
    return argument
