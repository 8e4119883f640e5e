"""What one model predicts for each example of a set, and its scores."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from geomjax.models import Transformer
from geomjax.recipe import Examples
from geomjax.training import cross_entropy

from ....checkpoints.bundle import Checkpoint
from ...analyses.translation.options import MeasureOptions
from ...analyses.translation.quality import score, tokenizer_for
from ...inference.loop import Inference
from ...inference.packing import fill_batches, row_width, tokens_a_device
from ...inference.translate import translate
from ...store.kinds import TEXT, TRANSLATIONS
from . import scores
from .batches import lay_out, stacked_batches
from .encoding import UNSCORED, Dataset, Encoded, commonest_label
from .task import Task


class Predictions(NamedTuple):
    rows: pd.DataFrame  # For each example, or each word.
    quality: dict[str, float]
    signatures: dict[str, str]


class _ByToken(NamedTuple):
    best: Any  # The likeliest label or token.
    probability: Any  # Of that one.
    loss: Any


def predict(model: Checkpoint, task: Task, test: Dataset) -> Predictions | None:
    """None if its outputs are not finite. Every run has the same tokens hidden from a masked model."""
    inference, generator = Inference(model), np.random.default_rng(0)
    encoded = [task.encoder.hidden(one, generator) for one in test.encoded]
    by_number = dict(_read(inference, encoded))
    found = [by_number[number] for number in range(len(encoded))]
    if not all(np.isfinite(one.loss).all() for one in found):
        return None
    if task.objective not in (TEXT, TRANSLATIONS):
        return _of_labels(task, test, found)
    predictions = _of_tokens(encoded, found)
    return predictions if task.objective == TEXT else _with_translations(predictions, inference, test)


def _read(inference: Inference, encoded: Sequence[Encoded]) -> Iterator[tuple[int, _ByToken]]:
    lengths_2N = np.array([one.lengths for one in encoded]).T
    width = row_width(int(lengths_2N.max()))
    shape = max(tokens_a_device() // width, 1) * jax.local_device_count(), width
    placements = list(fill_batches(lengths_2N, lambda _: shape))
    batches = [lay_out([encoded[number] for number in placed.members], placed) for placed in placements]
    found = inference.run(_by_token, stacked_batches(batches, 1))
    for batch, placed in enumerate(placements):
        for number, row, column in zip(placed.members, placed.rows, placed.columns[1], strict=True):
            yield int(number), _ByToken(*(x[row, batch, column : column + lengths_2N[1, number]] for x in found))


def _by_token(model: Transformer, params: Any, batches: Examples) -> _ByToken:
    """Batches lie along the second axis. All take one call, since beside training each call waits for a dispatch."""

    def of_batch(examples: Examples) -> _ByToken:
        output: Any = model.apply(params, examples.batch)
        probability = jnp.exp(output.logits.max(-1) - jax.nn.logsumexp(output.logits, -1))
        return _ByToken(output.logits.argmax(-1), probability, cross_entropy(output.logits, examples.labels))

    swapped = functools.partial(jax.tree.map, lambda x: x.swapaxes(0, 1))
    return swapped(jax.lax.map(of_batch, swapped(batches)))


def _of_labels(task: Task, test: Dataset, found: Sequence[_ByToken]) -> Predictions:
    """A word without tokens, such as one that was cut off, still counts. It gets training's commonest label."""
    names, unread, rows = task.model.labels or (), (commonest_label(task.training.examples), np.nan, np.nan), []
    for number, (example, encoded, one) in enumerate(zip(test.examples, test.encoded, found, strict=True)):
        places = [0] if encoded.places is None else encoded.places
        for word, (label, place) in enumerate(zip(example.labels, places, strict=True)):
            given = unread if place == UNSCORED else (names[one.best[place]], one.probability[place], one.loss[place])
            form = example.text[slice(*example.words[word][:2])] if example.words else ""
            rows.append((number, word, form, label, *given))
    table = pd.DataFrame(
        rows, columns=pd.Index(["example", "word", "form", "label", "prediction", "probability", "loss"])
    )
    table = table.astype({"probability": np.float32, "loss": np.float32}).assign(
        correct=table["label"] == table["prediction"]
    )
    are_words = test.encoded[0].places is not None
    quality = {"accuracy": float(table.loc[:, "correct"].mean()), "loss": float(np.nanmean(table["loss"], dtype=float))}
    if are_words and scores.are_entity_tags(names):
        quality |= scores.entity_scores(table)
    else:
        quality["macro_f1"] = scores.macro_f1(table)
    quality["p_chance"] = scores.p_of_chance(table)
    return Predictions(table if are_words else table.drop(columns=["word", "form"]), quality, {})


def _of_tokens(encoded: Sequence[Encoded], found: Sequence[_ByToken]) -> Predictions:
    """Accuracy is the share of scored tokens that are the model's first choice."""
    tokens, right, loss = np.array(
        [
            (
                (scored := text.labels != UNSCORED).sum(),
                (one.best == text.labels).sum(),
                one.loss[scored].sum(dtype=float),
            )
            for text, one in zip(encoded, found, strict=True)
        ]
    ).T
    each = np.where(tokens > 0, tokens, np.nan)
    rows = {"example": range(len(found)), "tokens": tokens.astype(int), "accuracy": right / each, "loss": loss / each}
    quality = {"accuracy": float(right.sum() / tokens.sum()), "loss": float(loss.sum() / tokens.sum())}
    return Predictions(pd.DataFrame(rows), quality, {})


def _with_translations(forced: Predictions, inference: Inference, test: Dataset) -> Predictions:
    """By the model's own settings of beam search."""
    sources = [one.source.tolist() for one in test.encoded if one.source is not None]
    translations = translate(inference, sources, length_factor=MeasureOptions.length_factor)
    hypotheses = [inference.checkpoint.tokenizer.decode(ids) for ids in translations]
    references = [example.second for example in test.examples]
    corpus, by_sentence, signatures = score(hypotheses, references, tokenizer_for(references))
    return Predictions(forced.rows.assign(prediction=hypotheses, **by_sentence), forced.quality | corpus, signatures)
