"""Times `stats.read_table` against `pandas.read_csv` on a million rows: python -m benchmarks.table_speed"""

import csv
import pathlib
import tempfile
import time
from collections.abc import Callable

import numpy as np
import pandas as pd

from geomjax import stats

ROWS, REPEATS = 1_000_000, 9


def results() -> pd.DataFrame:
    generator, rows = np.random.default_rng(0), np.arange(ROWS)
    return pd.DataFrame(
        {
            "task": np.array(["deu", "rus", "zho", "fra"])[rows * 4 // ROWS],
            "seed": rows // 50_000 % 5,
            "step": rows % 50_000 * 10,
            "loss": generator.gamma(2, size=ROWS),
            "bleu": generator.uniform(0, 40, ROWS).round(2),
        }
    )


def seconds(read: Callable[[pathlib.Path], pd.DataFrame], path: pathlib.Path) -> tuple[float, float]:
    """On the clock, and summed over processors."""
    wall, processor = time.perf_counter(), time.process_time()
    read(path)
    return time.perf_counter() - wall, time.process_time() - processor


def main() -> None:
    full = results()
    gapped = full.assign(task=full["task"] + " to eng", bleu=full["bleu"].where(full["step"] % 100 == 0))
    cases = {
        "plain": (full, csv.QUOTE_MINIMAL),
        "quoted": (full, csv.QUOTE_NONNUMERIC),
        "with spaces and gaps": (gapped, csv.QUOTE_MINIMAL),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder) / "results.csv"
        for name, (table, quoting) in cases.items():
            table.to_csv(path, index=False, quoting=quoting)
            pd.testing.assert_frame_equal(stats.read_table(path), table, check_exact=True)
            # In turns, so that a busy moment of the machine slows both.
            times = [[seconds(read, path) for read in (stats.read_table, pd.read_csv)] for _ in range(REPEATS)]
            ours, theirs = np.median(times, axis=0)
            print(
                f"{name}: geomjax {ours[0]:.2f} s, pandas {theirs[0]:.2f} s: {ours[0] / theirs[0]:.1f} times as long "
                f"({ours[1] / theirs[1]:.1f} in processor time)"
            )


if __name__ == "__main__":
    main()
