"""The level and the power of the own-run test, on seeded simulated studies.

    python -m benchmarks.own_run                  # about 15 minutes on one core
    python -m benchmarks.own_run --only=4x3x20 --studies=100

A study has 40 series. In one, the *link* is its correlation with the run's true deviation in quality; the rest are
unrelated. Half the variance of quality between seeds is jitter from the test set, which no indicator can follow.
"""

import argparse
import dataclasses
import zlib

import numpy as np
import pandas as pd

from benchmarks.calibration_studies import Rng, autoregressive
from geomjax import stats

SERIES = 40
MEMORY = 0.7
KINDS = ("autocorrelated", "wild start", "random walks", "lasting offsets")


@dataclasses.dataclass(frozen=True)
class Design:
    tasks: int
    seeds: int
    checkpoints: int

    def __str__(self) -> str:
        return f"{self.tasks}x{self.seeds}x{self.checkpoints}"


DESIGNS = [Design(4, 5, 40), Design(4, 3, 20), Design(3, 3, 12), Design(1, 5, 20), Design(1, 3, 20), Design(1, 3, 100)]


def deviations(rng: Rng, shape: tuple[int, ...], kind: str) -> np.ndarray:
    """About unit variance, along the last axis."""
    if kind == "random walks":
        return rng.normal(size=shape).cumsum(axis=-1) / np.sqrt(shape[-1] / 2)
    moving = autoregressive(rng, shape, MEMORY)
    return (moving + rng.normal(size=(*shape[:-1], 1))) / np.sqrt(2) if kind == "lasting offsets" else moving


def study(rng: Rng, design: Design, link: float, kind: str = KINDS[0], series: int = SERIES) -> pd.DataFrame:
    """Series 0 is the linked one. Every curve rises and levels off, far more than seeds differ."""
    shape = dataclasses.astuple(design)
    true, x = deviations(rng, shape, kind), deviations(rng, (series, *shape), kind)
    y = true + rng.normal(size=shape)
    x[0] = link * true + np.sqrt(1 - link**2) * x[0]
    progress = np.arange(design.checkpoints) / design.checkpoints
    spread = 1 + 8 * np.exp(-10 * progress) if kind == "wild start" else 1
    curve = 50 * (1 - np.exp(-4 * progress))
    table = pd.DataFrame(np.indices(x.shape).reshape(4, -1).T, columns=["series", "task", "seed", "step"])
    return table.assign(x=(curve + spread * x).ravel(), y=np.broadcast_to(curve + spread * y, x.shape).ravel())


def outcomes(design: Design, link: float, kind: str, studies: int, series: int = SERIES) -> pd.DataFrame:
    """For each study: the result of series 0, and whether any series was found."""
    rng, rows = np.random.default_rng(zlib.crc32(f"{design} {link} {kind}".encode())), []
    for number in range(studies):
        table = study(rng, design, link, kind, series)
        roles = {"run": "seed", "along": "step", "task": "task", "by": "series", "runs": "separate"}
        result = stats.own_run_test(table, x="x", y="y", **roles, seed=number, resamples=999)
        found = result["p_family"] <= 0.05
        rows.append({**result.iloc[0], "found": found.iloc[0], "any_found": found.any()})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="one design, as TASKSxSEEDSxCHECKPOINTS")
    parser.add_argument("--studies", type=int, default=400)
    arguments = parser.parse_args()
    designs = [Design(*map(int, arguments.only.split("x")))] if arguments.only else DESIGNS
    titles = [*(f"False alarms: {kind}" for kind in KINDS), "Found at 0.5", "0.7", "1"]
    print("| Design |", " | ".join(titles), "| At 0.7: estimate | detectable | interval covers |")
    for design in designs:
        cells = [outcomes(design, 0, kind, arguments.studies)["any_found"].mean() for kind in KINDS]
        linked = {link: outcomes(design, link, KINDS[0], arguments.studies) for link in (0.5, 0.7, 1)}
        cells += [results["found"].mean() for results in linked.values()]
        results, mean = linked[0.7], linked[0.7]["estimate"].mean()
        cells += [mean, results["detectable"].median(), ((results["low"] <= mean) & (mean <= results["high"])).mean()]
        print(f"| {design} |", " | ".join(f"{cell:.3f}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
