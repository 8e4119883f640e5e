"""False alarms and power of the search for outlying runs and for kinds of run.

python -m benchmarks.run_map                    # simulated studies
python -m benchmarks.run_map --data=data/seeds  # and draws from the 100 runs of hans_100_runs.csv
"""

import argparse
import pathlib
from collections.abc import Callable

import numpy as np

from benchmarks.calibration_studies import Rng
from benchmarks.pairs import distances
from benchmarks.seeds import Check, measure, read_hans
from geomjax.stats.kinds import kinds_of
from geomjax.stats.outliers import outlying_points

SEEDS = (5, 8, 16)
STEPS = np.linspace(0, 1, 30)
Runs = Callable[[Rng, int], np.ndarray]  # [runs, checkpoints or dimensions]


def offsets(rng: Rng, n: int) -> np.ndarray:
    return rng.normal(size=(n, 1)) + rng.normal(0, 0.1, (n, len(STEPS)))


def noise(rng: Rng, n: int) -> np.ndarray:
    return rng.normal(size=(n, len(STEPS)))


def walks(rng: Rng, n: int) -> np.ndarray:
    return noise(rng, n).cumsum(axis=1)


def transitions(rng: Rng, n: int, late: float = 0) -> np.ndarray:
    """Each run rises from 0 to 1 at a time of its own. Every other run is `late` standard deviations later."""
    times = 0.3 + 0.06 * (rng.normal(size=(n, 1)) + late * (np.arange(n)[:, None] % 2))
    return 1 / (1 + np.exp((times - STEPS) / 0.02)) + rng.normal(0, 0.01, (n, len(STEPS)))


def spaces(rng: Rng, n: int, *, first: float = 1, n_kinds: int = 1) -> np.ndarray:
    """Runs that are all about equally far apart. `first` scales one; kinds add a third to the squared distance."""
    runs = rng.normal(size=(n, 300)) * rng.lognormal(0, 0.02, (n, 1))
    runs[0] *= first
    return runs + rng.normal(0, np.sqrt(1 / 3), (n_kinds, 300))[np.arange(n) % n_kinds]


def dip(rng: Rng, n: int) -> np.ndarray:
    """One run drops by 8 standard deviations for three checkpoints, and recovers."""
    curves = noise(rng, n)
    curves[0, 10:13] -= 8
    return curves


def share(runs: Runs, n: int, event: Callable[[list[int], np.ndarray], bool], *, are_curves: bool = True) -> Check:
    """Searches as `map_curves` or `map_pairs` does, one study at a time, since their groups would be one family."""

    def check(rng: Rng, studies: int) -> float:
        happened = []
        for _ in range(studies):
            points = runs(rng, n)
            outliers = outlying_points(distances(points), 0.05)
            usual = np.delete(points, outliers, axis=0)
            between = np.abs(usual - usual[:, None]).mean(axis=-1) if are_curves else distances(usual)
            happened.append(event(outliers, kinds_of(between, 0.05)))
        return float(np.mean(happened))

    return check


def any_outlier(outliers: list[int], kinds: np.ndarray) -> bool:
    return bool(outliers)


def first_is_outlier(outliers: list[int], kinds: np.ndarray) -> bool:
    return 0 in outliers


def several_kinds(outliers: list[int], kinds: np.ndarray) -> bool:
    return bool(kinds.max() > 1)


ALIKE: dict[str, Runs] = {
    "curves that differ by an offset": offsets,
    "independent noise": noise,
    "random walks": walks,
    "a sudden rise, at a normal time": transitions,
    "similarities": spaces,
}
PLANTED: dict[str, Callable[[int], Check]] = {
    "one curve dips by 8 sd for 3 of 30 checkpoints": lambda n: share(dip, n, first_is_outlier),
    "one run is 1.5 times as far from the centre": lambda n: share(
        lambda rng, n: spaces(rng, n, first=1.5), n, first_is_outlier, are_curves=False
    ),
    "half of the runs rise 8 sd later": lambda n: share(lambda rng, n: transitions(rng, n, 8), n, several_kinds),
    **{
        f"{k} kinds, with a third more squared distance between them": lambda n, k=k: share(
            lambda rng, n: spaces(rng, n, n_kinds=k), n, several_kinds, are_curves=False
        )
        for k in (2, 3)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=1_000)
    parser.add_argument("--data", type=pathlib.Path, help="the folder of hans_100_runs.csv")
    arguments = parser.parse_args()
    alike = dict(ALIKE)
    if arguments.data:
        scores = read_hans(arguments.data)
        alike["HANS"] = lambda rng, n: rng.choice(scores, n, replace=False)
    rows = {
        f"{name}: {what}": [share(runs, n, event, are_curves=name not in ("similarities", "HANS")) for n in SEEDS]
        for what, event in (("any outlier", any_outlier), ("several kinds", several_kinds))
        for name, runs in alike.items()
    }
    for name, checks in (rows | {name: list(map(check, SEEDS)) for name, check in PLANTED.items()}).items():
        print(f"| {name} |", *(f"{measure(name, check, arguments.studies):.3f} |" for check in checks), flush=True)


if __name__ == "__main__":
    main()
