"""Multiple-choice questions from JSON Lines, in ARC's layout, PIQA's, or a plain one."""

import json
import os
import re
from typing import Any, NamedTuple

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import locate
from .text import read_lines

_TEMPLATE = "Question: {}\nAnswer:"
_LAYOUTS = (
    'Write each line as {"question": "...", "choices": ["...", "..."], "answer": 0}, or in ARC\'s or PIQA\'s layout.'
)


class Question(NamedTuple):
    """Each choice continues the context after a space."""

    context: str
    choices: tuple[str, ...]
    answer: int  # From 0.
    line: int


def read_questions(path: str | os.PathLike[str]) -> list[Question]:
    """PIQA's answers come from each line's `label`, or else from `labels_file`."""
    records = [(number, _record(line, f"{path}, line {number}")) for number, line in read_lines(path) if line.strip()]
    if not records:
        raise InputError(f"{path} holds no questions. {_LAYOUTS}")
    if all("goal" in record and "label" not in record for _, record in records):
        labels = _read_labels(path, len(records))
        records = [(number, record | {"label": label}) for (number, record), label in zip(records, labels, strict=True)]
    questions = []
    for number, record in records:
        try:
            questions.append(_checked(*_fields(record), number))
        except KeyError as error:
            raise InputError(f"{path}, line {number}: {error} is missing. {_LAYOUTS}") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"{path}, line {number}: {error}. {_LAYOUTS}") from error
    return questions


def name_of(path: str | os.PathLike[str]) -> str:
    """valid, for data/valid.jsonl.gz."""
    return re.sub(r"(\.jsonl?)?(\.gz)?$", "", epath.Path(path).name, count=1)


def labels_file(path: str | os.PathLike[str]) -> epath.Path | None:
    """As PIQA is published, valid.jsonl has its answers in valid-labels.lst, which may be gzipped."""
    beside = [locate(path).with_name(f"{name_of(path)}-labels.lst{ending}") for ending in ("", ".gz")]
    return next((file for file in beside if file.exists()), None)


def _record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InputError(f"{where} is not JSON. {_LAYOUTS}") from error
    if not isinstance(record, dict):
        raise InputError(f"{where} is not one question. {_LAYOUTS}")
    return record


def _read_labels(path: str | os.PathLike[str], expected: int) -> list[int]:
    file = labels_file(path)
    if file is None:
        raise InputError(f"{path} has PIQA's layout, but no answers. Put {name_of(path)}-labels.lst beside it.")
    lines = [(number, line.strip()) for number, line in read_lines(file) if line.strip()]
    for number, line in lines:
        if line not in ("0", "1"):
            raise InputError(f"{file}, line {number}: {line!r} is no label. Write 0 for sol1, and 1 for sol2.")
    if len(lines) != expected:
        raise InputError(f"{path} has {expected} questions, but {file} has {len(lines)} labels. Give one for each.")
    return [int(line) for _, line in lines]


def _fields(record: dict[str, Any]) -> tuple[str, Any, Any]:
    if "goal" in record:
        return _asked(record["goal"]), [record["sol1"], record["sol2"]], record["label"]
    if "answerKey" in record or isinstance(record.get("question"), dict):
        return _arc_fields(record)
    context = _text(record["context"]) if "context" in record else ""
    if "question" in record or not context:
        context = f"{context}\n{_asked(record['question'])}".lstrip()
    return context, record["choices"], record["answer"]


def _arc_fields(record: dict[str, Any]) -> tuple[str, Any, Any]:
    question = record["question"]
    if isinstance(question, dict):
        stem, choices = question["stem"], question["choices"]
        texts, labels = [choice["text"] for choice in choices], [choice["label"] for choice in choices]
    else:  # As Hugging Face's copy has it.
        stem, texts, labels = question, record["choices"]["text"], record["choices"]["label"]
    labels, key = [str(label).strip() for label in labels], str(record["answerKey"]).strip()
    if labels.count(key) != 1:
        raise ValueError(f"the answerKey {key!r} does not name one of the choices {', '.join(labels)}")
    return _asked(stem), texts, labels.index(key)


def _checked(context: str, choices: Any, answer: Any, line: int) -> Question:
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError("the choices must be a list of two or more")
    choices = tuple(map(_text, choices))
    if isinstance(answer, str) and choices.count(answer.strip()) == 1:
        answer = choices.index(answer.strip())
    if isinstance(answer, bool) or answer not in range(len(choices)):
        raise ValueError(
            f"the answer {answer!r} is neither a number from 0 to {len(choices) - 1}, nor one choice's text"
        )
    return Question(context, choices, int(answer), line)


def _asked(question: Any) -> str:
    return _TEMPLATE.format(_text(question))


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{json.dumps(value)} stands where a text should")
    return value.strip()
