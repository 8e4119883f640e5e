"""Which sentences are held out, and which others count as the same."""

import heapq
import unicodedata
import zlib
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def held_out(items: Iterable[Item], text_of: Callable[[Item], str], one_in: int, most: int) -> list[Item]:
    """In their order, the items whose text's CRC-32 is a multiple of `one_in`; of too many, those with the lowest."""
    candidates = (
        (checksum, place, item)
        for place, item in enumerate(items)
        if (checksum := zlib.crc32(text_of(item).encode())) % one_in == 0
    )
    return [item for *_, item in sorted(heapq.nsmallest(most, candidates), key=lambda candidate: candidate[1])]


def as_read(sentence: str) -> str:
    """Sentences that differ only in spacing or Unicode form get the same tokens, so they count as the same."""
    return " ".join(unicodedata.normalize("NFKC", sentence).split())
