"""Coverage of the next-seed interval, and of the intervals for shared runs, bounded scores and crossed factors.

    python -m benchmarks.seeds                    # simulated studies
    python -m benchmarks.seeds --data=data/seeds  # and draws from real ones: hans_100_runs.csv, atari100k.csv

A study of real data draws its runs, with replacement, from 100 published ones, whose mean is then the truth.
"""

import argparse
import pathlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from benchmarks.calibration_studies import Conditions, Curves, Rng, Scores, long_table
from geomjax import stats

Check = Callable[[Rng, int], float]  # The share of this many studies in which an interval holds.


def holds(results: pd.DataFrame, truth: Any, prefix: str = "") -> float:
    """A missing interval counts as a miss."""
    return float(
        np.mean((results[f"{prefix}low"].to_numpy() <= truth) & (truth <= results[f"{prefix}high"].to_numpy()))
    )


def next_mean(sizes: Sequence[int], **options: str) -> Check:
    def check(rng: Rng, studies: int) -> float:
        is_sampled = options.get("tasks") == "sampled"
        table = Scores(sizes, seed_sd=1, task_sd=float(is_sampled)).table(rng, studies)
        results = stats.mean_interval(table, value="x", run="run", task="task", by="study", runs="separate", **options)
        sd = np.sqrt(2) if is_sampled else 1 / np.sqrt(len(sizes))
        return holds(results, rng.normal(0, sd, studies), "next_")

    return check


def next_correlation(runs: int) -> Check:
    def check(rng: Rng, studies: int) -> float:
        roles = {"x": "x", "y": "y", "run": "run", "along": "step", "by": "study", "method": "pearson"}
        following = stats.correlate_runs(Curves([1]).table(rng, studies), **roles)["estimate"].to_numpy()
        return holds(stats.correlate(Curves([runs]).table(rng, studies), **roles), following, "next_")

    return check


def next_difference(first: range, second: range) -> Check:
    def check(rng: Rng, studies: int) -> float:
        table = Conditions((first, second)).table(rng, studies)
        results = stats.compare(table, value="x", condition="condition", run="run", by="study")
        return holds(results, rng.normal(1, np.sqrt(2) if first == second else 2, studies), "next_")

    return check


def crossed_table(rng: Rng, studies: int, tasks: int, runs: int, task_sd: float = 0) -> pd.DataFrame:
    """Every model on every task. Its effect and its noise on each task have unit variance."""
    shapes = (studies, tasks, runs), (studies, 1, runs), (studies, tasks, 1)
    noise, model, task = (rng.normal(size=shape) for shape in shapes)
    return long_table(x=noise + model + task_sd * task, task=np.arange(tasks)[:, None], run=np.arange(runs))


def shared(runs: int, *, kept: float = 1, tasks: str = "fixed", prefix: str = "") -> Check:
    def check(rng: Rng, studies: int) -> float:
        table = crossed_table(rng, studies, 8, runs, task_sd=float(tasks == "sampled"))
        table = table.assign(x=table["x"] + (0 if tasks == "sampled" else 5 * (table["task"] - 3.5)))
        table = table.loc[(rng.random(len(table)) < kept) | (table["run"] < 2)]
        results = stats.mean_interval(table, value="x", run="run", task="task", by="study", runs="shared", tasks=tasks)
        return holds(results, rng.normal(0, np.sqrt(1 + 1 / 8), studies) if prefix else 0, prefix)

    return check


def component(factor: str, tasks: int, runs: int) -> Check:
    def check(rng: Rng, studies: int) -> float:
        table = crossed_table(rng, studies // 10, tasks, runs, task_sd=1)  # Each takes a tenth of a second.
        results = stats.crossed_variance(table, value="x", factors=["task", "run"], by="study")
        return holds(results.loc[results["factor"] == factor], 1)

    return check


def called_equivalent(seeds: int, margin: float) -> Check:
    """The true difference is 1, with a standard deviation of √2 for a seed."""

    def check(rng: Rng, studies: int) -> float:
        table = Conditions((range(seeds), range(seeds))).table(rng, studies)
        results = stats.compare(table, value="x", condition="condition", run="run", by="study", margin=margin)
        return float(results["equivalent"].mean())

    return check


SIMULATED: dict[str, Check] = {
    **{f"next seed: mean, {n} runs": next_mean([n]) for n in (3, 5, 10)},
    "next seed: mean, 4 fixed tasks of 5 runs": next_mean([5] * 4),
    "next seed: mean, 3 fixed tasks of 3 runs": next_mean([3] * 3),
    "next seed: mean, fixed tasks of 3, 1, 1, 1 runs": next_mean([3, 1, 1, 1]),
    "next seed: mean, 5 sampled tasks of 3 runs": next_mean([3] * 5, tasks="sampled"),
    "next seed: mean, 5 shared runs": shared(5, prefix="next_"),
    **{f"next seed: correlation, {n} runs": next_correlation(n) for n in (3, 10)},
    "next seed: paired difference, 3 seeds": next_difference(range(3), range(3)),
    "next seed: unpaired difference, 5 and 5 seeds": next_difference(range(5), range(5, 10)),
    "shared: 3 runs on 8 tasks": shared(3),
    "shared: 6 runs on 8 tasks, a fifth missing": shared(6, kept=0.7),
    "shared: 5 runs on 8 sampled tasks": shared(5, tasks="sampled"),
    "crossed variance: a factor of 3 levels, against 8": component("run", 8, 3),
    "crossed variance: a factor of 8 levels, against 3": component("task", 8, 3),
    "crossed variance: the residual": component("residual", 8, 3),
    "called equivalent: 5 seeds, the difference on the margin": called_equivalent(5, 1),
    "called equivalent: 5 seeds, 3.2 standard errors inside it": called_equivalent(5, 3),
}


def read_hans(folder: pathlib.Path) -> np.ndarray:
    """[100 runs, 30 subcases], from McCoy, Min and Linzen (2020)."""
    return pd.read_csv(folder / "hans_100_runs.csv").iloc[:100, -30:].to_numpy(float)


def hans(scores: np.ndarray, n: int, *, by_task: bool = False, prefix: str = "", **options: Any) -> Check:
    def check(rng: Rng, studies: int) -> float:
        studies = studies // 10 if by_task else studies
        drawn = scores[rng.integers(len(scores), size=(studies, n))]
        table = long_table(x=drawn, run=np.arange(n)[:, None], task=np.arange(scores.shape[1]))
        truth = scores[rng.integers(len(scores), size=studies)] if prefix else np.tile(scores.mean(0), (studies, 1))
        if not by_task:
            results = stats.mean_interval(table, value="x", run="run", task="task", by="study", **options)
            return holds(results, truth.mean(axis=1), prefix)
        results = stats.mean_interval(table, value="x", run="run", by=["study", "task"], **options)
        varies = results["low"].notna().to_numpy()  # Runs that all score 1 get no interval.
        return holds(results.loc[varies], truth.ravel()[varies], prefix)

    return check


def atari(folder: pathlib.Path, runs: int, statistic: str) -> Check:
    """SPR and DrQ(eps), from Agarwal and others (2021): 100 runs on each of 26 games."""

    def check(rng: Rng, studies: int) -> float:
        published = pd.read_csv(folder / "atari100k.csv").set_index(["algo", "game", "run"])["hns"].unstack()
        scores = np.array([published.loc[name] for name in ("DrQ(eps)", "SPR")])
        studies //= 10
        drawn = np.take_along_axis(scores[None], rng.integers(100, size=(studies, 2, 26, runs)), axis=-1)
        table = long_table(x=drawn, algo=np.arange(2)[:, None, None], task=np.arange(26)[:, None])
        if statistic == "interquartile mean":
            own = table.loc[table["algo"] == 1].drop(columns="algo")
            results = stats.interquartile_mean(own, value="x", task="task", by="study", resamples=200)
            return holds(results, scipy.stats.trim_mean(scores[1].ravel(), 0.25))
        results = stats.probability_of_improvement(table, value="x", condition="algo", task="task", by="study")
        return holds(results, np.mean(scipy.stats.mannwhitneyu(scores[1], scores[0], axis=1).statistic) / 100**2)

    return check


def real(folder: pathlib.Path) -> dict[str, Check]:
    scores, checks = read_hans(folder), {}
    for n in (3, 5, 10):
        checks |= {
            f"HANS: {n} runs, taken as separate": hans(scores, n, runs="separate"),
            f"HANS: {n} runs, shared": hans(scores, n, runs="shared"),
            f"HANS: {n} runs, shared, next seed": hans(scores, n, prefix="next_", runs="shared"),
            f"HANS: {n} runs, each subcase": hans(scores, n, by_task=True),
            f"HANS: {n} runs, each subcase, bounds": hans(scores, n, by_task=True, bounds=(0, 1)),
            f"HANS: {n} runs, each subcase, next seed": hans(scores, n, by_task=True, prefix="next_", bounds=(0, 1)),
            f"Atari: {n} runs, interquartile mean": atari(folder, n, "interquartile mean"),
            f"Atari: {n} runs, probability of improvement": atari(folder, n, "improvement"),
        }
    return checks


def measure(name: str, check: Check, studies: int) -> float:
    return check(np.random.default_rng(zlib.crc32(name.encode())), studies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the designs whose names contain this")
    parser.add_argument("--studies", type=int, default=5_000, help="the slow designs take a tenth as many")
    parser.add_argument("--data", type=pathlib.Path, help="the folder of hans_100_runs.csv and atari100k.csv")
    arguments = parser.parse_args()
    for name, check in (SIMULATED | (real(arguments.data) if arguments.data else {})).items():
        if arguments.only in name:
            print(f"| {name} | {measure(name, check, arguments.studies):.3f} |", flush=True)


if __name__ == "__main__":
    main()
