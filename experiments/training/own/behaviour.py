"""Knows a user's functions by what they compute, so that a study is not resumed with others.

Their source would not do: it misses the values that they close over, and changes with every comment. Their compiled
form changes with JAX's version. So each is run on fixed inputs, and the numbers are kept in the manifest.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from geomjax.errors import InputError
from geomjax.training import Condition, Objective

from ....checkpoints.study import Run
from ..sampling import typed_key
from ..settings import log_spaced
from .data import Source

_TOLERANCE = 1e-4  # Other devices, and other versions of XLA, round otherwise.
_GRADIENT_NORMS = (0.0, 1e3, 1.0, 1e-2)  # Zero shows weight decay alone, and a large one shows clipping.
_STEPS_A_DECADE = 20


def first_batches(source: Source) -> list[Any]:
    """Two steps of two seeds of each task."""
    runs = [Run(task, seed) for task in source.tasks for seed in range(2)]
    feed = source.feed(runs, 1)
    ((_, draws),) = feed.draws(range(1, 3))
    of_run = jax.vmap(feed.batch, (None, 0, 0))
    batches = jax.device_get(jax.jit(jax.vmap(of_run, (None, 0, None)))(feed.shared, draws, np.arange(1, 3)))
    return [jax.tree.map(lambda x, at=at: x[at], batches) for at in np.ndindex(len(runs), 2)]


def check_repeatable(source: Source, batches: Sequence[Any]) -> None:
    if not _agree(*(_sums(found) for found in (batches, first_batches(source)))):
        raise InputError(
            "data gave two different batches for the same arguments, so no seed could be repeated or resumed. Draw "
            "only from its key, or from a generator made of its seed and step."
        )


def behaviour_of(
    objective: Objective, batches: Sequence[Any], condition: Condition, last_steps: Sequence[int]
) -> dict[str, Any]:
    """The optimiser is tried at many steps, since its rate may follow a schedule."""
    steps = sorted({*log_spaced(_STEPS_A_DECADE, max(last_steps)), *last_steps} - {0})
    probe = jax.jit(functools.partial(_probe, objective))
    with jax.default_matmul_precision("highest"):
        scalars, gradients, updates = jax.device_get(probe(batches[0], condition, np.array(steps, np.int32)))
    if not np.isfinite([scalars["loss"], *gradients]).all():
        raise InputError(
            "the loss or its gradient is not finite before any training. Check that every id is below the config's "
            "vocabulary_size, and that no sequence is longer than its max_positions."
        )
    if not np.any(gradients):
        raise InputError("the loss has no gradient. Compute it from the params that it is given, by smooth functions.")
    return {
        "condition": {name: float(value) for name, value in condition.items()},
        "shapes": [[array.dtype.name, *array.shape] for array in jax.tree.leaves(batches[0])],
        "data": _sums(batches),
        "scalars": {name: _plain(value) for name, value in scalars.items()},
        "gradients": _plain(gradients),
        "optimiser": dict(zip(map(str, steps), _plain(updates), strict=True)),
    }


def check_same(before: dict[str, Any], now: dict[str, Any], furthest: int) -> None:
    """An optimiser may differ only at steps that no run has reached: the runs are then as if trained with it."""
    hint = "Restore it, or choose another out. If you are sure that it is the same, pass verify=False."
    if before["shapes"] != now["shapes"] or not _agree(before["data"], now["data"]):
        raise InputError(f"data now gives other batches than the runs began with. {hint}")
    if list(before["scalars"]) != list(now["scalars"]):
        raise InputError(f"the loss logged {list(before['scalars'])}, and now logs {list(now['scalars'])}. {hint}")
    for name, value in before["scalars"].items():
        earlier, later = np.array([value, now["scalars"][name]], float)
        if not np.allclose(earlier, later, _TOLERANCE, 1e-6, equal_nan=True):
            raise InputError(
                f"the loss has changed: on the first batch, {name} was {value}, not {now['scalars'][name]}. {hint}"
            )
    if not _agree([before["gradients"]], [now["gradients"]]):
        raise InputError(f"the loss has changed: on the first batch it has another gradient. {hint}")
    for step, updates in before["optimiser"].items():
        if int(step) <= furthest and not _agree(np.c_[updates], np.c_[now["optimiser"].get(step, updates)]):
            raise InputError(
                f"the optimiser has changed: its update at step {step} differs, and the runs have reached {furthest}. "
                f"A schedule that depends on the number of steps changes with that number. {hint}"
            )


def _probe(objective: Objective, batch: Any, condition: Condition, steps: jax.Array) -> Any:
    key = typed_key(np.zeros(2, np.uint32))
    params = objective.initial(key)
    (loss, logs), gradients = jax.value_and_grad(objective.loss, has_aux=True)(params, batch, key, condition)
    optimiser = objective.optimiser(condition)
    fresh = optimiser.init(params)
    # Not the loss's gradient, whose rounding Adam would magnify wherever it is near zero.
    direction = jax.tree.map(lambda x: (jnp.arange(x.size) % 7 - 2.5).reshape(x.shape).astype(x.dtype), params)
    length = optax.tree.norm(direction)

    def update(state: Any, norm: jax.Array) -> tuple[Any, jax.Array]:
        updates, state = optimiser.update(optax.tree.scale(norm / length, direction), state, params)
        return state, optax.tree.norm(updates)

    def updates_at(step: jax.Array) -> jax.Array:
        """Each update is made as if it were that step's. optax's states count steps in whole-number scalars."""

        def rewound(state: Any) -> Any:
            return jax.tree.map(lambda x: step - 1 if x.shape == () and x.dtype == step.dtype else x, state)

        return jax.lax.scan(lambda state, norm: update(rewound(state), norm), fresh, jnp.array(_GRADIENT_NORMS))[1]

    norms = jnp.stack([jnp.linalg.norm(array.ravel()) for array in jax.tree.leaves(gradients)])
    return {"loss": loss, **logs}, norms, jax.lax.map(updates_at, steps)


def _sums(batches: Sequence[Any]) -> list[list[float]]:
    """For each array, its sums under a few irregular weights, so that a change of order shows too."""

    def sums(array: np.ndarray) -> list[float]:
        values, places = np.nan_to_num(array.astype(float).ravel(), posinf=0, neginf=0), np.arange(array.size)
        return [float(values @ np.sin(rate * places**2 + 1)) for rate in (1, 2, 3, 5)]

    return [sums(array) for array in jax.tree.leaves(batches)]


def _agree(before: Any, now: Any) -> bool:
    """Within the tolerance, relative to the largest of each row."""
    before, now = np.array(before, float), np.array(now, float)
    if before.shape != now.shape:
        return False
    before, now = np.nan_to_num(before), np.nan_to_num(now)
    return bool((np.abs(before - now) <= _TOLERANCE * np.abs(before).max(-1, keepdims=True)).all())


def _plain(array: np.ndarray) -> Any:
    """For JSON, which has no NaN."""
    return np.where(np.isfinite(array), np.asarray(array, float), np.array(None)).tolist()
