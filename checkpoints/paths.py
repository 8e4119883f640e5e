"""Paths as users type them, and their names for things as parts of paths."""

import fnmatch
import os
import re
import urllib.parse

from etils import epath

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> epath.Path:
    """A shell leaves the ~ of --out=~/results as it is."""
    return epath.Path(path).expanduser()


def matching(folder: epath.Path, *patterns: str) -> list[epath.Path]:
    """By pattern, then by name. `folder.glob` would read brackets in the folder's own path as a pattern too."""
    found = []
    for pattern in patterns:
        paths = [folder]
        for part in pattern.split("/"):
            inside = (path for parent in paths if parent.is_dir() for path in parent.iterdir())
            paths = sorted(path for path in inside if fnmatch.fnmatchcase(path.name, part))
        found += paths
    return list(dict.fromkeys(found))


def is_url(path: object) -> bool:
    """Such as gs://bucket/folder."""
    return "://" in str(path)


def file_name(text: str) -> str:
    """Letters of any script stay as they are. `urllib.parse.unquote` gives the text back."""
    return "".join(char if char.isalnum() else urllib.parse.quote(char, safe="") for char in text)


def slug(text: str) -> str:
    """Shorter than `file_name` and safe in addresses too, but several texts may share one, and it may be empty."""
    return re.sub(r"\W+", "-", text.lower())[:60].strip("-")
