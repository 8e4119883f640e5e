"""Paths as users type them, and their names for things as parts of paths."""

import fnmatch
import os
import re
import urllib.parse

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
