"""The columns of a corpus that hold its text, whether it is saved as TSV, CSV, JSON Lines, Parquet or markup."""

import ast
import dataclasses
import enum
import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from geomjax.errors import InputError

from ...stats.text_rows import Row, filled
from . import headings
from .markup import Markup, Unit
from .records import Record, has_records, read_records
from .rows import ROWS_FOR_HEADER, TABLES, delimiter_of, is_prose, is_quoted, read_rows
from .text import ending, opening_lines, read_lines

_LOG = logging.getLogger(__name__)

_LANGUAGE_LABEL = re.compile(r"[a-z]{2,3}([_-]\w+)*", re.IGNORECASE | re.ASCII)
_CREDIT = re.compile(r"CC[- ]BY|CC0")
_TOTAL = re.compile(r"\s*(grand )?totals?\W*", re.IGNORECASE)
_LIKE_A_HEADING = re.compile(r"[^\W\d][\w-]{0,19}( [\w-]{1,19})?")
_WHOLE_LINES = ("0",)  # As a choice of columns.
_LINES_SAMPLED = 1000


class UnknownDirectionError(InputError):
    """Two columns are named only by language. `languages` holds their names, in the file's order."""

    def __init__(self, message: str, languages: tuple[str, str]) -> None:
        super().__init__(message)
        self.languages = languages


class Wanted(enum.Enum):
    """The value is how many columns that may be."""

    TEXT = (1,)
    PAIRS = (2,)
    EITHER = (1, 2)
    LABELLED = (2, 3)  # One text or two, and a label.


@dataclasses.dataclass(frozen=True)
class Columns:
    """Iterating streams the wanted cells of each row. A malformed row is refused when it is reached."""

    path: str
    chosen: tuple[str, ...]  # By the user: names, or numbers from 1.
    wanted: Wanted

    def __iter__(self) -> Iterator[Row]:
        if self.chosen and len(self.chosen) not in self.wanted.value:
            asked = "one text is" if self.wanted is Wanted.TEXT else "a source and a target are"
            raise InputError(f"{self.path}:{'+'.join(self.chosen)} cannot be read: {asked} needed. {self._hint}")
        if has_records(self.path):
            hint = 'Write each line as {"text": "..."}, or as {"source": "...", "target": "..."}.'
            return self._of_records(read_records(self.path, hint))
        if self.chosen == _WHOLE_LINES:
            return self._whole_lines()
        if self.markup:
            return ((unit.line, list(unit.texts.values())) for unit in self.units(self.markup))
        if self.wanted is Wanted.TEXT and not self.chosen and ending(self.path) not in TABLES:
            return self._of_plain_text()
        if 1 in self.wanted.value and not self.chosen and is_prose(self.path, self._delimiter, self._is_header):
            return self._of_prose()
        return self._of_table()

    @functools.cached_property
    def markup(self) -> Markup | None:
        """None, if the file is not read as markup."""
        return None if self.chosen == _WHOLE_LINES or has_records(self.path) else Markup.of(self.path)

    def units(self, markup: Markup) -> Iterator[Unit]:
        """Streams the units with only their wanted texts. One that lacks a wanted column is left out."""
        keys = self._of_markup(markup)
        for unit in markup.units():
            if all(key in unit.texts for key in keys):
                yield unit._replace(texts={key: unit.texts[key] for key in keys})

    @property
    def has_names(self) -> bool:
        """Whether it holds records, or is a table that opens with a header."""
        if has_records(self.path):
            return True
        if ending(self.path) not in TABLES:
            return False
        first = next((line for _, line in read_lines(self.path) if line.strip()), "")
        return self._is_header([cell.strip('" ') for cell in first.split(self._delimiter)])

    @functools.cached_property
    def is_quoted(self) -> bool:
        """Whether it is a TSV whose quotes are a spreadsheet's, and so are removed."""
        return not has_records(self.path) and not self.markup and self._delimiter == "\t" and is_quoted(self.path)

    @functools.cached_property
    def _delimiter(self) -> str:
        return delimiter_of(self.path, self._is_header)

    @property
    def _hint(self) -> str:
        forms = [f"{self.path}:{'COLUMN' if count == 1 else 'SOURCE+TARGET'}" for count in self.wanted.value]
        return f"Choose by name, or by number from 1, as {' or '.join(forms)}."

    def _whole_lines(self) -> Iterator[Row]:
        return ((number, [line]) for number, line in read_lines(self.path))

    def _of_plain_text(self) -> Iterator[Row]:
        has_tab = ["\t" in line.strip() for line in opening_lines(self.path, _LINES_SAMPLED) if line.strip()]
        if 2 * sum(has_tab) > len(has_tab):
            raise InputError(
                f"{self.path} has tabs between its cells: cannot tell which column is the text. {self._hint} "
                f"To read each whole line, write {self.path}:0."
            )
        return self._whole_lines()

    def _of_markup(self, markup: Markup) -> list[str]:
        names = markup.columns()
        if self.chosen:
            return [names[column] for column in self._as_chosen(names, is_header=True)]
        if len(names) == 1 and 1 in self.wanted.value:
            return names
        if len(names) == 1:
            raise InputError(f"{self.path} has only one side of each pair. Give the other too, as SOURCE+TARGET files.")
        sources, targets = markup.sources_and_targets(names)
        if 2 in self.wanted.value and len(sources) == len(targets) == 1:
            _say_once(f"{self.path} marks {sources[0]} as its source, and is read into {targets[0]}.")
            return sources + targets
        raise InputError(f"{self.path}: cannot tell which of {', '.join(names)} {self._sought}. {self._hint}")

    def _of_prose(self) -> Iterator[Row]:
        _say_once(f"{self.path} does not part into columns, so each whole line is read.")
        header = next(cells for _, cells in self._whole_lines() if filled(cells))
        return (row for row in self._whole_lines() if row[1] != header or not self._is_header(header))

    def _of_records(self, records: Iterator[tuple[int, Record]]) -> Iterator[Row]:
        keys: list[str] = []
        for number, record in records:
            # Hugging Face's translation sets keep a text for each language under one key.
            is_nested = isinstance(record.get("translation"), dict)
            fields = record["translation"] if is_nested else record
            if not keys:
                names = list(map(str, fields))
                languages = range(len(names)) if is_nested else headings.language_columns(names)
                keys = [names[column] for column in self._by_name(names, languages)]
            yield number, [self._text_of(fields, key, number) for key in keys]

    def _text_of(self, fields: Record, key: str, number: int) -> str:
        if key not in fields:
            raise InputError(f"{self.path}, line {number} has no {key}, which line 1 has. Mend or remove it.")
        value = "" if fields[key] is None else fields[key]
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise InputError(f"{self.path}, line {number}: {key} is {value!r:.40}, which is not text. {self._hint}")
        return value

    def _of_table(self) -> Iterator[Row]:
        rows = read_rows(self.path, self._delimiter, unquote=self.is_quoted)
        opening = list(itertools.islice(rows, ROWS_FOR_HEADER))
        with_text = [row for row in opening if filled(row[1])]
        if not with_text:
            return iter(())
        header = self._find_header(with_text)
        if header is None and not self.chosen:
            self._refuse_doubtful_heading(with_text)
            if self.wanted is Wanted.TEXT and self._delimiter == "\t":
                return self._of_plain_text()
        if self.is_quoted:
            _say_once(f"{self.path}: the quotes around its cells are a spreadsheet's, and are removed.")
        rows = itertools.chain(opening, rows)
        return self._without_header(with_text[0], rows) if header is None else self._under_header(header, rows)

    def _refuse_doubtful_heading(self, opening: Sequence[Row]) -> None:
        """In a table of one column, a first row of a word or two may be the column's name."""
        number, (first, *_) = opening[0]
        is_lone_column = ending(self.path) in TABLES and all(filled(cells) == 1 for _, cells in opening)
        if is_lone_column and 1 in self.wanted.value and _LIKE_A_HEADING.fullmatch(first.strip()):
            raise InputError(
                f"{self.path}, line {number}: cannot tell whether {first!r} is a header or a text. If it is a header, "
                f"write {self.path}:{headings.plain(first)}; if not, {self.path}:1."
            )

    def _is_header(self, cells: Sequence[str]) -> bool:
        names = [name for name in self.chosen if not name.isdecimal()]
        if names and all(headings.columns_named(cells, [headings.plain(name)]) for name in names):
            return True
        return headings.is_header(cells) and (len(cells) > 1 or ending(self.path) in TABLES)

    def _is_surely_header(self, cells: Sequence[str]) -> bool:
        """Among pairs, the word text may well be a sentence."""
        may_name_text = self.wanted is not Wanted.PAIRS and ending(self.path) in TABLES
        return headings.names_a_pair(cells) or (may_name_text and not headings.TEXT.isdisjoint(cells))

    def _find_header(self, opening: Sequence[Row]) -> Row | None:
        """Only a title, which fills fewer cells, may stand above it."""
        header, widest = None, 0
        for number, cells in opening:
            if filled(cells) > widest and self._is_header(cells):
                header = number, cells
            elif header is None and self._is_surely_header(cells):
                raise InputError(
                    f"{self.path}, line {number} looks like a header, but what is above it looks like data. Remove "
                    "the lines above it, or move it to the top."
                )
            widest = max(widest, filled(cells))
        return header

    def _under_header(self, header: Row, rows: Iterator[Row]) -> Iterator[Row]:
        start, names = header[0], [name.strip() for name in _trimmed(header[1], 1)]
        _say_once(f"{self.path}: line {start} is taken as a header.")
        # Files that were joined end to end repeat their header.
        body = (row for row in rows if row[0] > start and (row[1] != header[1] or len(names) == 1))
        body = (self._as_wide_as(len(names), *row) for row in body)
        first = next(body, None)
        if first is None:
            return
        body = itertools.chain([first], body)
        if "translation" in names and first[1][column := names.index("translation")].startswith("{"):
            yield from self._of_records((number, self._nested(cells[column], number)) for number, cells in body)
            return
        columns = self._by_name(names, headings.language_columns(names))
        reversed_header = [headings.plain(names[column]) for column in reversed(columns)]
        number, cells = first
        for number, cells in body:
            texts = [cells[column] for column in columns]
            if len(texts) == 2 and list(map(headings.plain, texts)) == reversed_header:
                raise InputError(f"{self.path}, line {number} is a header in another order. Split the file there.")
            yield number, texts
        if _TOTAL.fullmatch(cells[columns[0]]) and any(cell.strip()[:1].isdecimal() for cell in cells):
            raise InputError(
                f"{self.path}, line {number} looks like a row of totals. Remove it; or if it is a text, move it up."
            )

    def _nested(self, cell: str, number: int) -> Record:
        """Hugging Face writes a translation to CSV as Python prints it."""
        try:
            texts: Any = ast.literal_eval(cell)
        except (ValueError, SyntaxError, TypeError):
            texts = None
        if not isinstance(texts, dict):
            raise InputError(f"{self.path}, line {number}: {cell!r:.40} is not a text for each language. Mend it.")
        return {"translation": texts}

    def _without_header(self, first: Row, rows: Iterator[Row]) -> Iterator[Row]:
        # Tatoeba's four columns may end in an empty target.
        could_be_four = len(first[1]) > 3 and first[1][2] and not _CREDIT.match(first[1][2])
        cells = _trimmed(first[1], 4 if could_be_four else max(self.wanted.value))
        if self.chosen:
            columns = self._as_chosen(cells, is_header=False)
        elif self.wanted is Wanted.EITHER and len(cells) <= 2 and self._delimiter == "\t":
            # Each line may have a target or not.
            yield from (self._as_wide_as(2, number, [*cells, ""]) for number, cells in rows)
            return
        else:
            columns = self._by_shape(first[0], cells)
        labels: set[str] = set()
        width, has_labels = len(cells), columns == [2, 3] and not self.chosen
        for row in rows:
            number, cells = self._as_wide_as(width, *row)
            if has_labels and any(cells) and not labels.issuperset(cells[:2]):
                self._by_shape(number, cells)
                labels.update(cells[:2])
            yield number, [cells[column] for column in columns]

    def _as_wide_as(self, width: int, number: int, cells: list[str]) -> Row:
        if len(cells) != width:
            cells = _trimmed(cells, width) if filled(cells) else [""] * width
        if len(cells) != width:
            kind = "tab-separated columns" if self._delimiter == "\t" else f"columns parted by {self._delimiter!r}"
            raise InputError(
                f"{self.path}, line {number}: {len(cells)} {kind}, where earlier lines have {width}. "
                "Mend or remove that line."
            )
        return number, cells

    def _as_chosen(self, names: Sequence[str], *, is_header: bool) -> list[int]:
        columns = []
        for name in self.chosen:
            found = headings.columns_named(names, [headings.plain(name)]) if is_header else []
            if not found and name.isdecimal() and 1 <= int(name) <= len(names):
                found = [int(name) - 1]
            if len(found) != 1 or found[0] in columns:
                has = f"its columns are {', '.join(names)}" if is_header else f"it has {len(names)}, and no header"
                raise InputError(f"{self.path}: {name} does not name one column of its own: {has}. {self._hint}")
            columns += found
        return columns

    def _by_name(self, names: Sequence[str], languages: Sequence[int]) -> list[int]:
        if self.chosen:
            return self._as_chosen(names, is_header=True)
        sources, targets, texts = (
            headings.columns_named(names, usual) for usual in (headings.SOURCE, headings.TARGET, headings.TEXT)
        )
        if 2 in self.wanted.value:
            # Tatoeba's language labels, which come first, may be headed "source" and "target" too.
            are_labelled = len(sources) == len(targets) == 2 and len(names) == 4
            if are_labelled or all(headings.last_is_meant(names, side) for side in (sources, targets)):
                return [sources[-1], targets[-1]]
            if len(languages) == 2 and not sources + targets:
                source, target = (names[column] for column in languages)
                raise UnknownDirectionError(
                    f"{self.path} does not say which language is the source. Write {self.path}:{source}+{target} to "
                    f"translate from {source} into {target}, or {self.path}:{target}+{source} for the reverse.",
                    (source, target),
                )
        if self.wanted is Wanted.EITHER:
            texts = [] if targets or "translation" in names else texts + sources
        if 1 in self.wanted.value and (len(texts) == 1 or len(names) == 1):
            return texts or [0]
        raise InputError(f"{self.path}: cannot tell which of {', '.join(names)} {self._sought}. {self._hint}")

    def _by_shape(self, number: int, cells: Sequence[str]) -> list[int]:
        where = f"{self.path}, line {number}"
        if len(cells) == 1 and 1 in self.wanted.value:
            return [0]
        if len(cells) == 1:
            raise InputError(
                f"{where}: no tab. A pair is a source, a tab and a target; give two line-aligned files as "
                "SOURCE+TARGET, and name a file of another format .csv, .jsonl or .parquet."
            )
        if 2 in self.wanted.value:
            if len(cells) == 2 and self._delimiter != "\t":
                raise InputError(
                    f"{where}: cannot tell whether {cells[0]!r:.40} and {cells[1]!r:.40} are a header or a pair. If "
                    f"they are a pair, write {self.path}:1+2; if not, name them, as {self.path}:SOURCE+TARGET."
                )
            if len(cells) == 2 or (len(cells) == 3 and _CREDIT.match(cells[2])):
                return [0, 1]  # Anki's decks of Tatoeba add a credit to each pair.
            if len(cells) == 4 and cells[0].isdecimal() and cells[2].isdecimal():
                return [1, 3]  # The sentence pairs of tatoeba.org: id, text, id, text.
            if len(cells) == 4 and all(map(_LANGUAGE_LABEL.fullmatch, cells[:2])):
                return [2, 3]  # The Tatoeba Translation Challenge: two language labels, then the texts.
        may_be_lines = 1 in self.wanted.value and self._delimiter != "\t"
        otherwise = f" If each whole line is one text, write {self.path}:0." if may_be_lines else ""
        raise InputError(f"{where}: cannot tell which of {len(cells)} columns {self._sought}. {self._hint}{otherwise}")

    @property
    def _sought(self) -> str:
        return "is the text" if self.wanted is Wanted.TEXT else "are the source and the target"


def _trimmed(cells: list[str], least: int) -> list[str]:
    """Drops the empty columns that spreadsheets leave at the end."""
    width = len(cells)
    while width > least and not cells[width - 1].strip():
        width -= 1
    return cells[:width]


@functools.cache
def _say_once(message: str) -> None:
    """A corpus is read several times over."""
    _LOG.info(message)
