"""Tiny models of each architecture, with random gains and biases: unit gains would hide most ledger errors."""

import functools

import jax
import numpy as np

from geomjax.models import (
    Batch,
    Experts,
    HeadConfig,
    RelativeBias,
    Rotary,
    StackConfig,
    Tokens,
    Transformer,
    TransformerConfig,
)
from geomjax.models.sites import Intervention, Visit


class ReadStates(Intervention):
    def at_state(self, site):
        return Visit(site.value, site.value)


stack = functools.partial(
    StackConfig, vocabulary_size=19, width=12, layers=3, heads=4, head_width=4, feed_forward_width=20
)
_marian = stack(absolute_positions="sinusoidal", max_positions=64, activation="swish", embedding_scale=3.0)
_t5 = stack(
    norm="rms",
    norm_placement="before",
    final_norm=True,
    relative_bias=RelativeBias(buckets=8, max_distance=6),
    gated=True,
    activation="gelu_tanh",
)
CONFIGS = {
    "post-norm translator": TransformerConfig(encoder=_marian, decoder=_marian, head=HeadConfig(bias=True)),
    "pre-norm translator": TransformerConfig(encoder=_t5, decoder=_t5, head=HeadConfig(input_scale=0.5)),
    "masked encoder": TransformerConfig(
        encoder=stack(absolute_positions="learned", max_positions=64, embedding_norm=True, token_types=2),
        head=HeadConfig(bias=True, transform="gelu"),
    ),
    "parallel decoder": TransformerConfig(
        decoder=stack(
            norm_placement="both",
            final_norm=True,
            parallel_branches=True,
            rotary=Rotary(frequencies=(1.0, 0.1)),
            key_value_heads=2,
            query_key_norm=True,
            window=2,
            windowed_layers=(2,),
            gated=True,
            activation="swish",
        ),
        head=HeadConfig(tied=False),
    ),
}
MIXTURE = TransformerConfig(
    decoder=stack(
        norm="rms", norm_placement="before", gated=True, experts=Experts(count=5, per_token=2), feed_forward_bias=False
    ),
    head=HeadConfig(),
)
TARGETS = [[3, 4, 5], [6, 7, 8, 9, 1]]
SOURCES = [[9, 8, 7, 6], [5, 0]]


def random_model(config, dtype=np.float32, seed=0):
    model, generator = Transformer(CONFIGS.get(config, config)), np.random.default_rng(seed)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0))

    def draw(path, shape):
        return ((path[-1].key == "gain") + 0.3 * generator.normal(size=shape.shape)).astype(dtype)

    return model, jax.tree.map_with_path(draw, shapes)


def batch_for(model, targets=TARGETS, sources=SOURCES):
    return Batch(Tokens.pad(targets), Tokens.pad(sources) if model.config.is_encoder_decoder else None)
