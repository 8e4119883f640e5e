"""`geomjax heads`: every head's effect on every prompt, a batch at a time."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.errors import InputError
from geomjax.heads import Prompts, attention_kinds, direct_effects, head_outputs, scan_heads, scores
from geomjax.interventions import PLACES, places
from geomjax.models import Batch, Transformer

from ....checkpoints.bundle import Checkpoint
from ...data.prompts import Prompt, read_prompts
from ...estimates.estimate import estimate, make_sums
from ...estimates.frames import long_table
from ...inference.loop import rows_at_once
from ...inference.tokens import TokenFinder, has_end_token
from ..base import Analysis, Outcome, Saved, Unit
from .options import METHODS, HeadsOptions
from .posing import TokenisedPrompt, batch_of, pose, prompts_of
from .report import make_page

_PROMPTS_A_PART = 64  # Saved together.


class Heads(Analysis):
    name = "heads"
    Options = HeadsOptions
    headline = (("table", "heads"),)
    follows_matches = True
    version = 2

    @classmethod
    def read(cls, options: Any) -> list[Prompt]:
        return read_prompts(options.input)

    def __init__(self, options: Any, data: list[Prompt], checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        if checkpoint.model.config.head is None:
            raise InputError("this model has no language-model head, and so no logits.")
        has_others = data[0].other is not None or data[0].other_source is not None
        asked = options.methods or ("direct", "patch" if has_others else "mean")
        self._methods = [method for method in METHODS if method in asked]
        self._posed: list[TokenisedPrompt] = []
        finder, self._has_end = TokenFinder(checkpoint), has_end_token(checkpoint)
        for prompt in data:
            try:
                self._posed.append(pose(checkpoint, finder, prompt, "patch" in asked))
            except InputError as error:
                raise InputError(f"{options.input}, line {prompt.line}: {error}") from None
        texts = [text for one in self._posed for text in (one.text, one.other) if text]
        self._widths = max(len(one.ids) for one in texts), max(len(one.source or ()) for one in texts)
        self._rows = min(rows_at_once(max(self._widths), options.batch_size), len(data), _PROMPTS_A_PART)

    def work(self) -> Iterator[Unit]:
        firsts = range(0, len(self._posed), _PROMPTS_A_PART)
        pieces = [(method, first) for method in self._methods for first in firsts]
        for method, first in tqdm(pieces, desc="Scanning heads", delay=3, mininterval=1):
            yield Unit(f"{method}-{first:06}", (method, first))

    def measure(self, piece: tuple[str, int]) -> pd.DataFrame:
        method, first = piece
        posed, config = self._posed[first : first + _PROMPTS_A_PART], self.checkpoint.model.config
        effects_NALH = np.concatenate([self._of_batch(method, *batch) for batch in self._batches(posed)])
        axes = [
            {"unit": range(first, first + len(posed))},
            {"attention": attention_kinds(config)},
            {"layer": range(1, config.stack().layers + 1)},
            {"head": range(config.stack().heads)},
        ]
        table = long_table(axes, total=effects_NALH.astype(float)).to_pandas().assign(method=method, weight=1.0)
        return table.loc[:, ["method", "attention", "layer", "head", "unit", "total", "weight"]]

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        effects = [one["sums"] for one in saved.values()]
        found = np.concatenate(
            [self.inference.run(scores, prompts)[: len(some)] for some, prompts in self._batches(self._posed)]
        )
        sums = {
            "heads": make_sums(pd.concat(effects, ignore_index=True), "prompts", is_change=True, table="heads"),
            "score": make_sums({"unit": range(len(found)), "total": found, "weight": 1}, "prompts", table="score"),
        }
        tables = {name: estimate(one, by_label=True).drop(columns=["table", "metric"]) for name, one in sums.items()}
        tables["score"] = tables["score"].drop(columns="p")
        ids = [one for one in (self._posed[0].answer, self._posed[0].versus) if one is not None]
        page = functools.partial(make_page, self.options, self.checkpoint.tokenizer.pieces(ids), **tables)
        return Outcome(tables, page, sums.values)

    def _of_batch(self, method: str, posed: list[TokenisedPrompt], prompts: Prompts) -> np.ndarray:
        if method == "direct":
            return self.inference.run(direct_effects, prompts)[: len(posed)]
        config, (rows, width) = self.checkpoint.model.config, prompts.batch.tokens.ids.shape
        stack = config.stack()
        shape = (rows, len(attention_kinds(config)), stack.layers, stack.heads, width, stack.head_width)
        if method == "patch":
            outputs = self.inference.run(
                head_outputs, batch_of([one.other or one.text for one in posed], rows, self._widths)
            )
        elif method == "mean":
            outputs = np.moveaxis(self._means[:, :, :, places(prompts.batch.tokens, self._has_end)], 3, 0)
        else:
            outputs = 0
        # One shape for all three, so that they share one program.
        outputs = np.broadcast_to(np.asarray(outputs, self.checkpoint.dtype), shape)
        return self.inference.run(scan_heads, prompts, outputs)[: len(posed)]

    @functools.cached_property
    def _means(self) -> np.ndarray:
        """By kind of attention, layer, head, place and channel. First tokens would swamp the others' mean."""
        total_ALHNC, count_N = 0, np.zeros(len(PLACES))
        for _, prompts in self._batches(self._posed):
            tokens = prompts.batch.tokens
            places_BT = np.asarray(places(tokens, self._has_end))
            counted_BNT = (places_BT[:, None] == np.c_[PLACES]) & tokens.mask[:, None]
            total_ALHNC += self.inference.run(_summed_outputs, prompts.batch, counted_BNT).sum(0, float)
            count_N += counted_BNT.sum((0, 2))
        return np.asarray(total_ALHNC) / np.maximum(count_N, 1)[:, None]

    def _batches(self, posed: list[TokenisedPrompt]) -> Iterator[tuple[list[TokenisedPrompt], Prompts]]:
        for first in range(0, len(posed), self._rows):
            some = posed[first : first + self._rows]
            yield some, prompts_of(some, self._rows, self._widths)


def _summed_outputs(model: Transformer, params: Any, batch: Batch, counted_BNT: Any) -> Any:
    real = batch.tokens.mask[:, None, None, None, :, None]
    outputs_BALHTC = jnp.where(real, head_outputs(model, params, batch), 0)
    return jnp.einsum("bnt,balhtc->balhnc", counted_BNT.astype(outputs_BALHTC.dtype), outputs_BALHTC)
