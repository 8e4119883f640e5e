"""What each input token, or each neuron, adds to a logit, from one backward pass.

With attention's weights, the norms' scales, the routing and the activations' slopes held, the network is affine. The
ledger here carries one term, in which each part (a token's embedding, a neuron, the constants) is multiplied by a
*dial*. That term is linear in the dials, so its transpose gives every part's contribution at once. The term itself
is never read, and under `jit` it is never computed. Q counts the logits that are asked of each row.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from geomjax.decomposition import logit_difference
from geomjax.ledger import INTERVENTION, Branch, Layout, Ledger, Rule, Scheme, Slots, Stream, Terms
from geomjax.models import Batch, Intervention, Transformer
from geomjax.models.stack import Source, StackOutput
from geomjax.precision import computing_type
from geomjax.schemes import Sublayer, Tokenwise

__all__ = ["Asked", "Contributions", "by_neuron", "by_token"]

Dials = dict[str, Array]  # By the kind of part. Each has the rows first.


class Asked(NamedTuple):
    """The logits to split, for rows of one sentence each. A row's first `counts` are real, and the rest are padding."""

    columns: Int[Array, "B Q"]
    ids: Int[Array, "B Q"]  # Of tokens, or of a classifier's labels.
    counts: Int[Array, " B"]
    versus: Int[Array, "B Q"] | None = None  # Subtracted in place of the mean logit.


class Contributions(NamedTuple):
    """The parts sum to the logits, which come from the ordinary forward pass."""

    logits: Float[Array, "B Q"]
    parts: dict[str, Float[Array, "B Q ..."]]


def by_token(
    model: Transformer,
    params: Any,
    batch: Batch,
    asked: Asked,
    rule: Rule = "secant",
    *,
    chunk: int = 1,
    intervention: Intervention | None = None,
) -> Contributions:
    """Each input token's embedding, with its position's, times the cotangent that reaches it. Call it under `jit`.

    The parts are "target" [B, Q, T], an encoder-decoder's "source" [B, Q, S], "bias" and "intervention". One forward
    pass serves all the logits, and `chunk` of them share each backward pass.

    `rule` gives the slope of an activation f: "secant" is f(x) / x with any gate held fixed (Modarressi et al. 2023),
    and "tangent" is f'(x), as in the scheme `tokens`.
    """
    scheme = _SecantTokens() if rule == "secant" else _Tokens()
    shapes = {"target": batch.tokens.ids.shape[1:], **({"source": batch.source.ids.shape[1:]} if batch.source else {})}

    def run(model: Transformer, dials: Dials) -> StackOutput:
        if batch.source is None:
            return model.run(batch, ledger=_ledger(scheme, dials), intervention=intervention)
        encoded = model.encode(batch.source, _ledger(scheme, dials | {"target": dials["source"]}), None, intervention)
        source = Source(batch.source, model.project_source(encoded.embedding))
        return model.run(batch, ledger=_ledger(scheme, dials, _term(encoded)), intervention=intervention, source=source)

    return _transposed(model, params, run, shapes, asked, rule, chunk)


def by_neuron(
    model: Transformer, params: Any, batch: Batch, asked: Asked, *, intervention: Intervention | None = None
) -> Contributions:
    """Each neuron's direct effect: what it writes, centred, through the later norms alone. Call it under `jit`.

    The parts are "feed_forward" [B, Q, L, F], each kind of attention [B, Q, L], "input", "bias" and "intervention".
    """
    stack = model.config.stack()
    shapes = {"input": (), "self_attention": (stack.layers,), "feed_forward": (stack.layers, stack.feed_forward_width)}
    shapes |= {"cross_attention": (stack.layers,)} if batch.source else {}

    def run(model: Transformer, dials: Dials) -> StackOutput:
        return model.run(batch, ledger=_ledger(_Neurons(centred=True), dials), intervention=intervention)

    return _transposed(model, params, run, shapes, asked, "tangent", 1)


def _transposed(
    model: Transformer,
    params: Any,
    run: Callable[[Transformer, Dials], StackOutput],
    shapes: dict[str, tuple[int, ...]],
    asked: Asked,
    rule: Rule,
    chunk: int,
) -> Contributions:
    rows, count = asked.ids.shape

    def carry(dials: Dials) -> tuple[Stream, Stream]:
        output: Any = nn.apply(run, model)(params, dials)
        return _term(output), output.embedding

    def logits_of(read_BQD: Array) -> Array:
        return logit_difference(model, params, read_BQD, asked.ids, asked.versus, rule)

    dtype = computing_type(model, params)
    dials = {name: jnp.ones((rows, *shape), dtype) for name, shape in (shapes | {"bias": (), INTERVENTION: ()}).items()}
    with jax.default_matmul_precision("highest"):
        _, transpose, embedding = jax.vjp(carry, dials, has_aux=True)
        read_BQD = jnp.take_along_axis(embedding, asked.columns[..., None], 1)
        logits, of_head = jax.vjp(logits_of, read_BQD)
        (directions_BQD,) = of_head(jnp.ones_like(logits))

        def split_one(number: Array | int) -> Dials:
            cotangent = jnp.zeros_like(embedding).at[jnp.arange(rows), jnp.take(asked.columns, number, 1)]
            return transpose(cotangent.set(directions_BQD[:, number]))[0]

        def add_chunk(number: Array, parts: Dials) -> Dials:
            numbers = jnp.minimum(number * chunk + jnp.arange(chunk), count - 1)
            found = jax.vmap(split_one, out_axes=1)(numbers)
            return {name: part.at[:, numbers].set(found[name]) for name, part in parts.items()}

        if count == 1:
            parts = {name: part[:, None] for name, part in split_one(0).items()}
        else:
            parts = {name: jnp.zeros((rows, count, *dial.shape[1:]), dtype) for name, dial in dials.items()}
            parts = jax.lax.fori_loop(0, -(-jnp.max(asked.counts) // chunk), add_chunk, parts)
    head_constant = logits - jnp.sum(read_BQD * directions_BQD, -1)
    return Contributions(logits, parts | {"bias": parts["bias"] + head_constant})


class _Dialled(Slots):
    """One slot. Whatever a scheme puts in any term goes there, times that term's dial."""

    dials: Dials
    source: Stream | None  # The encoder's own term.

    def put(self, term: Any, value: Array) -> Terms:
        dial = self.dials[term]
        return (dial.reshape(len(dial), -1, 1) * value)[None]


@dataclasses.dataclass(frozen=True)
class _Tokens(Tokenwise):
    """Cross-attention mixes the encoder's term, as self-attention mixes the decoder's."""

    def _split_source(self, slots: Any, branch: Branch) -> Terms:
        assert branch.linear_in_source is not None
        return branch.linear_in_source(slots.source)[None]


class _SecantTokens(_Tokens):
    rule = "secant"


@dataclasses.dataclass(frozen=True)
class _Neurons(Sublayer):
    def split_branch(self, slots: Any, terms: Terms, branch: Branch) -> Terms:
        dial = slots.dials[branch.kind][:, branch.layer - 1]
        if branch.from_neurons:
            written = branch.from_neurons(dial[:, None])
        else:
            written = dial[:, None, None] * (branch.output - branch.constant)
        return written + slots.put("bias", branch.constant)


def _ledger(scheme: Scheme, dials: Dials, source: Stream | None = None) -> Ledger:
    slots = _Dialled(jnp.arange(1), (), Layout(0, 0, 0, None), dials, source)
    return Ledger((scheme,), lambda terms, _: terms[0], (slots,))


def _term(output: StackOutput) -> Stream:
    return output.layers[0][-1]
