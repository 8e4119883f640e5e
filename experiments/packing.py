"""Packs sentences several to a row, which leaves little padding and needs few compiled shapes.

R counts separate packings, such as one for each run; N is the pairs of each, and B its rows.
"""

import numpy as np
from jaxtyping import Int

from geomjax.models import Tokens


def first_fit(
    lengths_2RN: Int[np.ndarray, "2 R N"], widths: tuple[int, int]
) -> tuple[Int[np.ndarray, "R N"], Int[np.ndarray, "2 R N"]]:
    """Gives each pair, longest first, the first row with room on both sides. Returns rows and first columns."""
    _, runs, pairs = lengths_2RN.shape
    run, width_211 = np.arange(runs), np.array(widths)[:, None, None]
    used_2RB = np.zeros_like(lengths_2RN)
    row_RN, column_2RN = np.zeros_like(lengths_2RN[0]), np.zeros_like(lengths_2RN)
    rows = 1  # The last of these is still empty in every run.
    for pair_R in np.argsort(-(lengths_2RN / width_211).sum(0), axis=-1, kind="stable").T:
        needed_2R = lengths_2RN[:, run, pair_R]
        row_R = (used_2RB[..., :rows] + needed_2R[..., None] <= width_211).all(0).argmax(-1)
        row_RN[run, pair_R], column_2RN[:, run, pair_R] = row_R, used_2RB[:, run, row_R]
        used_2RB[:, run, row_R] += needed_2R
        rows = min(max(rows, row_R.max() + 2), pairs)
    return row_RN, column_2RN


def place(
    ids: Int[np.ndarray, " tokens"],
    starts: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " N"],
    rows: Int[np.ndarray, " N"],
    columns: Int[np.ndarray, " N"],
    shape: tuple[int, int],
) -> Tokens:
    """Copies each sentence from `ids` to its row and first column. Sentence i gets sequence number i + 1."""
    packed = np.zeros((3, *shape), np.int32)
    sentence = np.repeat(np.arange(len(starts)), lengths)  # One entry a token.
    position = np.arange(len(sentence)) - (lengths.cumsum() - lengths)[sentence]
    packed[:, rows[sentence], columns[sentence] + position] = ids[starts[sentence] + position], position, sentence + 1
    return Tokens(*packed)
