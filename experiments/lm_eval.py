"""A model class for lm-evaluation-harness, so that an edited or compressed model runs on its tasks."""
# pyright: reportMissingImports=false

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from geomjax.decoding_rules import Rules
from geomjax.errors import InputError
from geomjax.interventions import Replace, chain
from geomjax.models import Intervention

from ..checkpoints.bundle import added_tokens
from ..checkpoints.huggingface.generation import RULE_SETTINGS, other_methods, read_rules, token_ids
from ..checkpoints.huggingface.settings import Settings
from ..checkpoints.huggingface.tokenizer.special import decode_with_special
from .analyses.evaluate.likelihood import Continuation, log_likelihoods
from .inference.batching import padded_length
from .inference.continuing import continue_until
from .inference.language_model import check_language_model, encode_open
from .inference.model import Model, ModelLike

__all__ = ["GeomjaxLM"]

_NARROWEST_ROW = 256
_ROOM_FOR_CHOICES = 64  # Tokens, so that the choices of a question share its row.
_USUAL_LENGTH = 2048  # The harness's own default, where a model has no limit.
# Those of a task's gen_kwargs that are read here, or that do not change a greedy continuation.
_KNOWN_SETTINGS = {
    *("until", "max_gen_toks", "max_length", "eos_token_id", "do_sample", "num_beams", "num_return_sequences"),
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "length_penalty", "early_stopping", "renormalize_logits"),
    *RULE_SETTINGS,
}


class _Writing(NamedTuple):
    """One request for a continuation."""

    prompt: list[int]
    most_tokens: int
    stops: list[str]
    rules: Rules


class GeomjaxLM(TemplateLM):
    """Pass it to `lm_eval.simple_evaluate` as `model`. It writes as the harness's Hugging Face back end does.

    It has no chat template, and refuses to sample or to search with a beam.

    Args:
        model: A decoder-only model: a name, a folder, or what `geomjax.load` or `compress` returns.
        intervention: Applied to every text. It may not depend on where a text ends.
        max_length: The most tokens read at once; by default the model's positions. Earlier ones are dropped.
        batch_size: Rows at a time.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        intervention: Intervention | None = None,
        max_length: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self._model = Model.of(model)
        check_language_model(self._model)
        positions = self._model.transformer.config.stack().max_positions
        self.max_length = max_length or positions or _USUAL_LENGTH
        if not 1 < self.max_length <= (positions or self.max_length):
            raise InputError(f"max_length is from 2 to the model's positions, not {max_length}.")
        for step in chain(intervention).steps:
            if isinstance(step, Replace) and step.positions is not None and np.min(step.positions) < 0:
                raise InputError("the harness's texts have no one end. Count the intervention's positions from 0.")
        self._intervention, self._batch_size = intervention, batch_size

    @property
    def eot_token_id(self) -> int:
        """The tokenizer's end token. The lines that our own runs learn from end with a line break."""
        end_ids = self._model.end_ids
        return end_ids[0] if end_ids else self.tok_encode("\n")[-1]

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text with no context."""
        start_id = self._model.start_id
        return self.eot_token_id if start_id is None else start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        (ids,), (opening, _closing) = encode_open(self._model, [string]), added_tokens(self._model.tokenizer)
        is_typed = string.startswith("".join(self._model.tokenizer.pieces(opening)))
        return ids[len(opening) :] if add_special_tokens is False and not is_typed else ids

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        continuations = [self._cut(context, scored) for _, context, scored in requests]
        by_width: dict[int, list[int]] = {}
        # In this order, texts that open alike are neighbours, and share those tokens.
        for number in sorted(range(len(requests)), key=lambda number: list(continuations[number].ids)):
            width = max(_NARROWEST_ROW, padded_length(len(continuations[number].ids) + _ROOM_FOR_CHOICES))
            by_width.setdefault(min(width, self.max_length), []).append(number)
        found: dict[int, tuple[float, bool]] = {}
        for width, numbers in by_width.items():
            sums, is_greedy = log_likelihoods(
                self._model,
                [continuations[number] for number in numbers],
                intervention=self._intervention,
                width=width,
                batch_size=self._batch_size,
            )
            found.update(zip(numbers, zip(sums.tolist(), is_greedy.tolist(), strict=True), strict=True))
        return [found[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(number)
                windows.append((None, *make_disjoint_window(window)))
        sums = [total for total, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), sums, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        writings = [self._writing(*request.args[:2]) for request in requests]
        texts: dict[int, str] = {}
        for rules in dict.fromkeys(writing.rules for writing in writings):
            alike = {number: writing for number, writing in enumerate(writings) if writing.rules == rules}
            texts.update(zip(alike, self._write(list(alike.values()), rules), strict=True))
        return [texts[number] for number in range(len(requests))]

    def _write(self, writings: list[_Writing], rules: Rules) -> list[str]:
        tokenizer = self._model.tokenizer
        # A stop string may be a special token. In our own runs the only one stands for a line break.
        is_pretrained = self._model.generation is not None
        spell = functools.partial(decode_with_special, tokenizer) if is_pretrained else tokenizer.decode
        end_ids = {*rules.end_ids, *self._model.end_ids[:1]}

        def is_finished(number: int, ids: list[int]) -> bool:
            _, most_tokens, stops, _ = writings[number]
            if len(ids) >= most_tokens or (ids and ids[-1] in end_ids):
                return True
            # A stop string has a token for each byte at most. The two more keep a space before it.
            recent = spell(ids[-2 - max((len(stop.encode()) for stop in stops), default=0) :])
            return any(stop in recent for stop in stops)

        written = continue_until(
            self._model,
            [writing.prompt for writing in writings],
            is_finished,
            intervention=self._intervention,
            batch_size=self._batch_size,
            rules=rules,
        )
        return [_before(writing.stops, tokenizer.decode(ids)) for writing, ids in zip(writings, written, strict=True)]

    def _cut(self, context: list[int], scored: list[int]) -> Continuation:
        if len(scored) > self.max_length:
            raise InputError(f"a continuation of {len(scored)} tokens exceeds max_length, {self.max_length}.")
        ids = [*context, *scored][-(self.max_length + 1) :]
        self._check(ids[:-1])
        return Continuation(ids, len(ids) - len(scored))

    def _writing(self, context: str, gen_kwargs: dict[str, Any]) -> _Writing:
        asked: Any = normalize_gen_kwargs(gen_kwargs)
        settings = self._settings(asked)
        if (room := self.max_length - asked["max_gen_toks"]) < 1:
            raise InputError(f"{asked['max_gen_toks']} new tokens leave no room for a prompt. Lower max_gen_toks.")
        prompt = self.tok_encode(context)[-room:] or [self.prefix_token_id]
        self._check(prompt)
        stack = self._model.transformer.config.stack()
        # In the harness's own back end too, the model's max_new_tokens overrules the task's limit.
        limit = asked["max_length"] - len(prompt) if "max_length" in asked else asked["max_gen_toks"]
        limit = settings.integer("max_new_tokens", max(limit, 0), least=0)
        return _Writing(
            prompt,
            min(limit, stack.max_positions - len(prompt)) if stack.max_positions else limit,
            [stop for stop in asked["until"] if stop],
            read_rules(settings, stack.vocabulary_size, token_ids(settings, "eos_token_id")),
        )

    def _settings(self, asked: dict[str, Any]) -> Settings:
        """The model's generation settings, overruled by the task's. Refuses all but greedy decoding."""
        if unknown := sorted({name for name, value in asked.items() if value is not None} - _KNOWN_SETTINGS):
            raise InputError(f"geomjax does not apply {', '.join(unknown)}. Take that out of the task's gen_kwargs.")
        of_model = self._model.generation or Settings({})
        settings = Settings(of_model.values | asked, f"gen_kwargs or {of_model.file}")
        if asked["do_sample"]:
            raise InputError("this task samples, and geomjax only continues greedily. Give gen_kwargs do_sample=False.")
        if settings.integer("num_beams", 1) > 1:
            raise InputError(
                f"{settings.file} asks for {settings.integer('num_beams')} beams, and geomjax only continues greedily. "
                "Give gen_kwargs num_beams=1."
            )
        forced = [name for name in ("forced_bos_token_id", "forced_eos_token_id") if name in settings]
        for name in [*other_methods(settings), *forced]:
            raise InputError(f"{settings.file} sets {name}, which geomjax does not apply. Give gen_kwargs {name}=None.")
        return settings

    def _check(self, ids: list[int]) -> None:
        for step in chain(self._intervention).steps:
            step.check_text(len(ids), None)


def _before(stops: Sequence[str], text: str) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text
