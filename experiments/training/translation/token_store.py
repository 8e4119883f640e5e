"""A task's training pairs as token ids on disk, written once and then memory-mapped."""

import collections
import contextlib
import dataclasses
import itertools
import json
import pathlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from geomjax.errors import InputError

from ....checkpoints.vocabulary import VocabularyPair
from ...data.corpus import CorpusFile
from ...data.test_pairs import TestPair, training_pairs

_SIDES = ("source", "target")
_PAIRS_AT_A_TIME = 20_000


@dataclasses.dataclass(frozen=True)
class Side:
    ids: Int[np.ndarray, " tokens"]  # All sentences, end to end.
    starts: Int[np.ndarray, " pairs+1"]


@dataclasses.dataclass(frozen=True)
class TokenStore:
    source: Side
    target: Side
    file_sizes: tuple[int, ...]  # Pairs are numbered through the files in order.
    counts: dict[str, int]  # Pairs kept, and those dropped for each reason.
    longest: tuple[int, int]  # Source and target.

    @classmethod
    def open(cls, folder: pathlib.Path) -> "TokenStore":
        def mapped(name: str, dtype: type) -> np.ndarray:
            return np.asarray(np.memmap(folder / name, dtype, "r"))

        facts = json.loads((folder / "facts.json").read_bytes())
        source, target = (Side(mapped(f"{side}.ids", np.int32), mapped(f"{side}.starts", np.int64)) for side in _SIDES)
        return cls(source, target, tuple(facts["file_sizes"]), facts["counts"], tuple(facts["longest"]))


def write_store(
    folder: pathlib.Path,
    files: Sequence[CorpusFile],
    test: Sequence[TestPair],
    tokenizer: VocabularyPair,
    max_length: int,
) -> None:
    dropped = collections.Counter(empty_side=0, target_in_test=0, source_in_test=0, too_long=0)
    file_sizes, totals, longest = [0] * len(files), [0, 0], [0, 0]
    with contextlib.ExitStack() as stack:
        ids, starts = (
            [stack.enter_context((folder / f"{s}.{kind}").open("wb")) for s in _SIDES] for kind in ("ids", "starts")
        )
        for start in starts:
            start.write(np.int64(0).tobytes())
        for number, file in enumerate(files):
            pairs = training_pairs(file, test, dropped)
            while chunk := list(itertools.islice(pairs, _PAIRS_AT_A_TIME)):
                sources = tokenizer.source.encode([pair.source for pair in chunk])
                targets = tokenizer.target.encode([pair.target for pair in chunk])
                fitting = [pair for pair in zip(sources, targets, strict=True) if max(map(len, pair)) <= max_length]
                dropped["too_long"] += len(chunk) - len(fitting)
                file_sizes[number] += len(fitting)
                for side, sentences in enumerate(zip(*fitting, strict=True)):
                    lengths = np.array([len(sentence) for sentence in sentences], np.int64)
                    ids[side].write(np.fromiter(itertools.chain(*sentences), np.int32).tobytes())
                    starts[side].write((totals[side] + lengths.cumsum()).tobytes())
                    totals[side] += int(lengths.sum())
                    longest[side] = max(longest[side], int(lengths.max()))
            if not file_sizes[number]:
                raise InputError(f"every pair of {file} is longer than {max_length} tokens. Raise --max_length.")
    facts = {"file_sizes": file_sizes, "counts": {"pairs": sum(file_sizes), **dropped}, "longest": longest}
    (folder / "facts.json").write_text(json.dumps(facts))
