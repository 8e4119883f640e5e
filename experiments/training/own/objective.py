"""A user's loss and optimiser as an `Objective`, with their mistakes refused before anything is compiled."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from geomjax.errors import InputError
from geomjax.training import Condition, Objective

from ..start import Beginning

_RESERVED = ("task", "run", "variant", "seed", "step", "loss")
_RETURNS = "Return a scalar, or a scalar and a dict of scalars to log."


def objective_of(
    beginning: Beginning,
    loss: Callable[..., Any],
    optimiser: Any,
    dropout: float,
    extra_params: Callable[[jax.Array], Mapping[str, Any]] | None,
    condition: Condition,
    batch: Any,
) -> Objective:
    """`condition` and `batch` are any run's. A condition goes to each of the two functions that has its name."""
    is_fixed = isinstance(optimiser, optax.GradientTransformation | optax.MultiSteps)
    if not is_fixed and not callable(optimiser):
        raise InputError(f"optimiser is a {type(optimiser).__name__}. Give one from optax, such as optax.adamw(1e-3).")
    for_loss = _taken(loss, condition, "loss(model, params, batch, key)", 4)
    for_optimiser = [] if is_fixed else _taken(optimiser, condition, "optimiser()", 0)
    for name in set(condition) - {"dropout", *for_loss, *for_optimiser}:
        raise InputError(
            f"nothing takes the condition {name!r}. Give the loss an argument of that name, or give a function that "
            f"makes the optimiser, as in optimiser=lambda {name}: optax.adamw(...)."
        )

    @jax.jit  # So that it is traced only once.
    def initial(key: jax.Array) -> Any:
        params = plain.initial(key)
        return {**params, "extra": _extra(extra_params(jax.random.fold_in(key, 1)))} if extra_params else params

    def checked_loss(params: Any, batch: Any, key: jax.Array, condition: Condition) -> tuple[Any, dict[str, Any]]:
        model = beginning.transformer(condition.get("dropout", dropout))
        return _scalars(loss(model, params, batch, key, **{name: condition[name] for name in for_loss}))

    def own_optimiser(condition: Condition) -> Any:
        make: Any = optimiser
        return optimiser if is_fixed else make(**{name: condition[name] for name in for_optimiser})

    plain, key = beginning.objective(checked_loss, own_optimiser), jax.random.key(0)
    objective = dataclasses.replace(plain, initial=initial)
    params = jax.eval_shape(objective.first_params, key, objective.inherited)
    traced = {"dropout": jnp.float32(dropout), **condition} if dropout else dict(condition)
    program, (_, logs) = jax.make_jaxpr(objective.loss_of, return_shape=True)(
        params, objective.frozen, batch, key, traced
    )
    if "dropout" in traced and not _is_used(program, sorted(traced).index("dropout") - len(traced)):
        raise InputError("dropout would do nothing. In the loss, call model.apply(params, batch, dropout_key=key).")
    return dataclasses.replace(objective, logs=tuple(logs))


def _taken(function: Callable[..., Any], condition: Condition, call: str, by_place: int) -> list[str]:
    """The conditions that a function has arguments for."""
    signature = inspect.signature(function)
    names = [name for name in list(signature.parameters)[by_place:] if name in condition]
    try:
        signature.bind(*range(by_place), **dict.fromkeys(names))
    except TypeError as error:
        raise InputError(
            f"{call} cannot be called: {error}. Further arguments need a default or a condition."
        ) from None
    return names


def _scalars(result: Any) -> tuple[Any, dict[str, Any]]:
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    loss, logs = result if is_pair else (result, {})
    for name, value in {"the loss": loss, **{f"the logged {name!r}": value for name, value in logs.items()}}.items():
        if not hasattr(value, "shape") and not isinstance(value, int | float):
            raise InputError(f"{name} is a {type(value).__name__}. {_RETURNS}")
        if jnp.shape(value):
            raise InputError(f"{name} has the shape {jnp.shape(value)}, and is not a scalar. Take its mean.")
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise InputError(f"the loss is of type {jnp.result_type(loss)}, which has no gradient. Return a float.")
    for name in logs:
        if not isinstance(name, str) or name in _RESERVED:
            raise InputError(f"a logged scalar cannot be named {name!r}. The log has {', '.join(_RESERVED)} already.")
    return loss, {name: jnp.asarray(value, jnp.float32) for name, value in logs.items()}


def _extra(params: Any) -> dict[str, Any]:
    is_flat = isinstance(params, Mapping) and all(hasattr(array, "shape") for array in params.values())
    if not is_flat or not params or not all(isinstance(name, str) and name.isidentifier() for name in params):
        raise InputError("extra_params(key) must return a dict of arrays, with plain names such as 'weight'.")
    return {name: jnp.asarray(array, jnp.float32) for name, array in params.items()}


def _is_used(program: Any, argument: int) -> bool:
    variable = program.jaxpr.invars[argument]
    return any(one is variable for equation in program.jaxpr.eqns for one in equation.invars)
