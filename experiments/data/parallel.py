"""Parallel text as people have it: TSV of two or four columns, line-aligned files, or the built-in phrases."""

import dataclasses
import hashlib
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import is_url, locate
from ...checkpoints.storage import sha256
from . import cldr
from .text import read_lines

_LOG = logging.getLogger(__name__)

_BUILT_IN = "cldr:"
_LANGUAGE_LABEL = re.compile(r"[a-z]{2,3}([_-]\w+)*", re.IGNORECASE | re.ASCII)
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_ROWS_SAMPLED = 10_000
_SOURCE_HEADINGS = {"source", "src", "source_text", "source_sentence", "sourcestring", "input"}
_TARGET_HEADINGS = {
    "target",
    "tgt",
    "trg",
    "target_text",
    "target_sentence",
    "targetstring",
    "reference",
    "output",
}


class Pair(NamedTuple):
    line: int
    source: str  # Stripped of surrounding space, and so possibly empty.
    target: str


@dataclasses.dataclass(frozen=True)
class CorpusFile:
    """One FILE of `--task` or `--test`."""

    paths: tuple[str, ...]  # One TSV, two aligned files, or one `cldr:LANGUAGE`.

    @classmethod
    def parse(cls, text: str, data_dir: str | None = None) -> "CorpusFile":
        def in_data_dir(name: str) -> str:
            path = locate(name.strip())
            return str(locate(data_dir) / path if data_dir and not is_url(name) else path)

        if text.startswith(_BUILT_IN):
            return cls((text,))
        # A plus may be part of a name, so a split counts only if it names two files.
        splits = [(text[: plus.start()], text[plus.end() :]) for plus in re.finditer(r"\+", text)]
        readings = [tuple(map(in_data_dir, names)) for names in [(text,), *splits]]
        found = [paths for paths in readings if all(epath.Path(path).exists() for path in paths)]
        if not found:
            missing = next(path for path in readings[-1] if not epath.Path(path).exists())
            raise InputError(f"there is no file {missing}. Check the path, and --data_dir.")
        return cls(found[0])

    def __str__(self) -> str:
        return "+".join(self.paths)

    def hashes(self) -> dict[str, str]:
        if self.paths[0].startswith(_BUILT_IN):
            return {self.paths[0]: hashlib.sha256(repr(list(self.pairs())).encode()).hexdigest()}
        return {path: sha256(path) for path in self.paths}

    def is_quoted(self) -> bool:
        """Whether it is a TSV whose quotes are a spreadsheet's, and so are removed."""
        return len(self.paths) == 1 and not self.paths[0].startswith(_BUILT_IN) and _is_quoted(self.paths[0])

    def pairs(self) -> Iterator[Pair]:
        """Streams the pairs. A malformed line is refused when it is reached."""
        if len(self.paths) == 2:
            return _aligned(*self.paths)
        if self.paths[0].startswith(_BUILT_IN):
            phrases = cldr.phrases(self.paths[0].removeprefix(_BUILT_IN))
            return (Pair(line, *phrase) for line, phrase in enumerate(phrases, 1))
        return _tabular(self.paths[0])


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


def _aligned(source_path: str, target_path: str) -> Iterator[Pair]:
    counts = [0, 0]  # Up to each file's last line of text: blank lines after that misalign nothing.
    lengths = [0, 0]
    for lines in itertools.zip_longest(read_lines(source_path), read_lines(target_path)):
        for side, line in enumerate(lines):
            if line is not None:
                lengths[side] = line[0]
                counts[side] = line[0] if line[1].strip() else counts[side]
        if None not in lines:
            yield Pair(lines[0][0], lines[0][1].strip(), lines[1][1].strip())
    if lengths[0] != lengths[1] and counts[0] != counts[1]:
        raise InputError(
            f"{source_path} has {lengths[0]} lines but {target_path} has {lengths[1]}, so they are misaligned at "
            f"or before line {min(lengths) + 1}. Aligned files need a line each for every pair."
        )


def _tabular(path: str) -> Iterator[Pair]:
    columns, source, target = 0, 0, 1
    checked_labels: set[str] = set()
    if is_quoted := _is_quoted(path):
        _LOG.info(f"{path}: the quotes around its cells are taken as a spreadsheet's, and removed.")
    for number, cells in _rows(path):
        fields = list(map(_unquoted, cells)) if is_quoted else cells
        while len(fields) > max(columns, 2) and not fields[-1] and (columns or len(fields) != 4 or not fields[2]):
            fields.pop()  # Spreadsheets leave empty columns at the end.
        if not columns:
            columns = len(fields)
            if heading := _heading(fields):
                _LOG.info(f"{path}: line {number} is taken as a header.")
                source, target = heading
                continue
            source, target = _text_columns(fields, f"{path}, line {number}")
        if len(fields) != columns:
            raise InputError(
                f"{path}, line {number}: {len(fields)} tab-separated columns, where earlier lines have {columns}. "
                "Mend or remove that line."
            )
        if (columns, source) == (4, 2) and not checked_labels.issuperset(fields[:2]):
            _text_columns(fields, f"{path}, line {number}")
            checked_labels.update(fields[:2])
        yield Pair(number, fields[source], fields[target])


def _rows(path: str) -> Iterator[tuple[int, list[str]]]:
    lines = ((number, line) for number, line in read_lines(path) if line.strip())
    return ((number, [field.strip() for field in line.split("\t")]) for number, line in lines)


def _is_quoted(path: str) -> bool:
    """Quotes are text, unless all keep CSV's rules and one is doubled, or they mark every cell or those with commas."""
    cells = [field for _, fields in itertools.islice(_rows(path), _ROWS_SAMPLED) for field in fields if field]
    quoted = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED.fullmatch, quoted)):
        return False
    is_systematic = len(quoted) > 2 and quoted in (cells, [cell for cell in cells if "," in cell])
    return is_systematic or any('""' in cell[1:-1] for cell in quoted)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell


def _heading(fields: Sequence[str]) -> tuple[int, int] | None:
    names = [field.casefold().replace(" ", "_") for field in fields]
    # The last of each, since Tatoeba's language labels may be headed "source" and "target" too.
    source = [index for index, name in enumerate(names) if name in _SOURCE_HEADINGS]
    target = [index for index, name in enumerate(names) if name in _TARGET_HEADINGS]
    return (source[-1], target[-1]) if source and target else None


def _text_columns(fields: Sequence[str], where: str) -> tuple[int, int]:
    if len(fields) == 2:
        return 0, 1
    if len(fields) == 4 and fields[0].isdecimal() and fields[2].isdecimal():
        return 1, 3  # The sentence pairs of tatoeba.org: id, text, id, text.
    if len(fields) == 4 and all(map(_LANGUAGE_LABEL.fullmatch, fields[:2])):
        return 2, 3  # The Tatoeba Translation Challenge: two language labels, then the texts.
    if len(fields) == 1:
        raise InputError(
            f"{where}: no tab. A pair is a source, a tab and a target; give two line-aligned files as SOURCE+TARGET."
        )
    raise InputError(
        f"{where}: cannot tell which of {len(fields)} columns are the source and the target. Keep only those "
        "two, or add a header that names them source and target."
    )
