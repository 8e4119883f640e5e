"""`geomjax heads`: every head's effect on every prompt, a batch at a time."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.heads import Prompts, attention_kinds, direct_effects, head_outputs, scan_heads, scores
from geomjax.interventions import PLACES, places
from geomjax.models import Batch, Transformer
from geomjax.patching import Parts, Receivers

from ....checkpoints.bundle import Checkpoint
from ...data.prompts import Prompt, read_prompts
from ...estimates.estimate import estimate, make_sums
from ...estimates.frames import long_table
from ...inference import patching
from ...inference.patching import HEADS, NEURONS, every_part, labels_of
from ...inference.prompts import MOST_ROWS, PromptSet, TokenisedPrompt
from ...inference.tokens import has_end_token
from ..base import Analysis, Measured, Outcome, Saved, Unit
from .confirming import Strongest, joined
from .options import METHODS, PATHS, HeadsOptions
from .report import make_page


class Heads(Analysis):
    """A unit is one method on `MOST_ROWS` prompts."""

    name = "heads"
    subject = "The heads' effects"
    Options = HeadsOptions
    headline = (("table", "heads"),)
    follows_matches = True
    version = 2

    @classmethod
    def read(cls, options: Any) -> list[Prompt]:
        return read_prompts(options.input)

    @classmethod
    def flag_naming_heads(cls, options: Any) -> str:
        return "--receivers" if any("." in name for name in options.receivers) else ""

    def __init__(self, options: Any, data: list[Prompt], checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        has_others = data[0].other is not None or data[0].other_source is not None
        asked = options.methods or ("direct", "patch" if has_others else "mean")
        self._methods = [method for method in METHODS if method in asked]
        patches = not {"direct", "zero", "mean"}.issuperset(asked)
        where = f"{options.input}, line"
        self._prompts = PromptSet(checkpoint, data, where, with_others=patches, batch_size=options.batch_size)
        self._config, self._has_end = checkpoint.model.config, has_end_token(checkpoint)
        named = [name.partition(".") for name in options.receivers]
        every = range(self._config.stack().heads)
        ends = [(int(layer), one) for layer, _, head in named for one in ([int(head)] if head else every)]
        self._receivers = {
            method: Receivers.of(PATHS[method], ends, self._config) for method in asked if method in PATHS
        }

    def shared_settings(self) -> dict[str, Any]:
        """Without the flags of methods that were not asked for, which decide nothing."""
        idle = {"confirm": "gradient" not in self._methods, "receivers": not self._receivers}
        return {name: value for name, value in super().shared_settings().items() if not idle.get(name)}

    def work(self) -> Iterator[Unit]:
        pieces = [(method, first) for method in self._methods for first in self._firsts]
        for method, first in tqdm(pieces, desc="Scanning heads", delay=3, mininterval=1):
            yield Unit(f"{method}-{first:06}", (method, first))

    def measure(self, piece: tuple[str, int]) -> Measured:
        method, first = piece
        prompts, stack, estimates = self._prompts.part(first), self._config.stack(), {}
        if method == "gradient":
            found = list(patching.estimates(self.inference, prompts))
            estimates = {which: np.concatenate([one[which] for one in found]) for which in (HEADS, NEURONS)}
            effects = estimates[HEADS]
        elif method in PATHS:
            senders = every_part(self._config, HEADS)
            effects = patching.path_effects(self.inference, prompts, self._receivers[method], senders)
        else:
            effects = np.concatenate([self._of_batch(method, *batch) for batch in prompts.batches()])
        axes = [
            {"unit": range(first, first + len(prompts))},
            {"attention": attention_kinds(self._config)},
            {"layer": range(1, stack.layers + 1)},
            {"head": range(stack.heads)},
        ]
        effects_PALH = effects.reshape(len(prompts), -1, stack.layers, stack.heads).astype(float)
        table = long_table(axes, total=effects_PALH).to_pandas().assign(method=method, weight=1.0)
        return {"sums": table.loc[:, ["method", "attention", "layer", "head", "unit", "total", "weight"]], **estimates}

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        effects = [one["sums"] for one in saved.values() if "sums" in one]
        found = np.concatenate(
            [self.inference.run(scores, batch)[: len(some)] for some, batch in self._prompts.batches()]
        )
        sums = {
            "heads": make_sums(pd.concat(effects, ignore_index=True), "prompts", is_change=True, table="heads"),
            "score": make_sums({"unit": range(len(found)), "total": found, "weight": 1}, "prompts", table="score"),
        }
        tables = {name: estimate(one, by_label=True).drop(columns=["table", "metric"]) for name, one in sums.items()}
        tables["score"] = tables["score"].drop(columns="p")
        if "gradient" in self._methods:
            further, sums["confirmed"] = self._confirmed([saved[f"gradient-{first:06}"] for first in self._firsts])
            tables |= further
        first = self._prompts.tokenised[0]
        labels = self.checkpoint.tokenizer.pieces([one for one in (first.answer, first.versus) if one is not None])
        return Outcome(tables, functools.partial(make_page, self.options, labels, tables), sums.values)

    @property
    def _firsts(self) -> range:
        return range(0, len(self._prompts), MOST_ROWS)

    def _confirmed(self, estimates: list[Saved]) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
        """The tables of the neurons' estimates and of the strongest parts, and the latter's sums."""

        def choose(which: str) -> Strongest:
            def read() -> Iterator[np.ndarray]:
                return (one[which] for one in estimates)

            return Strongest(self._config, which, read, len(self._prompts), self.options.confirm)

        def patch(piece: tuple[int, Parts]) -> Measured:
            return {"patched": patching.patched(self.inference, self._prompts.part(piece[0]), piece[1])}

        heads, neurons = choose(HEADS), choose(NEURONS)
        parts = np.concatenate([heads.parts, neurons.parts])
        units = [
            Unit(f"confirm-{first:06}", (first, parts), [self._usual_key, parts.tolist()]) for first in self._firsts
        ]
        patched_PW = np.concatenate([self.fetch(unit, patch)["patched"] for unit in units])
        each = list(zip((heads, neurons), np.split(patched_PW, [len(heads.parts)], 1), strict=True))
        tables = {
            "neurons": labels_of(self._config, every_part(self._config, NEURONS), NEURONS).assign(
                gradient=neurons.means
            ),
            "confirmed": joined([one.table(patched) for one, patched in each]),
        }
        return tables, pd.concat([sums for one, patched in each for sums in one.sums(patched)], ignore_index=True)

    def _of_batch(self, method: str, some: list[TokenisedPrompt], prompts: Prompts) -> np.ndarray:
        if method == "direct":
            return self.inference.run(direct_effects, prompts)[: len(some)]
        config, (rows, width) = self.checkpoint.model.config, prompts.batch.tokens.ids.shape
        stack = config.stack()
        shape = (rows, len(attention_kinds(config)), stack.layers, stack.heads, width, stack.head_width)
        if method == "patch":
            outputs = self.inference.run(head_outputs, self._prompts.others(some))
        elif method == "mean":
            outputs = np.moveaxis(self._means[:, :, :, places(prompts.batch.tokens, self._has_end)], 3, 0)
        else:
            outputs = 0
        # One shape for all three, so that they share one program.
        outputs = np.broadcast_to(np.asarray(outputs, self.checkpoint.dtype), shape)
        return self.inference.run(scan_heads, prompts, outputs)[: len(some)]

    @functools.cached_property
    def _means(self) -> np.ndarray:
        """By kind of attention, layer, head, place and channel. First tokens would swamp the others' mean."""
        total_ALHNC, count_N = 0, np.zeros(len(PLACES))
        for _, prompts in self._prompts.batches():
            tokens = prompts.batch.tokens
            places_BT = np.asarray(places(tokens, self._has_end))
            counted_BNT = (places_BT[:, None] == np.c_[PLACES]) & tokens.mask[:, None]
            total_ALHNC += self.inference.run(_summed_outputs, prompts.batch, counted_BNT).sum(0, float)
            count_N += counted_BNT.sum((0, 2))
        return np.asarray(total_ALHNC) / np.maximum(count_N, 1)[:, None]


def _summed_outputs(model: Transformer, params: Any, batch: Batch, counted_BNT: Any) -> Any:
    real = batch.tokens.mask[:, None, None, None, :, None]
    outputs_BALHTC = jnp.where(real, head_outputs(model, params, batch), 0)
    return jnp.einsum("bnt,balhtc->balhnc", counted_BNT.astype(outputs_BALHTC.dtype), outputs_BALHTC)
