"""The parts that act on each token alone: linear maps, norms, the feed-forward branch and dropout."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from geomjax.ledger import Branch, Rescaling, Rule, Stream
from geomjax.models.config import Experts, StackConfig
from geomjax.threefry import random_words

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


# Beside a narrow kernel W. Its adapter stays apart, since rounding W + A B would lose most of a small A B.
LORA_FACTORS = ("lora_a", "lora_b")


def slope(activate: Callable[[Array], Array], x: Array, rule: Rule) -> Array:
    """The secant through the origin is f(x) / x, which at 0 is the tangent."""
    if rule == "tangent":
        return jax.jvp(activate, (x,), (jnp.ones_like(x),))[1]
    is_zero = abs(x) < 1e-20
    return jnp.where(
        is_zero, slope(activate, jnp.zeros((), x.dtype), "tangent"), activate(x) / jnp.where(is_zero, 1, x)
    )


def activated(name: str, x: Array, rule: Rule) -> Array:
    """The activation, whose derivative is the rule's slope."""
    if rule == "tangent":
        return ACTIVATIONS[name](x)
    still = jax.lax.stop_gradient(x)
    return ACTIVATIONS[name](still) + slope(ACTIVATIONS[name], still, rule) * (x - still)


def weight_initializer(config: StackConfig) -> nn.initializers.Initializer:
    """About the customary 0.02 at width 512, and larger for narrow models, which learn slowly from that."""
    return nn.initializers.normal(0.5 / config.width**0.5)


def widened(x: Array) -> Array:
    """At least float32: sums and exponentials lose too much in bfloat16."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def for_each_token(vector: Float[Array, " D"], shape: tuple[int, ...]) -> Float[Array, "... D"]:
    """Broadcasts a bias or a gain. Its gradient is a product with ones, which a CPU does far faster than a sum."""
    return jnp.broadcast_to(vector, shape)


@for_each_token.defjvp
def _for_each_token_jvp(shape: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # With one row of ones, XLA would make a sum of the product again.
    ones = jnp.ones((2, math.prod(shape[:-1])), tangents[0].dtype)
    outer = jnp.einsum("kn,kd->nd", ones, jnp.pad(tangents[0][None], [(0, 1), (0, 0)]))
    return for_each_token(*primals, shape), outer.reshape(shape)


def widened_weights(params: Any) -> Any:
    """Weights that were kept narrow, in at least float32, and with an adapter's factors merged into their kernels."""
    if not isinstance(params, Mapping):
        return jax.tree.map(widened, params)
    wide = {name: widened_weights(part) for name, part in params.items() if name not in LORA_FACTORS}
    if LORA_FACTORS[0] in params:
        wide["kernel"] = _merged(wide["kernel"], *(params[name] for name in LORA_FACTORS))
    return wide


def _merged(kernel: Array, a: Float[Array, "... inputs R"], b: Float[Array, "... R outputs"]) -> Array:
    return widened(kernel) + jnp.matmul(a, b, precision="highest")


class Linear(nn.Module):
    """x W + b, with the linear part and the constant available apart."""

    config: StackConfig
    inputs: int
    outputs: int
    use_bias: bool

    def setup(self) -> None:
        kernel = self.param("kernel", weight_initializer(self.config), (self.inputs, self.outputs))
        self.base = kernel
        self.factors = [self.get_variable("params", name) for name in LORA_FACTORS if self.has_variable("params", name)]
        self.kernel = _merged(kernel, *self.factors) if self.factors else kernel
        if self.use_bias:
            self.bias = self.param("bias", nn.initializers.zeros, (self.outputs,))
        else:
            self.bias = jnp.zeros(self.outputs, self.kernel.dtype)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = self.linear(x)
        return y + for_each_token(self.bias, y.shape) if self.use_bias else y

    def linear(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        # As one matrix product: XLA's CPU backend transposes operands that have more axes.
        rows = x.reshape(-1, self.inputs)
        y = rows @ self.base
        if self.factors:  # Apart, so that a run which trains them needs neither its own kernel nor that one's gradient.
            y += (rows @ self.factors[0]) @ self.factors[1]
        return y.reshape(*x.shape[:-1], self.outputs)


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last axis. Returns its output, and what it did."""

    config: StackConfig

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Rescaling]:
        gain = for_each_token(self.param("gain", nn.initializers.ones, x.shape[-1:]), x.shape)
        wide = widened(x)
        if self.config.norm == "rms":
            scale = gain * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.config.norm_epsilon)
            return (wide * scale).astype(x.dtype), Rescaling(scale)
        offset = self.param("offset", nn.initializers.zeros, x.shape[-1:])
        mean = jnp.mean(wide, -1, keepdims=True)
        variance = jnp.mean((wide - mean) ** 2, -1, keepdims=True)
        scale = gain * jax.lax.rsqrt(variance + self.config.norm_epsilon)
        return ((wide - mean) * scale + for_each_token(offset, x.shape)).astype(x.dtype), Rescaling(scale, mean, offset)


class FeedForward(nn.Module):
    """down(act(up(x))), or down(act(gate(x)) * up(x)).

    A mixture of experts is one wide branch, whose units are weighted by their expert's routing weight. Most weights
    are 0, but every unit is computed. Its linear maps hold the routing fixed, as attention's hold its weights.
    """

    config: StackConfig

    def setup(self) -> None:
        config = self.config
        linear = functools.partial(Linear, config, use_bias=config.feed_forward_bias)
        self.up = linear(config.width, config.feed_forward_width)
        self.down = linear(config.feed_forward_width, config.width)
        if config.gated:
            self.gate = linear(config.width, config.feed_forward_width)
        if config.experts:
            self.router = linear(config.width, config.experts.count)

    def __call__(self, x: Stream, layer: Int[Array, ""], visit: Callable[[Array], Array] = lambda x: x) -> Branch:
        """`visit` is given the neurons' activations, and returns those to go on with."""
        gated, activate = self.config.gated, ACTIVATIONS[self.config.activation]
        before_BTF = self.gate(x) if gated else self.up(x)
        active_BTF = activate(before_BTF)
        up_BTF = self.up(x) if gated else 1
        experts = self.config.experts
        routing_BTE = routing_weights(self.router(x), experts) if experts else None

        def routed(units_BTF: Array) -> Array:
            if routing_BTE is None:
                return units_BTF
            return (units_BTF.reshape(*routing_BTE.shape, -1) * routing_BTE[..., None]).reshape(units_BTF.shape)

        def linear(z: Stream, rule: Rule = "tangent") -> Stream:
            slope_BTF = slope(activate, before_BTF, rule)
            if not gated:
                return self.down.linear(routed(slope_BTF * self.up.linear(z)))
            return self.down.linear(routed(active_BTF * self.up.linear(z) + up_BTF * slope_BTF * self.gate.linear(z)))

        def fixed_gate(z: Stream) -> Stream:
            return self.down.linear(routed(active_BTF * self.up.linear(z)))

        hidden_BTF = routed(active_BTF * up_BTF)
        edited_BTF = visit(hidden_BTF)

        def by_expert() -> Float[Array, "E B T D"]:
            assert experts is not None
            kernel_EFD = self.down.kernel.reshape(experts.count, -1, self.config.width)
            return jnp.einsum("btef,efd->ebtd", hidden_BTF.reshape(*x.shape[:2], experts.count, -1), kernel_EFD)

        return Branch(
            kind="feed_forward",
            layer=layer,
            input=x,
            output=self.down(edited_BTF),
            constant=self.down.bias,
            linear=linear,
            linear_fixed_gate=fixed_gate if gated else linear,
            linear_secant=fixed_gate if gated else functools.partial(linear, rule="secant"),
            from_neurons=lambda factors: self.down.linear(hidden_BTF * factors),
            hidden=edited_BTF,
            by_expert=by_expert if experts else None,
            change=None if edited_BTF is hidden_BTF else self.down.linear(edited_BTF - hidden_BTF),
        )


def routing_weights(scores_BTE: Array, experts: Experts) -> Float[Array, "B T E"]:
    """The softmax of the scores for the highest few experts, and 0 for the rest."""
    weights_BTE = jax.nn.softmax(widened(scores_BTE))
    _, chosen = jax.lax.top_k(weights_BTE, experts.per_token)
    weights_BTE = jnp.where((chosen[..., None] == jnp.arange(experts.count)).any(-2), weights_BTE, 0)
    if experts.renormalise:
        weights_BTE /= weights_BTE.sum(-1, keepdims=True)
    return weights_BTE.astype(scores_BTE.dtype)


def dropout_masks(
    rate: float | Float[Array, ""], key: Array | None, shape: tuple[int, ...], count: int
) -> list[Bool[Array, "..."] | None]:
    """What each of `count` dropouts keeps.

    A row's mask does not depend on how many rows follow it, so padding a batch changes nothing. The masks may not
    change: a released study of a user's task is known by training it again.
    """
    if key is None or (not isinstance(rate, jax.Array) and rate == 0):
        return [None] * count
    # Random bits are dear on a CPU, so each 32 decide two elements. The rate is kept to 1 part in 65,536.
    draws = random_words(key, count, (*shape[:-1], (shape[-1] + 1) // 2))
    least = jnp.round(rate * 2**16).astype(jnp.uint32)
    return [jnp.concatenate([words >> 16, words & 0xFFFF], -1)[..., : shape[-1]] >= least for words in draws]


def dropout(x: Stream, rate: float | Float[Array, ""], kept: Bool[Array, "..."] | None) -> Stream:
    return x if kept is None else jnp.where(kept, (x / (1 - rate)).astype(x.dtype), 0)
