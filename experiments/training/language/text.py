"""From files of plain text to held-out lines, a vocabulary and one stream of tokens, through the cache."""

import collections
import dataclasses
import functools
import hashlib
import importlib.metadata
import itertools
import json
import pathlib
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from geomjax.errors import InputError

from ....checkpoints.paths import locate
from ....checkpoints.running_text import MASK, RunningText
from ....checkpoints.storage import save_bytes
from ....checkpoints.study import StudyCheckpoints
from ....checkpoints.vocabulary import END_ID, Vocabulary
from ...data.corpus import CorpusFile, content_of, formats_of
from ...data.holding_out import as_read, held_out
from ...store.cache import cached
from ...store.kinds import MAIN_SET
from ..sampling import vocabulary_sample
from . import invented_facts
from .settings import FACTS, LanguageModelOptions

_CACHE_VERSION = 6  # Raise it with any change to what is read, dropped or stored.
_LINES_AT_A_TIME = 20_000
_LONGEST_SAMPLE = 1000  # Characters. SentencePiece passes over sentences of more than 4,192 bytes.


@dataclasses.dataclass(frozen=True)
class TextFiles:
    training: list[str]
    test: str | None
    hashes: dict[str, str]
    evaluations: dict[str, str]

    @classmethod
    def find(cls, settings: LanguageModelOptions) -> "TextFiles":
        training = [_facts_file() if name == FACTS else str(locate(name)) for name in settings.input]
        test = str(locate(settings.test)) if settings.test else None
        further = {name: str(locate(file)) for name, file in settings.evaluation_files.items()}
        if len(set(training)) < len(training):
            raise InputError("--input names a file twice. Name each once.")
        paths = filter(None, [*training, test, *further.values()])
        return cls(training, test, {path: content_of(path) for path in paths}, further)

    def contents(self) -> dict[str, list]:
        return {
            "input": [self.hashes[path] for path in self.training],
            "test": [self.hashes[self.test]] if self.test else [],
            "evaluate": [[name, self.hashes[path]] for name, path in self.evaluations.items()],
        }


def _facts_file() -> str:
    text = invented_facts.text().encode()
    folder = cached("facts", hashlib.sha256(text).hexdigest(), lambda new: save_bytes(text, new / "facts.txt"))
    return str(folder / "facts.txt")


@dataclasses.dataclass(frozen=True)
class Text:
    sets: dict[str, list[str]]  # The lines of each evaluation set.
    tokenizer: RunningText
    ids: Int[np.ndarray, " tokens"]  # The training lines in their order, as `tokenizer` encodes running text.
    counts: dict[str, int]  # Lines and tokens kept, and lines dropped.


def prepare(files: TextFiles, settings: LanguageModelOptions, stored: StudyCheckpoints) -> Text:
    """A study that has begun keeps its own vocabulary, whatever SentencePiece would find today."""
    key = [_CACHE_VERSION, files.contents(), formats_of(files.hashes), settings.holdout_one_in, settings.max_test_lines]
    sets = json.loads((cached("test-lines", key, functools.partial(_split, files, settings)) / "test").read_bytes())
    test = [line for lines in sets.values() for line in lines]  # None of them is trained on.
    if stored.model_file.exists():
        vocabulary = stored.vocabulary(None)
    else:
        sized = [key, settings.vocabulary, settings.is_masked, importlib.metadata.version("sentencepiece")]
        folder = cached("vocabularies", sized, functools.partial(_train_vocabulary, files, test, settings))
        vocabulary = Vocabulary((folder / "pieces").read_bytes())
    pieces = hashlib.sha256(vocabulary.serialised).hexdigest()
    folder = cached("streams", [key, pieces], functools.partial(_write_stream, files, test, vocabulary))
    ids = np.asarray(np.memmap(folder / "ids", np.int32, "r"))
    return Text(sets, RunningText(vocabulary), ids, json.loads((folder / "counts").read_bytes()))


def _lines(paths: Sequence[str]) -> Iterator[str]:
    """Streams the lines that are not blank, without the space around each."""
    for path in paths:
        lines = (line.strip() for line in CorpusFile.parse(path).lines() if line.strip())
        if (first := next(lines, None)) is None:
            raise InputError(f"{path} is empty. Give a file of plain text.")
        yield first
        yield from lines


def _split(files: TextFiles, settings: LanguageModelOptions, folder: pathlib.Path) -> None:
    if files.test:
        test = list(_lines([files.test]))
    else:
        chosen = held_out(_lines(files.training), str, settings.holdout_one_in, settings.max_test_lines)
        test = list(dict.fromkeys(chosen))  # A line that recurs, such as a divider, must not crowd the test.
    if not test:
        raise InputError(
            f"{', '.join(files.training)} has too few lines to hold out one in {settings.holdout_one_in}. Give "
            "--test, or lower --holdout_one_in."
        )
    further = {name: list(_lines([path])) for name, path in files.evaluations.items()}
    (folder / "test").write_text(json.dumps({MAIN_SET: test, **further}))


def _training_lines(files: TextFiles, test: Sequence[str], counts: collections.Counter[str]) -> Iterator[str]:
    held = set(map(as_read, test))
    for line in _lines(files.training):
        counts[fate := "in_test" if as_read(line) in held else "lines"] += 1
        if fate == "lines":
            yield line
    if not counts["lines"]:
        raise InputError("every line of --input is also a test line: none is left to train on.")


def _train_vocabulary(
    files: TextFiles, test: Sequence[str], settings: LanguageModelOptions, folder: pathlib.Path
) -> None:
    lines = _training_lines(files, test, collections.Counter())
    parts = (line[start : start + _LONGEST_SAMPLE] for line in lines for start in range(0, len(line), _LONGEST_SAMPLE))
    _, sample = vocabulary_sample(parts)
    whole_words = settings.input == (FACTS,)  # Among so few distinct words, SentencePiece would find only letters.
    try:
        tags = [MASK] if settings.is_masked else []
        vocabulary = Vocabulary.train(sample, settings.vocabulary, tags=tags, whole_words=whole_words)
        (folder / "pieces").write_bytes(vocabulary.serialised)
    except InputError as error:
        raise InputError(f"--vocabulary: {error}.") from error


def _write_stream(files: TextFiles, test: Sequence[str], vocabulary: Vocabulary, folder: pathlib.Path) -> None:
    counts = collections.Counter(lines=0, in_test=0, tokens=1)
    lines = _training_lines(files, test, counts)
    with (folder / "ids").open("wb") as stream:
        stream.write(np.int32(END_ID).tobytes())
        while chunk := list(itertools.islice(lines, _LINES_AT_A_TIME)):
            ids = np.fromiter(itertools.chain.from_iterable(vocabulary.encode(chunk)), np.int32)
            stream.write(ids.tobytes())
            counts["tokens"] += len(ids)
    (folder / "counts").write_text(json.dumps(counts))
