"""Sentences with a label for each word, from files in CoNLL's style."""

import collections
import dataclasses
import re

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike
from .sentences import Sentence
from .text import read_lines


def read_conll(path: PathLike, *, token_column: int | None = None, label_column: int | None = None) -> list[Sentence]:
    """A word a line, in columns parted by tabs or by spaces. A blank line ends a sentence.

    Columns count from 1. By default they are those that a header names, or else the first and the last.
    """
    rows = _rows(path)
    filled = [row for row in rows if row[1] and row[1][0] != "-DOCSTART-"]
    if not filled:
        raise InputError(f"{path} has no words. Give a word and its label on each line.")
    width = collections.Counter(len(fields) for _, fields in filled).most_common(1)[0][0]
    usual = _named_columns(filled[0][1])
    if usual:
        rows.remove(filled[0])
    usual = usual or (1, max(width, 2))
    token_column = usual[0] if token_column is None else token_column
    label_column = usual[1] if label_column is None else label_column
    if token_column == label_column or min(token_column, label_column) < 1:
        raise InputError(f"{path}: choose two different columns, from 1, not {token_column} and {label_column}.")

    sentences, words, first_line, document = [], [], 0, 0
    for number, fields in [*rows, (0, [])]:
        if fields and fields[0] != "-DOCSTART-":
            word = _word(f"{path}, line {number}", fields, width, token_column, label_column)
            # CoNLL-U numbers a contraction 1-2 and an elided word 1.1, beside the words themselves.
            if width != 10 or token_column == 1 or not re.fullmatch(r"\d+[-.]\d+", fields[0]):
                first_line = first_line if words else number
                words.append(word)
            continue
        if words:
            sentences.append(Sentence.from_words(words, path, first_line, document))
        words, document = [], document + bool(fields)
    if not sentences:
        raise InputError(f"{path} has no words. Give a word and its label on each line.")
    if all(one.text.replace(" ", "").replace("-", "").replace(".", "").isdecimal() for one in sentences):
        raise InputError(
            f"{path}: column {token_column} holds numbers, not words. Choose the token_column and the label_column: "
            "2 and 4 for CoNLL-U's parts of speech."
        )
    if len({one.document for one in sentences}) == 1:
        return [dataclasses.replace(one, document=number) for number, one in enumerate(sentences)]
    return sentences


def _rows(path: PathLike) -> list[tuple[int, list[str]]]:
    """The fields of each line that is no comment. A word may itself begin with #."""
    lines = [(number, line.rstrip(" \t")) for number, line in read_lines(path)]
    filled = [line for _, line in lines if line.strip() and not line.startswith("# ")]
    tabbed = 2 * sum("\t" in line.lstrip() for line in filled) > len(filled)
    rows = []
    for number, line in lines:
        if line.startswith("# ") and "\t" not in line and (tabbed or " = " in line):
            continue
        fields = line.split("\t") if tabbed and not line.startswith("-DOCSTART- ") else re.split("[ \t]+", line.strip())
        rows.append((number, [field.strip() for field in fields] if line.strip() else []))
    # CoNLL has no quoting, and " is a word. But some programs quote every cell.
    if all(re.fullmatch('".*"', field) for _, fields in rows for field in fields):
        return [(number, [field[1:-1].replace('""', '"') for field in fields]) for number, fields in rows]
    return rows


def _word(
    where: str, fields: list[str], width: int, token_column: int, label_column: int
) -> tuple[str, tuple[str, ...], str]:
    if len(fields) == 1:
        raise InputError(f"{where} has one column, {fields[0][:40]!r}. Put a tab between the word and its label.")
    if len(fields) != width:
        raise InputError(f"{where} has {len(fields)} columns, but most lines have {width}. Mend it, or remove it.")
    if max(token_column, label_column) > width:
        raise InputError(f"{where} has {width} columns, so there is no column {max(token_column, label_column)}.")
    token, label = fields[token_column - 1], fields[label_column - 1]
    if not token or not label:
        raise InputError(f"{where} has an empty {'label' if token else 'word'}. Fill it in, or remove the line.")
    return token, (label,), ""


def _named_columns(fields: list[str]) -> tuple[int, int] | None:
    """Where a line is a header: its first column of words, and its last of labels."""
    words, labels = (
        [column for column, field in enumerate(fields, 1) if re.fullmatch(pattern, field.lower())]
        for pattern in ("words?|tokens?|form", r"(\w+[_ ])?(label|tag)s?|ner|upos")
    )
    return (words[0], labels[-1]) if words and labels else None
