"""Sentences with a label for each word, from files in CoNLL's style."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike
from .sentences import Sentence
from .text import read_lines

_DOCUMENT_START = "-DOCSTART-"
_NAMED_COMMENT = re.compile(r"# (id|sent_id|newdoc|newpar)\b|.* = ")
_DOCUMENT_ID = re.compile(r"#\s*doc(?:ument)?[_ ]?id\b[\s=:]*(.+)")
_SPAN_LABEL = re.compile(r"O|[BIELSU]-.+")
_NOUN_CHUNK = "B-NP"
_NUMBER = re.compile(r"[\d.-]+")
_WORD_HEADING = "words?|tokens?|form"
_LABEL_HEADINGS = (r"(\w+[_ ])?(label|tag)s?|ner|upos", "pos|entity")  # The second kind counts only without the first.


class _Row(NamedTuple):
    line: int
    fields: list[str]
    sentence: int
    document: int
    may_be_comment: bool


def read_conll(path: PathLike, *, token_column: int | None = None, label_column: int | None = None) -> list[Sentence]:
    """A word a line, in columns parted by tabs or by spaces. A blank line ends a sentence.

    Columns count from 1. By default they are those that a header names, or else the first and the last.
    """
    rows = _unquoted(list(_rows(path)))
    header = rows[0].fields if rows else []
    named_words, named_labels = _named_columns(header)
    has_header = bool(named_words and named_labels)
    if has_header:  # Files that were joined end to end repeat their header.
        rows = [row for row in rows if row.fields != header]
    if not rows:
        raise InputError(f"{path} has no words. Give a word and its label on each line.")
    width = collections.Counter(len(row.fields) for row in rows).most_common(1)[0][0]
    usual = (named_words[0], named_labels[-1]) if has_header else (1, max(width, 2))
    words = usual[0] if token_column is None else token_column
    labels = usual[1] if label_column is None else label_column
    if words == labels or min(words, labels) < 1:
        raise InputError(
            f"{path}: choose two different columns, from 1, as --token_column and --label_column, not {words} and "
            f"{labels}."
        )
    for row in rows:
        _check_row(f"{path}, line {row.line}", row.fields, width, words, labels)
    if width == 10 and words != 1:
        # CoNLL-U numbers a contraction 1-2 and an elided word 1.1, beside the words themselves.
        rows = [row for row in rows if not re.fullmatch(r"\d+[-.]\d+", row.fields[0])]
        _refuse_cut_sentences(path, rows)
    _check_words(path, rows, words, labels, is_chosen=has_header or token_column is not None)
    _refuse_doubtful_comments(path, rows, labels)
    if label_column is None and not has_header:
        _check_last_column(path, rows, words)
    elif label_column is None and len(named_labels) > 1:
        each = ", ".join(f"{column} for {header[column - 1]}" for column in named_labels)
        raise InputError(f"{path} has several columns of labels. Choose the --label_column: {each}.")
    if 1 not in (words, labels) and len({row.sentence for row in rows}) == 1:
        rows = _parted_by_first_column(rows)

    sentences = []
    for _, group in itertools.groupby(rows, key=lambda row: row.sentence):
        members = list(group)
        labelled = [(row.fields[words - 1], (row.fields[labels - 1],), "") for row in members]
        sentences.append(Sentence.from_words(labelled, path, members[0].line, members[0].document))
    if len({one.document for one in sentences}) == 1:
        return [dataclasses.replace(one, document=number) for number, one in enumerate(sentences)]
    return sentences


def _rows(path: PathLike) -> Iterator[_Row]:
    """The lines that are no comments, and open no document. A word may itself begin with #."""
    lines = [(number, line.rstrip(" \t")) for number, line in read_lines(path)]
    plain = [line for _, line in lines if line.strip() and not line.startswith("# ")]
    is_tabbed = 2 * sum("\t" in line.lstrip() for line in plain) > len(plain)

    def split(line: str) -> list[str]:
        return [field.strip() for field in (line.split("\t") if is_tabbed else re.split("[ \t]+", line.strip()))]

    widths = collections.Counter(len(split(line)) for line in plain)
    width = max(widths, key=widths.__getitem__, default=0)
    sentence, document, document_id, is_inside = 0, 0, None, False
    for number, line in lines:
        fields = split(line)
        if not line.strip() or _DOCUMENT_START in (word.strip('"') for word in line.split()):
            sentence, document, is_inside = sentence + 1, document + bool(line.strip()), False
        elif _is_comment(line, fields, is_tabbed, is_inside=is_inside, width=width):
            named = _DOCUMENT_ID.match(line)
            if re.match(r"#\s*newdoc\b", line) or (named and named[1] != document_id):
                sentence, document = sentence + 1, document + 1
            document_id = named[1] if named else document_id
        else:
            is_inside = True
            yield _Row(number, fields, sentence, document, may_be_comment=line.startswith("# "))


def _is_comment(line: str, fields: Sequence[str], is_tabbed: bool, *, is_inside: bool, width: int) -> bool:
    """A line that could be that of the word #, or of a hashtag, is no comment."""
    if not line.startswith("# "):
        return len(fields) == 1 and bool(re.match(r"#\w+\s*=|#newdoc", line))
    if is_tabbed:
        return len(fields) == 1 or (fields[0] != "#" and not is_inside)
    return bool(_NAMED_COMMENT.match(line)) or (len(fields) != width and not is_inside)


def _unquoted(rows: list[_Row]) -> list[_Row]:
    """CoNLL has no quoting, and " is a word. But some programs quote every cell."""
    if not all(re.fullmatch('".*"', field) for row in rows for field in row.fields):
        return rows
    return [row._replace(fields=[field[1:-1].replace('""', '"') for field in row.fields]) for row in rows]


def _named_columns(fields: list[str]) -> tuple[list[int], list[int]]:
    """The columns that a line names as words, and as labels, if it is a header."""
    words, labels, lesser_labels = (
        [column for column, field in enumerate(fields, 1) if re.fullmatch(pattern, field.lower())]
        for pattern in (_WORD_HEADING, *_LABEL_HEADINGS)
    )
    return words, labels or lesser_labels


def _check_row(where: str, fields: list[str], width: int, words: int, labels: int) -> None:
    if len(fields) == 1:
        raise InputError(f"{where} has one column, {fields[0][:40]!r}. Put a tab between the word and its label.")
    if len(fields) != width:
        raise InputError(f"{where} has {len(fields)} columns, but most lines have {width}. Mend it, or remove it.")
    if max(words, labels) > width:
        raise InputError(f"{where} has {width} columns, so there is no column {max(words, labels)}.")
    token, label = fields[words - 1], fields[labels - 1]
    if not token or not label:
        raise InputError(f"{where} has an empty {'label' if token else 'word'}. Fill it in, or remove the line.")


def _values(rows: Sequence[_Row]) -> dict[int, set[str]]:
    """The distinct values of each column."""
    return dict(enumerate(map(set, zip(*(row.fields for row in rows), strict=True)), 1))


def _check_words(path: PathLike, rows: Sequence[_Row], words: int, labels: int, *, is_chosen: bool) -> None:
    """Refuses a column that does not look like words. One that the user chose need only not be numbers."""
    columns = _values(rows)
    tokens = columns.get(words, set())
    if all(map(_NUMBER.fullmatch, tokens)):
        raise InputError(
            f"{path}: column {words} holds numbers, not words. Choose the --token_column and the --label_column: "
            "2 and 4 for CoNLL-U's parts of speech."
        )
    if is_chosen:
        return
    # Only a column that could hold the words itself casts doubt on this one.
    rivals = {
        column: len(values)
        for column, values in columns.items()
        if not any(all(map(kind.fullmatch, values)) for kind in (_NUMBER, _SPAN_LABEL))
        and (column == labels or not _are_ids(values))
    }
    if all(map(_SPAN_LABEL.fullmatch, tokens)):
        doubt = "looks like labels"
    elif len(columns) > 2 and _are_ids(tokens):
        doubt = "looks like ids"
    elif len(tokens) < rivals.get(labels, 0) or 2 * len(tokens) < max(rivals.values(), default=0):
        doubt = "varies less than another"
    else:
        return
    raise InputError(
        f"{path}: cannot tell which column holds the words, since column {words} ({', '.join(sorted(tokens)[:3])}) "
        f"{doubt}. Choose the --token_column and the --label_column, from 1."
    )


def _are_ids(values: set[str]) -> bool:
    return all(re.search(r"\d", value) for value in values)


def _refuse_cut_sentences(path: PathLike, rows: Sequence[_Row]) -> None:
    """CoNLL-U counts each sentence's words from 1, which shows a blank line that has strayed into one."""
    breaks = [(before, row) for before, row in itertools.pairwise(rows) if before.sentence != row.sentence]
    if 2 * sum(row.fields[0] == "1" for _, row in breaks) < len(breaks):
        return  # The first column counts something else.
    for before, row in breaks:
        if before.fields[0].isdecimal() and row.fields[0] == str(int(before.fields[0]) + 1) != "1":
            raise InputError(
                f"{path}, line {row.line} goes on with word {row.fields[0]} after a blank line, which ends a sentence. "
                "Remove the blank line."
            )


def _check_last_column(path: PathLike, rows: Sequence[_Row], words: int) -> None:
    """Refuses to take the last column for the labels, where another is as likely to hold them.

    Labels such as B-PER are likelier than parts of speech or chunks, which CoNLL-2003 puts before them.
    """
    columns = _values(rows)
    last, distinct_words = len(columns), len(columns[words])
    others = {column: values for column, values in columns.items() if column not in (words, last) and len(values) > 1}
    spans = [column for column, values in others.items() if all(map(_SPAN_LABEL.fullmatch, values))]
    if any(map(_SPAN_LABEL.fullmatch, columns[last])):
        rivals = [column for column in spans if _NOUN_CHUNK not in columns[column]]
    else:
        rivals = spans or [
            column for column, values in others.items() if 2 * len(values) <= distinct_words and not _are_ids(values)
        ]
    if rivals:
        shown = {column: ", ".join(sorted(columns[column])[:3]) for column in (*rivals, last)}
        each = " or ".join(f"{column} ({values})" for column, values in shown.items())
        raise InputError(f"{path}: cannot tell whether the labels are in column {each}. Choose the --label_column.")


def _refuse_doubtful_comments(path: PathLike, rows: Sequence[_Row], labels: int) -> None:
    """A comment may have as many fields as a word's line. Its last word must not become a label."""
    seen = {"#", *(row.fields[labels - 1] for row in rows if row.fields[0] != "#")}
    for _, group in itertools.groupby(rows, key=lambda row: row.sentence):
        first = next(group)
        label = first.fields[labels - 1]
        if first.may_be_comment and not (label in seen or label.isupper() or _SPAN_LABEL.fullmatch(label)):
            raise InputError(
                f"{path}, line {first.line} is a comment, or the word # with the label {label}, which no other word "
                "has. Remove the line, or write a comment as # name = value."
            )


def _parted_by_first_column(rows: Sequence[_Row]) -> list[_Row]:
    """Without blank lines, sentences are told apart by their id, or by a count of words that starts again."""
    firsts = [row.fields[0] for row in rows]
    runs = [value for value, _ in itertools.groupby(firsts)]
    if len(set(runs)) == len(runs) < len(firsts):
        opens = [value != before for before, value in itertools.pairwise(["", *firsts])]
    elif all(map(str.isdecimal, firsts)):
        opens = [value == firsts[0] for value in firsts]
    else:
        return list(rows)
    return [row._replace(sentence=number) for row, number in zip(rows, itertools.accumulate(opens), strict=True)]
