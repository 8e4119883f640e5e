"""What `geomjax probe` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from geomjax.errors import InputError

from ...options import AnalysisOptions, flag, repeats
from ..dissect.options import BATCH_SIZE, RUNNING_TEXT, SAMPLED

_EPOCHS = {"words": 4, "senses": 10, "labels": 6}
_TASK_FLAGS = {
    "words": ("running_text", "words"),
    "senses": ("keys", "dev_keys", "test_keys", "pieces"),
    "labels": ("token_column", "label_column", "metric", "pieces"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probing:
    """What all probes share. The library's functions take these as keywords."""

    train_sentences: int = flag(1000, f"The most training sentences. {SAMPLED}", least=0)
    dev_sentences: int = flag(300, f"The most development sentences. {SAMPLED}", least=0)
    test_sentences: int = flag(600, f"The most test sentences. {SAMPLED}", least=0)
    trials: int = repeats(10, "Trials of Bayesian optimisation for each subset. The paper has 50 or 100.")
    epochs: int | None = flag(
        None, "A probe's passes over its data. Default: 4 for words, 10 for senses, 6 for labels.", kind=int, least=1
    )
    probe_batch_size: int = flag(256, "Examples in each of a probe's steps.", least=1)
    seeds: int = repeats(3, "How many probes are trained on each subset, once it is tuned.")
    seed: int = flag(0, "Chooses the splits, the masks, the search and the probes' seeds.", least=0, below=2**32)
    batch_size: int = flag(32, BATCH_SIZE, least=1, decides=False)
    memory_gb: float | None = flag(
        None,
        "Memory for the probes trained at once. Default: a fifth of what is free.",
        kind=float,
        least=0,
        decides=False,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeTask(AnalysisOptions):
    task: str | None = flag(
        None,
        "Masked words in plain text, word senses in SemCor's XML, or the token labels of a CoNLL file.",
        kind=str,
        choices=("words", "senses", "labels"),
    )
    input: str = flag("", "The training data, plain or gzipped.", file=True)
    dev: str | None = flag(None, "The data to tune on. Default: a fifth of --input.", kind=str, file=True)
    test: str | None = flag(None, "The data to score on. Default: a fifth of --input.", kind=str, file=True)
    running_text: bool = flag(False, f"For words: {RUNNING_TEXT.lower()}")
    words: int = flag(1000, "For words: the learned probe predicts this many frequent tokens; 0 takes all.", least=0)
    keys: str | None = flag(
        None, "For senses: the keys of --input. Default for X.data.xml: X.gold.key.txt.", kind=str, file=True
    )
    dev_keys: str | None = flag(None, "For senses: the keys of --dev.", kind=str, file=True)
    test_keys: str | None = flag(None, "For senses: the keys of --test.", kind=str, file=True)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeOptions(Probing, ProbeTask):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task is None:
            raise InputError(f"task is missing. Choose from {', '.join(_TASK_FLAGS)}.")
        for task, names in _TASK_FLAGS.items():
            for name in names:
                if name not in _TASK_FLAGS[self.task] and getattr(self, name) != getattr(ProbeTask, name):
                    raise InputError(f"--{name} is for --task={task}, not {self.task}. Leave it out.")
        object.__setattr__(self, "epochs", self.epochs or _EPOCHS[self.task])
