"""Examples to fine-tune on: labelled sentences, pairs or words, lines of text, or translations."""

import collections
import itertools
import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from geomjax.errors import InputError

from ...stats.text_rows import filled
from ..store.kinds import SENTENCES, TEXT, WORDS
from . import headings
from .columns import Columns, Wanted
from .conll import read_conll
from .corpus import CorpusFile
from .records import Record, has_records, read_records, shards
from .rows import ROWS_FOR_HEADER, is_prose, read_rows
from .sentences import Sentence, Word
from .text import ending, opening_lines

_LOG = logging.getLogger(__name__)

# A later kind of heading counts only without an earlier one.
_LABELS = (
    {"gold_label"},
    {"label", "labels"},
    {"class", "category", "sentiment", "polarity", "intent", "topic", "target", "is_duplicate", "quality"},
)
_PAIRS = (
    *((f"{name}{first}", f"{name}{second}") for name in ("sentence", "text", "question")
      for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("text", "text_pair"),
    ("#1_string", "#2_string"),
)  # fmt: skip
_IDS = {"", "id", "idx", "index"}
_WORD_LISTS = ("tokens", "words")
_MISSING = re.compile(r"nan|null|-?inf|#?n/a|#.+[!?]", re.IGNORECASE)
_ROWS_SAMPLED = 1000
_RECORD_HINT = 'Write each line as {"text": "...", "label": "..."}.'


class Example(NamedTuple):
    where: str  # File and line.
    text: str
    second: str = ""  # Of a pair; or the translation.
    label: str = ""
    words: tuple[Word, ...] = ()

    @property
    def labels(self) -> list[str]:
        return [self.label] if self.label else [word.labels[0] for word in self.words]


def kind_of(file: CorpusFile) -> str:
    """Whether a file holds labelled SENTENCES, labelled WORDS, or plain TEXT."""
    path = file.paths[0]
    if file.columns or len(file.paths) > 1:
        return SENTENCES if len(file.columns) > 1 else TEXT
    if has_records(path):
        records = itertools.islice(read_records(path, _RECORD_HINT), _ROWS_SAMPLED)
        fields = {str(key): value for _, record in records for key, value in record.items()}
        are_words = any(isinstance(fields.get(key), list) for key in _WORD_LISTS)
        return WORDS if are_words else _kind_by_names(path, list(fields))
    return WORDS if _is_conll(opening_lines(path, _ROWS_SAMPLED)) else _Labelled(path, (), Wanted.LABELLED).kind()


def read_sentences(file: CorpusFile) -> list[Example]:
    """A text or two and a label in each row. Rows that are wholly empty are left out."""
    (path, *others), examples = file.paths, []
    if others:
        raise InputError(f"{file} names two files. Give one, with a column of texts and a column of labels.")
    columns = _Labelled(path, file.columns, Wanted.LABELLED)
    for line, cells in columns:
        *texts, label = (cell.strip() for cell in cells)
        if 0 < filled(cells) < len(cells):
            raise InputError(
                f"{path}, line {line} has an empty {'text' if label else 'label'}. Fill it in, or remove it."
            )
        if _MISSING.fullmatch(label):
            raise InputError(f"{path}, line {line} has {label!r} in place of a label. Remove it, or rename that class.")
        if label:
            examples.append(Example(f"{path}, line {line}", *texts, label=_plain_label(label)))
    if not examples:
        raise InputError(f"{path} holds no examples. Give a text and its label on each line.")
    counts, first = collections.Counter(example.label for example in examples), examples[0]
    if "-" in counts and "+" not in counts and len(counts) > 2:
        raise InputError(
            f"{next(one.where for one in examples if one.label == '-')} has '-' in place of a label, as SNLI does "
            f"where its judges disagree. Remove all {counts['-']:,} such lines, or rename that class."
        )
    is_lone = counts[first.label] == 1 and 1 not in (counts - collections.Counter([first.label])).values()
    if is_lone and len(first.text.split()) < 4 and not columns.has_header():
        raise InputError(
            f"{first.where} may be a header, since no other line has the label {first.label!r}. If it is, choose the "
            f"columns by name, as {path}:{headings.plain(first.text)}+{headings.plain(first.label)}; if not, move "
            "it down."
        )
    return examples


def read_words(file: CorpusFile, token_column: int | None, label_column: int | None) -> list[Example]:
    """From CoNLL's columns, or from records that hold a list of words and a list of labels."""
    path = file.paths[0]
    if has_records(path):
        sentences = list(_listed_words(path, file.columns))
    elif file.columns:
        raise InputError(f"{file}: choose the columns of a CoNLL file with --token_column and --label_column.")
    else:
        sentences = read_conll(path, token_column=token_column, label_column=label_column)
    if not sentences:
        raise InputError(f"{path} holds no words.")
    return [Example(one.where, one.text, words=one.words) for one in sentences]


def read_lines_of(file: CorpusFile) -> list[Example]:
    """Each line as typed, blank ones included."""
    lines = [Example(f"{file}, line {n}", line) for n, text in file.texts() for line in re.split(r"\r?\n", text)]
    if not any(line.text.strip() for line in lines):
        raise InputError(f"{file} holds no text.")
    return lines


def read_translations(file: CorpusFile) -> list[Example]:
    pairs = [Example(f"{file}, line {line}", source, target) for line, source, target in file.pairs()]
    whole = [pair for pair in pairs if pair.text and pair.second]
    if not whole:
        raise InputError(f"{file} holds no sentence pairs.")
    if len(whole) < len(pairs):
        _LOG.warning(f"{len(pairs) - len(whole):,} pairs of {file} have an empty side, and are left out.")
    return whole


class _Labelled(Columns):
    """The cells of each row are one text or two, and then the label."""

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        if len(self.chosen) in (1, *range(4, len(self.chosen) + 1)):
            raise InputError(f"{self.path}:{'+'.join(self.chosen)} does not name a text and its label. {self._hint}")
        return self._of_records(read_records(self.path, _RECORD_HINT)) if has_records(self.path) else self._of_table()

    def kind(self) -> str:
        rows = [] if is_prose(self.path, self._delimiter, self._is_header) else self._sample()
        if header := self._find_header(rows[:ROWS_FOR_HEADER]):
            return _kind_by_names(self.path, header[1])
        return SENTENCES if 2 * sum(filled(cells) > 1 for _, cells in rows) > len(rows) else TEXT

    def has_header(self) -> bool:
        return has_records(self.path) or self._find_header(self._sample()[:ROWS_FOR_HEADER]) is not None

    @property
    def _hint(self) -> str:
        return f"Choose by name, or by number from 1, as {self.path}:TEXT+LABEL or {self.path}:FIRST+SECOND+LABEL."

    def _sample(self) -> list[tuple[int, list[str]]]:
        rows = read_rows(self.path, self._delimiter, unquote=self.is_quoted)
        return list(itertools.islice((row for row in rows if filled(row[1])), _ROWS_SAMPLED))

    def _is_header(self, cells: Sequence[str]) -> bool:
        are_short = all(len(cell.split()) < 3 for cell in cells)
        return super()._is_header(cells) or (are_short and len(cells) > 1 and bool(_label_columns(cells)))

    def _is_surely_header(self, cells: Sequence[str]) -> bool:
        return bool(_label_columns(cells) and headings.columns_named(cells, headings.TEXT))

    def _by_name(self, names: Sequence[str], languages: Sequence[int]) -> list[int]:
        if self.chosen:
            return self._as_chosen(names, is_header=True)
        plain, labels = list(map(headings.plain, names)), _label_columns(names)
        pairs = [list(map(plain.index, pair)) for pair in _PAIRS if set(pair) <= set(plain)]
        others = [column for column, name in enumerate(plain) if name not in _IDS and column not in labels]
        named = headings.columns_named(names, headings.TEXT)
        texts = pairs[0] if pairs else named if len(named) == 1 else others[:1] * (len(others) == 1)
        labels = labels or [column for column in others if column not in texts]
        if not texts or len(labels) != 1:
            raise InputError(f"{self.path}: cannot tell which of {', '.join(names)} to learn from. {self._hint}")
        _LOG.info(f"{self.path}: the label is {names[labels[0]]}, of {' and '.join(names[one] for one in texts)}.")
        return [*texts, *labels]

    def _by_shape(self, number: int, cells: Sequence[str]) -> list[int]:
        """Labels are the one column whose values recur and are short. A column of distinct numbers holds ids."""
        rows = [row for _, row in self._sample()]
        values = [{cell.strip() for row in rows for cell in row[n : n + 1]} - {""} for n in range(len(cells))]
        used = [n for n, one in enumerate(values) if one and not (len(one) == len(rows) and all(map(str.isdigit, one)))]
        labels = [n for n in used if 2 * len(values[n]) <= len(rows) and max(len(x.split()) for x in values[n]) < 4]
        if len(used) not in (2, 3) or len(labels) != 1:
            raise InputError(f"{self.path}, line {number}: cannot tell which column holds the labels. {self._hint}")
        texts = [n for n in used if n not in labels]
        if len(texts) == 2 and (ids := [n for n in texts if all(len(x.split()) == 1 for x in values[n])]):
            raise InputError(f"{self.path}: cannot tell whether column {ids[0] + 1} holds texts or ids. {self._hint}")
        return texts + labels

    def _of_records(self, records: Iterator[tuple[int, Record]]) -> Iterator[tuple[int, list[str]]]:
        keys, names = [], []
        for number, record in records:
            if not keys:
                keys = [list(record)[column] for column in self._by_name(list(map(str, record)), ())]
                names = _class_names(self.path, keys[-1])
            label = _label_of(record.get(keys[-1]), names, f"{self.path}, line {number}")
            yield number, [*(self._text_of(record, key, number) for key in keys[:-1]), label]


def _label_columns(names: Sequence[str]) -> list[int]:
    return next(filter(None, (headings.columns_named(names, kind) for kind in _LABELS)), [])


def _kind_by_names(path: str, names: Sequence[str]) -> str:
    others = [name.strip() for name in names if headings.plain(name) not in _IDS]
    if _label_columns(names) or len(others) < 2:
        return SENTENCES if len(others) > 1 else TEXT
    raise InputError(
        f"{path}: cannot tell whether any of {', '.join(others)} is a label. To learn labels, write {path}:TEXT+LABEL "
        f"with the names of those columns; to continue a language model, {path}:TEXT."
    )


def _is_conll(lines: Sequence[str]) -> bool:
    """Whether nearly all lines have equally many fields, and blank lines part them into sentences."""
    lines = [line for line in lines if not line.startswith("# ")]
    widths = [len(line.split()) for line in lines]
    blocks = sum(is_filled for is_filled, _ in itertools.groupby(widths, bool))
    width, alike = (collections.Counter(filter(None, widths)).most_common(1) or [(0, 0)])[0]
    return width > 1 and alike > 0.9 * sum(map(bool, widths)) and 1 < blocks < alike / 2


def _listed_words(path: str, chosen: Sequence[str]) -> Iterator[Sentence]:
    keys, names = list(chosen), None
    for number, record in read_records(path, 'Write each line as {"tokens": [...], "tags": [...]}.'):
        where = f"{path}, line {number}"
        keys = keys or sorted(
            (key for key in record if isinstance(record[key], list)), key=lambda key: key not in _WORD_LISTS
        )
        lists: list[Any] = [record.get(key) for key in keys]
        if len(keys) != 2 or not all(isinstance(one, list) for one in lists):
            raise InputError(
                f"{where}: choose a list of words and one of labels from {', '.join(record)}, as {path}:WORDS+LABELS."
            )
        names = _class_names(path, keys[1]) if names is None else names
        words, labels = lists[0], [_label_of(label, names, where) for label in lists[1]]
        if len(words) != len(labels) or not all(labels) or not all(isinstance(word, str) for word in words):
            raise InputError(f"{where} needs a label in {keys[1]} for each word in {keys[0]}. Mend it, or remove it.")
        if words:
            yield Sentence.from_words(
                [(word, (label,), "") for word, label in zip(words, labels, strict=True)], path, number, number
            )


def _label_of(value: Any, names: Sequence[str], where: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{where} has the label {value!r:.40}. Give each text one label.")
    if type(value) is int and names:
        if not 0 <= value < len(names):  # Hugging Face writes -1 where there is no label.
            raise InputError(
                f"{where} has the label {value}, which is none of the {len(names)} classes that the file names. Remove "
                "the rows without a class."
            )
        return names[value]
    return "" if value is None or value != value else str(value)


def _class_names(path: str, key: str) -> list[str]:
    """Hugging Face's Parquet files number their labels, and keep the names in their schema."""
    first = shards(path)[0]
    if ending(first) != ".parquet":
        return []
    with first.open("rb") as file:
        about = json.loads((pq.read_schema(file).metadata or {}).get(b"huggingface", b"{}"))
    feature = about.get("info", {}).get("features", {}).get(key, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return feature.get("names", [])


def _plain_label(label: str) -> str:
    """A spreadsheet or pandas may have written 1 as 1.0."""
    label = unicodedata.normalize("NFKC", label)
    is_float = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?[eE][+-]\d\d)", label)
    return str(int(float(label))) if is_float and float(label).is_integer() else label
