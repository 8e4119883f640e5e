"""What to compute, and for which sentence."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from geomjax.errors import InputError
from geomjax.indicators import INDICATORS, Indicator
from geomjax.ledger import Scheme
from geomjax.lookup import find_by_name
from geomjax.models import TransformerConfig
from geomjax.models.terms import layout_of, names_of
from geomjax.schemes import Components, PerToken, Sublayer, Tokenwise, find_scheme

FurtherIndicators = str | Indicator | Iterable[str | Indicator] | Mapping[str, Indicator]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sentence:
    """One input. `source` is an encoder-decoder's, when its decoder is split; `text` is the split stack's."""

    where: str  # Names it in messages: "corpus.txt, line 3".
    number: int = 0  # From 0, blank lines not counted.
    line: int = 1
    text: str = ""
    ids: tuple[int, ...] = ()  # As the tokenizer gives them. Empty while it awaits its translation.
    source: str | None = None
    source_ids: tuple[int, ...] | None = None
    second: str | None = None  # For a classifier, the text that makes a pair with `text`. `ids` then hold both.
    types: tuple[int, ...] | None = None  # Of a pair's tokens.

    @property
    def longer_side(self) -> int:
        return max(len(self.ids), len(self.source_ids or ()))

    def replace(self, **changes: Any) -> "Sentence":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogitChoice:
    """Whose logit to split at each position: one id everywhere, the predicted token, or the text's next."""

    token_id: int | None = None
    predicted: bool = False
    versus_id: int | None = None  # Its logit is subtracted.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """Hashable, so that each request is compiled once for a shape."""

    config: TransformerConfig
    scheme: Scheme
    stack: str
    indicators: tuple[tuple[str, Indicator], ...] = tuple(INDICATORS.items())
    vectors: bool = False
    logits: bool = False
    is_edited: bool = False  # Under an intervention, which has a term of its own.

    @classmethod
    def of(
        cls,
        config: TransformerConfig,
        scheme: str | Scheme,
        *,
        stack: str | None = None,
        indicators: FurtherIndicators = (),
        vectors: bool = False,
        logits: bool = False,
        is_edited: bool = False,
    ) -> "Request":
        """Checks what a user asked for."""
        if stack not in (None, "encoder", "decoder"):
            raise InputError(f"the stack is encoder or decoder, not {stack!r}.")
        config.stack(stack)
        stack = stack or config.last_stack
        if logits and not config.has_logits:
            raise InputError("this model has no language-model head, and so no logits.")
        if logits and stack != config.last_stack:
            raise InputError("an encoder-decoder's logits come from its decoder: leave the stack out.")
        found = find_scheme(scheme)
        if not isinstance(found, Hashable):
            raise InputError(f"{type(found).__name__} cannot be hashed: make it a frozen dataclass.")
        named = tuple((INDICATORS | _named(indicators)).items())
        request = cls(
            config=config,
            scheme=found,
            stack=stack,
            indicators=named,
            vectors=vectors,
            logits=logits,
            is_edited=is_edited,
        )
        names = request.names(2, 2)
        if "bias" not in names or len(set(names)) < len(names):
            raise InputError(f"a scheme's terms need distinct names, one of them 'bias', not {names}.")
        return request

    @property
    def has_source(self) -> bool:
        """Whether the split stack attends to an encoder."""
        return self.config.is_encoder_decoder and self.stack == "decoder"

    @property
    def is_source(self) -> bool:
        """Whether the split stack is the encoder of an encoder-decoder."""
        return self.config.is_encoder_decoder and self.stack == "encoder"

    @property
    def terms_are_tokens(self) -> bool:
        return isinstance(self.scheme, PerToken)

    @property
    def terms_vary(self) -> bool:
        """Whether longer sentences have more terms."""
        return self.names(1, 1) != self.names(4096, 4096)

    @property
    def can_share_rows(self) -> bool:
        """A user's scheme or indicator may look along a row, at its first token say, and so gets a row to itself."""
        return type(self.scheme) in (Sublayer, Tokenwise, Components) and dict(self.indicators) == INDICATORS

    def names(self, length: int, source_length: int) -> tuple[str, ...]:
        layout = layout_of(self.config.stack(self.stack), length, source_length if self.has_source else None)
        return names_of(self.scheme, layout, self.is_edited)


def logit_positions(config: TransformerConfig, ids: Sequence[int]) -> Sequence[int]:
    """Where a text's logits are read: at every token, or at one for a classifier of sentences."""
    if config.classifier is None or config.classifier.reads == "each":
        return range(len(ids))
    return [config.classifier.position_in(ids)]


def _named(indicators: FurtherIndicators) -> dict[str, Indicator]:
    if isinstance(indicators, str) or callable(indicators):
        indicators = [indicators]
    pairs: Any = indicators.items() if isinstance(indicators, Mapping) else map(_with_name, indicators)
    named: dict[str, Any] = {}
    for name, function in pairs:
        if not callable(function):
            raise InputError(f"the indicator {name} is not a function of terms z and embeddings e.")
        if (INDICATORS | named).get(name, function) is not function:
            raise InputError(f"two indicators are called {name}. Rename yours.")
        named[name] = function
    return named


def _with_name(indicator: str | Indicator) -> tuple[str, Indicator]:
    if isinstance(indicator, str):
        return indicator.rpartition(":")[2], find_by_name("indicator", indicator, INDICATORS)
    return getattr(indicator, "__name__", type(indicator).__name__), indicator
