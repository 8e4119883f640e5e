"""What `geomjax finetune` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import flag
from ...store.kinds import SENTENCES, TEXT, TRANSLATIONS, WORDS
from ..settings import LearningOptions, StartOptions, inherited

_LANGUAGE = "Only for M2M100, NLLB and mBART, in the model's own code."


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Inputs:
    model: str = flag(
        "", "The model to start from: a Hugging Face name or folder, Marian's .npz, or a study.", decides=False
    )
    revision: str | None = flag(None, "The branch, tag or commit of a Hugging Face model.", kind=str, decides=False)
    run: str | None = flag(None, "Of a study: the run to start from.", kind=str, decides=False)
    step: str | None = flag(None, "Its checkpoint. Default: the last.", kind=str, decides=False)
    source_language: str | None = flag(None, _LANGUAGE, kind=str)
    target_language: str | None = flag(None, _LANGUAGE, kind=str)
    input: str = flag(
        "",
        "Labelled sentences or pairs (TSV, CSV, JSON Lines, Parquet; FILE:TEXT+LABEL or FILE:FIRST+SECOND+LABEL "
        "chooses columns), labelled words (CoNLL), plain text, or for an encoder-decoder pairs as for study.",
    )
    test: str | None = flag(None, "Examples to measure on. Default: a tenth of --input, or 2,000 at most.", kind=str)
    objective: str = flag(
        "auto",
        "What to learn: a label for each sentence or pair, or for each word; text, as a language model; or "
        "translations. auto goes by the model and the file.",
        choices=("auto", SENTENCES, WORDS, TEXT, TRANSLATIONS),
    )
    token_column: int | None = flag(None, "CoNLL's column of words, from 1. Default: the first.", kind=int, least=1)
    label_column: int | None = flag(None, "CoNLL's column of labels. Default: the last.", kind=int, least=1)
    max_length: int | None = flag(
        None,
        "The most tokens of an example. Default: the model's positions; for a causal model's windows of text, 256.",
        kind=int,
        least=8,
    )
    too_long: str = flag("refuse", "What becomes of a longer example.", choices=("refuse", "cut", "skip"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuneOptions(StartOptions, LearningOptions, _Inputs):
    """Those that are None wait for the model and the data: see `design._defaults`."""

    seeds: int = inherited("seeds", 5, "Runs. Raise it to extend a study.")
    steps: int = flag(None, "Training steps. Default: three epochs; for labels, at least 200.", kind=int, least=1)
    checkpoint_every: int = flag(None, "Steps between checkpoints. Default: a quarter of them.", kind=int, least=1)
    batch_size: int = flag(
        None,
        "Examples in each step. Default: 32, or 8 windows of a causal model's text.",
        kind=int,
        least=1,
        below=2049,
    )
    learning_rate: float = inherited(
        "learning_rate",
        None,
        "The peak learning rate. Default: 1e-4 times (384 / width) to the power 1.5, which is 3.5e-5 for BERT; ten "
        "times that for adapters; 1e-3 for a head alone.",
    )
    warmup_steps: int = inherited("warmup_steps", None, "Steps of linear warm-up. Default: a tenth of --steps.")
    decay: str = inherited("decay", "linear")
    adam_beta2: float = inherited("adam_beta2", 0.999)
    dropout: float = flag(
        None,
        "Dropout on embeddings and on each branch's output. Default: the model's own.",
        kind=float,
        least=0,
        below=1,
    )
    label_smoothing: float = inherited("label_smoothing", 0.0)

    @property
    def checkpoint_steps(self) -> list[int]:
        """Until the defaults are settled, any step may yet be one."""
        if self.steps is None or self.checkpoint_every is None:
            return [int(step) for step in self.keep_optimiser if step.isdecimal()]
        return super().checkpoint_steps

    def _has_dropout(self) -> bool:
        return self.dropout is None or super()._has_dropout()
