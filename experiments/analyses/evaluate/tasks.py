"""The evaluations that the flags ask for, each ready to be scored under any intervention."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ...data.documents import Documents
from ...data.questions import Question, labels_file, name_of, read_questions
from ...inference.memory_budget import Memory
from ...options import name_and_path
from . import choice, perplexity, retrieval
from .options import EvaluateOptions
from .windows import cut_windows, window_width

TEXT, ALL_CHOICE, AUDIT = "text", "all questions", "the audit"  # No file of questions may have these names.
_COPIES_OF_WEIGHTS = 3  # Of attention: the scores, their softmax, and a masked copy.
_LEAST_ROW = 256


class Kind(NamedTuple):
    key: str  # The column that names a unit.
    metrics: dict[str, str]  # The column that each metric averages; the first is the main one.


KINDS = {
    "text": Kind("window", {"loss": "nll"}),
    "choice": Kind("line", {"accuracy": "correct", "raw_accuracy": "correct_raw", "answer_loss": "answer_nll"}),
    "retrieval": Kind("example", {"accuracy": "correct"}),
}


class Task(NamedTuple):
    kind: str
    name: str
    units: Sequence[Any]
    score: Callable[..., pd.DataFrame]  # Takes a checkpoint, and `intervention=`.


@dataclasses.dataclass(frozen=True)
class Data:
    """The files' contents, read before the model is, so that a mistake in them shows at once."""

    documents: Documents | None
    questions: dict[str, tuple[str, list[Question]]]  # By name: the file, and what it holds.
    lengths: list[int]
    files: list[str]

    @classmethod
    def read(cls, options: EvaluateOptions) -> "Data":
        lengths = list(dict.fromkeys(map(_length, options.retrieval)))
        if lengths and not options.input:
            raise InputError("--retrieval plants its facts in a text. Give one with --input.")
        documents = Documents.read(options.input, options.document_start) if options.input else None
        files, questions = [options.input] if options.input else [], {}
        for given in options.choice:
            name, path = name_and_path(given, name_of)
            if name in (*questions, TEXT, ALL_CHOICE, AUDIT) or name.startswith("retrieval-"):
                raise InputError(f"the name {name!r} is taken. Give these questions another: --choice=NAME={path}.")
            questions[name] = path, read_questions(path)
            files += [path, *map(str, filter(None, [labels_file(path)]))]
        return cls(documents, questions, lengths, files)


def make_tasks(checkpoint: Checkpoint, data: Data, options: EvaluateOptions) -> list[Task]:
    tasks: list[Task] = []
    width = _LEAST_ROW

    def add(kind: str, name: str, score: Callable[..., pd.DataFrame], units: Sequence[Any], **more: Any) -> None:
        def scorer(model: Checkpoint, **edit: Any) -> pd.DataFrame:
            return score(model, units, batch_size=options.batch_size, **more, **edit)

        tasks.append(Task(kind, name, units, scorer))

    if data.documents:
        windows = cut_windows(checkpoint, data.documents, length=options.window, limit=options.windows)
        longest = window_width(windows)
        _check_memory(checkpoint, longest, options.batch_size, "--window")
        width = max(width, longest)  # Questions then share the windows' compiled program.
        add("text", TEXT, perplexity.score_windows, windows)
    for name, (path, questions) in data.questions.items():
        tokenised = choice.tokenise_questions(
            checkpoint, questions, limit=options.questions, shots=options.shots, seed=options.seed, source=path
        )
        add("choice", name, choice.score_questions, tokenised, width=width)
    for length in data.lengths:
        sizes = {"length": length, "examples": options.examples, "facts": options.facts}
        haystacks = retrieval.plant(checkpoint, data.documents or [], **sizes, seed=options.seed)
        _check_memory(checkpoint, length, options.batch_size, "--retrieval")
        add("retrieval", f"retrieval-{length}", retrieval.score_haystacks, haystacks)
    return tasks


def _length(given: str) -> int:
    """Reads one length. As a range of `whole_numbers`, 512-2048 would ask for every length between."""
    if not given.strip().isdecimal() or int(given) < 1:
        raise InputError(f"--retrieval takes lengths in tokens, such as 512,2048, not {given!r}.")
    return int(given)


def _check_memory(checkpoint: Checkpoint, length: int, batch_size: int | None, flag: str) -> None:
    needed = _COPIES_OF_WEIGHTS * 4 * (batch_size or 1) * checkpoint.model.config.stack().heads * length**2
    hint = f"lower {flag} or --batch_size" if batch_size else f"lower {flag}"
    Memory().require(needed, f"attention over {length} tokens", [hint])
