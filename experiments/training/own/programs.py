"""Knows a user's functions by the programs that JAX traces from them, constants included.

Their source would not do: it misses the values that they close over, and changes with every comment. A value is known
here by the operation that made it and by that operation's inputs. So names, dead code and the order of independent
lines do not count, and neither do the devices, the number of runs or the number of steps.
"""

import importlib.metadata
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

import geomjax
from geomjax.training import Condition, Objective, update

from ....checkpoints.digests import digest
from ...store.user_code import code_of
from ..sampling import typed_key


def programs_of(objective: Objective, batch: Any, condition: Condition, evaluations: Mapping[str, Any]) -> dict:
    """A digest of each function that decides a run's weights or its log."""
    key = typed_key(np.zeros(2, np.uint32))
    params, frozen = jax.eval_shape(objective.first_params, key, objective.inherited), objective.frozen

    def start(params: Any, condition: Condition) -> Any:
        return objective.optimiser(condition).init(params)

    def step(gradients: Any, state: Any, params: Any, condition: Condition, loss: jax.Array) -> Any:
        return update(objective.optimiser(condition), gradients, state, params, loss, optax.tree.sum)

    def evaluate(params: Any, frozen: Any, batches: Any, key: jax.Array, condition: Condition) -> Any:
        params = objective.whole(params, frozen)
        return {name: objective.loss(params, one, key, {**condition, "dropout": 0.0}) for name, one in batches.items()}

    state, gradient = jax.eval_shape(start, params, condition), jax.value_and_grad(objective.loss_of, has_aux=True)
    return {
        "initial": program_digest(objective.initial, key),
        # With its gradient, since a custom rule for that is no part of the forward program.
        "loss": program_digest(gradient, params, frozen, batch, key, condition),
        "optimiser": digest(
            program_digest(start, params, condition), program_digest(step, params, state, params, condition, 0.0)
        ),
        "evaluation": program_digest(evaluate, params, frozen, dict(evaluations), key, condition),
    }


def tracing_environment() -> dict[str, str]:
    """What else decides a traced program. Digests can be compared only where this is the same."""
    folders = pathlib.Path(geomjax.__file__).parent, pathlib.Path(__file__).parent
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    return {**versions, "geomjax": digest(*sources), "the kind of device": jax.default_backend()}


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    # A new function, since JAX would reuse its trace of one that it has seen, whatever that now returns.
    program, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    return digest([jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)], _described(program))


def _outputs(program: Jaxpr, constants: Sequence[Any], inputs: Sequence[str], effects: list[str]) -> list[str]:
    """The digest of each output, from those of the inputs. Writes to mutable arrays are added to `effects`."""
    known = dict(zip(program.invars, inputs, strict=True))
    known |= dict(zip(program.constvars, map(_described, constants), strict=True))

    def read(atom: Any) -> str:
        return digest(atom.aval.str_short(), _described(atom.val)) if isinstance(atom, Literal) else known[atom]

    for equation in program.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name == "jit":  # Compiling a part changes nothing.
            inner = equation.params["jaxpr"]
            results = _outputs(inner.jaxpr, inner.consts, operands, effects)
        else:
            operation = digest(name, operands, _described(equation.params))
            results = [f"{operation}.{place}" for place in range(len(equation.outvars))]
            if equation.effects and not name.startswith("debug_"):
                effects.append(operation)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, program.outvars))


def _described(value: Any) -> str:
    """A constant, or a parameter of an operation, as text that is the same in every process."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        program, constants = (value.jaxpr, value.consts) if isinstance(value, ClosedJaxpr) else (value, value.constvars)
        inputs, effects = [f"{place} {one.aval.str_short()}" for place, one in enumerate(program.invars)], []
        return digest(_outputs(program, constants, inputs, effects), effects)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return digest(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        return digest(np.asarray(value))
    if isinstance(value, Mapping):
        return digest(sorted((str(key), _described(one)) for key, one in value.items() if key != "name"))
    if isinstance(value, tuple | list):
        return digest(list(map(_described, value)))
    if isinstance(value, set | frozenset):
        return digest(sorted(map(_described, value)))
    if callback := getattr(value, "callback_func", None):  # Python that the program calls, by `jax.pure_callback`.
        return digest(code_of(callback))
    if hasattr(value, "call_wrapped") or (callable(value) and not isinstance(value, type)):
        return "a rule for differentiation"  # What it gives is in the program of the gradient.
    return re.sub(r" at 0x[0-9a-f]+|id=\d+", "", repr(value))
