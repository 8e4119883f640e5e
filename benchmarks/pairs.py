"""Coverage of the intervals over pairs of runs, and the level and power of the test of seeds against tasks.

python -m benchmarks.pairs                    # simulated studies
python -m benchmarks.pairs --data=data/seeds  # and draws from the 100 runs of hans_100_runs.csv
"""

import argparse
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.calibration_studies import Rng, long_table
from benchmarks.seeds import Check, holds, measure, read_hans
from geomjax import stats

SEEDS = (3, 4, 5, 8, 16)


class Population(NamedTuple):
    scores: Callable[[Rng, int, int], np.ndarray]  # (studies, runs) -> [studies, runs, runs], read above the diagonal
    mean: float


def distances(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points[..., None, :, :] - points[..., None, :], axis=-1)


def own_effects(sd: float) -> Population:
    def scores(rng: Rng, studies: int, n: int) -> np.ndarray:
        effect = rng.normal(0, sd, (studies, n, 1))
        return effect + effect.mT + rng.normal(size=(studies, n, n))

    return Population(scores, 0)


def two_kinds(share: float) -> Population:
    """Runs of different kinds score 1 more than runs of one kind, with noise of 0.1."""

    def scores(rng: Rng, studies: int, n: int) -> np.ndarray:
        kind = rng.random((studies, n, 1)) < share
        return (kind != kind.mT) + rng.normal(0, 0.1, (studies, n, n))

    return Population(scores, 2 * share * (1 - share))


def drawn_from(points: np.ndarray) -> Population:
    """Runs are drawn without replacement, since a run that is drawn twice has a distance of 0."""
    between = distances(points)

    def scores(rng: Rng, studies: int, n: int) -> np.ndarray:
        runs = rng.random((studies, len(points))).argsort(axis=1)[:, :n, None]
        return between[runs, runs.mT]

    return Population(scores, between[np.triu_indices(len(points), 1)].mean())


def pair_table(scores: np.ndarray) -> pd.DataFrame:
    first, second = np.triu_indices(scores.shape[-1], 1)
    return long_table(x=scores[:, first, second], first=first, second=second)


def coverage(population: Population, n: int, *, prefix: str = "", kept: float = 1, across: int = 0) -> Check:
    """`kept` is the share of pairs that are scored. `across` scores only that many runs against the others."""

    def check(rng: Rng, studies: int) -> float:
        scores = population.scores(rng, studies, n + 1)
        table = pair_table(scores[:, :n, :n])
        is_kept = (rng.random(len(table)) < kept) | (table["second"] == table["first"] + 1)
        table = table.loc[(table["first"] < across) & (table["second"] >= across) if across else is_kept]
        truth = scores[:, :n, n].mean(axis=1) if prefix else population.mean
        return holds(stats.pair_interval(table, value="x", by="study"), truth, prefix)

    return check


def seeds_against_tasks(n: int, gap: float, *, interval: bool = False) -> Check:
    """Three tasks of n runs. Pairs within a task score `gap` more; a run's effect has sd 0.5 and the noise 1."""

    def check(rng: Rng, studies: int) -> float:
        task = np.repeat(range(3), n)
        table = pair_table(own_effects(0.5).scores(rng, studies, 3 * n) + gap * (task == task[:, None]))
        tasks = dict(enumerate(task))
        results = stats.compare_pairs(table, value="x", task=tasks, closer="higher", by="study", resamples=199)
        return holds(results, gap) if interval else float((results["p"] <= 0.05).mean())

    return check


POPULATIONS = {
    "a seed's own effect, and noise": own_effects(1),
    "noise alone": own_effects(0),
    "distances in 5 dimensions": drawn_from(np.random.default_rng(0).normal(size=(500, 5))),
    "two kinds, 30% and 70%": two_kinds(0.3),
    "two kinds, 50% each": two_kinds(0.5),
}


def rows(populations: dict[str, Population]) -> dict[str, list[Check]]:
    checks = {name: [coverage(one, n) for n in SEEDS] for name, one in populations.items()}
    checks |= {
        f"next seed: {name}": [coverage(one, n, prefix="next_") for n in SEEDS] for name, one in populations.items()
    }
    return checks | {
        "own effects, half of the pairs missing": [coverage(own_effects(1), n, kept=0.5) for n in SEEDS],
        "own effects, two runs against the others": [coverage(own_effects(1), n, across=2) for n in SEEDS],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the designs whose names contain this")
    parser.add_argument("--studies", type=int, default=2_000)
    parser.add_argument("--data", type=pathlib.Path, help="the folder of hans_100_runs.csv")
    arguments = parser.parse_args()
    real = {"HANS": drawn_from(read_hans(arguments.data))} if arguments.data else {}
    tests = {
        "tasks alike: p ≤ 0.05": [seeds_against_tasks(n, 0) for n in (2, 3, 5)],
        "seeds closer by 1: p ≤ 0.05": [seeds_against_tasks(n, 1) for n in (2, 3, 5)],
        "seeds closer by 1: the interval holds": [seeds_against_tasks(n, 1, interval=True) for n in (2, 3, 5)],
    }
    for name, checks in (rows(real | POPULATIONS) | tests).items():
        if arguments.only in name:
            print(f"| {name} |", *(f"{measure(name, check, arguments.studies):.3f} |" for check in checks), flush=True)


if __name__ == "__main__":
    main()
