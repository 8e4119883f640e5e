"""The permutation test of whether runs of one task lie closer together than runs of different tasks."""

import dataclasses
import functools
import math

import numpy as np

from . import permutation
from .arrays import Floats, Ints, batches
from .results import join_notes


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskTest:
    estimate: float = math.nan
    within: float = math.nan
    across: float = math.nan
    p: float = math.nan
    p_min: float = math.nan
    exact: bool = False
    n_runs: int
    n_tasks: int
    n_units: int
    generalises_over: str = "new seeds, these tasks"
    n_dropped: int
    note: str


def permute_tasks(
    test: TaskTest, distances: Floats, task: Ints, seed: int, resamples: int, *, untestable: str = ""
) -> TaskTest:
    """Fills in a test, from the distances in the order of `np.triu_indices`. `untestable` is a reason to give no p."""
    sizes = np.bincount(task)
    if len(sizes) < 2 or sizes.max() < 2:
        why = "fewer than two tasks" if len(sizes) < 2 else "no task has two runs"
        return dataclasses.replace(test, note=join_notes(test.note, why))

    same = _same_task(task)
    within, across = float(distances[same].mean()), float(distances[~same].mean())
    test = dataclasses.replace(test, estimate=across - within, within=within, across=across)
    if untestable:
        return dataclasses.replace(test, note=join_notes(test.note, untestable))

    n_partitions = permutation.count_partitions(sizes)
    exact = n_partitions <= permutation.MOST_EXACT
    if exact:
        dealt = _all_partitions(tuple(sorted(sizes.tolist())))
    else:
        dealt = np.random.default_rng(seed).permuted(np.tile(task, (resamples, 1)), axis=1)
    # The number of pairs within tasks is fixed, so across - within is largest where their sum is smallest.
    sums = np.concatenate([_same_task(dealt[batch]) @ distances for batch in batches(len(dealt), len(same))])
    p = permutation.p_value(-distances[same].sum(), -sums, exact=exact)
    p_min = 1 / (n_partitions if exact else resamples + 1)
    floor = f"too few runs to tell: p cannot go below {p_min:.2g}" if p_min >= 0.05 else ""
    return dataclasses.replace(test, p=p, p_min=p_min, exact=exact, note=join_notes(test.note, floor))


def _same_task(task: Ints) -> np.ndarray:
    """[..., runs] -> [..., pairs]"""
    first, second = np.triu_indices(task.shape[-1], 1)
    return task[..., first] == task[..., second]


@functools.lru_cache(maxsize=8)
def _all_partitions(sizes: tuple[int, ...]) -> Ints:
    return permutation.partitions(np.array(sizes))
