"""From the last layer to logits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax.models.config import HeadConfig, StackConfig
from geomjax.models.layers import ACTIVATIONS, Linear, Norm, weight_initializer, widened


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
    ) -> Float[Array, "..."]:
        """All V logits of each token; or that of one id for each, given as `only`, less their mean if `centred`."""
        config, stack = self.config, self.stack
        x = x * config.input_scale
        if config.transform:
            x = ACTIVATIONS[config.transform](Linear(stack, stack.width, stack.width, True, name="transform")(x))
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
            return widened(logits if bias is None else logits + bias)

        def chosen(by_id: Array) -> Array:
            row = jnp.take(by_id, only, axis=0)
            return row - widened(by_id).mean(0) if centred else row

        logits = jnp.sum(x * chosen(unembedding), -1)
        return widened(logits if bias is None else logits + chosen(bias))
