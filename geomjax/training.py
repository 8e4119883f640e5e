"""One training step, written for one run. `geomjax.run_mesh` maps it over many."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from geomjax.directional.suppression import split_off_edit, with_gate
from geomjax.models import Batch, Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int
    learning_rate: float
    warmup_steps: int
    # To zero at the last step; "cooldown" does so over the last quarter; "cosine" ends at a tenth; or "inverse_sqrt".
    decay: str = "linear"
    adam_beta2: float = 0.98
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    label_smoothing: float = 0.1
    dtype: str = "float32"  # Of the forward and backward passes. Weights and their updates stay float32.
    zero_embedding_id: int | None = None  # A token of the last stack whose embedding stays zero.
    suppression: str = "none"  # A variant of `geomjax.directional.suppression`.

    def rate(self, step: Int[Any, ""]) -> Float[Array, ""]:
        """The learning rate of a step, counted from 1."""
        warmup = max(self.warmup_steps, 1)
        if self.decay == "linear":
            falling = (self.steps + 1 - step) / max(self.steps + 1 - warmup, 1)
        elif self.decay == "cooldown":
            falling = jnp.minimum(1, (self.steps + 1 - step) / (self.steps / 4))
        elif self.decay == "cosine":
            progress = jnp.maximum(step - warmup, 0) / max(self.steps - warmup, 1)
            falling = 0.1 + 0.9 * (1 + jnp.cos(jnp.pi * progress)) / 2
        else:
            falling = jnp.sqrt(warmup / step)
        return self.learning_rate * jnp.minimum(step / warmup, falling)

    def optimiser(self) -> optax.GradientTransformation:
        adamw = optax.adamw(lambda done: self.rate(done + 1), b2=self.adam_beta2, weight_decay=self.weight_decay)
        return optax.chain(optax.clip_by_global_norm(self.clip_norm), adamw)


class Examples(NamedTuple):
    batch: Batch
    labels: Int[Any, "B T"]  # The token that each position should predict.


class Progress(NamedTuple):
    step: Int[Any, ""]  # Steps done.
    diverged_at: Int[Array, ""]  # The first step whose loss or gradient was not finite; 0 for none.


class RunState(NamedTuple):
    params: Any
    optimiser: Any
    progress: Progress


def initial_state(model: Transformer, recipe: Recipe, key: Array) -> RunState:
    params = _zero_embedding(model, recipe, model.initial_params(key))
    params = with_gate(params, recipe.suppression, model.config.stack())
    return RunState(params, recipe.optimiser().init(params), Progress(jnp.int32(0), jnp.int32(0)))


def train_step(
    model: Transformer, recipe: Recipe, state: RunState, examples: Examples, dropout_key: Array
) -> tuple[RunState, Float[Array, ""]]:
    """Returns the next state and this step's loss. `dropout_key` is the run's own: the step is folded in."""
    step = state.progress.step + 1

    def loss_of(weights: Any) -> Array:
        params, edit = split_off_edit(weights, recipe.suppression, model.config.stack())
        # Embedding tables stay wide: a frequent token's gradient is a long sum, which bfloat16 would cut short.
        narrow = jax.tree.map_with_path(
            lambda path, weight: weight if path[-1].key.endswith("_embedding") else weight.astype(recipe.dtype), params
        )
        key = jax.random.fold_in(dropout_key, step)
        output: Any = model.apply(narrow, examples.batch, dropout_key=key, intervention=edit)
        losses_BT = cross_entropy(output.logits, examples.labels, recipe.label_smoothing)
        real_BT = examples.batch.tokens.mask
        return jnp.where(real_BT, losses_BT, 0).sum() / jnp.maximum(real_BT.sum(), 1)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    gradients = _zero_embedding(model, recipe, gradients)
    updates, optimiser = recipe.optimiser().update(gradients, state.optimiser, state.params)
    breaks_now = (state.progress.diverged_at == 0) & ~jnp.isfinite(loss + optax.tree.norm(gradients))
    progress = Progress(step, jnp.where(breaks_now, step, state.progress.diverged_at))
    return RunState(optax.apply_updates(state.params, updates), optimiser, progress), loss


def cross_entropy(
    logits: Float[Array, "B T V"], labels: Int[Array, "B T"], smoothing: float = 0.0
) -> Float[Array, "B T"]:
    """Against a target with 1 − smoothing on the label, and the rest spread evenly over the vocabulary."""
    of_label = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - (1 - smoothing) * of_label - smoothing * logits.mean(-1)


def _zero_embedding(model: Transformer, recipe: Recipe, params: Any) -> Any:
    if recipe.zero_embedding_id is None:
        return params
    name = model.config.last_stack
    stack = params["params"][name]
    table = stack["token_embedding"].at[recipe.zero_embedding_id].set(0)
    return {**params, "params": {**params["params"], name: {**stack, "token_embedding": table}}}
