"""Windows of calibration text, drawn at random from what the evaluation text does not contain."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.paths import PathLike
from ...data.corpus import CorpusFile
from ...data.documents import Document, pieces_of
from ..evaluate.windows import Window, cut_windows, token_stream

_LOG = logging.getLogger(__name__)
_SHARED_RUN = 32  # Tokens in a row. Stock phrases are shorter.
_CHARACTERS_READ = 2**23


class Calibration(NamedTuple):
    windows: list[Window]
    shared_lines: int  # Left out, since the evaluation text has them too.
    shared_windows: int  # Drawn and put aside, since they share a run of tokens with it.


def read_opening(path: PathLike) -> str:
    """The file's first 8 million characters or so: enough to draw from, without tokenising a whole corpus."""
    lines, size = [], 0
    for line in CorpusFile.parse(path).lines():
        lines.append(line)
        if (size := size + len(line)) >= _CHARACTERS_READ:
            _LOG.info("Drawing the calibration windows from the first %d lines of %s.", len(lines), path)
            break
    return "\n".join(lines)


def draw_calibration(
    checkpoint: Checkpoint, text: str, *, apart_from: Sequence[Iterable[Document]], length: int, count: int, seed: int
) -> Calibration:
    """Up to `count` disjoint windows, none of which shares a line or 32 tokens in a row with any of those texts.

    `apart_from` holds collections of documents, each of which is read twice as a stream.
    """
    if not text.strip():
        raise InputError("the calibration text is empty. Give running text.")
    lines = text.split("\n")
    written, evaluated = {line.strip() for line in lines} - {""}, set()
    for document in itertools.chain(*apart_from):
        for piece in pieces_of(document):
            evaluated |= written.intersection(map(str.strip, piece.split("\n")))
    unshared = [line for line in lines if line.strip() not in evaluated]
    candidates = cut_windows(checkpoint, ["\n".join(unshared)], length=length) if "".join(unshared).strip() else []

    run = min(_SHARED_RUN, max((len(window.ids) - window.start for window in candidates), default=1))
    drawable = {one for window in candidates for one in _runs(window.ids[window.start :], run)}
    seen: set[int] = set()
    for document in itertools.chain(*apart_from):
        ids: list[int] = []
        for chunk in token_stream(checkpoint, document):
            ids = ids[max(len(ids) - run + 1, 0) :] + chunk
            seen |= drawable.intersection(_runs(ids, run))
    windows, shared = [], 0
    for number in np.random.default_rng(seed).permutation(len(candidates)):
        window = candidates[number]
        runs = set(_runs(window.ids[window.start :], run))
        if runs & seen:
            shared += 1
        elif runs and len(windows := [*windows, window]) == count:  # A last stub has no run, and cannot be checked.
            break
    if not windows:
        raise InputError(
            "all of the calibration text is in the evaluation text too, which would flatter Wanda and AWQ. "
            "Give another --calibration, such as the validation split."
        )
    return Calibration(windows, len(lines) - len(unshared), shared)


def _runs(ids: Sequence[int], length: int) -> Iterator[int]:
    return (hash(tuple(ids[start : start + length])) for start in range(len(ids) - length + 1))
