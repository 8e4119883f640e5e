"""Whether a task's sources and targets are in the languages of the test's."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from geomjax.errors import InputError

from ....checkpoints.vocabulary import LANGUAGE_TAG, UNKNOWN_ID, Vocabulary, VocabularyPair
from ...data.corpus import CorpusFile
from ...data.test_pairs import TestPair
from ...data.writing_systems import words
from .token_store import Side, TokenStore

_SENTENCES_READ = 4_000  # Of each file.
_FEWEST_WORDS = 30
_MOST_UNKNOWN = 0.05
# Among 29 languages of Tatoeba, Multi30k and WikiText, one language in two domains scored 0.54 or more, and 99% of
# pairs of languages under 0.45.
_LEAST_FAMILIARITY = 0.45


def check_languages(
    task: str, files: Sequence[CorpusFile], store: TokenStore, tokenizer: VocabularyPair, test: Sequence[TestPair]
) -> None:
    """Refuses a task that would be scored on a language, or a direction, that it was not trained on."""
    doubts = itertools.chain(
        _of_sources(task, store, tokenizer.source, test), _of_targets(task, files, store, tokenizer.target, test)
    )
    if doubt := next(doubts, None):
        raise InputError(f"{doubt} If it is meant to be so, pass --nocheck_languages.")


def _of_sources(task: str, store: TokenStore, source: Vocabulary, test: Sequence[TestPair]) -> Iterator[str]:
    remedy = (
        "All tasks are scored on the same pairs: check their direction, give a --test that suits every task, or give "
        "this one a study of its own."
    )
    encoded = source.encode([pair.source for pair in test])
    if (unknown := np.mean(np.concatenate(encoded) == UNKNOWN_ID)) > _MOST_UNKNOWN:
        yield f"{task} knows no piece for {unknown:.0%} of the test's sources. {remedy}"
    # Decoded like the training text, since the vocabulary normalises it.
    tested = [word for ids in encoded for word in words(source.decode(ids))]
    known = sum(_word_counts(store.source, store.file_sizes, source), collections.Counter())
    if len(tested) >= _FEWEST_WORDS and familiarity(tested, known) < _LEAST_FAMILIARITY:
        yield f"the sources of {task} seem to be in another language than the test's. {remedy}"


def _of_targets(
    task: str, files: Sequence[CorpusFile], store: TokenStore, target: Vocabulary, test: Sequence[TestPair]
) -> Iterator[str]:
    """Each language tag of the test is judged on its own. Closely related languages can pass for one."""
    by_tag = collections.defaultdict(list)
    for pair in test:
        by_tag["".join(LANGUAGE_TAG.findall(pair.source))] += words(pair.reference)
    counts = list(_word_counts(store.target, store.file_sizes, target))
    for tag, references in by_tag.items():
        if len(references) < _FEWEST_WORDS:
            continue
        foreign = [
            str(file)
            for file, known in zip(files, counts, strict=True)
            if familiarity(references, known) < _LEAST_FAMILIARITY
        ]
        which = f"the test's references for {tag}" if tag else "the test's references"
        if len(foreign) == len(files):
            yield (
                f"the targets of {task} seem to be in another language than {which}, so its scores would say little. "
                "Give that language a study of its own, or add it to the task."
            )
        elif foreign and not tag:
            yield (
                f"in {task}, the targets of {', '.join(foreign)} seem to be in another language than {which}, and "
                "nothing tells the model which to write. Check their direction, or open each source with a tag, such "
                "as >>fra<<."
            )


def familiarity(references: Sequence[str], counts: collections.Counter[str]) -> float:
    """The share of these words that a corpus has, over that expected of its own next words (Good and Turing)."""
    repeated = sum(count for count in counts.values() if count > 1)
    if not repeated:
        return 1.0  # Too little text to tell.
    return float(np.mean([word in counts for word in references]) * counts.total() / repeated)


def _word_counts(side: Side, file_sizes: Sequence[int], vocabulary: Vocabulary) -> Iterator[collections.Counter[str]]:
    """For each file, from sentences that are evenly spaced, since files are often sorted."""
    first = 0
    for size in file_sizes:
        pairs = first + np.linspace(0, size - 1, min(size, _SENTENCES_READ)).astype(int)
        texts = (vocabulary.decode(side.ids[side.starts[pair] : side.starts[pair + 1]].tolist()) for pair in pairs)
        yield collections.Counter(word for text in texts for word in words(text))
        first += size
