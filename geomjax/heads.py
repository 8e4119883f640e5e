"""What every head does to a difference of logits: directly, and when its output is replaced.

A is the kinds of attention: self-attention, and then cross-attention if the model has it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from geomjax.decomposition import logit_contributions, logit_difference, term_names
from geomjax.interventions import read
from geomjax.models import Batch, Heads, Intervention, Transformer, TransformerConfig, Visit
from geomjax.schemes import Components

_SITES = {"self_attention": "heads", "cross_attention": "cross_heads"}


class Prompts(NamedTuple):
    """One a row. The score of each is the logit of its answer, less that of `versus` or else the mean logit."""

    batch: Batch
    column: Int[Any, " B"]  # Where the logits are read.
    answer: Int[Any, " B"]
    versus: Int[Any, " B"] | None


def attention_kinds(config: TransformerConfig) -> list[str]:
    return list(_SITES) if config.is_encoder_decoder else ["self_attention"]


def head_sites(config: TransformerConfig) -> list[str]:
    return [_SITES[kind] for kind in attention_kinds(config)]


def scores(
    model: Transformer, params: Any, prompts: Prompts, intervention: Intervention | None = None
) -> Float[Array, " B"]:
    output: Any = model.apply(params, prompts.batch, intervention=intervention, method=Transformer.run)
    embedding_BD = output.embedding[jnp.arange(len(prompts.column)), prompts.column]
    return logit_difference(model, params, embedding_BD, prompts.answer, prompts.versus)


def head_outputs(model: Transformer, params: Any, batch: Batch) -> Float[Array, "B A L H T C"]:
    by_kind = jnp.stack([read(model, params, batch, site) for site in head_sites(model.config)])
    return jnp.moveaxis(by_kind, 2, 0)


def direct_effects(model: Transformer, params: Any, prompts: Prompts) -> Float[Array, "B A L H"]:
    """Each head's own contribution to the score, with the scales of later norms held fixed."""
    scheme, stack, shape = Components(per_head=True, centred=True), model.config.stack(), prompts.batch.tokens.ids.shape
    answer, versus = jax.tree.map(lambda x: jnp.broadcast_to(x[:, None], shape), (prompts.answer, prompts.versus))
    contributions_KBT = logit_contributions(model, params, prompts.batch, answer, scheme, versus=versus)
    names = term_names(model.config, prompts.batch, scheme)
    layers, kinds = range(1, stack.layers + 1), attention_kinds(model.config)
    first_AL = np.array([[names.index(f"{kind}.{layer}.0") for layer in layers] for kind in kinds])
    contributions_BK = contributions_KBT[:, jnp.arange(shape[0]), prompts.column].T
    return contributions_BK[:, first_AL[..., None] + np.arange(stack.heads)]


def scan_heads(
    model: Transformer, params: Any, prompts: Prompts, outputs: Float[Array, "B A L H T C"]
) -> Float[Array, "B A L H"]:
    """The change in the score when each head in turn gives these outputs. The loop is inside the compiled program."""
    heads = outputs.shape[1:4]

    def score_with(head: Int[Array, " 3"]) -> Float[Array, " B"]:
        return scores(model, params, prompts, _OneHead(head[0], head[1], head[2], outputs))

    # Head -1 is no head, so the unedited score comes from the very same arithmetic.
    every = np.concatenate([[[0, 0, -1]], np.indices(heads).reshape(3, -1).T])
    found_NB = jax.lax.map(score_with, every)
    return (found_NB[1:] - found_NB[0]).T.reshape(-1, *heads)


class _OneHead(Intervention):
    kind: Int[Array, ""]
    layer: Int[Array, ""]  # From 0.
    head: Int[Array, ""]
    outputs: Float[Array, "B A L H T C"]

    def at_values(self, site: Heads) -> Visit:
        return self._replaced(0, site)

    def at_cross_values(self, site: Heads) -> Visit:
        return self._replaced(1, site)

    def _replaced(self, kind: int, site: Heads) -> Visit:
        here_H = (self.kind == kind) & (site.layer - 1 == self.layer) & (jnp.arange(site.value.shape[1]) == self.head)
        new_B1TC = self.outputs[:, kind, self.layer, self.head, None]
        return Visit(jnp.where(here_H[:, None, None], new_B1TC, site.value))
