"""The terms of a Transformer's embeddings, and what each adds to a logit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from geomjax.indicators import indicators
from geomjax.ledger import Reduction, Rule, Scheme, Stream, Terms
from geomjax.models import Batch, Intervention, Transformer, TransformerConfig
from geomjax.models.terms import Decomposition, layout_of_batch
from geomjax.schemes import find_scheme

__all__ = ["Decomposition", "decompose", "logit_contributions", "term_names", "whole_terms"]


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

    This is the `decomposition` of `model.apply(params, batch, scheme=...)`, which gives the logits too. It is pure,
    and works under `jit` (with all but `params` and `batch` static), `vmap` and `grad`.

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
    output: Any = model.without_head().apply(
        params, batch, scheme=scheme, reduce=reduce, stack=stack, chunk=chunk, intervention=intervention
    )
    return output.decomposition


def term_names(
    config: TransformerConfig, batch: Batch, scheme: str | Scheme, *, stack: str | None = None
) -> tuple[str, ...]:
    """The names that `decompose` would give, without running the model."""
    return find_scheme(scheme).names(layout_of_batch(config, batch, stack))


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
    head is linearised by the scheme's rule, with its norm's scale held. The rest, difference − g·e, goes to "bias".

    A classifier's ids number its labels, and its hidden layer is replaced likewise. If it classifies sentences, each
    position holds its sentence's split. Where no softmax follows, as in a regression, no mean is subtracted.
    """

    def read(x: Float[Array, "*K B T D"]) -> Array:
        if model.config.classifier is None:
            return x
        return x[..., jnp.arange(x.shape[-3])[:, None], model.config.classifier.read_at(batch.tokens), :]

    def logit_of(embedding: Stream) -> Any:
        return logit_difference(model, params, embedding, ids, versus, getattr(find_scheme(scheme), "rule", "tangent"))

    with jax.default_matmul_precision("highest"):
        output: Any = model.apply(params, batch, intervention=intervention)
        logits, pull_back = jax.vjp(logit_of, read(output.embedding))
        (gradient,) = pull_back(jnp.ones_like(logits))
    split = decompose(
        model,
        params,
        batch,
        scheme,
        reduce=lambda z, _: jnp.sum(read(z) * gradient, -1),
        chunk=chunk,
        intervention=intervention,
    )
    rest = logits - jnp.sum(read(output.embedding) * gradient, -1)
    return split.values[-1].at[split.names.index("bias")].add(rest)


def logit_difference(
    model: Transformer,
    params: Any,
    embedding: Float[Array, "... D"],
    ids: Array,
    versus: Array | None,
    rule: Rule = "tangent",
) -> Float[Array, "..."]:
    """The logit of `ids`, less that of `versus` or else the mean logit. It does not compute the other logits."""
    logit: Any = functools.partial(model.apply, params, embedding, rule=rule, method=Transformer.held_logit)
    return logit(ids, centred=True) if versus is None else logit(ids) - logit(versus)
