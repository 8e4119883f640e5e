"""The one reader of corpora: texts or pairs, from a file of any format, two aligned files or the built-in phrases."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike, is_url, locate
from ...checkpoints.storage import sha256
from .aligned import aligned
from .columns import Columns, Wanted
from .markup import Kind, Markup
from .records import shards
from .text import ending

_BUILT_IN = "cldr:"
_FORMATS = {".csv": "CSV", ".tsv": "TSV", **dict.fromkeys([".jsonl", ".ndjson", ".json"], "JSON")}


class Pair(NamedTuple):
    line: int
    source: str  # Stripped of surrounding space, and so possibly empty.
    target: str


@dataclasses.dataclass(frozen=True)
class CorpusFile:
    """A corpus as a flag names it: FILE, FILE:COLUMN, FILE:SOURCE+TARGET, FILE+FILE or cldr:LANGUAGE.

    FILE+FILE:SOURCE+TARGET chooses a column of each file.
    """

    paths: tuple[str, ...]
    columns: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: PathLike, data_dir: str | None = None) -> "CorpusFile":
        def in_data_dir(name: str) -> str:
            path = locate(name.strip())
            return str(locate(data_dir) / path if data_dir and not is_url(name) else path)

        text = os.fspath(given)
        if text.startswith(_BUILT_IN):
            return cls((text,))
        # A plus or a colon may be part of a name, so a reading counts only if its files exist.
        readings = [cls(tuple(map(in_data_dir, names))) for names in [(text,), *_splits(text)]]
        if chosen := re.fullmatch(r"(.+\.\w+):([^:]+)|(.+):([^:/\\]+)", text):
            file, columns = filter(None, chosen.groups())
            choice = tuple(name.strip() for name in columns.split("+"))
            ways = [(file,), *(_splits(file) if len(choice) == 2 else ())]
            readings += [cls(tuple(map(in_data_dir, names)), choice) for names in ways]
        for reading in readings:
            if all(epath.Path(path).exists() for path in reading.paths):
                return reading
        missing = next(path for path in readings[-1].paths if not epath.Path(path).exists())
        raise InputError(f"there is no file {missing}. Check the path{', and --data_dir' if data_dir else ''}.")

    def __str__(self) -> str:
        return "+".join(self.paths) + self._choice

    @property
    def names(self) -> list[str]:
        """Each file, with any choice of columns."""
        return [path + self._choice for path in self.paths]

    def hashes(self) -> dict[str, str]:
        """Each file's hash, by name, and then how it is read: another reading of the same bytes is another corpus."""
        if self._is_built_in:
            return {self.paths[0]: hashlib.sha256(repr(list(self.pairs())).encode()).hexdigest()}
        return {path + self._choice: _content_hash(path) + _mark(path) + self._choice for path in self.paths}

    def is_quoted(self) -> bool:
        """Whether it is a TSV whose quotes are a spreadsheet's, and so are removed."""
        return self._is_one_file and Columns(self.paths[0], self.columns, Wanted.PAIRS).is_quoted

    def pairs(self, *, need_targets: bool = True) -> Iterator[Pair]:
        """Streams the pairs. A malformed line is refused when it is reached."""
        if len(self.paths) == 2:
            return (Pair(*row) for row in aligned(self.paths, self.columns))
        if self._is_built_in:
            from . import cldr  # Only this corpus needs Babel.

            phrases = cldr.phrases(self.paths[0].removeprefix(_BUILT_IN))
            return (Pair(line, *phrase) for line, phrase in enumerate(phrases, 1))
        rows = Columns(self.paths[0], self.columns, Wanted.PAIRS if need_targets else Wanted.EITHER)
        return (Pair(line, cells[0].strip(), cells[1].strip() if len(cells) > 1 else "") for line, cells in rows)

    def texts(self) -> Iterator[tuple[int, str]]:
        """Streams each line or cell as typed, blank ones included, after the number of its line."""
        if not self._is_one_file:
            raise InputError(f"{self} names pairs, but one text is needed. Give one file, with a text a line.")
        rows = Columns(self.paths[0], self.columns, Wanted.TEXT)
        return ((line, text.removesuffix("\n")) for line, (text,) in rows)

    def lines(self) -> Iterator[str]:
        """Streams the lines of running text, in which a cell may have several lines."""
        return (line for _, text in self.texts() for line in re.split(r"\r?\n", text))

    @property
    def _choice(self) -> str:
        return f":{'+'.join(self.columns)}" if self.columns else ""

    @property
    def _is_built_in(self) -> bool:
        return self.paths[0].startswith(_BUILT_IN)

    @property
    def _is_one_file(self) -> bool:
        return len(self.paths) == 1 and not self._is_built_in


def content_of(name: PathLike) -> str:
    """What an input is known by, wherever it lies: for one whole file, its SHA-256."""
    return "+".join(CorpusFile.parse(name).hashes().values())


def formats_of(names: Iterable[PathLike]) -> list[str]:
    """The formats that these names give their files, which need not exist any more.

    The same bytes give other text under another format, so whatever knows a file by its hash must compare this too.
    """
    files = (re.sub(r"(?<=\w):[^:/\\]+$", "", os.fspath(name)) for name in names)
    return [_FORMATS.get(ending(file), "lines") for file in files]


def parse_tasks(texts: Sequence[str], data_dir: str | None) -> dict[str, list[CorpusFile]]:
    tasks: dict[str, list[CorpusFile]] = {}
    for text in texts:
        name, _, listing = (part.strip() for part in text.partition("="))
        names = [file.strip() for file in listing.split(",")]
        if not name or not all(names):
            raise InputError(f"--task={text} is not NAME=FILE[,FILE...]. For example: --task=de=de-en.tsv.")
        if name.casefold() in map(str.casefold, tasks):
            raise InputError(f"two tasks are named {name}. Join their files with a comma, or rename one.")
        tasks[name] = [CorpusFile.parse(file, data_dir) for file in names]
        if len(set(tasks[name])) < len(names):
            raise InputError(f"the task {name} lists a file twice. List each once.")
    return tasks


def _content_hash(path: str) -> str:
    first, *others = map(sha256, shards(path))
    return hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first


def _mark(path: str) -> str:
    """Marks markup, which is read without its tags: the same bytes as plain text are another input."""
    markup = Markup.of(path)
    return ":markup" if markup and markup.kind is not Kind.OTHER else ""


def _splits(text: str) -> list[tuple[str, str]]:
    return [(text[: plus.start()], text[plus.end() :]) for plus in re.finditer(r"\+", text)]
