"""What `geomjax dissect` and `geomjax probe` are asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ..options import ModelChoice, flag, repeats

_RUNNING_TEXT = "Cut each line into sentences, and keep those of 10 to 45 words."
_BATCH_SIZE = "The most sentences at a time."
_FOR_EACH = "Once for all models, or once for each."
_SAMPLED = "A larger set is sampled; 0 takes all."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dissecting:
    model: tuple[str, ...] = flag(
        (), "A Hugging Face name or folder, or a study's folder. Repeat it to compare with the first.", repeated=True
    )
    revision: tuple[str, ...] = flag((), f"A Hugging Face branch, tag or commit. {_FOR_EACH}", repeated=True)
    run: tuple[str, ...] = flag((), f"A study's run. {_FOR_EACH}", repeated=True)
    step: tuple[str, ...] = flag((), f"That run's checkpoint; by default the last. {_FOR_EACH}", repeated=True)
    input: str = flag("", "A sentence a line, plain or gzipped. Blank lines are skipped.")
    running_text: bool = flag(False, _RUNNING_TEXT)
    out: str = flag("", "The folder to write to.")
    sentences: int = flag(600, f"The most sentences. {_SAMPLED}", least=0)
    seed: int = flag(0, "Chooses the sample, the held-out sentences and the resamples.", least=0)
    batch_size: int = flag(32, _BATCH_SIZE, least=1)
    overwrite: bool = flag(False, "Replace a different dissection in --out. Other results never are.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probing:
    """What all probes share. The library's functions take these as keywords."""

    train_sentences: int = flag(1000, f"The most training sentences. {_SAMPLED}", least=0)
    dev_sentences: int = flag(300, f"The most development sentences. {_SAMPLED}", least=0)
    test_sentences: int = flag(600, f"The most test sentences. {_SAMPLED}", least=0)
    trials: int = repeats(10, "Trials of Bayesian optimisation for each subset. The paper has 50 or 100.")
    epochs: int | None = flag(
        None, "A probe's passes over its data. Default: 4 for words, 10 for senses, 6 for labels.", kind=int, least=1
    )
    probe_batch_size: int = flag(256, "Examples in each of a probe's steps.", least=1)
    seeds: int = repeats(3, "How many probes are trained on each subset, once it is tuned.")
    seed: int = flag(0, "Chooses the splits, the masks, the search and the probes' seeds.", least=0, below=2**32)
    batch_size: int = flag(32, _BATCH_SIZE, least=1)
    memory_gb: float | None = flag(
        None, "Memory for the probes trained at once. Default: a quarter of the device's.", kind=float, least=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeTask(ModelChoice):
    task: str | None = flag(
        None,
        "Masked words in plain text, word senses in SemCor's XML, or the token labels of a CoNLL file.",
        kind=str,
        choices=("words", "senses", "labels"),
    )
    input: str = flag("", "The training data, plain or gzipped.")
    dev: str | None = flag(None, "The data to tune on. Default: a fifth of --input.", kind=str)
    test: str | None = flag(None, "The data to score on. Default: a fifth of --input.", kind=str)
    out: str = flag("", "The folder to write to.")
    running_text: bool = flag(False, f"For words: {_RUNNING_TEXT.lower()}")
    words: int = flag(1000, "For words: the learned probe predicts this many frequent tokens; 0 takes all.", least=0)
    keys: str | None = flag(None, "For senses: the keys of --input. Default for X.data.xml: X.gold.key.txt.", kind=str)
    dev_keys: str | None = flag(None, "For senses: the keys of --dev.", kind=str)
    test_keys: str | None = flag(None, "For senses: the keys of --test.", kind=str)
    token_column: int | None = flag(
        None, "For labels: the column of the words, from 1. Default: as a header says, or the first.", kind=int, least=1
    )
    label_column: int | None = flag(
        None, "For labels: their column, from 1. Default: as a header says, or the last.", kind=int, least=1
    )
    metric: str = flag("macro_f1", "For labels: what is tuned and reported.", choices=("macro_f1", "accuracy"))
    pieces: str = flag(
        "mean", "For senses and labels: how a word's pieces give its terms.", choices=("mean", "sum", "first", "last")
    )
    overwrite: bool = flag(False, "Replace different probes in --out. Other results never are.")


EPOCHS = {"words": 4, "senses": 10, "labels": 6}
TASK_FLAGS = {
    "words": ("running_text", "words"),
    "senses": ("keys", "dev_keys", "test_keys", "pieces"),
    "labels": ("token_column", "label_column", "metric", "pieces"),
}
