"""Coverage of nominal 95% intervals, and the level of permutation tests, on seeded simulated studies.

    python -m benchmarks.calibration                       # everything: 10 to 15 minutes on one core
    python -m benchmarks.calibration --only="one run" --studies=500

Each design goes through the public functions. A missing interval counts as a miss. Beside it stands
`scipy.stats.bootstrap` (percentile) of each study's pooled rows, for the first 1,000 studies.
"""

import argparse
import dataclasses
import functools
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from benchmarks import calibration_studies as simulate
from benchmarks.calibration_studies import Conditions, Curves, Endpoints, Rng, Scores, SentencePairs
from geomjax import stats

FULL, SLOW = 5_000, 1_000
NOMINAL, CROSSED, AT_LEAST_90 = (0.93, 0.97), (0.93, 0.99), (0.90, 1.0)
_SCIPY_RESAMPLES = 399
_STUDIES_AT_ONCE = 250


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    simulate: Callable[[Rng, int], pd.DataFrame]
    analyse: Callable[..., pd.DataFrame]
    truth: Callable[[Rng], float] | None  # None for a test, whose null hypothesis is true
    plain: Callable[[pd.DataFrame], tuple[tuple[np.ndarray, ...], Callable[..., Any], bool]] | None = None
    target: tuple[float, float] | None = NOMINAL  # None where the figure is only reported
    studies: int = FULL
    flag_excuses: bool = False  # whether a series that is flagged as too short need not cover
    most_flagged: float = 1.0


@dataclasses.dataclass(frozen=True)
class Outcome:
    studies: int
    rate: float  # of covering, or for a test of p <= 0.05
    flagged: float = 0.0
    covered_or_flagged: float = np.nan
    scipy: float = np.nan

    def meets(self, case: Case, slack: float = 0.0) -> bool:
        low, high = case.target or (0, 1)
        rate = self.covered_or_flagged if case.flag_excuses else self.rate
        return low - slack <= rate <= high + slack and self.flagged < case.most_flagged + slack + 1e-9


def measure(case: Case, studies: int | None = None, *, seed: int = 0, with_scipy: bool = True) -> Outcome:
    studies = studies or case.studies
    data_rng, truth_rng, scipy_rng = np.random.default_rng([seed, zlib.crc32(case.name.encode())]).spawn(3)
    truth = None if case.truth is None else case.truth(truth_rng)
    results, plain = [], []
    for start in range(0, studies, _STUDIES_AT_ONCE):
        table = case.simulate(data_rng, min(_STUDIES_AT_ONCE, studies - start))
        results.append(case.analyse(table, by="study"))
        if with_scipy and case.plain and truth is not None and start < SLOW:
            plain += [_scipy_covers(*case.plain(rows), truth, scipy_rng) for _, rows in table.groupby("study")]
    result = pd.concat(results)
    if truth is None:
        return Outcome(studies, float(np.mean(result["p"] <= 0.05)))
    covered = ((result["low"] <= truth) & (truth <= result["high"])).to_numpy()
    flagged = result["note"].str.contains("too short").to_numpy()
    either = (covered | flagged).mean()
    return Outcome(studies, covered.mean(), flagged.mean(), either, float(np.mean(plain or np.nan)))


def _scipy_covers(
    data: tuple[np.ndarray, ...], statistic: Callable[..., Any], paired: bool, truth: float, rng: Rng
) -> bool:
    with warnings.catch_warnings(action="ignore"):  # Small resamples can be constant.
        low, high = scipy.stats.bootstrap(
            data, statistic, paired=paired, n_resamples=_SCIPY_RESAMPLES, method="percentile", rng=rng
        ).confidence_interval
    return bool(low <= truth <= high)


def _plain_correlation(method: str, transform: str = "levels") -> Callable[[pd.DataFrame], Any]:
    def of(rows: pd.DataFrame) -> Any:
        pair = rows[["x", "y"]].to_numpy().T
        if transform != "levels":
            runs = np.split(pair, np.flatnonzero(np.diff(rows["run"])) + 1, axis=1)
            pair = np.concatenate([simulate.changes(run, transform) for run in runs], axis=1)
        return tuple(pair), lambda x, y, axis: simulate.correlation(x, y, method, axis), True

    return of


def _plain_mean(rows: pd.DataFrame) -> Any:
    return (rows["x"].to_numpy(),), np.mean, False


def _plain_weighted_mean(rows: pd.DataFrame) -> Any:
    return (rows["x"].to_numpy(), rows["length"].to_numpy()), lambda x, w, axis: np.average(x, axis, w), True


def _plain_difference(rows: pd.DataFrame) -> Any:
    sides = tuple(side.to_numpy() for _, side in rows.groupby("condition")["x"])
    return sides, lambda a, b, axis: b.mean(axis) - a.mean(axis), False


def _correlate(**options: Any) -> Callable[..., pd.DataFrame]:
    return functools.partial(stats.correlate, x="x", y="y", runs="separate", **options)


def _mean(**options: Any) -> Callable[..., pd.DataFrame]:
    return functools.partial(stats.mean_interval, value="x", runs="separate", **options)


def _exactly(value: float) -> Callable[[Rng], float]:
    return lambda _: value


def _pooled(name: str, curves: Curves, interval: str = "t", **case: Any) -> Case:
    roles = {"run": "run", "along": "step", "task": "task", "tasks": "sampled" if curves.sampled else "fixed"}
    analyse = _correlate(**roles, method=curves.method, transform=curves.transform, interval=interval)
    plain = _plain_correlation(curves.method, curves.transform)
    return Case(name, curves.table, analyse, curves.mean_over_seeds, plain, **case)


def _single(name: str, curves: Curves, options: dict[str, Any], **case: Any) -> Case:
    curves = dataclasses.replace(curves, seed_sd=[0])
    analyse = _correlate(method=curves.method, transform=curves.transform, **options)
    plain = _plain_correlation(curves.method, curves.transform)
    return Case(name, curves.table, analyse, curves.population_value, plain, **case)


def _runs_and_tasks() -> list[Case]:
    def sampled(sizes: Sequence[int]) -> Curves:
        return Curves(sizes, task_sd=0.3, sampled=True)

    return [
        *(_pooled(f"runs: {n}", Curves([n])) for n in (3, 5, 10, 20)),
        _pooled("runs: 3, Spearman", Curves([3], method="spearman")),
        _pooled("runs: 3 of 15 to 60 checkpoints", Curves([3], lengths=[15, 30, 60])),
        _pooled("runs: 3, successive", Curves([3], transform="successive")),
        _pooled("runs: 3 of 15 checkpoints, pairs", Curves([3], lengths=[15], transform="pairs")),
        _pooled("runs: 3, percentile", Curves([3]), "percentile", target=None, studies=SLOW),
        _pooled("fixed tasks: 3 of 2 runs", Curves([2, 2, 2], task_sd=0.4)),
        _pooled("fixed tasks: 3 of 2 runs, unequal spread", Curves([2, 2, 2], seed_sd=[0.1, 0.1, 1.0], task_sd=0.4)),
        _pooled("fixed tasks: 2, 3, 5 runs, the pair spreads most", Curves([2, 3, 5], seed_sd=[0.9, 0.2, 0.2])),
        _pooled("fixed tasks: 3 of 3 runs", Curves([3, 3, 3], task_sd=0.4)),
        _pooled(
            "fixed tasks: 2, 3, 5 runs, unequal spread",
            Curves([2, 3, 5], seed_sd=[0.2, 0.6, 0.3], task_sd=0.4),
        ),
        _pooled("fixed tasks: 3, 1, 1, 1 runs", Curves([3, 1, 1, 1], task_sd=0.4)),
        *(_pooled(f"sampled tasks: {n} of 3 runs", sampled([3] * n)) for n in (3, 4, 8)),
        _pooled("sampled tasks: 3, 1, 1, 1 runs", sampled([3, 1, 1, 1])),
    ]


def _one_run() -> list[Case]:
    def blocks(length: int, phi: float, label: str = "", curves: Curves | None = None, **case: Any) -> Case:
        curves = dataclasses.replace(curves or Curves(), lengths=[length], phi=phi)
        name = f"one run: {length} checkpoints, autocorrelation {phi}{label}"
        return _single(name, curves, {"along": "step"}, **{"target": AT_LEAST_90, "studies": SLOW, **case})

    def mean(length: int, phi: float, **case: Any) -> Case:
        name = f"one run: {length} checkpoints, autocorrelation {phi}, mean"
        table = Curves(lengths=[length], phi=phi).table
        return Case(name, table, _mean(along="step"), _exactly(0), _plain_mean, AT_LEAST_90, SLOW, **case)

    slower = [(100, 0.9), (100, 0.95), (100, 0.99), (600, 0.95), (600, 0.99)]
    return [
        blocks(40, 0.7, studies=FULL),
        blocks(100, 0.7, studies=FULL, most_flagged=0.1),
        blocks(600, 0.7),
        blocks(100, 0.7, ", Spearman", Curves(method="spearman"), most_flagged=0.1),
        blocks(100, 0.7, ", successive", Curves(transform="successive"), most_flagged=0.1),
        blocks(40, 0.7, ", pairs", Curves(transform="pairs")),
        mean(100, 0.7, most_flagged=0.1),
        *(blocks(length, phi, flag_excuses=True) for length, phi in slower),
        *(mean(length, 0.95, flag_excuses=True) for length in (100, 600)),
    ]


def _rows() -> list[Case]:
    def rows(n: int, method: str, interval: str = "t", **case: Any) -> Case:
        name = f"rows: {n}, {method.title()}" + (f", {interval}" if interval != "t" else "")
        return _single(name, Curves(lengths=[n], phi=0, method=method), {"interval": interval}, **case)

    def across(name: str, sizes: Sequence[int], tasks: str = "fixed", method: str = "pearson", **shape: Any) -> Case:
        analyse = _correlate(run="run", task="task", tasks=tasks, method=method)
        runs = Endpoints(sizes, method=method, **shape)
        return Case(f"across runs: {name}", runs.table, analyse, runs.population_value, _plain_correlation(method))

    return [
        rows(20, "spearman"),
        rows(20, "pearson"),
        rows(100, "spearman", studies=SLOW),
        *(rows(200, "pearson", interval, studies=SLOW) for interval in ("percentile", "bca")),
        across("8", [8]),
        across("8, Spearman", [8], method="spearman"),
        across("8, correlation 0.85", [8], z=1.25),
        across("8, correlation 0.85, Spearman", [8], method="spearman", z=1.25),
        across("8, heavy tails", [8], tails=5),
        across("8, heavy tails, Spearman", [8], method="spearman", tails=5),
        across("25, very heavy tails, Spearman", [25], method="spearman", tails=3),
        across("6 fixed tasks of 2", [2] * 6),
        across("3 fixed tasks of 3", [3] * 3),
        across("3 fixed tasks of 3, Spearman", [3] * 3, method="spearman"),
        across("4 fixed tasks of 5", [5] * 4),
        across("3 sampled tasks of 5", [5] * 3, "sampled"),
        across("8 sampled tasks of 3", [3] * 8, "sampled"),
    ]


def _sentences() -> list[Case]:
    def crossed(name: str, sizes: list[int], seed_sd: float, task_sd: float = 0, noise: float = 0.7) -> Case:
        scores = Scores(sizes, 50, task_sd, seed_sd, sentence_sd=1, noise_sd=noise)
        analyse = _mean(run="run", task="task", sentence="sentence", tasks="sampled" if task_sd else "fixed")
        return Case(f"crossed: {name}", scores.table, analyse, _exactly(0), _plain_mean, CROSSED)

    def correlations(runs: int, seed_sd: float) -> Case:
        table, analyse = SentencePairs(runs, 100, seed_sd).table, _correlate(run="run", sentence="sentence")
        truth = Curves(lengths=[100], phi=0, seed_sd=[seed_sd], method="spearman").mean_over_seeds
        name = f"crossed: Spearman, {runs} runs, seeds' sd {seed_sd}"
        return Case(name, table, analyse, truth, _plain_correlation("spearman"), CROSSED, SLOW)

    alone = Scores(sentences=50, sentence_sd=1).table
    weighted = _mean(sentence="sentence", weight="length")
    return [
        Case("sentences: 50, weighted mean", alone, weighted, _exactly(0), _plain_weighted_mean),
        crossed("mean, 3 runs, seeds dominate", [3], 1.0),
        crossed("mean, 3 runs, both matter", [3], 0.25),
        crossed("mean, 3 runs, sentences dominate", [3], 0.02),
        crossed("mean, 3 runs, noise dominates", [3], 0.02, noise=5),
        crossed("mean, 10 runs, both matter", [10], 0.45),
        crossed("mean, 3 fixed tasks of 3 runs", [3] * 3, 0.45),
        crossed("mean, 3 sampled tasks of 2 runs", [2] * 3, 0.2, task_sd=0.3),
        correlations(3, 0.2),
    ]


def _others() -> list[Case]:
    def compare(name: str, conditions: Conditions) -> Case:
        analyse = functools.partial(stats.compare, value="x", condition="condition", run="run")
        return Case(f"conditions: {name}", conditions.table, analyse, _exactly(1), _plain_difference)

    def variance(sizes: Sequence[int], part: str, truth: float) -> Case:
        def analyse(table: pd.DataFrame, by: str) -> pd.DataFrame:
            result = stats.variance_components(table, value="x", task="task", run="run", by=by, runs="separate")
            prefix = "" if part == "share" else f"{part}_"
            return result.assign(low=result[f"{prefix}low"], high=result[f"{prefix}high"])

        name = f"variance: {part.replace('_', ' ')}, {', '.join(map(str, sizes))} runs"
        return Case(name, Scores(sizes, task_sd=1, seed_sd=1).table, analyse, _exactly(truth))

    def mean_of_x(rows: pd.DataFrame) -> float:
        return rows["x"].to_numpy().mean()

    function = functools.partial(stats.bootstrap, statistic=mean_of_x, run="run", resamples=100)
    three_runs = Scores([3], 10, seed_sd=1, noise_sd=1).table
    return [
        Case("a user's function: 3 runs", three_runs, function, _exactly(0), _plain_mean, studies=SLOW),
        compare("paired, 3 seeds", Conditions((range(3), range(3)))),
        compare("unpaired, 3 and 3 seeds", Conditions((range(3), range(3, 6)))),
        compare("unpaired, 3 and 6 seeds, unequal spread", Conditions((range(3), range(3, 9)), (2, 1))),
        variance([3, 3, 3], "share", 0.5),
        variance([3, 1, 1, 1], "share", 0.5),
        variance([2, 3, 8], "task_variance", 1),
        variance([2, 3, 8], "seed_variance", 1),
    ]


def _tests() -> list[Case]:
    def level(name: str, table: Any, analyse: Any, studies: int = FULL) -> Case:
        most = 0.05 + 2.576 * (0.05 * 0.95 / studies) ** 0.5  # A true 5% passes 199 times in 200.
        return Case(f"test: {name}", table, analyse, None, target=(0, most), studies=studies)

    warping = functools.partial(stats.compare_trajectories, value="x", run="run", along="step", task="task")

    def walks(sizes: Sequence[int]) -> Any:
        return Curves(sizes, lengths=[15, 18, 20], phi=0.95).table

    return [
        level("across 5 runs, Spearman", Endpoints([5], z=0).table, _correlate(run="run")),
        level("across 6 runs, Pearson", Endpoints([6], z=0).table, _correlate(run="run", method="pearson")),
        level("across 3 + 4 runs of two tasks", Endpoints([3, 4], z=0).table, _correlate(run="run", task="task")),
        level("trajectories, 3, 1, 1, 1 runs", walks([3, 1, 1, 1]), warping),
        level("trajectories, 3 tasks of 3 runs", walks([3] * 3), warping),
        level("trajectories, 4 tasks of 5 runs, sampled", walks([5] * 4), warping, SLOW),
    ]


CASES = [*_runs_and_tasks(), *_one_run(), *_rows(), *_sentences(), *_others(), *_tests()]


def _row(case: Case, outcome: Outcome) -> str:
    scipy_cell = "" if np.isnan(outcome.scipy) else f"{outcome.scipy:.3f}"
    flags = ""
    if case.name.startswith("one run"):
        flags = f"{outcome.flagged:.3f} flagged"
        flags += f", {outcome.covered_or_flagged:.3f} covered or flagged" if case.flag_excuses else ""
    target = "none" if case.target is None else "{:.2g} to {:.2g}".format(*case.target)
    target += "" if outcome.meets(case) else " MISSED"
    return f"| {case.name} | {outcome.studies} | {outcome.rate:.3f} | {scipy_cell} | {flags} | {target} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the designs whose names contain this")
    parser.add_argument("--studies", type=int, help="instead of 5,000, or 1,000 for the slow designs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no_scipy", action="store_true", help="leave out the plain bootstrap")
    arguments = parser.parse_args()
    cases = [case for case in CASES if arguments.only in case.name]
    if not cases:
        parser.error(f"no design has {arguments.only!r} in its name")

    print("| Design | Studies | Coverage, or a test's level | SciPy on rows | Too short | Target |")
    print("|---|---|---|---|---|---|")
    missed = 0
    for case in cases:
        outcome = measure(case, arguments.studies, seed=arguments.seed, with_scipy=not arguments.no_scipy)
        missed += not outcome.meets(case)
        print(_row(case, outcome), flush=True)
    print(f"\n{missed} of {len(cases)} designs missed their targets, in {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
