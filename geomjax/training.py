"""One training step, written for one run. It knows no model and no task. `geomjax.run_mesh` maps it over many."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from geomjax.precision import full_precision

Scalar = Float[Array, ""]
Condition = Mapping[str, Any]  # The scalars that differ among the runs of one call, such as the learning rate.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """What a run learns.

    Attributes:
        initial: A key to the first parameters.
        loss: (params, batch, key, condition) to the loss, and further scalars by name.
        optimiser: A condition to its optimiser. The shape of its state may not depend on the condition.
        logs: The names of those further scalars.
    """

    initial: Callable[[Array], Any]
    loss: Callable[[Any, Any, Array, Condition], tuple[Scalar, dict[str, Scalar]]]
    optimiser: Callable[[Condition], optax.GradientTransformation]
    logs: tuple[str, ...] = ()


class Progress(NamedTuple):
    step: Int[Any, ""]  # Steps done.
    diverged_at: Int[Any, ""]  # The first step whose loss or gradient was not finite; 0 for none.


class RunState(NamedTuple):
    params: Any
    optimiser: Any
    progress: Progress


def initial_state(objective: Objective, key: Array, condition: Condition) -> RunState:
    params = objective.initial(key)
    return RunState(params, objective.optimiser(condition).init(params), Progress(jnp.int32(0), jnp.int32(0)))


@full_precision()
def train_step(
    objective: Objective, state: RunState, batch: Any, run_key: Array, condition: Condition
) -> tuple[RunState, dict[str, Scalar]]:
    """Returns the next state, and this step's loss with the other scalars. The step is folded into `run_key`."""
    step = state.progress.step + 1
    key = jax.random.fold_in(run_key, step)
    (loss, logs), gradients = jax.value_and_grad(objective.loss, has_aux=True)(state.params, batch, key, condition)
    updates, optimiser = objective.optimiser(condition).update(gradients, state.optimiser, state.params)
    breaks_now = (state.progress.diverged_at == 0) & ~jnp.isfinite(loss + optax.tree.norm(gradients))
    progress = Progress(step, jnp.where(breaks_now, step, state.progress.diverged_at))
    return RunState(optax.apply_updates(state.params, updates), optimiser, progress), {"loss": loss, **logs}


def cross_entropy(
    logits: Float[Array, "B T V"], labels: Int[Array, "B T"], smoothing: float | Scalar = 0.0
) -> Float[Array, "B T"]:
    """Against a target with 1 − smoothing on the label, and the rest spread evenly over the vocabulary."""
    of_label = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - (1 - smoothing) * of_label - smoothing * logits.mean(-1)
