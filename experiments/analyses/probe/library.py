"""The three probing experiments, each on the sums of all 15 subsets of the last layer's four terms."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from geomjax.errors import InputError

from ....checkpoints.paths import PathLike
from ...data.conll import read_conll
from ...data.senses import read_senses
from ...data.sentences import Text, read_text
from ...estimates.frames import stacked
from ...options import checked
from ...reports.kit import join
from ..decompose.model import ModelLike
from ..dissect.encoder import Encoder
from . import learning
from .extraction import Examples, labelled_words, masked_tokens
from .learning import Outcome
from .options import EPOCHS, ProbeTask, Probing
from .splits import SPLITS, Splits, make_splits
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


def probe_masked_words(
    model: ModelLike,
    text: Text,
    *,
    dev: Text | None = None,
    test: Text | None = None,
    running_text: bool = False,
    words: int = ProbeTask.words,
    **settings: Any,
) -> Probes:
    """Predicts masked tokens with the model's own head, and with a learned linear one. Scored by accuracy.

    Args:
        model: What `geomjax.load` returns, or a name or folder for it to load.
        text: The training text: a file with a sentence a line, or a list of sentences.
        dev: The text to tune on; by default a fifth of `text`.
        test: The text to score on; by default a fifth of `text`.
        running_text: Cut each line into sentences, and keep those of 10 to 45 words.
        words: The learned probe is trained and scored on this many of the training text's most frequent tokens;
            0 takes all. The model's head is scored on every masked token.
        **settings: `train_sentences`, `dev_sentences`, `test_sentences`, `trials`, `epochs`, `probe_batch_size`,
            `seeds`, `seed`, `batch_size` and `memory_gb`, as in `geomjax probe --help`.
    """
    chosen = _settings(settings, epochs=EPOCHS["words"])
    checked(ProbeTask, {"words": words})
    splits = _read(functools.partial(read_text, running=running_text), text, dev, test, chosen)
    encoder = _encoder(model, splits, chosen)
    found = {name: masked_tokens(encoder, own, chosen.seed) for name, own in splits.sentences.items()}
    tokens = (token for ids in encoder.tokenize(splits.sentences["train"]) for token in ids)
    counts = collections.Counter(token for token in tokens if token not in encoder.added_ids)
    frequent = [token for token, _ in counts.most_common(words)]
    used = {name: own.select(np.isin(own.labels[:, 0], frequent)) if words else own for name, own in found.items()}
    _require_examples(used, f"masked token among the {words} most frequent")

    outcomes, notes = {}, []
    if encoder.checkpoint.model.config.head is None:
        notes.append("This model has no language-model head, so only the learned probe was run.")
    else:
        outcomes["head"] = learning.own_head(encoder, found["train"], found["test"], chosen)
    outcomes["learned"] = learning.learned(used, "accuracy", chosen)
    if words and "head" in outcomes:
        notes.append(
            f"The head is scored on all {len(found['test']):,} chosen test tokens, and the learned probe on the "
            f"{len(used['test']):,} among the {words:,} most frequent. Their accuracies cannot be compared."
        )
    return _conclude(outcomes, "accuracy", splits, found, used, chosen, notes, encoder.checkpoint.tokenizer.pieces)


def probe_senses(
    model: ModelLike,
    data: PathLike,
    *,
    dev: PathLike | None = None,
    test: PathLike | None = None,
    keys: PathLike | None = None,
    dev_keys: PathLike | None = None,
    test_keys: PathLike | None = None,
    pieces: str = ProbeTask.pieces,
    **settings: Any,
) -> Probes:
    """Chooses among the senses of a word's lemma, by nearest neighbours and by a learned classifier.

    Only lemmas with two or more senses in training are scored, by accuracy. `data`, `dev` and `test` are XML in
    SemCor's format; the keys of X.data.xml are by default X.gold.key.txt. A split that is not given takes whole
    documents of `data`. `pieces` and the rest are as in `probe_labels`.
    """
    chosen = _settings(settings, epochs=EPOCHS["senses"])
    checked(ProbeTask, {"pieces": pieces})
    for name, file, own_keys in (("dev", dev, dev_keys), ("test", test, test_keys)):
        if file is None and own_keys is not None:
            raise InputError(f"{name}_keys is given without {name}. Name the XML file too.")
    dev_files, test_files = (dev, dev_keys) if dev else None, (test, test_keys) if test else None
    splits = _read(lambda files: read_senses(*files), (data, keys), dev_files, test_files, chosen)
    encoder = _encoder(model, splits, chosen)
    found = {name: labelled_words(encoder, own, pieces) for name, own in splits.sentences.items()}
    senses: Any = pd.Series(found["train"].labels[:, 0]).groupby(found["train"].about["lemma"]).nunique()
    used = {name: own.select(own.about["lemma"].map(senses) > 1) for name, own in found.items()}
    _require_examples(used, "word whose lemma has two senses in training")

    outcomes = {
        "neighbours": learning.neighbours(used, chosen),
        "learned": learning.learned(used, "accuracy", chosen),
    }
    known, scored = found["test"].about["lemma"].map(senses), used["test"]
    unseen = np.sum(~np.isin(scored.labels, used["train"].labels[:, 0]).any(-1))
    notes = [
        f"Of {len(known):,} test words, {known.isna().sum():,} have a lemma that training lacks and "
        f"{(known == 1).sum():,} a lemma with one sense there. The other {len(scored):,} are scored, and "
        f"{unseen:,} of those have no sense that training shows, so every probe misses them."
    ]
    return _conclude(outcomes, "accuracy", splits, found, used, chosen, notes)


def probe_labels(
    model: ModelLike,
    data: PathLike,
    *,
    dev: PathLike | None = None,
    test: PathLike | None = None,
    token_column: int | None = None,
    label_column: int | None = None,
    metric: str = ProbeTask.metric,
    pieces: str = ProbeTask.pieces,
    **settings: Any,
) -> Probes:
    """Predicts each word's label, such as its named-entity tag, with a learned linear classifier.

    Args:
        model: What `geomjax.load` returns, or a name or folder for it to load.
        data: The training file, in CoNLL's style: a word a line, and a blank line after each sentence.
        dev: The file to tune on; by default a fifth of `data`.
        test: The file to score on; by default a fifth of `data`.
        token_column: The column of the words, from 1; by default as a header says, or the first.
        label_column: That of the labels; by default as a header says, or the last.
        metric: "macro_f1", over words and all labels, or "accuracy".
        pieces: A word's terms are the "mean" or "sum" of its pieces' terms, or those of the "first" or "last".
        **settings: As in `probe_masked_words`.
    """
    chosen = _settings(settings, epochs=EPOCHS["labels"])
    checked(ProbeTask, {"metric": metric, "pieces": pieces})
    read = functools.partial(read_conll, token_column=token_column, label_column=label_column)
    splits = _read(read, data, dev, test, chosen)
    if len({word.labels for one in splits.sentences["train"] for word in one.words}) < 2:
        raise InputError(f"every training word of {data} has the same label. Check which is the label_column.")
    encoder = _encoder(model, splits, chosen)
    found = {name: labelled_words(encoder, own, pieces) for name, own in splits.sentences.items()}
    _require_examples(found, "word that the tokenizer keeps")
    unseen = np.setdiff1d(found["test"].labels, found["train"].labels)
    if np.isin(found["test"].labels[:, 0], unseen).mean() > 0.5:
        raise InputError(
            f"most test words have a label that training lacks, such as {join(unseen, 3)}. Check that both files have "
            "the same kind of labels, in the same label_column."
        )
    notes = [f"Training lacks these test labels, so every probe misses them: {join(unseen)}."] if len(unseen) else []
    outcomes = {"learned": learning.learned(found, metric, chosen)}
    return _conclude(outcomes, metric, splits, found, found, chosen, notes)


def _settings(given: Mapping[str, Any], *, epochs: int) -> Probing:
    return Probing(**{"epochs": epochs} | checked(Probing, given))


def _read(read: Callable[[Any], Any], train: Any, dev: Any, test: Any, settings: Probing) -> Splits:
    return make_splits(read(train), None if dev is None else read(dev), None if test is None else read(test), settings)


def _encoder(model: ModelLike, splits: Splits, settings: Probing) -> Encoder:
    """Refuses a sentence that is too long, before any is run."""
    encoder = Encoder.of(model, settings.batch_size)
    for sentences in splits.sentences.values():
        encoder.tokenize(sentences)
    return encoder


def _require_examples(examples: Mapping[str, Examples], what: str) -> None:
    for name, own in examples.items():
        if not len(own):
            raise InputError(f"the {name} sentences hold no {what}. Give more sentences.")
    if len(np.unique(examples["test"].labels[:, 0])) == 1:
        raise InputError(
            "every test word has the same label, so a score would show nothing. Give more test sentences, or raise "
            "test_sentences."
        )


def _conclude(
    outcomes: Mapping[str, Outcome],
    metric: str,
    splits: Splits,
    found: Mapping[str, Examples],
    used: Mapping[str, Examples],
    settings: Probing,
    notes: list[str],
    spell: Callable[[Any], Sequence[str]] = list,
) -> Probes:
    def by_probe(table: Callable[[Outcome], pd.DataFrame]) -> pd.DataFrame:
        tables = {name: table(outcome) for name, outcome in outcomes.items()}
        return stacked({name: own for name, own in tables.items() if len(own)}, "probe")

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
        max_reconstruction_error=max(own.error for own in found.values()),
    )


def _predictions(outcome: Outcome, spell: Callable[[Any], Sequence[str]]) -> pd.DataFrame:
    test, real = outcome.answers.test, outcome.answers.real
    seed, subset, example = np.indices(real.shape).reshape(3, -1)

    def spelt(labels: np.ndarray) -> np.ndarray:
        distinct, codes = np.unique(labels, return_inverse=True)
        return np.array(spell(distinct.tolist()), object)[codes.ravel()]

    table = test.about.drop(columns="lemma").assign(label=spelt(test.labels[:, 0])).take(example)
    table.insert(0, "subset", pd.Categorical.from_codes(subset, pd.Index(SUBSETS)))
    table.insert(1, "seed", seed)
    return table.assign(predicted=spelt(real), right=(real[..., None] == test.labels).any(-1).ravel())
