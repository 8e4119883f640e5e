"""The three probing experiments, each on the sums of all 15 subsets of the last layer's four terms."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from geomjax.errors import InputError

from ...estimates.frames import stacked
from ...inference.loop import Inference
from ...reports.kit import join
from ..dissect.encoder import added_ids, tokenize
from . import learning
from .extraction import Examples, Extractor, Fetch, unstored
from .learning import Probed
from .options import ProbeOptions, Probing
from .splits import SPLITS, Splits
from .tables import SUBSETS, difference_table, score_sums, score_table

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Probes:
    """The tables that `geomjax probe` saves, and what the manifest says of them."""

    scores: pd.DataFrame
    differences: pd.DataFrame
    tuning: pd.DataFrame
    predictions: pd.DataFrame
    data: pd.DataFrame
    settings: Probing
    notes: tuple[str, ...]
    max_reconstruction_error: float
    sums: pd.DataFrame  # By sentence, for intervals over several runs.


def run_task(inference: Inference, splits: Splits, options: ProbeOptions, fetch: Fetch = unstored) -> Probes:
    for sentences in splits.sentences.values():  # Refuses a sentence that is too long, before any is run.
        tokenize(inference.checkpoint, sentences)
    task = {"words": _masked_words, "senses": _senses, "labels": _labels}[str(options.task)]
    return task(Extractor(inference, options, fetch), splits, options)


def _masked_words(extractor: Extractor, splits: Splits, options: ProbeOptions) -> Probes:
    inference, checkpoint, words = extractor.inference, extractor.inference.checkpoint, options.words
    found = {name: extractor.masked_tokens(split) for name, split in splits.sentences.items()}
    special = added_ids(checkpoint)
    tokens = (token for ids in tokenize(checkpoint, splits.sentences["train"]) for token in ids)
    counts = collections.Counter(token for token in tokens if token not in special)
    frequent = [token for token, _ in counts.most_common(words)]
    used = {
        name: split.select(np.isin(split.labels[:, 0], frequent)) if words else split for name, split in found.items()
    }
    _require_examples(used, f"masked token among the {words} most frequent")

    outcomes, notes = {}, []
    if checkpoint.model.config.head is None:
        notes.append("This model has no language-model head, so only the learned probe was run.")
    else:
        outcomes["head"] = learning.model_head(inference, found["train"], found["test"], options, extractor.fetch)
    outcomes["learned"] = learning.learned(used, "accuracy", options, extractor.fetch)
    if words and "head" in outcomes:
        notes.append(
            f"The head is scored on all {len(found['test']):,} chosen test tokens, and the learned probe on the "
            f"{len(used['test']):,} among the {words:,} most frequent. Their accuracies cannot be compared."
        )
    return _conclude(outcomes, "accuracy", splits, found, used, options, notes, checkpoint.tokenizer.pieces)


def _senses(extractor: Extractor, splits: Splits, options: ProbeOptions) -> Probes:
    found = {name: extractor.labelled_words(split, options.pieces) for name, split in splits.sentences.items()}
    senses: Any = pd.Series(found["train"].labels[:, 0]).groupby(found["train"].about["lemma"]).nunique()
    used = {name: split.select(split.about["lemma"].map(senses) > 1) for name, split in found.items()}
    _require_examples(used, "word whose lemma has two senses in training")

    outcomes = {
        "neighbours": learning.neighbours(used, options),
        "learned": learning.learned(used, "accuracy", options, extractor.fetch),
    }
    known, scored = found["test"].about["lemma"].map(senses), used["test"]
    unseen = np.sum(~np.isin(scored.labels, used["train"].labels[:, 0]).any(-1))
    notes = [
        f"Of {len(known):,} test words, {known.isna().sum():,} have a lemma that training lacks and "
        f"{(known == 1).sum():,} a lemma with one sense there. The other {len(scored):,} are scored, and "
        f"{unseen:,} of those have no sense that training shows, so every probe misses them."
    ]
    return _conclude(outcomes, "accuracy", splits, found, used, options, notes)


def _labels(extractor: Extractor, splits: Splits, options: ProbeOptions) -> Probes:
    found = {name: extractor.labelled_words(split, options.pieces) for name, split in splits.sentences.items()}
    _require_examples(found, "word that the tokenizer keeps")
    unseen = np.setdiff1d(found["test"].labels, found["train"].labels)
    if np.isin(found["test"].labels[:, 0], unseen).mean() > 0.5:
        raise InputError(
            f"most test words have a label that training lacks, such as {join(unseen, 3)}. Check that both files have "
            "the same kind of labels, in the same label_column."
        )
    notes = [f"Training lacks these test labels, so every probe misses them: {join(unseen)}."] if len(unseen) else []
    outcomes = {"learned": learning.learned(found, options.metric, options, extractor.fetch)}
    return _conclude(outcomes, options.metric, splits, found, found, options, notes)


def _require_examples(examples: Mapping[str, Examples], what: str) -> None:
    for name, split in examples.items():
        if not len(split):
            raise InputError(f"the {name} sentences hold no {what}. Give more sentences.")
    if len(np.unique(examples["test"].labels[:, 0])) == 1:
        raise InputError(
            "every test word has the same label, so a score would show nothing. Give more test sentences, or raise "
            "test_sentences."
        )


def _conclude(
    outcomes: Mapping[str, Probed],
    metric: str,
    splits: Splits,
    found: Mapping[str, Examples],
    used: Mapping[str, Examples],
    settings: Probing,
    notes: list[str],
    spell: Callable[[Any], Sequence[str]] = list,
) -> Probes:
    def by_probe(table: Callable[[Probed], pd.DataFrame]) -> pd.DataFrame:
        tables = {name: table(outcome) for name, outcome in outcomes.items()}
        return stacked({name: rows for name, rows in tables.items() if len(rows)}, "probe")

    data = [
        {
            "split": name,
            "documents": len({one.document for one in splits.sentences[name]}),
            "sentences": len(splits.sentences[name]),
            "repeats_removed": splits.repeats[name],
            "words": len(found[name]),
            "words_without_tokens": found[name].without_tokens,
            "words_learned": len(used[name]),
            "labels": len(np.unique(used[name].labels[:, 0])),
        }
        for name in SPLITS
    ]
    if settings.seeds == 1:
        notes.append("With one seed, the intervals cover new sentences but not new seeds.")
    for note in notes:
        _LOG.info(note)
    return Probes(
        scores=by_probe(lambda outcome: score_table(outcome.answers, metric, settings.seed)),
        differences=by_probe(lambda outcome: difference_table(outcome.answers, metric, settings.seed)),
        tuning=by_probe(lambda outcome: outcome.trials),
        predictions=by_probe(lambda outcome: _predictions(outcome, spell)),
        sums=by_probe(lambda outcome: score_sums(outcome.answers, metric)),
        data=pd.DataFrame(data),
        settings=settings,
        notes=tuple(notes),
        max_reconstruction_error=max(split.error for split in found.values()),
    )


def _predictions(outcome: Probed, spell: Callable[[Any], Sequence[str]]) -> pd.DataFrame:
    test, real = outcome.answers.test, outcome.answers.real
    seed, subset, example = np.indices(real.shape).reshape(3, -1)

    def spelt(labels: np.ndarray) -> np.ndarray:
        distinct, codes = np.unique(labels, return_inverse=True)
        return np.array(spell(distinct.tolist()), object)[codes.ravel()]

    table = test.about.drop(columns="lemma").assign(label=spelt(test.labels[:, 0])).take(example)
    table.insert(0, "subset", pd.Categorical.from_codes(subset, pd.Index(SUBSETS)))
    table.insert(1, "seed", seed)
    return table.assign(predicted=spelt(real), right=(real[..., None] == test.labels).any(-1).ravel())
