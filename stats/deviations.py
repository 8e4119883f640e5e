"""How far each run is ahead of the other seeds of its task, made comparable from step to step."""

import dataclasses

import numpy as np

from .arrays import ROUNDING, Floats, Ints
from .groups import Group
from .results import MOSTLY_CUT, join_notes

FEWEST_POINTS = 3


@dataclasses.dataclass(frozen=True)
class Deviations:
    """x and y of one task's runs, less their mean over those runs at each point."""

    values: Floats  # [2, runs, points]
    rows: Ints  # a row of the table for each run

    def whitened(self, carried_over: float) -> Floats:
        """d[t] - carried_over * d[t - 1], over its local spread: early steps vary far more than late ones."""
        changes = self.values[..., 1:] - carried_over * self.values[..., :-1]
        changes = _without_rounding(changes, self.values)
        n = changes.shape[-1]
        window = np.ones(2 * max(3, n // 20) + 1)
        centre = slice(len(window) // 2, len(window) // 2 + n)
        in_reach = np.convolve(np.ones(n), window)[centre]
        squares = np.array([np.convolve(side, window)[centre] for side in np.sum(changes**2, axis=1)]) / in_reach
        # Where the runs tie in x or in y, as at a BLEU of 0 or 100, there is nothing to correlate.
        varies = (squares > 0).all(axis=0)
        return changes[..., varies] / np.sqrt(squares[:, None, varies])

    def scaled(self) -> Floats:
        """For points in no order, such as sentences: less each run's own mean too, over the spread of the whole."""
        centred = _without_rounding(self.values - self.values.mean(axis=-1, keepdims=True), self.values)
        squares = np.sum(centred**2, axis=1).mean(axis=-1)
        return centred / np.sqrt(squares)[:, None, None] if squares.all() else centred[..., :0]


def deviations_by_task(group: Group, names: tuple[str, str]) -> tuple[list[Deviations], str]:
    """Each task's deviations, if it has any, at the points that all their runs share; and a note on the rest."""
    found, reasons, notes = [], [], []
    for task in range(int(group.task.max()) + 1):
        of_task = group.select(group.task == task)
        shared = of_task.select(of_task.at_shared_steps())
        if of_task.n_runs < 2:
            reasons.append("a single run has no other seed to be compared with")
            continue
        if shared.n_rows < FEWEST_POINTS * of_task.n_runs:
            reasons.append(f"the runs share fewer than {FEWEST_POINTS} points")
            continue
        values = shared.values.reshape(2, of_task.n_runs, -1)
        values = values / np.maximum(np.abs(values).max(axis=(1, 2), keepdims=True), np.finfo(float).tiny)
        deviations = _without_rounding(values - values.mean(axis=1, keepdims=True), values)
        if tied := [name for name, side in zip(names, deviations, strict=True) if not side.any()]:
            reasons.append(f"{tied[0]} is the same in every run")
            continue
        found.append(Deviations(deviations, shared.rows[shared.run_starts]))
        if shared.n_rows < of_task.n_rows / 2:
            notes.append(MOSTLY_CUT)
    for reason in dict.fromkeys(reasons):
        some = f"{reasons.count(reason)} of {len(found) + len(reasons)} tasks left out: "
        notes.append(some + reason if found else reason)
    return found, join_notes(*notes)


def chance_variance(scaled: Floats) -> float:
    """Roughly, the variance of mean over points of Σ dx·dy if x and y are unrelated, by Bartlett's (1935) formula.

    It uses the spectra of x and of y alone. So it is the same under every pairing of the runs, and unlike the
    variance over those pairings, it does not grow with the link that is to be found.
    """
    _, n_runs, n = scaled.shape
    x, y = np.sum(np.abs(np.fft.fft(scaled, 2 * n)) ** 2, axis=1)
    return float(np.mean(x * y) / n**3 / (n_runs - 1))


def _without_rounding(differences: Floats, values: Floats) -> Floats:
    rounding = ROUNDING * np.abs(values).max(axis=(1, 2), keepdims=True)
    return np.where(np.abs(differences) > rounding, differences, 0)
