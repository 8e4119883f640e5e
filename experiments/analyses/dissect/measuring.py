"""One pass of an encoder over a text, which gathers all that the tables need."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.anisotropy import bias_rank_bound, direction_sums, ranks, vector_names
from geomjax.decomposition import decompose
from geomjax.errors import InputError
from geomjax.indicators import importance, length
from geomjax.ledger import Stream, Terms, total
from geomjax.linearity import LinearFit, Regression, WatchingFeedForward
from geomjax.models import Tokens, Transformer

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import digest
from ...data.sentences import Sentence, Text, read_text, sample
from ...estimates.frames import long_table
from ...inference.batching import Ids, power_of_two_from
from ...inference.loop import Inference, packed_rows, packed_shape
from .encoder import TERMS, added_ids, as_batch, checked_error, encoder_of, tokenize
from .options import DissectOptions

FEWEST_SENTENCES = 10
_TOKENS_A_DIMENSION = 10  # With fewer, a regression's own r² flatters it by a tenth or more of what is left.
_AGREEING = 0.05
_WINDOW = 400  # Sentences whose directions are held at a time. Even, since they are paired.


class Measurement(NamedTuple):
    """Each measure is Σ total / Σ weight over independent units: sentences, or for anisotropy pairs of them."""

    sums: pd.DataFrame  # measure, layer, term, unit, total, weight
    layers: pd.DataFrame  # layer, fitted (r²), rank, rank_99, bound
    facts: dict[str, Any]


def choose_sentences(text: Text, options: DissectOptions) -> list[Sentence]:
    return sample(read_text(text, running=options.running_text), options.sentences, options.seed)


def tokenize_for(models: Mapping[str, Checkpoint], sentences: Sequence[Sentence]) -> dict[str, list[list[int]]]:
    """Each model's ids. Refuses what it can before any model has run."""
    depths = {name: encoder_of(model).layers for name, model in models.items()}
    if len(set(depths.values())) > 1:
        listed = ", ".join(f"{name} has {depth}" for name, depth in depths.items())
        raise InputError(f"layers cannot be paired: {listed}. Compare models of one depth, or dissect each alone.")
    ids = {name: tokenize(model, sentences) for name, model in models.items()}
    if len(sentences) < FEWEST_SENTENCES:
        raise InputError(f"there are {len(sentences)} sentences, too few to dissect. Give {FEWEST_SENTENCES} or more.")
    return ids


def measure(checkpoint: Checkpoint, ids: Sequence[Ids], batch_size: int) -> Measurement:
    """The sentences come in random order: neighbours are paired, and the last fifth is held out of the regressions."""
    sums, layers, facts = _Pass(checkpoint, ids, batch_size).run()
    held_out = sums.loc[sums["measure"] == "linearity"].groupby("layer")[["total", "weight"]].sum()
    gaps = layers.set_index("layer")["fitted"] - held_out["total"] / held_out["weight"]
    facts["largest_r2_gap"] = float(gaps.abs().fillna(0).to_numpy().max())
    if too_few_tokens(facts):
        return Measurement(sums.loc[sums["measure"] != "linearity"], layers.assign(fitted=np.nan), facts)
    return Measurement(sums, layers, facts)


def too_few_tokens(facts: Mapping[str, Any]) -> str:
    """Why linearity is not measured, if it is not: r² would tell of the sample's size, and not of the layer.

    The best linear map's r² lies between the fitted and the held-out one, so few tokens do if those agree.
    """
    tokens, width = facts["fitted_tokens"], facts["width"]
    if tokens >= _TOKENS_A_DIMENSION * width or facts["largest_r2_gap"] <= _AGREEING:
        return ""
    needed = math.ceil(1.1 * facts["sentences"] * _TOKENS_A_DIMENSION * width / tokens)
    return (
        f"{tokens:,} tokens are too few to fit {width} inputs. Give about {needed:,} sentences, and pass "
        f"--sentences={needed}."
    )


def _read_layers(model: Transformer, special: tuple[int, ...], slots: int, params: Any, tokens: Tokens) -> Any:
    """Arrays with rows first, then layers. A row holds at most `slots` sentences."""
    slot_BT = jnp.cumsum(tokens.mask & (tokens.positions == 0), -1) - 1
    ordinary_BT = tokens.mask & ~jnp.isin(tokens.ids, jnp.array(special, int))
    members_BMT = (slot_BT[:, None] == jnp.arange(slots)[:, None]) & ordinary_BT[:, None]

    def reduce(watched: Terms, e: Stream) -> dict[str, Any]:
        z = watched[: len(TERMS)]
        directions, counts = direction_sums(z, e, members_BMT)
        miss = length(total(z) - e)
        return {
            "importance": importance(z, e),
            "directions": directions,
            "counts": counts,
            "vectors": watched[-3:],  # The bias term, then the feed-forward input and output.
            "error": jnp.where(tokens.mask & (miss != 0), miss / length(e), 0)[None],
        }

    split = decompose(model, params, as_batch(model, tokens), WatchingFeedForward(), reduce=reduce, stack="encoder")
    return jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), split.values)


class _Pass:
    def __init__(self, checkpoint: Checkpoint, ids: Sequence[Ids], batch_size: int) -> None:
        self._inference = Inference(checkpoint)
        self._stack, self._special = encoder_of(checkpoint), added_ids(checkpoint)
        self._ids, self._batch_size, self._shape = ids, batch_size, packed_shape(ids, batch_size)
        self._fitted = len(ids) * 2 // 5 * 2
        self._depth, width, self._vectors = self._stack.layers + 1, self._stack.width, vector_names(TERMS)
        self._regressions = [Regression(width) for _ in range(1, self._depth)]
        self._fits: list[LinearFit] = []
        self._bias_grams = np.zeros((self._depth, width, width))
        # Totals and weights, by layer, term and unit.
        self._importance = np.zeros((2, self._depth, len(TERMS), len(ids)))
        self._anisotropy = np.zeros((2, self._depth, len(self._vectors), len(ids) // 2))
        self._linearity = np.zeros((2, self._depth, 1, len(ids)))
        self._error = 0.0

    def run(self) -> Measurement:
        ids, stack = self._ids, self._stack
        edges = [*range(0, self._fitted, _WINDOW), *range(self._fitted, len(ids), _WINDOW), len(ids)]
        with tqdm(total=len(ids), desc="dissecting", unit=" sentences", mininterval=1, delay=3) as progress:
            for start, end in itertools.pairwise(edges):
                if start == self._fitted:
                    self._fits = [regression.fit() for regression in self._regressions]
                self._window(start, end, progress)
        sums = [
            _tidy("importance", self._importance, TERMS),
            _tidy("anisotropy", self._anisotropy, self._vectors),
            _tidy("linearity", self._linearity, ("feed_forward",)),
        ]
        rank, rank_99 = zip(*map(ranks, self._bias_grams), strict=True)
        layers = {
            "layer": range(self._depth),
            "fitted": [np.nan, *(fit.r2 for fit in self._fits)],
            "rank": rank,
            "rank_99": rank_99,
            "bound": pd.array([bias_rank_bound(stack, layer) for layer in range(self._depth)], "Int64"),
        }
        facts = {
            "sentences": len(ids),
            "tokens": sum(map(len, ids)),
            "fitted_tokens": sum(map(len, ids[: self._fitted])),
            "width": stack.width,
            "token_ids": digest(ids),
            "max_reconstruction_error": self._error,
        }
        return Measurement(pd.concat(sums, ignore_index=True), pd.DataFrame(layers), facts)

    def _window(self, start: int, end: int, progress: Any) -> None:
        batches = list(packed_rows(self._ids[start:end], self._shape, self._batch_size))
        most = max(int(np.max(np.sum(tokens.mask & (tokens.positions == 0), -1))) for tokens in batches)
        counts = np.zeros((end - start, self._depth, len(self._vectors)))
        directions = np.zeros((*counts.shape, self._stack.width), np.float32)
        for tokens in batches:
            read = self._inference.run(_read_layers, tokens, static=(self._special, max(8, power_of_two_from(most))))
            self._error = max(self._error, checked_error(float(read["error"].max())))
            self._add_tokens(read, np.asarray(tokens.mask), start + np.asarray(tokens.sequences) - 1)
            opening = np.asarray(tokens.mask & (tokens.positions == 0))
            rows, slots = opening.nonzero()[0], (opening.cumsum(-1) - 1)[opening]
            numbers = tokens.sequences[opening] - 1
            directions[numbers] = read["directions"][rows, :, :, slots]
            counts[numbers] = read["counts"][rows, :, :, slots]
            progress.update(len(numbers))
        first, second, pairs = slice(0, (end - start) // 2 * 2, 2), slice(1, None, 2), slice(start // 2, end // 2)
        self._anisotropy[0, ..., pairs] = np.einsum("plvd,plvd->lvp", directions[first], directions[second])
        self._anisotropy[1, ..., pairs] = np.einsum("plv,plv->lvp", counts[first], counts[second])

    def _add_tokens(self, read: dict[str, np.ndarray], mask_BT: np.ndarray, sentence_BT: np.ndarray) -> None:
        by_sentence: Any = ..., sentence_BT[mask_BT]
        values_LKN = np.moveaxis(read["importance"], 0, 2)[:, :, mask_BT]
        np.add.at(self._importance, by_sentence, np.stack([np.nan_to_num(values_LKN), ~np.isnan(values_LKN)]))
        for layer in range(self._depth):
            bias, x, y = (read["vectors"][:, layer, slot][mask_BT].astype(np.float64) for slot in range(3))
            self._bias_grams[layer] += bias.T @ bias
            if layer and self._fits:
                np.add.at(self._linearity[:, layer, 0], by_sentence, np.stack(self._fits[layer - 1].squares(x, y)))
            elif layer:
                self._regressions[layer - 1].add(x, y)


def _tidy(measure: str, sums: np.ndarray, terms: Sequence[str]) -> pd.DataFrame:
    axes = [{"measure": [measure]}, {"layer": range(sums.shape[1])}, {"term": terms}, {"unit": range(sums.shape[3])}]
    return long_table(axes, total=sums[:1], weight=sums[1:]).to_pandas().query("weight != 0")
