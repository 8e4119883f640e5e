"""The test pairs, and the training pairs that share no sentence with them."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from geomjax.errors import InputError

from .corpus import CorpusFile, Pair
from .holding_out import as_read, held_out


class TestPair(NamedTuple):
    source: str
    reference: str
    origin: str  # File and line, for messages.


def read_test(file: CorpusFile, dropped: collections.Counter[str]) -> list[TestPair]:
    pairs = [_test_pair(file, pair) for pair in _whole_pairs(file, dropped)]
    if not pairs:
        raise InputError(f"{file} holds no sentence pairs.")
    return pairs


def hold_out(files: Sequence[CorpusFile], one_in: int, most: int) -> list[TestPair]:
    """Pairs whose target's CRC-32 is a multiple of `one_in`; of too many, those with the lowest CRC.

    The choice depends on the text alone, so a target's several sources go together, whatever their order.
    """
    pairs = ((file, pair) for file in files for pair in _whole_pairs(file, collections.Counter()))
    chosen = held_out(pairs, lambda found: found[1].target, one_in, most)
    if not chosen:
        raise InputError(
            f"{', '.join(map(str, files))} is too small to hold out one pair in {one_in}. Give --test, or lower "
            "--holdout_one_in."
        )
    return [_test_pair(file, pair) for file, pair in chosen]


def training_pairs(file: CorpusFile, test: Sequence[TestPair], dropped: collections.Counter[str]) -> Iterator[Pair]:
    """Leaves out, and counts, pairs with an empty side or with a sentence that is on either side of the test."""
    held = {as_read(sentence) for pair in test for sentence in (pair.source, pair.reference)}
    for pair in _whole_pairs(file, dropped):
        if as_read(pair.target) in held:
            dropped["target_in_test"] += 1
        elif as_read(pair.source) in held:
            dropped["source_in_test"] += 1
        else:
            yield pair


def _whole_pairs(file: CorpusFile, dropped: collections.Counter[str]) -> Iterator[Pair]:
    found = False
    for pair in file.pairs():
        if pair.source and pair.target:
            found = True
            yield pair
        else:
            dropped["empty_side"] += 1
    if not found:
        raise InputError(f"{file} holds no sentence pairs: from line 1 on, it is empty or has an empty side.")


def _test_pair(file: CorpusFile, pair: Pair) -> TestPair:
    return TestPair(pair.source, pair.target, f"{file}, line {pair.line}")
