"""Paths as users type them, and their names for things as parts of paths."""

import fnmatch
import os
import re
import urllib.parse
from collections.abc import Iterable

from etils import epath

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> epath.Path:
    """A local path or a bucket's. It expands the ~ of --out=~/results, which a shell leaves as it is."""
    return epath.Path(path).expanduser()


def matching(folder: epath.Path, *patterns: str) -> list[epath.Path]:
    """The matching paths, by pattern and then by name. `glob` would also read brackets in `folder` as a pattern."""
    found = []
    for pattern in patterns:
        paths = [folder]
        for part in pattern.split("/"):
            inside = (path for parent in paths if parent.is_dir() for path in parent.iterdir())
            paths = sorted(path for path in inside if fnmatch.fnmatchcase(path.name, part))
        found += paths
    return list(dict.fromkeys(found))


def is_url(path: object) -> bool:
    """Whether it is an address, such as gs://bucket/folder."""
    return "://" in str(path)


def file_name(text: str) -> str:
    """A text as one part of a path. Letters of any script stay, and `urllib.parse.unquote` gives the text back."""
    return "".join(char if char.isalnum() else urllib.parse.quote(char, safe="") for char in text)


def slug(text: str) -> str:
    """A short name that is safe in paths and addresses. Several texts may share one, and it may be empty."""
    return re.sub(r"\W+", "-", text.lower())[:60].strip("-")


def inside(names: Iterable[str]) -> list[str]:
    """The names that stay within their folder. A manifest may come from anywhere, and must have no others removed."""
    return [name for name in names if not name.startswith("/") and ".." not in name.split("/")]


def files_in(folder: epath.Path) -> list[str]:
    """Lists its files at any depth, without the hidden ones that an interrupted write leaves."""
    found = []
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if not path.name.startswith("."):
            found += [f"{path.name}/{name}" for name in files_in(path)] if path.is_dir() else [path.name]
    return found
