"""Simulated studies whose true values are known, for `calibration.py`. Nothing here uses geomjax."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import signal, stats

Rng = np.random.Generator
TYPICAL_Z = 0.55  # a correlation of 0.5


def long_table(**columns: np.ndarray) -> pd.DataFrame:
    """Broadcasts arrays whose first axis is the study, and lays them out a row per element."""
    arrays = np.broadcast_arrays(*columns.values())
    table = pd.DataFrame({name: array.ravel() for name, array in zip(columns, arrays, strict=True)})
    return table.assign(study=np.repeat(np.arange(len(arrays[0])), arrays[0][0].size))


def autoregressive(rng: Rng, shape: tuple[int, ...], phi: float) -> np.ndarray:
    """Stationary, with unit variance and autocorrelation `phi` along the last axis."""
    noise = rng.normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - phi**2)
    return np.asarray(signal.lfilter([1], [1, -phi], noise))


def correlated(rng: Rng, z: np.ndarray, length: int, phi: float) -> tuple[np.ndarray, np.ndarray]:
    """Two series [..., length] for each z, with correlation tanh z."""
    x, other = autoregressive(rng, (2, *z.shape, length), phi)
    return x, (np.sinh(z)[..., None] * x + other) / np.cosh(z)[..., None]


def correlation(x: np.ndarray, y: np.ndarray, method: str, axis: int = -1) -> np.ndarray:
    if method == "spearman":
        x, y = stats.rankdata(x, axis=axis), stats.rankdata(y, axis=axis)
    return np.asarray(stats.pearsonr(x, y, axis=axis).statistic)  # pyright: ignore


def changes(series: np.ndarray, transform: str) -> np.ndarray:
    if transform == "pairs":
        first, second = np.triu_indices(series.shape[-1], 1)
        return series[..., second] - series[..., first]
    return np.diff(series) if transform == "successive" else series


def task_of_each_run(sizes: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(sizes)), sizes)


@dataclasses.dataclass(frozen=True)
class Curves:
    """Runs of autocorrelated checkpoints. A run's z is `z`, plus its task's effect and its own."""

    sizes: Sequence[int] = (1,)  # runs in each task
    lengths: Sequence[int] = (40,)  # A run's length is drawn from these.
    phi: float = 0.7
    seed_sd: Sequence[float] = (0.3,)  # one for all tasks, or one for each
    task_sd: float = 0.0
    sampled: bool = False
    method: str = "pearson"
    transform: str = "levels"
    z: float = TYPICAL_Z

    def table(self, rng: Rng, studies: int) -> pd.DataFrame:
        task = task_of_each_run(self.sizes)
        x, y = correlated(rng, self._z(rng, studies, task), max(self.lengths), self.phi)
        length = rng.choice(self.lengths, size=(studies, len(task), 1))
        run, step = np.arange(len(task))[:, None], np.arange(max(self.lengths))
        table = long_table(x=x, y=y, task=task[:, None], run=run, step=step, length=length)
        return table.loc[table["step"] < table["length"]]

    def population_value(self, _: Rng) -> float:
        """The correlation in an endless series."""
        rho = np.tanh(self.z)
        return float(rho if self.method == "pearson" else 6 / np.pi * np.arcsin(rho / 2))

    def mean_over_seeds(self, rng: Rng) -> float:
        """tanh of the mean z of 60,000 runs. That is not tanh z: a short series' correlation is biased."""
        means, tasks = [], np.arange(len(self.sizes))
        for length in np.resize(self.lengths, 30).tolist():
            x, y = correlated(rng, self._z(rng, 2_000 // len(tasks), tasks), length, self.phi)
            r = correlation(changes(x, self.transform), changes(y, self.transform), self.method)
            means.append(np.arctanh(np.clip(r, length**-2.0 - 1, 1 - length**-2.0)).mean())
        return float(np.tanh(np.mean(means)))

    def _z(self, rng: Rng, studies: int, task: np.ndarray) -> np.ndarray:
        n_tasks = len(self.sizes)
        effects = rng.normal(size=(studies, n_tasks)) if self.sampled else np.linspace(-1, 1, n_tasks)[None]
        seeds = np.resize(self.seed_sd, n_tasks)[task] * rng.normal(size=(studies, len(task)))
        return self.z + self.task_sd * effects[:, task] + seeds


@dataclasses.dataclass(frozen=True)
class Endpoints:
    """One x and one y per run. Within a task they have correlation tanh z; the tasks lie far apart."""

    sizes: Sequence[int]
    z: float = TYPICAL_Z
    method: str = "pearson"
    tails: int | None = None  # the degrees of freedom of a bivariate t, in place of the normal

    def table(self, rng: Rng, studies: int) -> pd.DataFrame:
        task = task_of_each_run(self.sizes)
        x, y = self._points(rng, studies, len(task))
        return long_table(x=x + 3 * task, y=y + 3 * task, task=task, run=np.arange(len(task)))

    def population_value(self, rng: Rng) -> float:
        if self.tails and self.method == "spearman":  # This one has no closed form.
            return correlation(*self._points(rng, 1, 500_000), self.method).item()
        return Curves(method=self.method, z=self.z).population_value(rng)

    def _points(self, rng: Rng, studies: int, n: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = correlated(rng, np.full(studies, self.z), n, 0)
        scale = np.sqrt(self.tails / rng.chisquare(self.tails, x.shape)) if self.tails else 1
        return scale * x, scale * y


@dataclasses.dataclass(frozen=True)
class Scores:
    """x = task + seed + sentence + noise, each normal with mean 0 and the standard deviation given."""

    sizes: Sequence[int] = (1,)
    sentences: int = 1
    task_sd: float = 0.0
    seed_sd: float = 0.0
    sentence_sd: float = 0.0
    noise_sd: float = 0.0

    def table(self, rng: Rng, studies: int) -> pd.DataFrame:
        task = task_of_each_run(self.sizes)
        x = (
            rng.normal(0, self.task_sd, (studies, len(self.sizes), 1))[:, task]
            + rng.normal(0, self.seed_sd, (studies, len(task), 1))
            + rng.normal(0, self.sentence_sd, (studies, 1, self.sentences))
            + rng.normal(0, self.noise_sd, (studies, len(task), self.sentences))
        )
        run, sentence = np.arange(len(task))[:, None], np.arange(self.sentences)
        length = rng.integers(5, 40, size=(studies, 1, self.sentences))
        return long_table(x=x, task=task[:, None], run=run, sentence=sentence, length=length)


@dataclasses.dataclass(frozen=True)
class SentencePairs:
    """x and y for each run and sentence. Half their variance is the sentence's, which the runs share."""

    runs: int
    sentences: int
    seed_sd: float

    def table(self, rng: Rng, studies: int) -> pd.DataFrame:
        shared = rng.normal(size=(2, studies, 1, self.sentences))
        x, other = (shared + rng.normal(size=(2, studies, self.runs, self.sentences))) / np.sqrt(2)
        z = rng.normal(TYPICAL_Z, self.seed_sd, (studies, self.runs, 1))
        y = (np.sinh(z) * x + other) / np.cosh(z)
        return long_table(x=x, y=y, run=np.arange(self.runs)[:, None], sentence=np.arange(self.sentences))


@dataclasses.dataclass(frozen=True)
class Conditions:
    """Conditions 0 and 1, whose means differ by 1. Runs with the same seed share an effect."""

    seeds: tuple[Sequence[int], Sequence[int]]
    sd: tuple[float, float] = (1.0, 1.0)

    def table(self, rng: Rng, studies: int) -> pd.DataFrame:
        seed = np.concatenate(self.seeds)
        condition = task_of_each_run([len(side) for side in self.seeds])
        noise = np.take(self.sd, condition) * rng.normal(size=(studies, len(seed)))
        x = condition + rng.normal(size=(studies, seed.max() + 1))[:, seed] + noise
        return long_table(x=x, condition=condition, run=seed)
