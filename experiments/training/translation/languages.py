"""Whether a task's targets are in the language of the test's references."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from ....checkpoints.vocabulary import LANGUAGE_TAG, Vocabulary
from ...data.corpus import CorpusFile
from ...data.test_pairs import TestPair
from ...data.writing_systems import words
from .token_store import TokenStore

_SENTENCES_READ = 4_000  # Of each file.
_FEWEST_WORDS = 30
# Among 29 languages of Tatoeba, Multi30k and WikiText, one language in two domains scored 0.54 or more, and 99% of
# pairs of languages under 0.45.
_LEAST_FAMILIARITY = 0.45


def language_warnings(
    task: str, files: Sequence[CorpusFile], store: TokenStore, target: Vocabulary, test: Sequence[TestPair]
) -> Iterator[str]:
    """Each language tag of the test is judged on its own. Closely related languages can pass for one."""
    by_tag = collections.defaultdict(list)
    for pair in test:
        by_tag["".join(LANGUAGE_TAG.findall(pair.source))] += words(pair.reference)
    counts = [collections.Counter(word for text in texts for word in words(text)) for texts in _samples(store, target)]
    for tag, references in by_tag.items():
        if len(references) < _FEWEST_WORDS:
            continue
        foreign = [
            str(file)
            for file, own in zip(files, counts, strict=True)
            if familiarity(references, own) < _LEAST_FAMILIARITY
        ]
        which = f"the test's references for {tag}" if tag else "the test's references"
        if len(foreign) == len(files):
            yield (
                f"The targets of {task} seem to be in another language than {which}, so its scores will say little. "
                "Give that language a study of its own, or add it to the task."
            )
        elif foreign and not tag:
            yield (
                f"In {task}, the targets of {', '.join(foreign)} seem to be in another language than {which}, and "
                "nothing tells the model which to write. Open each source with a tag, such as >>fra<<."
            )


def familiarity(references: Sequence[str], counts: collections.Counter[str]) -> float:
    """The share of these words that a corpus has, over that expected of its own next words (Good and Turing)."""
    repeated = sum(count for count in counts.values() if count > 1)
    if not repeated:
        return 1.0  # Too little text to tell.
    return float(np.mean([word in counts for word in references]) * counts.total() / repeated)


def _samples(store: TokenStore, target: Vocabulary) -> Iterator[list[str]]:
    """Each file's targets, evenly spaced, since files are often sorted."""
    ids, starts, first = store.target.ids, store.target.starts, 0
    for size in store.file_sizes:
        pairs = first + np.linspace(0, size - 1, min(size, _SENTENCES_READ)).astype(int)
        yield [target.decode(ids[starts[pair] : starts[pair + 1]].tolist()) for pair in pairs]
        first += size
