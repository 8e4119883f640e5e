"""The weights of many runs as one pytree, for `jax.vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geomjax.errors import InputError
from geomjax.precision import computing_in

from ...checkpoints.references import Found, ModelReference
from ...checkpoints.twins import refuse_twins


def stacked_weights(found: Found, step: int | None, dtype: np.dtype) -> Any:
    """Every run's `params` at one step, on a leading axis. Without a step, each run must have one checkpoint."""
    references = _one_of_each_run(found, step)
    refuse_twins(references)
    kinds, weights = [], []
    for reference in references:
        checkpoint = reference.load(dtype)
        kinds.append((checkpoint.model, jax.tree.structure(checkpoint.params)))
        if kinds[-1] != kinds[0]:
            raise InputError(
                f"{references[0].run} and {reference.run} differ in architecture, or in the edit that they were "
                "trained under, so their weights cannot be stacked. Name runs of one kind in load_runs."
            )
        weights.append(jax.device_get(checkpoint.params))
    with computing_in(dtype):
        return jax.tree.map(lambda *of_runs: jnp.asarray(np.stack(of_runs)), *weights)


def _one_of_each_run(found: Found, step: int | None) -> list[ModelReference]:
    steps_of: dict[str, list[int]] = {}
    for reference in [*found.models, *found.failed]:
        steps_of.setdefault(reference.run, []).append(reference.step)
    for run, steps in steps_of.items():
        listed = ", ".join(map(str, steps))
        if step is None and len(steps) > 1:
            raise InputError(f"{run} has checkpoints at {listed}. Give one of them as step.")
        if step not in (None, *steps):
            raise InputError(f"{run} has no checkpoint at {step!r} among these runs, but at {listed}.")
    for reference in found.failed:
        if step in (None, reference.step):
            raise InputError(
                f"{reference.run} diverged at step {found.diverged[reference.run]}. Choose an earlier step, or name "
                "the other runs in load_runs."
            )
    return [reference for reference in found.models if step in (None, reference.step)]
