"""Finds the files that a pattern names, on disk or inside an archive, and unpacks them up to a limit."""

import bz2
import contextlib
import dataclasses
import glob
import gzip
import io
import lzma
import os
import pathlib
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence

from .errors import TableError

MOST_UNPACKED_BYTES = 1 << 30
_OPEN = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVE = re.compile(r"(.*?\.(?:zip|tgz|tar(?:\.gz|\.bz2|\.xz)?))(?:/(.*))?", re.IGNORECASE)
_FIELD = r"\{(?P<column>[^\W\d][\w.-]*)(?::(?P<choices>[^{}/]+))?\}"
_WILDCARD = re.compile(rf"{_FIELD}|\*\*/|\*\*|\*|\?|\[[^/]+?\]")


@dataclasses.dataclass(frozen=True)
class Source:
    """One file of a table."""

    path: str
    fields: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)  # Where each {column} matched.
    member: bytes | None = None  # Its content, if it lies in an archive.

    @property
    def labels(self) -> dict[str, str]:
        return {column: self.path[start:end] for column, (start, end) in self.fields.items()}

    @property
    def suffix(self) -> str:
        """That of the content: .csv, of scores.csv.gz."""
        stem, suffix = posixpath.splitext(self.path.lower())
        return posixpath.splitext(stem)[1] if suffix in _OPEN else suffix

    def read(self) -> bytes:
        data = pathlib.Path(self.path).read_bytes() if self.member is None else self.member
        opener = _OPEN.get(posixpath.splitext(self.path.lower())[1])
        if opener is None:
            return data
        with opener(io.BytesIO(data)) as stream:
            _check_size(stream.seek(MOST_UNPACKED_BYTES + 1))  # This unpacks without keeping anything.
            stream.seek(0)
            return stream.read()


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Turns any fault in reading a file into one message that names it."""
    try:
        yield
    except (TableError, OSError, EOFError, lzma.LZMAError, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
        raise TableError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def find(given: str | os.PathLike[str]) -> list[Source]:
    """The file of that name or, where there is none, those that match it as a pattern. There may be none."""
    pattern = os.path.expanduser(given)
    archive = _ARCHIVE.fullmatch(pattern)
    if archive and os.path.isfile(archive[1]):
        with blaming(archive[1]):
            return _in_archive(archive[1], archive[2])
    if os.path.exists(pattern):
        return [Source(pattern)]
    paths = glob.glob(re.sub(_FIELD, "*", pattern), recursive=True)
    if not re.search(_FIELD, pattern):
        return [Source(path) for path in sorted(paths, key=_natural_order)]
    return _matching(posixpath.normpath(pattern), dict.fromkeys(map(posixpath.normpath, paths)))


def without_links(files: Sequence[Source]) -> list[Source]:
    """Leaves out a file that was found a second time, through a link to its folder such as `latest`."""
    targets: dict[tuple[str, str], Source] = {}
    for file in sorted(files, key=lambda file: sum(map(os.path.islink, pathlib.Path(file.path).parents))):
        folder, name = os.path.split(file.path)
        targets.setdefault((os.path.realpath(folder), name), file)
    distinct = {file.path for file in targets.values()}
    return [file for file in files if file.path in distinct]


def _in_archive(path: str, pattern: str | None) -> list[Source]:
    members = _members(path)
    if not members:
        raise TableError("this archive holds no file.")
    pattern = pattern or (glob.escape(min(members)) if len(members) == 1 else None)
    if pattern is None:
        example = max(members, key=lambda name: (name.count("/"), name))
        raise TableError(
            f"this is an archive of {len(members)} files, such as {example}. Add a pattern for those to read, "
            f"as in {path}/{{method}}/{{task}}.csv, where each name in braces becomes a column."
        )
    files = {f"{path}/{name}": content for name, content in members.items()}
    found = _matching(f"{glob.escape(path)}/{pattern}", files)
    if not found and len({name.partition("/")[0] for name in members}) == 1:  # A folder that holds all the rest.
        found = _matching(f"{glob.escape(path)}/*/{pattern}", files)
    return found


def _members(path: str) -> dict[str, bytes]:
    """The files of an archive, but for hidden ones. Nothing is written to disk."""
    if path.lower().endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            _check_size(sum(entry.file_size for entry in entries))
            try:
                members = {entry.filename: archive.read(entry) for entry in entries}
            except RuntimeError:
                raise TableError("this archive is encrypted, or packed in a rare way. Unpack it first.") from None
    else:
        with tarfile.open(fileobj=io.BytesIO(Source(path).read()), mode="r:") as archive:
            entries = [entry for entry in archive if entry.isfile()]
            _check_size(sum(entry.size for entry in entries))
            members = {entry.name: stream.read() for entry in entries if (stream := archive.extractfile(entry))}
    members = {posixpath.normpath(name): content for name, content in members.items()}
    return {name: content for name, content in members.items() if not re.search(r"(^|/)\.", name)}


def _check_size(size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise TableError(
            f"this unpacks to more than {MOST_UNPACKED_BYTES / 2**30:g} GiB. If it is a table of that size, unpack "
            "it first, or save it as Parquet."
        )


def _matching(pattern: str, files: Mapping[str, bytes | None]) -> list[Source]:
    # {seed} and {step} are digits wherever they can be, which settles gpt_small_3 under {model}_{seed}.
    readings = [
        [_compiled(pattern, digits=digits, greedy=greedy) for greedy in (True, False)] for digits in (True, False)
    ]
    columns = list(dict.fromkeys(field["column"] for field in re.finditer(_FIELD, pattern)))
    found = []
    for path in sorted(files, key=_natural_order):
        for pair in readings:
            greedy, lazy = (expression.fullmatch(path) for expression in pair)
            if greedy and lazy:
                fields = {column: greedy.span(f"f{place}") for place, column in enumerate(columns)}
                for place, column in enumerate(columns):
                    if (long := greedy[f"f{place}"]) != (short := lazy[f"f{place}"]):
                        raise TableError(
                            f"in {path}, {{{column}}} may be {short!r} or {long!r}. List its values in the pattern, "
                            f"as in {{{column}:{short}|other}}."
                        )
                found.append(Source(path, fields, files[path]))
                break
    return found


def _compiled(pattern: str, *, digits: bool, greedy: bool) -> re.Pattern[str]:
    """Compiles the pattern as glob reads it, with the group f0 for its first {column}, and so on."""
    mode = "" if greedy else "?"
    wildcards = {"**/": f"(?:[^/]+/)*{mode}", "**": f".*{mode}", "*": f"[^/]*{mode}", "?": "[^/]"}
    columns: list[str] = []
    parts, end = [], 0
    for match in _WILDCARD.finditer(pattern):
        parts.append(re.escape(pattern[end : match.start()]))
        column, end = match["column"], match.end()
        if column is None:
            parts.append(wildcards.get(match[0]) or _one_of(match[0][1:-1]))
        elif column in columns:
            parts.append(f"(?P=f{columns.index(column)})")
        else:
            if match["choices"]:
                choices = sorted(match["choices"].split("|"), key=len, reverse=True)
                content = "|".join(map(re.escape, choices))
            else:
                content = r"(?<!\d)\d+(?!\d)" if digits and column in ("seed", "step") else f"[^/]+{mode}"
            parts.append(f"(?P<f{len(columns)}>{content})")
            columns.append(column)
    try:
        return re.compile("".join([*parts, re.escape(pattern[end:])]))
    except re.error as error:
        raise TableError(f"{pattern} is not a pattern ({error.msg}).") from None


def _one_of(characters: str) -> str:
    escaped = re.escape(characters.removeprefix("!")).replace(r"\-", "-")
    return f"[^/{escaped}]" if characters.startswith("!") else f"[{escaped}]"


def _natural_order(path: str) -> list[str | int]:
    """version_10 comes after version_9."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", path))]
