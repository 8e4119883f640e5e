"""From the last layer to logits: over the vocabulary, or over a classifier's labels."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from geomjax.ledger import Rule
from geomjax.models.config import ClassifierConfig, HeadConfig, StackConfig
from geomjax.models.layers import (
    Linear,
    Norm,
    activated,
    dropout,
    dropout_masks,
    for_each_token,
    weight_initializer,
    widened,
)

_NEW_WEIGHTS = nn.initializers.normal(0.02)  # As in transformers.


class Head(nn.Module):
    config: HeadConfig
    stack: StackConfig

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "... D"],
        token_embedding: Float[Array, "V D"],
        only: Array | None = None,
        centred: bool = False,
        rule: Rule = "tangent",
    ) -> Float[Array, "..."]:
        """All V logits of each token; or that of one id for each, given as `only`, less their mean if `centred`."""
        config, stack = self.config, self.stack
        x = x * config.input_scale
        if config.transform:
            x = activated(config.transform, Linear(stack, stack.width, stack.width, True, name="transform")(x), rule)
            normed, norm = Norm(stack, name="norm")(x)
            # The same value, but derivatives hold the norm's scale fixed, as the ledger does.
            still = jax.lax.stop_gradient(x if norm.mean is None else x - norm.mean)
            x = normed if only is None else normed - still * (norm.scale - jax.lax.stop_gradient(norm.scale))
        unembedding = token_embedding.astype(x.dtype)
        if not config.tied:
            unembedding = self.param("unembedding", weight_initializer(stack), token_embedding.shape)
        bias = self.param("bias", nn.initializers.zeros, (stack.vocabulary_size,)) if config.bias else None
        if only is None:
            logits = (x.reshape(-1, stack.width) @ unembedding.T).reshape(*x.shape[:-1], -1)
            return widened(logits if bias is None else logits + for_each_token(bias, logits.shape))

        def chosen(by_id: Array) -> Array:
            row = jnp.take(by_id, only, axis=0)
            return row - widened(by_id).mean(0) if centred else row

        logits = jnp.sum(x * chosen(unembedding), -1)
        return widened(logits if bias is None else logits + chosen(bias))


class Classifier(nn.Module):
    config: ClassifierConfig
    stack: StackConfig
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(
        self, x: Float[Array, "... D"], dropout_key: Array | None = None, rule: Rule = "tangent"
    ) -> Float[Array, "... labels"]:
        """The logits of each token, were it the one that is read."""
        config, stack = self.config, self.stack
        rate = self.dropout_rate if config.dropout is None else config.dropout * (self.dropout_rate > 0)
        of_input, of_hidden = dropout_masks(rate, dropout_key, x.shape, 2)
        if config.hidden:
            x = dropout(x, rate, of_input) if config.drops_input else x
            x = activated(config.hidden, Linear(stack, stack.width, stack.width, True, name="hidden")(x), rule)
        output = Linear(stack, stack.width, len(config.labels), config.bias, name="output")
        return widened(output(dropout(x, rate, of_hidden)))


def new_classifier(config: ClassifierConfig, stack: StackConfig, key: Array, dtype: DTypeLike) -> dict[str, Any]:
    """The weights of a head that has not been trained, by layer."""
    shapes = jax.eval_shape(Classifier(config, stack).init, key, jnp.zeros(stack.width))["params"]
    zeros = {"params": {"classifier": jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), shapes)}}
    return redrawn(zeros, [f"classifier/{name}" for name in shapes], key)["params"]["classifier"]


def redrawn(params: Any, layers: Sequence[str], key: Array) -> Any:
    """`params` with these layers of the classifier, such as "classifier/output", drawn afresh."""
    if not layers:
        return params
    head = dict(params["params"]["classifier"])
    for name in (layer.removeprefix("classifier/") for layer in layers):
        kernel, own_key = head[name]["kernel"], jax.random.fold_in(key, name == "output")
        drawn = _NEW_WEIGHTS(own_key, kernel.shape, kernel.dtype)
        head[name] = jax.tree.map(jnp.zeros_like, head[name]) | {"kernel": drawn}
    return {**params, "params": {**params["params"], "classifier": head}}
