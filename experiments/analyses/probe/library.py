"""The Python interface to the three probing experiments."""

from typing import Any

from ....checkpoints.paths import PathLike
from ...data.sentences import Text
from ...inference.loop import Inference
from ...inference.model import Model, ModelLike
from ...options import from_keywords
from .options import ProbeOptions, ProbeTask, Probing
from .splits import read_splits
from .tasks import Probes, run_task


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
    return _probe(model, (text, dev, test), settings, task="words", running_text=running_text, words=words)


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
    key_files = {"keys": keys, "dev_keys": dev_keys, "test_keys": test_keys}
    return _probe(model, (data, dev, test), settings, task="senses", pieces=pieces, **key_files)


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
    columns = {"token_column": token_column, "label_column": label_column}
    return _probe(model, (data, dev, test), settings, task="labels", metric=metric, pieces=pieces, **columns)


def _probe(model: ModelLike, sources: tuple[Any, Any, Any], settings: dict[str, Any], **of_task: Any) -> Probes:
    from_keywords(Probing, settings)  # Refuses the command's other flags, such as `out`.
    options = from_keywords(ProbeOptions, settings | of_task)
    splits = read_splits(options, *sources)
    return run_task(Inference(Model.of(model).widened()), splits, options)
