"""Trains the first seed again, to tell whether a study's functions are the same where their programs cannot."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.training import RunState

from ....checkpoints import orbax_store
from ....checkpoints.study import Group, StudyCheckpoints
from ...inference.hardware import Hardware
from ...store.files import read_own_table
from ..design import TrainingData
from ..groups import first_state
from ..sampling import typed_key
from ..settings import RunOptions
from ..trainer import Snapshot, Trainer, scalars_of

_ROUNDING, _NEAR_ZERO = 1e-4, 1e-6  # Relative and absolute. Other devices and versions round otherwise.
# Training magnifies that. A twin whose weights are nudged shows by how much, and the log may differ by a multiple.
_NUDGE, _MARGIN, _WIDEST = 4e-6, 10, 0.05
_COUNTS = 0.02  # For logged scalars such as an accuracy, which the least rounding can make jump.


class Horizon(NamedTuple):
    """The runs agree up to this step, and beyond it rounding alone would part them."""

    step: int


def first_difference(
    stored: StudyCheckpoints, data: TrainingData, batch: Any, plan: RunOptions, hardware: Hardware, steps: Sequence[int]
) -> str | Horizon | None:
    """Where seed 0, of any task and condition, no longer gives its log or its last weights. Nothing is written.

    `steps` are those of the study's checkpoints.
    """
    log, horizons = read_own_table(stored.folder.parent / "training.csv").set_index(["run", "step"]), []
    for group in stored.groups():
        runs = [run for run in group.runs if run.seed == data.runs[0].seed and not any(run.fork[-1:])]
        if not runs or not group.steps():
            continue
        last, reached, drift = group.steps()[-1], data.first_step, np.zeros(len(runs))
        # Whole runs on each device round as they did among the other seeds. No other host takes part.
        devices = jax.local_devices()[: len(runs)]
        trainer = Trainer(data.objective(group.variant), data.feed, runs, plan, hardware, data.evaluations, devices)
        ahead = [step for step in steps if step <= last]
        with tqdm(desc="Training seed 0 again", total=last, unit="step", mininterval=1) as bar:
            again = trainer.train(first_state(trainer, data), reached, ahead, bar.update)
            twins = trainer.train(_nudged(first_state(trainer, data), trainer), reached, ahead)
            for snapshot, twin in zip(again, twins, strict=True):
                losses = snapshot.scalars["loss"], twin.scalars["loss"]
                drift = np.fmax(drift, abs(losses[0] - losses[1]) / (abs(losses[0]) + _NEAR_ZERO))
                allowed = _ROUNDING + _MARGIN * drift
                if found := _in_log(trainer, snapshot, twin, log, allowed):
                    return found
                if allowed.min() > _WIDEST:
                    horizons.append(Horizon(reached))
                    break
                if snapshot.step == last and (found := _in_weights(trainer, snapshot, twin, group, batch, allowed)):
                    return found
                reached = snapshot.step
    return min(horizons, default=None)


def _nudged(state: RunState, trainer: Trainer) -> RunState:
    generator = np.random.default_rng(0)

    def nudge(weight: np.ndarray) -> np.ndarray:
        return (weight * generator.choice([1 - _NUDGE, 1 + _NUDGE], weight.shape)).astype(weight.dtype)

    return state._replace(params=trainer.mesh.place(jax.tree.map(nudge, trainer.mesh.fetch(state.params))))


def _is_near(before: Any, now: Any, twin: Any, allowed: float) -> bool:
    slack = _NEAR_ZERO + _MARGIN * float(np.nan_to_num(abs(twin - now)))
    return bool(np.isclose(now, before, rtol=allowed, atol=slack, equal_nan=True))


def _in_log(trainer: Trainer, snapshot: Snapshot, twin: Snapshot, log: pd.DataFrame, allowed: Any) -> str | None:
    for place, run in enumerate(trainer.runs):
        if (run.name, snapshot.step) not in log.index or allowed[place] > _WIDEST:
            continue
        row = log.loc[run.name, snapshot.step]
        if unknown := [name for name in snapshot.scalars if name not in row]:
            return f"it logs {unknown[0]}, which the log lacks"
        for name in log.columns.difference(["task", "variant", "seed"]):
            if name != "loss" and name in snapshot.scalars and allowed[place] > 10 * _ROUNDING:
                continue  # Once the runs drift, only a mean over many steps is steady enough.
            before = float(row[name])
            now, other = (
                float(one.scalars[name][place]) if name in one.scalars else math.nan for one in (snapshot, twin)
            )
            if math.isfinite(before) and not _is_near(
                before, now, other, allowed[place] if name == "loss" else _COUNTS
            ):
                return f"{name} of {run.name} at step {snapshot.step} is {now:.6g}, and was {before:.6g}"
    return None


def _in_weights(
    trainer: Trainer, snapshot: Snapshot, twin: Snapshot, group: Group, batch: Any, allowed: Any
) -> str | None:
    """By the loss that they give. Weights that the loss ignores, as a key's bias, follow Adam's rounding."""
    loss, key = jax.jit(trainer.objective.loss_of), typed_key(np.zeros(2, np.uint32))
    diverged_at = group.record(snapshot.step).diverged_at
    for place, run in enumerate(trainer.runs):
        stored_place = group.runs.index(run)
        if allowed[place] > _WIDEST:
            continue
        if diverged_at[stored_place] != snapshot.diverged_at[place]:
            return f"{run.name} does not diverge as it did"
        if diverged_at[stored_place]:
            continue
        now, other = jax.tree.map(lambda array, place=place: np.asarray(array)[place], (snapshot.weights, twin.weights))
        before = orbax_store.read(group.folder, snapshot.step, "weights", now, stored_place)
        losses = [
            loss(params, trainer.objective.frozen, batch, key, scalars_of(run))[0] for params in (before, now, other)
        ]
        if not _is_near(*losses, allowed=allowed[place]):
            return f"{run.name} has other weights at step {snapshot.step}"
    return None
