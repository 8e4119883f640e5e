"""Multiple-choice questions, in a plain layout or in that of ARC, PIQA, HellaSwag, WinoGrande or BoolQ."""

import json
import os
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import locate
from .corpus import CorpusFile
from .records import Record, read_records
from .text import read_lines
from .writing_systems import unspaced_script

_TEMPLATE = "Question: {}\nAnswer:"
_PASSAGES = ("passage", "article", "paragraph", "story", "premise", "context")
_LAYOUTS = (
    'Write each line as {"question": "...", "choices": ["...", "..."], "answer": 0}, or in the layout of ARC, PIQA, '
    "HellaSwag, WinoGrande or BoolQ."
)
_BLANK = "_"
_LONGEST_NOTE = 3  # Words. A longer text under a key that is not read may be part of the question.
_NO_PASSAGE = ("none",)  # As a choice of keys.
# What each layout reads, by the key that marks it.
_KEYS = {
    "goal": ("goal", "sol1", "sol2"),
    "question": ("question", "choices", "answer"),
    "choices": ("choices", "answer"),
    "endings": ("activity_label", "ctx", "ctx_a", "ctx_b", "endings"),
    "option1": ("sentence", "option1", "option2"),
}
# Keys that file a question or give its answer away.
_NEVER_SHOWN = re.compile(
    r"(.*_)?(id|url|title|source|subject|category|topic|explanation|rationale|solution|answer|label)s?", re.IGNORECASE
)


class Question(NamedTuple):
    """Each choice continues the context after a space."""

    context: str
    choices: tuple[str, ...]
    answer: int  # From 0.
    line: int

    def completed(self, choice: int) -> str:
        return f"{self.context} {self.choices[choice]}"

    def unscored(self, choice: int) -> str:
        """The start of the completed text, which the model is given."""
        return self.context

    def length(self, choice: int) -> int:
        """What a choice's log-probability is divided by."""
        return len(self.choices[choice])


class YesOrNo(Question):
    def length(self, choice: int) -> int:
        return 1  # Dividing by characters would favour yes.


class Blank(Question):
    """A choice fills the blank in the context, and what follows the blank is scored (Trinh and Le, 2018)."""

    def completed(self, choice: int) -> str:
        return self.context.replace(_BLANK, self.choices[choice])

    def unscored(self, choice: int) -> str:
        return self.context.partition(_BLANK)[0] + self.choices[choice]

    def length(self, choice: int) -> int:
        return 1  # The same text is scored for each.


def read_questions(given: str | os.PathLike[str]) -> list[Question]:
    """FILE:KEY+KEY chooses the passages that are shown before each question, and FILE:none shows none.

    PIQA's answers come from each line's `label`, or else from `labels_file`.
    """
    file = CorpusFile.parse(given)
    if len(file.paths) != 1:
        raise InputError(f"{given} names two files. Give each its own --choice.")
    path = file.paths[0]
    records = dict(read_records(path, _LAYOUTS))
    if not records:
        raise InputError(f"{path} holds no questions. {_LAYOUTS}")
    if all("goal" in record and "label" not in record for record in records.values()):
        for record, label in zip(records.values(), _read_labels(path, len(records)), strict=True):
            record["label"] = label
    passages = _chosen_passages(path, records, file.columns) if file.columns else _PASSAGES
    by_letter, questions = _has_letters(path, records), []
    for number, record in records.items():
        try:
            questions.append(_question(record, number, by_letter, passages))
        except KeyError as error:
            raise InputError(f"{path}, line {number}: {error} is missing. {_LAYOUTS}") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"{path}, line {number}: {error}. {_LAYOUTS}") from error
    if not file.columns:
        _refuse_unread_texts(path, records)
        _refuse_gaps(path, records)
    return questions


def name_of(path: str | os.PathLike[str]) -> str:
    """valid, for data/valid.jsonl.gz."""
    return re.sub(r"(\.jsonl?|\.parquet)?(\.gz)?$", "", _without_choice(path).name, count=1)


def labels_file(path: str | os.PathLike[str]) -> epath.Path | None:
    """As PIQA is published, valid.jsonl has its answers in valid-labels.lst, which may be gzipped."""
    beside = [_without_choice(path).with_name(f"{name_of(path)}-labels.lst{ending}") for ending in ("", ".gz")]
    return next((file for file in beside if file.exists()), None)


def _without_choice(path: str | os.PathLike[str]) -> epath.Path:
    return locate(CorpusFile.parse(path).paths[0])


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


def _has_letters(path: str | os.PathLike[str], records: dict[int, Record]) -> bool:
    """Whether answers count the choices from A. The whole file decides, since a choice may itself read B."""
    readings = {}  # By line: the choice that the answer names as a letter, and as a text.
    for number, record in records.items():
        answer, choices = record.get("answer"), record.get("choices")
        if isinstance(answer, str) and isinstance(choices, list):
            texts = [str(choice).strip() for choice in choices]
            readings[number] = _place(answer.upper(), string.ascii_uppercase[: len(texts)]), _place(answer, texts)
    could_be_letters = all(letter is not None for letter, _ in readings.values())
    could_be_texts = all(text is not None for _, text in readings.values())
    doubtful = [number for number, (letter, text) in readings.items() if letter != text]
    if could_be_letters and could_be_texts and doubtful:
        raise InputError(
            f"{path}, line {doubtful[0]}: cannot tell whether the answer {records[doubtful[0]]['answer']!r} is a "
            "choice's letter or its text. Give the answers as numbers, from 0."
        )
    # Where neither fits all, the commoner one leads to the line that is wrong.
    letters, texts = ([reading[kind] is not None for reading in readings.values()] for kind in (0, 1))
    return sum(letters) > sum(texts)


def _place(answer: str, among: Sequence[str]) -> int | None:
    found = [place for place, one in enumerate(among) if one == answer.strip()]
    return found[0] if len(found) == 1 else None


def _question(record: Record, line: int, by_letter: bool, shown: Sequence[str]) -> Question:
    passages = [_passage(record[key]) for key in shown if _has_text(record, key)]

    def after_passages(*texts: str) -> str:
        return "\n".join([*passages, *texts])

    if "goal" in record:
        choices = _choices([record["sol1"], record["sol2"]])
        return Question(after_passages(_asked(record["goal"])), choices, _numbered(record["label"], choices), line)
    if "answerKey" in record or isinstance(record.get("question"), dict):
        stem, choices, answer = _arc_fields(record)
        return Question(after_passages(_asked(stem)), choices, answer, line)
    if "choices" in record:
        choices = _choices(record["choices"])
        asked = [_asked(record["question"])] if "question" in record or not passages else []
        return Question(after_passages(*asked), choices, _answer(record["answer"], choices, by_letter), line)
    if "endings" in record:
        context, choices = _hellaswag_fields(record)
        return Question(after_passages(context), choices, _numbered(record["label"], choices), line)
    if "option1" in record:
        choices, sentence = _choices([record["option1"], record["option2"]]), after_passages(_text(record["sentence"]))
        if sentence.count(_BLANK) != 1 or sentence.endswith(_BLANK):
            raise ValueError(f"the sentence needs one {_BLANK}, with some text after it")
        return Blank(sentence, choices, _numbered(record["answer"], choices, first=1), line)
    answer = record.get("answer", record.get("label"))
    if any(key in record for key in ("passage", *shown)) and answer in (
        False,
        True,
    ):  # Also 0 and 1, as SuperGLUE has them.
        asked = _asked(_text(record["question"]).removesuffix("?") + "?")
        return YesOrNo(after_passages(asked), ("no", "yes"), int(answer), line)
    raise KeyError("choices")


def _arc_fields(record: Record) -> tuple[str, tuple[str, ...], int]:
    question = record["question"]
    if isinstance(question, dict):
        stem, choices = question["stem"], question["choices"]
        texts, labels = [choice["text"] for choice in choices], [choice["label"] for choice in choices]
    else:  # As Hugging Face's copy has it.
        stem, texts, labels = question, record["choices"]["text"], record["choices"]["label"]
    labels, key = [str(label).strip() for label in labels], str(record["answerKey"]).strip()
    if labels.count(key) != 1 or len(labels) != len(texts):
        raise ValueError(f"the answerKey {key!r} does not name one of the choices {', '.join(labels)}")
    return stem, _choices(texts), labels.index(key)


def _hellaswag_fields(record: Record) -> tuple[str, tuple[str, ...]]:
    """Worded as lm-evaluation-harness words them, so that scores can be compared with published ones."""

    def without_markup(text: str) -> str:
        """WikiHow's part of the set marks titles and steps in square brackets."""
        return re.sub(r"\[.*?\]", "", text.replace(" [title]", ". ")).replace("  ", " ").strip()

    if "ctx_a" in record:
        context = f"{_text(record['ctx_a'])} {str(record['ctx_b'] or '').strip().capitalize()}"
    else:
        context = _text(record["ctx"])
    if "activity_label" in record:
        context = f"{_text(record['activity_label'])}: {context}"
    return without_markup(context), _choices([without_markup(one) for one in _choices(record["endings"])])


def _choices(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list) or len(given) < 2:
        raise ValueError("the choices must be a list of two or more")
    return tuple(map(_text, given))


def _answer(answer: Any, choices: Sequence[str], by_letter: bool) -> int:
    if isinstance(answer, str):
        place = _place(answer.upper(), string.ascii_uppercase) if by_letter else _place(answer, choices)
    else:
        place = None if isinstance(answer, bool) else answer
    if place is None or place not in range(len(choices)):
        raise ValueError(
            f"the answer {answer!r} is neither a number from 0 to {len(choices) - 1}, nor one choice's text, nor its "
            "letter in a file of letters"
        )
    return int(place)


def _numbered(answer: Any, choices: Sequence[str], first: int = 0) -> int:
    """Where a layout says how it counts, its numbers may be written as text."""
    number = int(answer) if isinstance(answer, str) and answer.strip().isdecimal() else answer
    if isinstance(number, bool) or number not in range(first, first + len(choices)):
        raise ValueError(
            f"the answer {answer!r} is not a number from {first} to {first + len(choices) - 1}, as happens in a test "
            "split whose answers are withheld"
        )
    return int(number) - first


def _has_text(record: Record, key: str) -> bool:
    """A number under a key such as `paragraph` is an id."""
    return record.get(key) not in (None, "", []) and not isinstance(record[key], int)


def _chosen_passages(path: str, records: dict[int, Record], chosen: Sequence[str]) -> Sequence[str]:
    if chosen == _NO_PASSAGE:
        return ()
    for key in chosen:
        if not any(_has_text(record, key) and key not in _keys_read(record) for record in records.values()):
            raise InputError(f"{path} has no passage under the key {key}. Name its key, or write {path}:none.")
    return chosen


def _keys_read(record: Record) -> set[str]:
    return {key for mark, keys in _KEYS.items() if mark in record for key in keys}


def _refuse_unread_texts(path: str, records: dict[int, Record]) -> None:
    """Without its passage a model scores near chance; with an explanation of the answer, far too well."""
    unread = {
        key
        for record in records.values()
        for key in record.keys() - _keys_read(record)
        if key not in _PASSAGES and not _NEVER_SHOWN.fullmatch(key) and any(map(_is_long, _strings(record[key])))
    }
    if unread:
        usual = _usual_passages(records)
        raise InputError(
            f"{path}: cannot tell whether the model should be shown {', '.join(sorted(unread))}. To show that before "
            f"each question, write {path}:{'+'.join([*usual, *sorted(unread)])}; if not, "
            f"{path}:{'+'.join(usual or _NO_PASSAGE)}."
        )


def _refuse_gaps(path: str, records: dict[int, Record]) -> None:
    """Some sets give only some questions a passage. In others it was lost, which would lower the score unseen."""
    for key in (*_PASSAGES, "question", "activity_label"):
        fitting = {number: record for number, record in records.items() if _could_have(record, key)}
        lacking = [number for number, record in fitting.items() if not _has_text(record, key)]
        if 0 < len(lacking) < len(fitting):
            shown = "+".join(_usual_passages(records) or _NO_PASSAGE)
            raise InputError(
                f"{path}: {key} is missing on {len(lacking)} of {len(records)} lines, first on line {lacking[0]}. Fill "
                f"it in; or to score those without it, write {path}:{shown}."
            )


def _could_have(record: Record, key: str) -> bool:
    """Layouts may be mixed, and in the plain one a context may be the whole question."""
    if key == "question":
        return "choices" in record and any(_has_text(record, passage) for passage in _PASSAGES)
    if key == "activity_label":
        return "endings" in record
    return "question" in record or "choices" not in record


def _usual_passages(records: dict[int, Record]) -> list[str]:
    return [key for key in _PASSAGES if any(_has_text(record, key) for record in records.values())]


def _strings(value: Any) -> Iterator[str]:
    """The text, or the texts of a list."""
    return (one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str))


def _is_long(text: str) -> bool:
    """In a script without spaces, a word has about two characters."""
    return len(text.split()) > _LONGEST_NOTE or sum(map(bool, map(unspaced_script, text))) > 2 * _LONGEST_NOTE


def _passage(value: Any) -> str:
    return "\n".join(map(_text, value if isinstance(value, list) else [value]))


def _asked(question: Any) -> str:
    return _TEMPLATE.format(_text(question))


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{json.dumps(value, default=str)} stands where a text should")
    return value.strip()
