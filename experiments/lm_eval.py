"""A model class for lm-evaluation-harness, so that an edited or compressed model runs on its tasks."""
# pyright: reportMissingImports=false

from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from geomjax.errors import InputError
from geomjax.interventions import Replace, chain
from geomjax.models import Intervention

from ..checkpoints.bundle import added_tokens
from .analyses.decompose.model import ModelLike, checkpoint_of
from .analyses.evaluate.continuing import continue_until
from .analyses.evaluate.likelihood import Continuation, log_likelihoods
from .harness.batching import padded_length
from .harness.language_model import check_language_model, encode_open

__all__ = ["GeomjaxLM"]

_NARROWEST_ROW = 256
_ROOM_FOR_CHOICES = 64  # Tokens, so that the choices of a question share its row.
_USUAL_LENGTH = 2048  # The harness's own default, where a model has no limit.


class GeomjaxLM(TemplateLM):
    """Pass it to `lm_eval.simple_evaluate` as `model`. It has no chat template, and does not sample.

    Args:
        model: A decoder-only model: a name, a folder, what `geomjax.load` returns, or a compressed checkpoint.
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
        self._checkpoint = checkpoint_of(model, keep_narrow=True)
        check_language_model(self._checkpoint)
        positions = self._checkpoint.model.config.stack().max_positions
        self.max_length = max_length or positions or _USUAL_LENGTH
        if not 1 < self.max_length <= (positions or self.max_length):
            raise InputError(f"max_length is from 2 to the model's positions, not {max_length}.")
        for step in chain(intervention).steps:
            if isinstance(step, Replace) and step.positions is not None and np.min(step.positions) < 0:
                raise InputError("the harness's texts have no one end. Count the intervention's positions from 0.")
        self._intervention, self._batch_size = intervention, batch_size

    @property
    def eot_token_id(self) -> int:
        """What stands before a text with no context. The lines that our own runs learn from follow a line break."""
        start_id = getattr(self._checkpoint, "start_id", None)
        return self.tok_encode("\n")[-1] if start_id is None else start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        (ids,), (opening, _closing) = encode_open(self._checkpoint, [string]), added_tokens(self._checkpoint.tokenizer)
        rest = ids[len(opening) :]
        return rest if add_special_tokens is False or rest[: len(opening)] == opening else ids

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
                self._checkpoint,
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
        settings = [normalize_gen_kwargs(request.args[1]) for request in requests]
        prompts = [self._prompt(request.args[0], own) for request, own in zip(requests, settings, strict=True)]
        decode, end_ids = self._checkpoint.tokenizer.decode, getattr(self._checkpoint, "end_ids", ())
        stops = [[stop for stop in own["until"] if stop] for own in settings]

        def is_finished(number: int, ids: list[int]) -> bool:
            if len(ids) >= settings[number]["max_gen_toks"] or (ids and ids[-1] in end_ids):
                return True
            return any(map(decode(ids).__contains__, stops[number]))

        written = continue_until(
            self._checkpoint, prompts, is_finished, intervention=self._intervention, batch_size=self._batch_size
        )
        return [_before(own, decode(ids)) for own, ids in zip(stops, written, strict=True)]

    def _cut(self, context: list[int], scored: list[int]) -> Continuation:
        if len(scored) > self.max_length:
            raise InputError(f"a continuation of {len(scored)} tokens exceeds max_length, {self.max_length}.")
        ids = [*context, *scored][-(self.max_length + 1) :]
        self._check(ids[:-1])
        return Continuation(ids, len(ids) - len(scored))

    def _prompt(self, context: str, settings: Any) -> list[int]:
        if settings["do_sample"]:
            raise InputError("this task samples, and geomjax only continues greedily. Give gen_kwargs do_sample=False.")
        if (room := self.max_length - settings["max_gen_toks"]) < 1:
            raise InputError(f"{settings['max_gen_toks']} new tokens leave no room for a prompt. Lower max_gen_toks.")
        ids = self.tok_encode(context)[-room:] or [self.prefix_token_id]
        self._check(ids)
        return ids

    def _check(self, ids: list[int]) -> None:
        for step in chain(self._intervention).steps:
            step.check_text(len(ids), None)


def _before(stops: Sequence[str], text: str) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text
