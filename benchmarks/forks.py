"""Coverage, level and power over forks, beside what taking each fork for a seed would give.

    python -m benchmarks.forks --studies=1000

A parent's effect has a standard deviation of 1, and a fork's own of 0.5, unless the row says otherwise.
"""

import argparse
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from benchmarks.calibration_studies import Rng, correlated, long_table
from geomjax import stats

Rate = Callable[["Forks", Rng], float]


@dataclasses.dataclass(frozen=True)
class Forks:
    sizes: Sequence[int]  # The forks of each parent.
    studies: int
    fork_sd: float = 0.5
    word: str = "fork"  # Under any other, `stats` takes them for seeds.

    @property
    def names(self) -> np.ndarray:
        return np.array([f"s{seed}-{self.word}{n}" for seed, size in enumerate(self.sizes) for n in range(size)])

    def values(self, rng: Rng) -> np.ndarray:
        """[studies, runs]"""
        parents = np.repeat(rng.normal(size=(self.studies, len(self.sizes))), self.sizes, axis=1)
        return parents + self.fork_sd * rng.normal(size=parents.shape)

    def table(self, rng: Rng) -> pd.DataFrame:
        return long_table(x=self.values(rng), y=self.values(rng), run=self.names)


def _covers(found: pd.DataFrame, truth: np.ndarray | float, ends: str = "") -> float:
    return float(np.mean((found[f"{ends}low"] <= truth) & (truth <= found[f"{ends}high"])))


def mean(forks: Forks, rng: Rng) -> float:
    return _covers(stats.mean_interval(forks.table(rng), value="x", run="run", by="study"), 0)


def next_seed(forks: Forks, rng: Rng) -> float:
    found = stats.mean_interval(forks.table(rng), value="x", run="run", by="study")
    return _covers(found, forks.values(rng)[:, 0], "next_")


def difference(size: float) -> Rate:
    def rejected(forks: Forks, rng: Rng) -> float:
        x = np.stack([forks.values(rng), forks.values(rng) + size], -1)
        table = long_table(x=x, run=forks.names[:, None], condition=np.arange(2))
        return float(np.mean(stats.compare(table, value="x", condition="condition", run="run", by="study")["p"] < 0.05))

    return rejected


def correlation_across_runs(forks: Forks, rng: Rng) -> float:
    return float(np.mean(stats.correlate(forks.table(rng), x="x", y="y", run="run", by="study")["p"] <= 0.05))


def correlation_within_runs(forks: Forks, rng: Rng) -> float:
    x, y = correlated(rng, 0.5 * forks.values(rng), 20, 0.5)
    table = long_table(x=x, y=y, run=forks.names[:, None], step=np.arange(20))
    return _covers(stats.correlate(table, x="x", y="y", run="run", along="step", by="study"), 0)


def pairs(forks: Forks, rng: Rng) -> float:
    values, (first, second) = forks.values(rng), np.triu_indices(len(forks.names), 1)
    table = long_table(x=values[:, first] + values[:, second], first=forks.names[first], second=forks.names[second])
    return _covers(stats.pair_interval(table, value="x", by="study"), 0)


def arrival(forks: Forks, rng: Rng) -> float:
    steps = np.arange(41)
    table = long_table(x=steps - 4 * forks.values(rng)[..., None], run=forks.names[:, None], step=steps)
    return _covers(stats.time_to_reach(table, value="x", threshold=20, run="run", by="study"), 20)


CASES: dict[str, tuple[Rate, Sequence[int], float]] = {
    "coverage of the mean, 3 parents of 4 forks": (mean, [4] * 3, 0.5),
    "coverage of the mean, parents of 12, 1, 1 and 1 forks": (mean, [12, 1, 1, 1], 0.5),
    "coverage of the next seed, 6 of 4": (next_seed, [4] * 6, 0.5),
    "coverage of the next seed, 6 of 4, a fork's own sd 2": (next_seed, [4] * 6, 2),
    "level of a paired test, 6 of 4": (difference(0), [4] * 6, 0.5),
    "power of that test for a difference of 2": (difference(2), [4] * 6, 0.5),
    "level of a correlation across runs, 6 of 4": (correlation_across_runs, [4] * 6, 0.5),
    "coverage of a correlation within runs, 3 of 4": (correlation_within_runs, [4] * 3, 0.5),
    "coverage of a score of pairs, 6 of 4": (pairs, [4] * 6, 0.5),
    "coverage of the median time to a threshold, 8 of 4": (arrival, [4] * 8, 0.5),
}


def measure(name: str, studies: int, word: str = "fork") -> float:
    rate, sizes, fork_sd = CASES[name]
    return rate(Forks(sizes, studies, fork_sd, word), np.random.default_rng(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=1000)
    studies = parser.parse_args().studies
    print("| Design | As clusters | As seeds |\n|---|---|---|")
    for name in CASES:
        print(f"| {name} | {measure(name, studies):.3f} | {measure(name, studies, 'run'):.3f} |", flush=True)


if __name__ == "__main__":
    main()
