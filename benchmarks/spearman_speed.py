"""A Spearman interval from 10,000 resamples of 20,000 rows: geomjax against `scipy.stats.bootstrap`.

    python -m benchmarks.spearman_speed [--rows=20000] [--resamples=10000] [--ties]

Both compute a percentile interval, ranking afresh in every resample, each in a process of its own so that its
peak memory is its own. SciPy gets the fastest of several vectorised statistics and batch sizes, found by a
trial that is not counted in its time. The target is 5 times faster, in under 1 GB.
"""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats

from geomjax import stats

_BATCHES = (2, 8, 32, 128)
_TRIAL_RESAMPLES = 256


class Timing(NamedTuple):
    seconds: float
    peak_megabytes: float
    low: float
    high: float


def ranks_then_products(x: np.ndarray, y: np.ndarray, axis: int) -> np.ndarray:
    a, b = (scipy.stats.rankdata(values, axis=axis) - (x.shape[axis] + 1) / 2 for values in (x, y))
    return np.vecdot(a, b, axis=axis) / np.sqrt(np.vecdot(a, a, axis=axis) * np.vecdot(b, b, axis=axis))


def spearmanrho(x: np.ndarray, y: np.ndarray, axis: int) -> np.ndarray:
    return scipy.stats.spearmanrho(x, y, axis=axis).statistic


_STATISTICS = [ranks_then_products] + [spearmanrho] * hasattr(scipy.stats, "spearmanrho")


def time_geomjax(data: np.ndarray, resamples: int) -> Timing:
    table, start = pd.DataFrame({"x": data[0], "y": data[1]}), time.perf_counter()
    result = stats.correlate(table, x="x", y="y", interval="percentile", resamples=resamples)
    return _finish(start, result["low"].item(), result["high"].item())


def time_scipy(data: np.ndarray, resamples: int, statistic: Callable[..., Any], batch: int) -> Timing:
    start = time.perf_counter()
    options = {"paired": True, "vectorized": True, "method": "percentile", "rng": np.random.default_rng(0)}
    result = scipy.stats.bootstrap(tuple(data), statistic, n_resamples=resamples, batch=batch, **options)
    return _finish(start, *result.confidence_interval)


def _finish(start: float, low: float, high: float) -> Timing:
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Timing(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6, low, high)


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fastest_for_scipy(data: np.ndarray) -> tuple[Callable[..., Any], int]:
    settings = itertools.product(_STATISTICS, _BATCHES)
    return min(settings, key=lambda setting: time_scipy(data, _TRIAL_RESAMPLES, *setting).seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--resamples", type=int, default=10_000)
    parser.add_argument("--ties", action="store_true", help="round the values to one decimal")
    arguments = parser.parse_args()
    data = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], arguments.rows).T.copy()
    data = data.round(1) if arguments.ties else data

    statistic, batch = _in_a_new_process(fastest_for_scipy, data)
    ours = _in_a_new_process(time_geomjax, data, arguments.resamples)
    theirs = _in_a_new_process(time_scipy, data, arguments.resamples, statistic, batch)
    print(f"{arguments.resamples:,} resamples of {arguments.rows:,} rows")
    peer = f"SciPy {scipy.__version__} ({statistic.__name__}, batch={batch})"
    for name, (seconds, peak, low, high) in (("geomjax", ours), (peer, theirs)):
        print(f"{name}: {seconds:.2f} s, peak {peak:.0f} MB, interval {low:.4f} to {high:.4f}")
    print(f"geomjax is {theirs.seconds / ours.seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
