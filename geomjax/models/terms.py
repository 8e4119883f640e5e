"""A pass with a ledger: opens it, reduces each layer's terms, and measures how exactly they sum."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from geomjax.errors import InputError
from geomjax.indicators import length
from geomjax.ledger import INTERVENTION, Layout, Ledger, Reduction, Scheme, Slots, Stream, Terms, total
from geomjax.models.config import StackConfig, TransformerConfig
from geomjax.models.inputs import Batch
from geomjax.models.stack import StackOutput
from geomjax.schemes import find_scheme

Pass = Callable[[Ledger], StackOutput]


class Decomposition(struct.PyTreeNode):
    """Layer 0 is the embedding, and layer l the output of block l. Values at padding mean nothing."""

    names: tuple[str, ...] = struct.field(pytree_node=False)
    values: Any  # What the reduction returned, with axes (L + 1, K, ...).
    embedding: Stream  # The last layer, from the ordinary forward pass.
    error: Float[Array, "L+1 B T"]  # ‖Σz − e‖ / ‖e‖; 0 at padding.
    error_over_terms: Float[Array, "L+1 B T"]  # ‖Σz − e‖ / Σ‖z‖: far smaller where terms cancel.
    cancellation: Float[Array, "L+1 B T"]  # Σ‖z‖ / ‖e‖; 0 at padding.


def layout_of(stack: StackConfig, length: int, source_length: int | None) -> Layout:
    return Layout(stack.layers, stack.heads, length, source_length, stack.experts.count if stack.experts else 0)


def layout_of_batch(config: TransformerConfig, batch: Batch, stack: str | None) -> Layout:
    source_length = None if batch.source is None or stack == "encoder" else batch.source.ids.shape[1]
    return layout_of(config.stack(stack), batch.read_by(stack).ids.shape[1], source_length)


def names_of(scheme: Scheme, layout: Layout, is_edited: bool) -> tuple[str, ...]:
    return (*scheme.names(layout), INTERVENTION) if is_edited else tuple(scheme.names(layout))


def split(
    run: Pass,
    scheme: str | Scheme | Sequence[str | Scheme],
    layout: Layout,
    is_edited: bool,
    reduce: Reduction,
    chunk: int | None,
    mask: Bool[Array, "B T"],
) -> tuple[StackOutput, Any]:
    """What a pass gives, and its `Decomposition`; or for a sequence of schemes a list of them, from the same pass."""
    is_one = isinstance(scheme, str) or not isinstance(scheme, Sequence)
    given: Any = [scheme] if is_one else scheme
    schemes = tuple(map(find_scheme, given))
    names = [names_of(one, layout, is_edited) for one in schemes]
    slots = tuple(Slots(jnp.arange(len(of_one)), of_one, layout) for of_one in names)
    if chunk is not None and not is_one:
        raise InputError("chunk divides the terms of one scheme. Give one, or leave chunk out.")

    def read(z: Terms, e: Stream) -> Any:
        return reduce(z, e), _sizes(total(z), length(z).sum(0), e)

    with jax.default_matmul_precision("highest"):  # Whatever the user has chosen: fewer bits would spoil the sum.
        if chunk is not None and chunk < len(names[0]):
            return _in_chunks(run, schemes[0], slots[0], reduce, mask, chunk)
        output = run(Ledger(schemes, read, slots))
    pairs = zip(names, output.layers, strict=True)
    splits = [_checked(one, output.embedding, values, sizes, mask) for one, (values, sizes) in pairs]
    return output, splits[0] if is_one else splits


def _in_chunks(
    run: Pass, scheme: Scheme, slots: Slots, reduce: Reduction, mask: Bool[Array, "B T"], chunk: int
) -> tuple[StackOutput, Decomposition]:
    """A pass for each chunk of terms. Only their running sum is carried from one to the next."""
    if chunk < 1:
        raise InputError(f"a chunk needs at least one term, not {chunk}.")
    count = len(slots.names)
    # Numbers past the last term name nothing, so those terms stay zero.
    numbers = jnp.arange(-(-count // chunk) * chunk).reshape(-1, chunk)

    def read(z: Terms, e: Stream) -> Any:
        return reduce(z, e), (total(z), length(z).sum(0)), e

    def run_chunk(numbers: Int[Array, " K"]) -> Any:
        output = run(Ledger((scheme,), read, (slots.replace(numbers=numbers),)))
        ((values, sums, embeddings),) = output.layers
        return values, sums, (embeddings, output._replace(layers=None, keys_values=None))

    def add_chunk(carry: Any, numbers: Array) -> tuple[Any, Any]:
        values, sums, same_in_each = run_chunk(numbers)
        return (jax.tree.map(jnp.add, carry[0], sums), same_in_each), values

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_chunk, numbers[0])[1:])
    (sums, (embeddings, output)), values = jax.lax.scan(add_chunk, zeros, numbers)
    values = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :count], values)
    return output, _checked(slots.names, output.embedding, values, _sizes(sums[0], sums[1], embeddings), mask)


def _sizes(summed: Stream, total_length: Array, embedding: Stream) -> tuple[Array, Array, Array]:
    return length(summed - embedding), length(embedding), total_length


def _checked(names: tuple[str, ...], embedding: Stream, values: Any, sizes: Any, mask: Array) -> Decomposition:
    miss, of_embedding, of_terms = sizes

    def ratio(above: Array, below: Array) -> Array:
        return jnp.where(mask & (above != 0), above / below, 0)

    errors = ratio(miss, of_embedding), ratio(miss, of_terms), ratio(of_terms, of_embedding)
    return Decomposition(names, values, embedding, *jax.lax.stop_gradient(errors))
