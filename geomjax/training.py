"""One training step, written for one run. It knows no model and no task. `geomjax.run_mesh` maps it over many."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jaxtyping import Array, Float, Int

from geomjax.precision import full_precision

Scalar = Float[Array, ""]
Condition = Mapping[str, Any]  # The scalars that differ among the runs of one call, such as the learning rate.
GRADIENT_NORM = "|gradient|"  # Its name among a step's scalars.
_JOINED = 2**16  # The most elements of an array that is copied to save compiling.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """What a run learns.

    Attributes:
        initial: A key to the first parameters that are drawn afresh.
        loss: (params, batch, key, condition) to the loss, and further scalars by name. The params are whole.
        optimiser: A condition to its optimiser. The shape of its state may not depend on the condition.
        logs: The names of those further scalars.
        inherited: The other parameters that are trained, as every run begins with them.
        frozen: The parameters that no run changes. Like `inherited`, they are passed to programs, which would
            otherwise hold them as constants.
        whole: The trained and the frozen parameters to those of the loss.
    """

    initial: Callable[[Array], Any]
    loss: Callable[[Any, Any, Array, Condition], tuple[Scalar, dict[str, Scalar]]]
    optimiser: Callable[[Condition], optax.GradientTransformation]
    logs: tuple[str, ...] = ()
    inherited: Any = None
    frozen: Any = None
    whole: Callable[[Any, Any], Any] = lambda trained, _: trained

    def first_params(self, key: Array, inherited: Any) -> Any:
        """The trained parameters, before any step."""
        if inherited is None:
            return self.initial(key)
        flat = traverse_util.flatten_dict
        return traverse_util.unflatten_dict(flat(inherited) | flat(self.initial(key)))

    def loss_of(self, trained: Any, frozen: Any, batch: Any, key: Array, condition: Condition) -> tuple[Scalar, dict]:
        return self.loss(self.whole(trained, frozen), batch, key, condition)


class Progress(NamedTuple):
    step: Int[Any, ""]  # Steps done.
    diverged_at: Int[Any, ""]  # The first step whose loss or gradient was not finite, unless skipped; or 0.


class RunState(NamedTuple):
    params: Any
    optimiser: Any
    progress: Progress


def initial_state(objective: Objective, key: Array, condition: Condition, inherited: Any = None) -> RunState:
    params = objective.first_params(key, inherited)
    return RunState(params, objective.optimiser(condition).init(params), Progress(jnp.int32(0), jnp.int32(0)))


@full_precision()
def train_step(
    objective: Objective, state: RunState, batch: Any, run_key: Array, condition: Condition, frozen: Any = None
) -> tuple[RunState, dict[str, Scalar]]:
    """Returns the next state, and this step's loss with the other scalars. The step is folded into `run_key`."""
    step = state.progress.step + 1
    key = jax.random.fold_in(run_key, step)

    def loss_at(params: Any) -> tuple[Scalar, dict[str, Scalar]]:
        return objective.loss_of(params, frozen, batch, key, condition)

    (loss, logs), gradients = jax.value_and_grad(loss_at, has_aux=True)(state.params)
    rule = objective.optimiser(condition)
    updates, optimiser = update(rule, gradients, state.optimiser, state.params, loss, lambda at: loss_at(at)[0])
    params = optax.apply_updates(state.params, updates)
    norm = global_norm(gradients)
    size = global_norm(params) if skips_bad_steps(optimiser) else loss + norm
    breaks_now = (state.progress.diverged_at == 0) & ~jnp.isfinite(size)
    progress = Progress(step, jnp.where(breaks_now, step, state.progress.diverged_at))
    return RunState(params, optimiser, progress), {"loss": loss, **logs, GRADIENT_NORM: norm}


def global_norm(tree: Any) -> Scalar:
    """Small arrays are joined first, since each sum is several kernels to compile."""
    leaves = jax.tree.leaves(tree)
    small = [leaf.ravel() for leaf in leaves if leaf.size <= _JOINED]
    joined = [jnp.concatenate(small)] if small else []
    return optax.tree.norm([*joined, *(leaf for leaf in leaves if leaf.size > _JOINED)])


def update(
    optimiser: Any, gradients: Any, state: Any, params: Any, loss: Scalar, loss_at: Callable[[Any], Any]
) -> tuple[Any, Any]:
    """`optimiser.update`, with what a line search or a schedule that follows the loss asks for."""
    if isinstance(optimiser, optax.GradientTransformationExtraArgs | optax.MultiSteps):
        return optimiser.update(gradients, state, params, value=loss, grad=gradients, value_fn=loss_at)
    return optimiser.update(gradients, state, params)


def skips_bad_steps(optimiser_state: Any) -> bool:
    """Whether the optimiser keeps gradients that are not finite from the weights. Then only those can diverge."""
    guards = _states(optimiser_state, optax.ApplyIfFiniteState | optax.ZeroNansState)
    return bool(guards) or any(state.skip_state for state in _states(optimiser_state, optax.MultiStepsState))


def is_schedule_free(optimiser_state: Any) -> bool:
    return bool(_states(optimiser_state, optax.contrib.ScheduleFreeState))


def scored_params(state: RunState) -> Any:
    """The parameters to evaluate and to save. A schedule-free optimiser's are an average, not those that it steps."""
    params = state.params
    for free in _states(state.optimiser, optax.contrib.ScheduleFreeState):

        def averaged(stepped: Any, z: Any, free: Any = free) -> Any:
            if isinstance(z, optax.MaskedNode):  # Another optimiser has this weight.
                return stepped
            return optax.contrib.schedule_free_eval_params(free._replace(z=z), stepped)

        params = jax.tree.map(averaged, params, free.z)
    return params


def _states(optimiser_state: Any, kind: Any) -> list[Any]:
    """The states of a kind, however deep in chains and wrappers."""
    nodes = jax.tree.leaves(optimiser_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def barrier(loss: Callable[[Any], Any], first: Any, second: Any, points: int = 11) -> float:
    """The highest `loss(params)` on the straight line between two models' params, less the mean of its two ends.

    It is taken at evenly spaced points, the ends included (Frankle et al., 2020).

    >>> barrier(lambda w: (w**2 - 1) ** 2, -1.0, 1.0)
    1.0
    """
    shares = (number / (points - 1) for number in range(points))
    losses = np.array([loss(_between(first, second, share)) for share in shares], float)
    return float(losses.max() - (losses[0] + losses[-1]) / 2)


@jax.jit
def _between(first: Any, second: Any, share: float) -> Any:
    return jax.tree.map(lambda a, b: a + share * (b - a), first, second)


def cross_entropy(
    logits: Float[Array, "B T V"], labels: Int[Array, "B T"], smoothing: float | Scalar = 0.0
) -> Float[Array, "B T"]:
    """Against a target with 1 − smoothing on the label, and the rest spread evenly over the vocabulary."""
    of_label = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - (1 - smoothing) * of_label - smoothing * logits.mean(-1)
