"""What a study is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from geomjax.errors import InputError

from ..harness.options import flag, repeats

STREAMS = ("initialisation", "order", "dropout")


def sized(help: str, kind: type = int, least: float = 1) -> Any:
    return flag(None, f"{help} Default: set by --size.", kind=kind, least=least)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learning:
    """What decides the runs' weights in any study. A subclass adds the text and its vocabularies."""

    SIZED: ClassVar[Sequence[str]] = ("width", "layers", "heads", "feed_forward", "learning_rate", "warmup_steps")
    SIZES: ClassVar[Mapping[str, Sequence[float]]]  # For each --size, a value of each of SIZED.

    seeds: int = repeats(3, "Runs of each task. Raise it to extend a study.")
    vary: tuple[str, ...] = flag(STREAMS, "The random streams that differ between seeds.", choices=STREAMS)
    steps: int = flag(2000, "Training steps.", least=1)
    checkpoint_every: int = flag(100, "Steps between checkpoints. The last step is always saved.", least=1)

    size: str = flag("small", "The model's size; base is Marian's.", choices=("tiny", "small", "medium", "base"))
    width: int = sized("The model's width.")
    layers: int = sized("Blocks in each stack.")
    heads: int = sized("Attention heads.")
    feed_forward: int = sized("The feed-forward width.")

    batch_size: int = flag(64, "Sentence pairs in each step of each run.", least=1)
    learning_rate: float = sized("The peak learning rate.", float, least=0)
    warmup_steps: int = sized("Steps of linear warm-up.", least=0)
    decay: str = flag(
        "cooldown",
        "How the rate falls after warm-up. cooldown holds it, then lowers it to zero over the last quarter; cosine "
        "ends at a tenth.",
        choices=("cooldown", "linear", "inverse_sqrt", "cosine"),
    )
    adam_beta2: float = flag(0.98, "How slowly AdamW forgets squared gradients.", least=0, below=1)
    weight_decay: float = flag(0.01, "AdamW's weight decay.", least=0)
    clip_norm: float = flag(1.0, "Each run's gradient is clipped to this norm.", least=1e-6)
    dropout: float = flag(0.1, "Dropout on embeddings and on each branch's output.", least=0, below=1)
    label_smoothing: float = flag(0.1, "Label smoothing.", least=0, below=1)
    train_dtype: str = flag(
        "auto", "auto is bfloat16 on accelerators, else float32.", choices=("auto", "float32", "bfloat16")
    )

    def __post_init__(self) -> None:
        for name, value in zip(self.SIZED, self.SIZES[self.size], strict=True):
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        object.__setattr__(self, "vary", tuple(stream for stream in STREAMS if stream in self.vary))
        if self.width % self.heads:
            raise InputError(f"--width={self.width} must be a multiple of --heads={self.heads}.")
        if self.seeds > 1 and not set(self.vary) - ({"dropout"} if self.dropout == 0 else set()):
            raise InputError("nothing would differ between seeds. Name a stream in --vary, or use --seeds=1.")

    @property
    def checkpoint_steps(self) -> list[int]:
        return [*range(self.checkpoint_every, self.steps, self.checkpoint_every), self.steps]


def inherited(name: str, default: Any, help: str | None = None) -> Any:
    """A flag of `Learning`, with another default."""
    (field,) = (field for field in dataclasses.fields(Learning) if field.name == name)
    return flag(default, **{**field.metadata, "help": help or field.metadata["help"]})
