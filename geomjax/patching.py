"""Patching along a path from one head to later ones, and gradient estimates of patching every head and neuron.

A *part* is a row of three numbers from 0: its site's place in a list of sites, its layer, and its head or neuron.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from geomjax.decomposition import logit_difference
from geomjax.errors import InputError
from geomjax.heads import Prompts, head_sites, scores
from geomjax.interventions import SITES, AtSite, chain, check_site
from geomjax.models import Batch, Intervention, Transformer, TransformerConfig, Visit

RECEIVING_SITES = ("queries", "keys", "values", "cross_queries")
Parts = Int[Any, "N 3"]


class Receivers(NamedTuple):
    """Where paths end. It is static under `jit`."""

    site: str
    heads: tuple[tuple[int, int], ...]  # Layers from 1, and heads as that site counts them.

    @classmethod
    def of(cls, site: str, heads: Sequence[tuple[int, int]], config: TransformerConfig) -> "Receivers":
        """From (layer, head) pairs, in which heads are those that write to the stream, whatever they share."""
        if site not in RECEIVING_SITES:
            raise InputError(f"a path ends at one of {', '.join(RECEIVING_SITES)}, not at {site!r}.")
        check_site(site, config, None)
        stack = config.stack()
        sharing = stack.heads // SITES[site].heads(stack)
        for layer, head in heads:
            check_head(config, layer, head)
            first = head - head % sharing
            if any((layer, other) not in heads for other in range(first, first + sharing)):
                raise InputError(
                    f"heads {first} to {first + sharing - 1} of layer {layer} share their {site}. Name them all as "
                    "receivers."
                )
        return cls(site, tuple(sorted({(layer, head // sharing) for layer, head in heads})))

    def are_after(self, senders: Parts) -> np.ndarray:
        """Whether each sender comes before any of them. Within a layer, self-attention precedes cross-attention."""
        last = self.heads[-1][0] - 1
        return (senders[:, 1] < last) | ((senders[:, 1] == last) & (senders[:, 0] == 0) & self.site.startswith("cross"))


def check_head(config: TransformerConfig, layer: int, head: int) -> None:
    stack = config.stack()
    if not (1 <= layer <= stack.layers and 0 <= head < stack.heads):
        raise InputError(
            f"there is no head {head} in layer {layer}: layers run from 1 to {stack.layers}, and heads from 0 to "
            f"{stack.heads - 1}."
        )


def path_effects(
    model: Transformer, receivers: Receivers, params: Any, senders: Parts, prompts: Prompts, other: Batch
) -> Float[Array, "B N"]:
    """The change in the score when the receivers alone see a sender's output on the other text (Wang et al. 2023).

    A first pass holds every other head at its own output, lets feed-forward branches respond, and records what the
    receivers get. A second gives them that, and runs freely. Each runs only the layers that can differ.
    """
    apply: Any = functools.partial(model.apply, params)
    sites, stack, tokens = head_sites(model.config), model.config.stack(), prompts.batch.tokens
    own = _read(model, params, prompts.batch, [*sites, "stream", receivers.site])
    theirs = _read(model, params, other, sites)
    source = prompts.batch.source and apply(prompts.batch.source, method=Transformer.read_source)
    resume = functools.partial(apply, source=source, method=Transformer.resume)
    layers_N, heads_N = np.array(receivers.heads).T
    first, last = layers_N.min(), layers_N.max()
    receives_L1H11 = np.zeros(_share_shape(receivers.site, model.config, 1), own["stream"].dtype)
    receives_L1H11[layers_N - 1, 0, heads_N] = 1

    def score_with(sender: Int[Array, " 3"]) -> Float[Array, " B"]:
        sends = _shares(sender, sites, model.config)
        held = [_Blend(site, np.ones(stack.layers), jnp.where(sends[site], theirs[site], own[site])) for site in sites]

        def block(layer: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            x, received = so_far
            output = resume(x, tokens, jnp.reshape(layer, 1), intervention=chain(*held, AtSite(receivers.site)))
            return output.state, received.at[layer - 1].set(output.readings[SITES[receivers.site].reading][0])

        start = own["stream"][sender[1]], own[receivers.site]
        _, received = jax.lax.fori_loop(sender[1] + 1, jnp.asarray(last + 1, sender.dtype), block, start)
        edit = _Blend(receivers.site, receives_L1H11, received)
        output = resume(own["stream"][first - 1], tokens, np.arange(first, stack.layers + 1), intervention=edit)
        return logit_difference(model, params, _at_columns(output.embedding, prompts), prompts.answer, prompts.versus)

    return _changes(score_with, senders, layer=last - 1)


def patching_estimates(
    model: Transformer, params: Any, prompts: Prompts, other: Batch
) -> dict[str, Float[Array, "B L N"]]:
    """By site, (other value − own value) · the score's gradient, for every head or neuron, summed over positions.

    That is the slope of the score as each moves towards its value on the other text, so one backward pass gives all.
    """
    sites = estimated_sites(model.config)
    theirs, rows = _read(model, params, other, sites), np.arange(len(prompts.column))

    def total(shares: dict[str, Array]) -> Array:
        output: Any = model.apply(params, prompts.batch, intervention=_blends(shares, theirs), method=Transformer.run)
        # Not `logit_difference`, whose derivatives hold the norm in BERT's head fixed.
        logits_BV: Any = model.apply(params, _at_columns(output.embedding, prompts), method=Transformer.logits)
        baseline_B = logits_BV.mean(-1) if prompts.versus is None else logits_BV[rows, prompts.versus]
        return jnp.sum(logits_BV[rows, prompts.answer] - baseline_B)

    none = {site: jnp.zeros(_share_shape(site, model.config, len(rows)), theirs[site].dtype) for site in sites}
    return {site: slope.reshape(*slope.shape[:2], -1).swapaxes(0, 1) for site, slope in jax.grad(total)(none).items()}


def patching_effects(
    model: Transformer, params: Any, parts: Parts, prompts: Prompts, other: Batch
) -> Float[Array, "B N"]:
    """The change in the score when each of these parts of `estimated_sites` in turn is really patched."""
    sites = estimated_sites(model.config)
    theirs = _read(model, params, other, sites)
    return _changes(
        lambda part: scores(model, params, prompts, _blends(_shares(part, sites, model.config), theirs)), parts
    )


def estimated_sites(config: TransformerConfig) -> list[str]:
    return [*head_sites(config), "neurons"]


class _Blend(AtSite):
    """Moves a site's values a share of the way to others, in the same rows and columns."""

    share: Float[Any, "L ..."]
    other: Float[Any, "L B ..."]

    def visit(self, site: Any) -> Visit:
        share, other = (jnp.asarray(x)[site.layer - 1].astype(site.value.dtype) for x in (self.share, self.other))
        return Visit((1 - share) * site.value + share * other)


def _blends(shares: dict[str, Array], others: dict[str, Array]) -> Intervention:
    return chain(*(_Blend(site, share, others[site]) for site, share in shares.items()))


def _share_shape(site: str, config: TransformerConfig, rows: int) -> tuple[int, ...]:
    """A share for each layer, row and head or neuron."""
    stack = config.stack()
    if site == "neurons":
        return stack.layers, rows, 1, stack.feed_forward_width
    return stack.layers, rows, SITES[site].heads(stack), 1, 1


def _shares(part: Int[Array, " 3"], sites: Sequence[str], config: TransformerConfig) -> dict[str, Array]:
    """By site, shares that are true for this part alone."""
    shares = {}
    for number, site in enumerate(sites):
        layers, *rest = shape = _share_shape(site, config, 1)
        is_layer_L1 = (part[0] == number) & (jnp.arange(layers) == part[1])[:, None]
        shares[site] = (is_layer_L1 & (jnp.arange(np.prod(rest)) == part[2])).reshape(shape)
    return shares


def _changes(score_with: Any, parts: Parts, layer: int = 0) -> Float[Array, "B N"]:
    """Part -1 of a layer is none, so the unedited score comes from the very same arithmetic."""
    found_NB = jax.lax.map(score_with, jnp.concatenate([jnp.array([[0, layer, -1]], parts.dtype), parts]))
    return (found_NB[1:] - found_NB[0]).T


def _read(model: Transformer, params: Any, batch: Batch, sites: Sequence[str]) -> dict[str, Array]:
    output: Any = model.apply(params, batch, intervention=chain(*map(AtSite, sites)), method=Transformer.run)
    return {site: output.readings[SITES[site].reading] for site in sites}


def _at_columns(embedding_BTD: Array, prompts: Prompts) -> Float[Array, "B D"]:
    return embedding_BTD[jnp.arange(len(prompts.column)), prompts.column]
