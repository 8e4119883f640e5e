"""Permutation tests, exact wherever the arrangements are few enough to list."""

import itertools
import math

import numpy as np

from .arrays import Floats, Ints

MOST_EXACT = 50_000


def p_value(observed: float, null: Floats, *, exact: bool) -> float:
    """The share of arrangements at least as large as the observed. A random sample has it added."""
    as_large = int(np.sum(null >= observed - 1e-10 * np.abs(null).max()))
    return as_large / len(null) if exact else (as_large + 1) / (len(null) + 1)


def orders_within(strata: Ints, rng: np.random.Generator, resamples: int) -> tuple[Ints, bool]:
    """[arrangements, items]: reorderings within each of the sorted strata, and whether those are all."""
    if sum(math.lgamma(size + 1) for size in np.bincount(strata)) > math.log(MOST_EXACT):
        return np.argsort(strata + rng.random((resamples, len(strata))), axis=1), False
    return all_orders_within(strata), True


def all_orders_within(strata: Ints) -> Ints:
    """[arrangements, items], beginning with the order as it is."""
    members = [np.flatnonzero(strata == stratum).tolist() for stratum in np.unique(strata)]
    return np.array([sum(choice, ()) for choice in itertools.product(*map(itertools.permutations, members))])


def all_signs(n: int) -> Ints:
    """[2^n, n], beginning with all positive."""
    return np.array(list(itertools.product((1, -1), repeat=n)))


def count_partitions(sizes: Ints) -> int:
    """The ways to deal items into unnamed groups of these sizes."""
    orders = math.prod(math.factorial(size) for size in sizes)
    swaps = math.prod(math.factorial(repeats) for repeats in np.bincount(sizes))
    return math.factorial(int(sizes.sum())) // (orders * swaps)


def partitions(sizes: Ints) -> Ints:
    """[partitions, items]: every way to deal items into unnamed groups of these sizes, once each."""
    labels, found = [0] * int(sizes.sum()), []

    def deal(free: list[int], left: list[int]) -> None:
        if not free:
            found.append(labels.copy())
        for size in sorted(set(left)):
            rest = left.copy()
            rest.remove(size)
            # The first free item names its group, so no partition comes twice.
            for mates in itertools.combinations(free[1:], size - 1):
                for item in (free[0], *mates):
                    labels[item] = free[0]
                deal([item for item in free[1:] if item not in mates], rest)

    deal(list(range(len(labels))), sizes.tolist())
    return np.array(found)
