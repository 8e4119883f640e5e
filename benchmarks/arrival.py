"""Coverage of the interval of the median time to reach a threshold.

    python -m benchmarks.arrival                    # simulated studies
    python -m benchmarks.arrival --data=data/seeds  # and times with the spread of hans_100_runs.csv

The truth is the median of the times at which curves really cross, which falls between two checkpoints.
"""

import argparse
import pathlib
from collections.abc import Callable

import numpy as np

from benchmarks.calibration_studies import Rng, long_table
from benchmarks.seeds import Check, holds, measure, read_hans
from geomjax import stats

SEEDS = (4, 6, 8, 12, 16)
Times = Callable[[Rng, tuple[int, ...]], np.ndarray]
MEDIAN = 730


def lognormal(sd: float) -> Times:
    return lambda rng, shape: MEDIAN * rng.lognormal(0, sd, shape)


def like_hans(scores: np.ndarray) -> Times:
    """HANS has no curves. A run's time goes inversely with its accuracy on the first subcase, which spreads widely."""
    times = 1 / np.maximum(scores[:, 0], 1e-3)
    return lambda rng, shape: rng.choice(MEDIAN * times / np.median(times), shape)


def coverage(
    times: Times, n: int, *, every: int = 100, end: int = 2_000, ragged: bool = False, bounded: bool = False
) -> Check:
    """With `ragged`, each run stops at a step of its own. `bounded` gives the share of finite intervals instead."""

    def check(rng: Rng, studies: int) -> float:
        steps = np.arange(0, end + 1, every)
        table = long_table(x=steps / times(rng, (studies, n, 1)), seed=np.arange(n)[:, None], step=steps)
        if ragged:
            table = table.loc[(steps <= rng.uniform(end / 4, end, (studies, n, 1))).ravel()]
        results = stats.time_to_reach(table, value="x", threshold=1, by="study")
        return float(np.isfinite(results["high"]).mean()) if bounded else holds(results, MEDIAN)

    return check


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=1_000)
    parser.add_argument("--data", type=pathlib.Path, help="the folder of hans_100_runs.csv")
    arguments = parser.parse_args()
    designs: dict[str, Callable[[int], Check]] = {
        "a checkpoint every 20 steps": lambda n: coverage(lognormal(0.4), n, every=20),
        "every 500, with seeds close together": lambda n: coverage(lognormal(0.05), n, every=500),
        "a third have not arrived": lambda n: coverage(lognormal(0.5), n, end=900),
        "runs stop at different steps": lambda n: coverage(lognormal(0.4), n, ragged=True),
        "a third have not arrived: share with an upper end": lambda n: coverage(
            lognormal(0.5), n, end=900, bounded=True
        ),
    }
    if arguments.data:
        times = like_hans(read_hans(arguments.data))
        designs["the spread of HANS"] = lambda n: coverage(times, n)
    for name, design in designs.items():
        print(f"| {name} |", *(f"{measure(name, design(n), arguments.studies):.3f} |" for n in SEEDS), flush=True)


if __name__ == "__main__":
    main()
