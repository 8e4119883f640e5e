"""From a study's files to its test pairs, vocabularies and tokenised training data, through the cache."""

import collections
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from geomjax.errors import InputError

from ....checkpoints.study import StudyCheckpoints
from ....checkpoints.vocabulary import LANGUAGE_TAG, Vocabulary, VocabularyPair
from ...data.corpus import CorpusFile, Pair, formats_of, parse_tasks
from ...data.test_pairs import TestPair, hold_out, read_test, training_pairs
from ...store.cache import cached
from ...store.kinds import MAIN_SET
from ..sampling import VOCABULARY_SAMPLE, file_shares, vocabulary_sample
from .settings import TranslationOptions
from .token_store import TokenStore, write_store

_LOG = logging.getLogger(__name__)

_CACHE_VERSION = 7  # Raise it with any change to what is read, dropped or stored.


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A study's files. They are known by their contents, so that they may move."""

    tasks: dict[str, list[CorpusFile]]
    test: CorpusFile | None
    hashes: dict[str, str]
    evaluations: dict[str, CorpusFile]

    @classmethod
    def find(cls, settings: TranslationOptions) -> "Inputs":
        tasks = parse_tasks(settings.task, settings.data_dir)
        test = CorpusFile.parse(settings.test, settings.data_dir) if settings.test else None
        further = {name: CorpusFile.parse(file, settings.data_dir) for name, file in settings.evaluation_files.items()}
        files = [*(file for files in tasks.values() for file in files), *filter(None, [test]), *further.values()]
        hashes = {path: digest for file in dict.fromkeys(files) for path, digest in file.hashes().items()}
        return cls(tasks, test, hashes, further)

    def contents(self) -> dict[str, list]:
        def of(file: CorpusFile) -> list[str]:
            return [self.hashes[name] for name in file.names]

        tasks = [[name, [of(file) for file in files]] for name, files in self.tasks.items()]
        further = [[name, of(file)] for name, file in self.evaluations.items()]
        return {"task": tasks, "test": of(self.test) if self.test else [], "evaluate": further}


@dataclasses.dataclass(frozen=True)
class Prepared:
    sets: dict[str, tuple[list[TestPair], dict[str, int]]]  # Each evaluation set's pairs, and a count of those dropped.
    tokenizers: dict[str, VocabularyPair]
    stores: dict[str, TokenStore]

    @property
    def test(self) -> list[TestPair]:
        return self.sets[MAIN_SET][0]


def prepare(inputs: Inputs, settings: TranslationOptions, stored: StudyCheckpoints) -> Prepared:
    """A study that has begun keeps its own vocabularies, whatever SentencePiece would find today."""
    formats = formats_of(inputs.hashes)
    text_key = [_CACHE_VERSION, inputs.contents(), formats, settings.holdout_one_in, settings.max_test_pairs]
    split = json.loads((cached("tests", text_key, functools.partial(_split, inputs, settings)) / "test").read_bytes())
    sets = {name: ([TestPair(*pair) for pair in pairs], dropped) for name, (pairs, dropped) in split.items()}
    test = [pair for pairs, _ in sets.values() for pair in pairs]  # None of them is trained on.

    if stored.model_file.exists():
        target, *sources = map(stored.vocabulary, [None, *inputs.tasks])
    else:
        sizes = [settings.source_vocabulary, settings.target_vocabulary]
        key = [text_key, sizes, settings.temperature, importlib.metadata.version("sentencepiece")]
        folder = cached("vocabularies", key, functools.partial(_train_vocabularies, inputs, settings, test))
        target, *sources = (Vocabulary((folder / str(n)).read_bytes()) for n in range(len(inputs.tasks) + 1))

    tokenizers = {task: VocabularyPair(source, target) for task, source in zip(inputs.tasks, sources, strict=True)}
    stores = {}
    for task, tokenizer in tokenizers.items():
        pieces = hashlib.sha256(tokenizer.source.serialised + target.serialised).hexdigest()
        fill = functools.partial(
            write_store,
            files=inputs.tasks[task],
            test=test,
            tokenizer=tokenizer,
            max_length=settings.max_length,
        )
        stores[task] = TokenStore.open(cached("tokens", [text_key, task, pieces, settings.max_length], fill))
        dropped = [f"{n:,} {why.replace('_', ' ')}" for why, n in stores[task].counts.items() if n and why != "pairs"]
        _LOG.info(f"{task}: {stores[task].counts['pairs']:,} training pairs. Dropped: {', '.join(dropped) or 'none'}.")
    return Prepared(sets, tokenizers, stores)


def _split(inputs: Inputs, settings: TranslationOptions, folder: pathlib.Path) -> None:
    sets = {}
    for name, file in {MAIN_SET: inputs.test, **inputs.evaluations}.items():
        dropped: collections.Counter[str] = collections.Counter()
        if file:
            pairs = read_test(file, dropped)
        else:
            pairs = hold_out(next(iter(inputs.tasks.values())), settings.holdout_one_in, settings.max_test_pairs)
        sets[name] = pairs, dropped
    (folder / "test").write_text(json.dumps(sets))


@dataclasses.dataclass
class _Sample:
    """Some of a file's training pairs, and what a vocabulary must hold of all of them."""

    size: int = 0
    pairs: list[Pair] = dataclasses.field(default_factory=list)
    target_characters: set[str] = dataclasses.field(default_factory=set)
    tags: set[str] = dataclasses.field(default_factory=set)


def _train_vocabularies(
    inputs: Inputs, settings: TranslationOptions, test: Sequence[TestPair], folder: pathlib.Path
) -> None:
    """Each sees files in the proportions that training will, and no test sentence."""
    _LOG.info("Reading the corpora and training vocabularies.")
    files = dict.fromkeys(file for files in inputs.tasks.values() for file in files)
    samples = {file: _sample(file, test) for file in files}

    def train(shares: Mapping[CorpusFile, float], side: str, number: int, **options: Any) -> None:
        total = min(VOCABULARY_SAMPLE, sum(samples[file].size for file in shares))
        pairs = [pair for file, share in shares.items() for pair in samples[file].pairs[: math.ceil(share * total)]]
        try:
            size = getattr(settings, f"{side}_vocabulary")
            vocabulary = Vocabulary.train([getattr(pair, side) for pair in pairs], size, **options)
        except InputError as error:
            raise InputError(f"--{side}_vocabulary: {error}.") from error
        (folder / str(number)).write_bytes(vocabulary.serialised)

    test_tags = {tag for pair in test for tag in LANGUAGE_TAG.findall(pair.source)}
    overall: dict[CorpusFile, float] = collections.defaultdict(float)
    for number, members in enumerate(inputs.tasks.values(), 1):
        shares = file_shares(np.array([samples[file].size for file in members]), settings.temperature)
        tags = test_tags.union(*(samples[file].tags for file in members))
        train(dict(zip(members, shares, strict=True)), "source", number, tags=tags)
        for file, share in zip(members, shares, strict=True):
            overall[file] += share / len(inputs.tasks)
    # The references' characters too, or their loss would be that of the unknown token.
    alphabet = set("".join(pair.reference for pair in test))
    train(overall, "target", 0, alphabet=alphabet.union(*(sample.target_characters for sample in samples.values())))


def _sample(file: CorpusFile, test: Sequence[TestPair]) -> _Sample:
    sample = _Sample()

    def pairs() -> Iterator[Pair]:
        for pair in training_pairs(file, test, collections.Counter()):
            sample.target_characters.update(pair.target)
            sample.tags.update(LANGUAGE_TAG.findall(pair.source))
            yield pair

    sample.size, sample.pairs = vocabulary_sample(pairs())
    if not sample.pairs:
        raise InputError(f"every pair of {file} shares a sentence with the test pairs: none is left to train on.")
    return sample
