"""Runs the model with a ledger, and checks that the terms sum."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from geomjax.errors import InputError
from geomjax.indicators import indicators, length
from geomjax.ledger import (
    INTERVENTION,
    Branch,
    Layout,
    Ledger,
    Reduction,
    Rescaling,
    Scheme,
    Slots,
    Stream,
    Terms,
    total,
)
from geomjax.models import Batch, Intervention, StackConfig, Tokens, Transformer, TransformerConfig
from geomjax.models.trained_under import with_carried_edit
from geomjax.schemes import find_scheme

__all__ = ["Decomposition", "decompose", "logit_contributions", "term_names", "whole_terms"]


class Decomposition(struct.PyTreeNode):
    """Layer 0 is the embedding, and layer l the output of block l. Values at padding mean nothing."""

    names: tuple[str, ...] = struct.field(pytree_node=False)
    values: Any  # What the reduction returned, with axes (L + 1, K, ...).
    embedding: Stream  # The last layer, from the ordinary forward pass.
    error: Float[Array, "L+1 B T"]  # ‖Σz − e‖ / ‖e‖; 0 at padding.
    error_over_terms: Float[Array, "L+1 B T"]  # ‖Σz − e‖ / Σ‖z‖: far smaller where terms cancel.
    cancellation: Float[Array, "L+1 B T"]  # Σ‖z‖ / ‖e‖; 0 at padding.


def whole_terms(z: Terms, e: Stream) -> Terms:
    """The reduction that keeps whole vectors."""
    return z


def decompose(
    model: Transformer,
    params: Any,
    batch: Batch,
    scheme: str | Scheme = "sublayer",
    *,
    reduce: Reduction = indicators,
    stack: str | None = None,
    chunk: int | None = None,
    intervention: Intervention | None = None,
) -> Decomposition:
    """Splits every layer of a stack into terms, and applies `reduce` to each layer as it is computed.

    Pure: it works under `jit` (with all but `params` and `batch` static), `vmap` and `grad`.

    Args:
        model: The Transformer.
        params: Its weights. Terms are computed in their type, with full-precision products.
        batch: What it reads.
        scheme: A `Scheme`, or the name of one.
        reduce: Turns a layer's terms and embedding into arrays; by default the four indicators.
        stack: "encoder" or "decoder"; by default the last.
        chunk: Carry only this many terms at a time, to bound memory. Each chunk repeats the forward pass.
        intervention: Splits the edited model's embeddings. What it changes in this stack becomes a last term,
            "intervention", which later norms and branches treat like any other.
    """
    scheme, intervention = find_scheme(scheme), with_carried_edit(params, intervention)
    layout = _layout(model.config, batch, stack)
    names = names_of(scheme, layout, intervention is not None)
    if chunk is None or chunk >= len(names):
        return decompose_each(model, params, batch, [scheme], reduce=reduce, stack=stack, intervention=intervention)[0]

    def run(numbers: Int[Array, " K"], read: Reduction) -> Any:
        return _run(model, params, batch, stack, Ledger(scheme, read, Slots(numbers, names, layout)), intervention)

    return _checked(names, *_in_chunks(run, reduce, len(names), chunk), _tokens_of(batch, stack))


def decompose_each(
    model: Transformer,
    params: Any,
    batch: Batch,
    schemes: Sequence[str | Scheme],
    *,
    reduce: Reduction = indicators,
    stack: str | None = None,
    intervention: Intervention | None = None,
) -> list[Decomposition]:
    """`decompose` under each scheme, from one forward pass."""
    intervention = with_carried_edit(params, intervention)
    together: Any = _Together(tuple(map(find_scheme, schemes)))
    layout = _layout(model.config, batch, stack)
    names = [names_of(scheme, layout, intervention is not None) for scheme in together.schemes]

    def read(terms: Any, e: Stream) -> Any:
        return [(reduce(z, e), _sizes(total(z), length(z).sum(0), e)) for z in terms]

    slots = [Slots(jnp.arange(len(own)), own, layout) for own in names]
    output = _run(model, params, batch, stack, Ledger(together, read, slots), intervention)
    tokens = _tokens_of(batch, stack)
    pairs = zip(names, output.layers, strict=True)
    return [_checked(own, output.embedding, values, sizes, tokens) for own, (values, sizes) in pairs]


def term_names(
    config: TransformerConfig, batch: Batch, scheme: str | Scheme, *, stack: str | None = None
) -> tuple[str, ...]:
    """The names that `decompose` would give, without running the model."""
    return find_scheme(scheme).names(_layout(config, batch, stack))


def names_of(scheme: Scheme, layout: Layout, is_edited: bool) -> tuple[str, ...]:
    return (*scheme.names(layout), INTERVENTION) if is_edited else tuple(scheme.names(layout))


def layout_of(stack: StackConfig, length: int, source_length: int | None) -> Layout:
    return Layout(stack.layers, stack.heads, length, source_length, stack.experts.count if stack.experts else 0)


def logit_contributions(
    model: Transformer,
    params: Any,
    batch: Batch,
    ids: Int[Array, "B T"],
    scheme: str | Scheme = "sublayer",
    *,
    chunk: int | None = None,
    versus: Int[Array, "B T"] | None = None,
    intervention: Intervention | None = None,
) -> Float[Array, "K B T"]:
    """What each last-layer term adds to the logit of `ids` less the mean logit, at each position. They sum to that.

    A softmax ignores what is added to every logit, so no term gets credit for it. With `versus`, the logit of those
    ids is subtracted in place of the mean.

    A term z adds g·z, where g is the difference's gradient: a difference of unembeddings, for a linear head. BERT's
    head is replaced by its tangent, with its norm's scale held fixed. The rest, difference − g·e, goes to "bias".
    """

    def logit_of(embedding: Stream) -> Any:
        return logit_difference(model, params, embedding, ids, versus)

    with jax.default_matmul_precision("highest"):
        output: Any = model.apply(params, batch, intervention=intervention)
        logits, pull_back = jax.vjp(logit_of, output.embedding)
        (gradient,) = pull_back(jnp.ones_like(logits))
    split = decompose(
        model,
        params,
        batch,
        scheme,
        reduce=lambda z, _: jnp.sum(z * gradient, -1),
        chunk=chunk,
        intervention=intervention,
    )
    rest = logits - jnp.sum(output.embedding * gradient, -1)
    return split.values[-1].at[split.names.index("bias")].add(rest)


def logit_difference(
    model: Transformer, params: Any, embedding: Float[Array, "... D"], ids: Array, versus: Array | None
) -> Float[Array, "..."]:
    """The logit of `ids`, less that of `versus` or else the mean logit. It does not compute the other logits."""
    logit: Any = functools.partial(model.apply, params, embedding, method=Transformer.held_logit)
    return logit(ids, centred=True) if versus is None else logit(ids) - logit(versus)


@dataclasses.dataclass(frozen=True)
class _Together:
    """Several schemes in one ledger: its slots and terms are lists, with an item for each."""

    schemes: tuple[Scheme, ...]

    def start(self, slots: list[Slots], embedding: Stream, positions: Array) -> list[Terms]:
        return [scheme.start(own, embedding, positions) for scheme, own in zip(self.schemes, slots, strict=True)]

    def split_branch(self, slots: list[Slots], terms: list[Terms], branch: Branch) -> list[Terms]:
        return [scheme.split_branch(own, z, branch) for scheme, own, z in zip(self.schemes, slots, terms, strict=True)]

    def split_norm(self, slots: list[Slots], terms: list[Terms], norm: Rescaling) -> list[Terms]:
        return [scheme.split_norm(own, z, norm) for scheme, own, z in zip(self.schemes, slots, terms, strict=True)]


def _tokens_of(batch: Batch, stack: str | None) -> Tokens:
    return batch.source if stack == "encoder" and batch.source else batch.tokens


def _run(
    model: Transformer, params: Any, batch: Batch, stack: str | None, ledger: Ledger, intervention: Intervention | None
) -> Any:
    with jax.default_matmul_precision("highest"):
        if stack == "encoder" and batch.source:
            return model.apply(params, batch.source, ledger, intervention=intervention, method=Transformer.encode)
        return model.apply(params, batch, ledger=ledger, intervention=intervention, method=Transformer.run)


def _checked(names: tuple[str, ...], embedding: Stream, values: Any, sizes: Any, tokens: Tokens) -> Decomposition:
    miss, of_embedding, of_terms = sizes

    def ratio(above: Array, below: Array) -> Array:
        return jnp.where(tokens.mask & (above != 0), above / below, 0)

    errors = ratio(miss, of_embedding), ratio(miss, of_terms), ratio(of_terms, of_embedding)
    return Decomposition(names, values, embedding, *jax.lax.stop_gradient(errors))


def _layout(config: TransformerConfig, batch: Batch, stack: str | None) -> Layout:
    source_length = None if batch.source is None or stack == "encoder" else batch.source.ids.shape[1]
    return layout_of(config.stack(stack), _tokens_of(batch, stack).ids.shape[1], source_length)


def _sizes(summed: Stream, total_length: Array, embedding: Stream) -> tuple[Array, Array, Array]:
    return length(summed - embedding), length(embedding), total_length


def _in_chunks(run: Any, reduce: Reduction, count: int, chunk: int) -> tuple[Stream, Any, Any]:
    """Only the running sum of the terms is kept from one chunk to the next."""
    if chunk < 1:
        raise InputError(f"a chunk needs at least one term, not {chunk}.")
    # Numbers past the last term name nothing, so those terms stay zero.
    numbers = jnp.arange(-(-count // chunk) * chunk).reshape(-1, chunk)

    def read(numbers: Array) -> Any:
        return run(numbers, lambda z, e: (reduce(z, e), (total(z), length(z).sum(0)), e)).layers

    def add_chunk(carry: Any, numbers: Array) -> tuple[Any, Any]:
        values, sums, embeddings = read(numbers)
        return (jax.tree.map(jnp.add, carry[0], sums), embeddings), values

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, numbers[0])[1:])
    (sums, embeddings), values = jax.lax.scan(add_chunk, zeros, numbers)
    values = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :count], values)
    return embeddings[-1], values, _sizes(sums[0], sums[1], embeddings)
