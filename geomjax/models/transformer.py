"""The whole model: one or two stacks, and a head."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from geomjax.errors import InputError
from geomjax.indicators import indicators
from geomjax.ledger import Ledger, Reduction, Rule, Scheme, Stream
from geomjax.models.attention import KeysValues
from geomjax.models.cache import Cache
from geomjax.models.config import TransformerConfig
from geomjax.models.head import Classifier, Head
from geomjax.models.inputs import Batch, Tokens
from geomjax.models.pages import PagedCache
from geomjax.models.sites import Intervention
from geomjax.models.stack import Context, PagedSource, Source, Stack, StackOutput
from geomjax.models.terms import layout_of_batch, split
from geomjax.models.trained_under import with_carried_edit
from geomjax.precision import full_precision

_IDLE = Ledger()


class Output(NamedTuple):
    """What one pass gives. Under `jit`, whatever goes unused costs nothing."""

    embedding: Stream  # The stack's last layer.
    # None without a head, and for the encoder of an encoder-decoder. A classifier has one for each label, and if it
    # classifies sentences, each token holds its sentence's.
    logits: Float[Array, "B T V"] | None
    readings: dict[str, Any]  # What the intervention read in that stack, by site.
    decomposition: Any  # A `Decomposition`, or a list with one for each of several schemes. None without a scheme.


class Transformer(nn.Module):
    """`model.apply(params, batch)` is pure, and computes in the type of `params`, with all its bits on any device.

    It gives `logits`, `embedding`, the `readings` of an `intervention`, and with a `scheme` the `decomposition`, all
    from one pass, under `jit`, `vmap` and `grad`. `scheme`, `reduce`, `stack` and `chunk` are static, and are as in
    `geomjax.decomposition.decompose`. A tuple of schemes gives a list of decompositions. With `stack="encoder"`, an
    encoder-decoder runs only its encoder.

    >>> from geomjax.models import HeadConfig, StackConfig
    >>> stack = StackConfig(vocabulary_size=5, width=8, layers=1, heads=2, head_width=4, feed_forward_width=8)
    >>> model = Transformer(TransformerConfig(decoder=stack, head=HeadConfig()))
    >>> params, batch = jax.jit(model.initial_params)(jax.random.key(0)), Batch.from_ids(jnp.array([[3, 1, 4]]))
    >>> out = jax.jit(model.apply, static_argnames="scheme")(params, batch, scheme="sublayer")
    >>> out.logits.shape, out.decomposition.names
    ((1, 3, 5), ('input', 'self_attention', 'feed_forward', 'bias'))
    >>> bool(jnp.allclose(out.decomposition.values["importance"].sum(1), 1))
    True
    """

    config: TransformerConfig
    dropout_rate: float = 0.0
    # Even over two layers: it compiles sooner, and slows only a backward pass.
    always_scan: bool = dataclasses.field(default=False, kw_only=True)
    # Compute in at least float32, however narrow the weights are kept.
    widens: bool = dataclasses.field(default=False, kw_only=True)

    def setup(self) -> None:
        config = self.config
        alike = (self.dropout_rate, self.always_scan, self.widens)
        if config.encoder:
            self.encoder = Stack(config.encoder, False, False, *alike)
        if config.decoder:
            self.decoder = Stack(config.decoder, True, config.is_encoder_decoder, *alike)
        if config.head:
            self.head = Head(config.head, config.stack())
        if config.classifier:
            self.classifier = Classifier(config.classifier, config.stack(), self.dropout_rate)

    def __call__(
        self,
        batch: Batch,
        *,
        scheme: str | Scheme | Sequence[str | Scheme] | None = None,
        reduce: Reduction = indicators,
        stack: str | None = None,
        chunk: int | None = None,
        dropout_key: Array | None = None,
        intervention: Intervention | None = None,
    ) -> Output:
        self.config.stack(stack)  # Refuses a stack that the model lacks.
        is_source = stack == "encoder" and self.config.is_encoder_decoder

        def run(model: Transformer, ledger: Ledger) -> StackOutput:
            if is_source:
                return model.encode(batch.read_by(stack), ledger, dropout_key, intervention)
            return model.run(batch, ledger=ledger, dropout_key=dropout_key, intervention=intervention)

        if scheme is None:
            output, decomposition = run(self, _IDLE), None
        else:
            is_edited = with_carried_edit(self.variables, intervention) is not None
            # Chunks are scanned, and Flax lets no bound module enter a scan, so each binds the weights afresh.
            afresh = functools.partial(nn.apply(run, self.clone()), self.variables)
            each = functools.partial(run, self) if chunk is None else afresh
            layout, mask = layout_of_batch(self.config, batch, stack), batch.read_by(stack).mask
            output, decomposition = split(each, scheme, layout, is_edited, reduce, chunk, mask)
        logits = self.logits(output.embedding, dropout_key) if self.config.has_logits and not is_source else None
        if self.config.classifier and logits is not None:
            logits = jnp.take_along_axis(logits, self.config.classifier.read_at(batch.tokens)[..., None], 1)
        readings = {site: reading for site, reading in output.readings.items() if reading is not None}
        return Output(output.embedding, logits, readings, decomposition)

    @full_precision()
    def run(
        self,
        batch: Batch,
        *,
        ledger: Ledger = _IDLE,
        dropout_key: Array | None = None,
        intervention: Intervention | None = None,
        prefix: Source | None = None,
        cache: Cache | None = None,
        source: Source | None = None,
    ) -> StackOutput:
        """All but the head. The readings returned are those of the last stack.

        Every sequence of the batch continues `prefix`, so the caller starts its positions at the prefix's length.
        `source` is the batch's own, where the caller has encoded it already.
        """
        if (batch.source is not None) != self.config.is_encoder_decoder:
            raise InputError("a batch has a source if, and only if, the model is an encoder-decoder.")
        source_key, key = (None, None) if dropout_key is None else jax.random.split(dropout_key)
        source = source or (batch.source and self.read_source(batch.source, source_key, intervention))
        within = self._within(self.config.last_stack, intervention)
        return self._last_stack()(batch.tokens, ledger, Context(source, prefix, cache, within, key))

    @full_precision()
    def resume(
        self,
        state: Stream,
        tokens: Tokens,
        layers: Int[Array, " N"],
        *,
        intervention: Intervention | None = None,
        prefix: Source | None = None,
        source: Source | None = None,
    ) -> StackOutput:
        """Passes a stream through the last stack's blocks with these numbers alone. `source` is from `read_source`.

        The numbers may be traced. Readings are stacked over these layers only, also at "state".
        """
        if self.config.is_encoder_decoder and source is None:
            raise InputError("an encoder-decoder cannot be resumed in mid-stack without its source.")
        context = Context(source, prefix, intervention=self._within(self.config.last_stack, intervention))
        return self._last_stack().through(state, tokens, _IDLE, context, layers)

    def read_prefix(self, tokens: Tokens) -> Source:
        """The keys and values of a causal model's opening tokens, for `run` to continue: one sequence a row."""
        if self.config.encoder is not None:
            raise InputError("only a decoder-only model can continue a prefix.")
        return Source(tokens, self.run(Batch(tokens)).keys_values)

    def decode_state(self, state: Float[Array, "... D"]) -> Float[Array, "... V"]:
        """The final norm, then the head."""
        return self.logits(self._last_stack().finish(state))

    @full_precision()
    def logits(self, embedding: Float[Array, "... D"], dropout_key: Array | None = None) -> Float[Array, "... V"]:
        """The head alone. `dropout_key` may be the stack's."""
        if self.config.classifier:  # Keys 0 and 1 are the two stacks'.
            return self.classifier(embedding, None if dropout_key is None else jax.random.fold_in(dropout_key, 2))
        return self._head()(embedding, self._last_stack().token_embedding)

    @full_precision()
    def held_logit(
        self, embedding: Float[Array, "... D"], ids: Int[Array, "..."], centred: bool = False, rule: Rule = "tangent"
    ) -> Float[Array, "..."]:
        """The logit of one id a token. Derivatives hold the head's norm, and follow `rule`, as the ledger does."""
        if self.config.classifier:
            logits = self.classifier(embedding, rule=rule)
            chosen = jnp.take_along_axis(logits, ids[..., None], -1)[..., 0]
            return chosen - logits.mean(-1) if centred and self.config.has_softmax else chosen
        return self._head()(embedding, self._last_stack().token_embedding, ids, centred, rule)

    @nn.nowrap
    def without_head(self) -> "Transformer":
        # Outside `jit`, logits that go unused would not be free.
        return self.clone(config=dataclasses.replace(self.config, head=None, classifier=None))

    def initial_params(self, key: Array) -> Any:
        """Freshly drawn weights, for `apply`."""
        one = jnp.ones((1, 1), jnp.int32)
        tokens = Tokens.from_mask(0 * one, one)
        return self.init(key, Batch(tokens, tokens if self.config.is_encoder_decoder else None))

    @full_precision()
    def encode(
        self,
        tokens: Tokens,
        ledger: Ledger = _IDLE,
        dropout_key: Array | None = None,
        intervention: Intervention | None = None,
    ) -> StackOutput:
        within = self._within("encoder", intervention)
        return self.encoder(tokens, ledger, Context(intervention=within, dropout_key=dropout_key))

    def read_source(
        self, tokens: Tokens, dropout_key: Array | None = None, intervention: Intervention | None = None
    ) -> Source:
        return Source(tokens, self.project_source(self.encode(tokens, _IDLE, dropout_key, intervention).embedding))

    @full_precision()
    def project_source(self, encoded: Stream) -> KeysValues:
        return self.decoder.project_source(encoded)

    @full_precision()
    def decode_step(self, tokens: Tokens, source: PagedSource, cache: PagedCache) -> tuple[Array, Any]:
        output = self.decoder(tokens, _IDLE, Context(source, cache=cache, intervention=self._within("decoder", None)))
        return self.logits(output.embedding), output.cache

    def _within(self, stack: str, intervention: Intervention | None) -> Intervention | None:
        intervention = with_carried_edit(self.variables, intervention)
        return None if intervention is None else intervention.within(stack, self.config)

    def _last_stack(self) -> Stack:
        return self.decoder if self.config.decoder else self.encoder

    def _head(self) -> Head:
        if self.config.head is None:
            raise InputError("this model has no language-model head, and so no logits.")
        return self.head
