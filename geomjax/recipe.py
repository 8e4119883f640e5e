"""The objective of every built-in task: predict tokens, under AdamW with a warm-up."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Int

from geomjax.directional.suppression import split_off_edit, with_gate
from geomjax.models import Batch, Transformer, TransformerConfig
from geomjax.models.head import Head
from geomjax.token_loss import total_loss
from geomjax.training import Condition, Objective, Scalar, cross_entropy, global_norm


class Examples(NamedTuple):
    batch: Batch
    labels: Int[Any, "B T"]  # The token that each position should predict.
    scored: Bool[Any, "B T"] | None = None  # Where the loss is taken; by default, at every real token.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int
    learning_rate: float
    warmup_steps: int
    decay: str = "linear"  # As the flag --decay describes.
    adam_beta2: float = 0.98
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    dropout: float = 0.0
    label_smoothing: float = 0.1
    dtype: str = "float32"  # Of the forward and backward passes. Weights and their updates stay float32.
    zero_embedding_id: int | None = None  # A token of the last stack whose embedding stays zero.
    suppression: str = "none"  # A variant of `geomjax.directional.suppression`.

    def under(self, condition: Condition) -> "Recipe":
        """This recipe with one run's scalars, which may be traced."""
        return dataclasses.replace(self, **condition)

    def objective(self, config: TransformerConfig) -> Objective:
        return Objective(
            initial=functools.partial(self._initial, config),
            loss=lambda params, examples, key, condition: self.under(condition)._loss(config, params, examples, key),
            optimiser=lambda condition: self.under(condition)._optimiser(),
        )

    def rate(self, step: Int[Any, "..."]) -> Any:
        """The learning rate of a step, counted from 1. On the host it uses NumPy, and so waits for no device."""
        xp = jnp if isinstance(step, jax.Array) else np
        warmup = max(self.warmup_steps, 1)
        if self.decay == "linear":
            falling = (self.steps + 1 - step) / max(self.steps + 1 - warmup, 1)
        elif self.decay == "cooldown":
            falling = xp.minimum(1, (self.steps + 1 - step) / (self.steps / 4))
        elif self.decay == "cosine":
            progress = xp.maximum(step - warmup, 0) / max(self.steps - warmup, 1)
            falling = 0.1 + 0.9 * (1 + xp.cos(xp.pi * progress)) / 2
        elif self.decay == "constant":
            falling = 1
        else:
            falling = xp.sqrt(warmup / xp.maximum(step, 1))
        return self.learning_rate * xp.minimum(step / warmup, falling)

    def _optimiser(self) -> optax.GradientTransformation:
        """Checkpoints store its state under optax's key paths, so this chain may not change."""
        adamw = optax.adamw(lambda done: self.rate(done + 1), b2=self.adam_beta2, weight_decay=self.weight_decay)
        return optax.chain(optax.stateless(self._clipped), adamw)

    def _clipped(self, gradients: Any, _: Any) -> Any:
        """As `optax.clip_by_global_norm`, but with the norm that the step takes anyway."""
        return optax.tree.scale(jnp.minimum(1, self.clip_norm / global_norm(gradients)), gradients)

    def _initial(self, config: TransformerConfig, key: Array) -> Any:
        params = self._zero_embedding(config, Transformer(config).initial_params(key))
        return with_gate(params, self.suppression, config.stack())

    def _loss(self, config: TransformerConfig, weights: Any, examples: Examples, key: Array) -> tuple[Scalar, dict]:
        params, edit = split_off_edit(self._zero_embedding(config, weights), self.suppression, config.stack())
        # Embedding tables stay wide: a frequent token's gradient is a long sum, which bfloat16 would cut short.
        narrow = jax.tree.map_with_path(
            lambda path, weight: weight if path[-1].key.endswith("_embedding") else weight.astype(self.dtype), params
        )
        model = Transformer(config, self.dropout)
        model = model.without_head() if config.head else model
        output: Any = model.apply(narrow, examples.batch, dropout_key=key, intervention=edit)
        scored_BT = examples.batch.tokens.mask if examples.scored is None else examples.scored
        if config.head is None:  # A classifier, whose few logits need no chunks.
            losses_BT = cross_entropy(output.logits, examples.labels, self.label_smoothing)
            return jnp.where(scored_BT, losses_BT, 0).sum() / jnp.maximum(scored_BT.sum(), 1), {}
        head = Head(config.head, config.stack())

        def logits_of(weights: Any, x: Array) -> Any:
            return head.apply({"params": weights[0]}, x, weights[1])

        of_head = narrow["params"].get("head", {}), narrow["params"][config.last_stack]["token_embedding"]
        total: Any = total_loss(logits_of, of_head, output.embedding, examples.labels, scored_BT, self.label_smoothing)
        return total / jnp.maximum(scored_BT.sum(), 1), {}

    def _zero_embedding(self, config: TransformerConfig, params: Any) -> Any:
        """Inside the loss, this also gives that embedding no gradient."""
        if self.zero_embedding_id is None:
            return params
        name = config.last_stack
        stack = params["params"][name]
        table = stack["token_embedding"].at[self.zero_embedding_id].set(0)
        return {**params, "params": {**params["params"], name: {**stack, "token_embedding": table}}}
