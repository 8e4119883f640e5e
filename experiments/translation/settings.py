"""What a study is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses
from typing import Any

from geomjax.errors import InputError

STREAMS = ("initialisation", "order", "dropout")

# width, layers, heads, feed_forward, learning_rate, warmup_steps, source_vocabulary, target_vocabulary
_SIZES = {
    "tiny": (48, 2, 2, 96, 8e-3, 100, 1000, 500),
    "small": (96, 2, 4, 256, 3e-3, 300, 2000, 1500),
    "medium": (256, 4, 4, 1024, 7e-4, 2000, 8000, 8000),
    "base": (512, 6, 8, 2048, 3e-4, 16000, 32000, 32000),
}
_SIZED = (
    *("width", "layers", "heads", "feed_forward"),
    *("learning_rate", "warmup_steps", "source_vocabulary", "target_vocabulary"),
)


def flag(default: Any, help: str, **rules: Any) -> Any:
    """`rules`: `least`, `below`, `choices`, `repeated`, or `kind` where the default is None."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


def _sized(help: str, kind: type = int, least: float = 1) -> Any:
    return flag(None, f"{help} Default: set by --size.", kind=kind, least=least)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """What decides the runs' weights. Of these, only `seeds` may change once a study has begun."""

    task: tuple[str, ...] = flag(
        (),
        "NAME=FILE[,FILE...]: a task and its parallel text; repeat the flag for each task. A FILE is a TSV of two "
        "columns or Tatoeba's four, or SOURCE+TARGET for two line-aligned files. With no task, the demo runs.",
        repeated=True,
    )
    test: str | None = flag(None, "The test pairs of all tasks. Default: held out from the first.", kind=str)
    data_dir: str | None = flag(None, "The folder that the files of --task and --test are in.", kind=str)
    holdout_one_in: int = flag(40, "Without --test, hold out one target sentence in this many.", least=2)
    max_test_pairs: int = flag(1000, "Hold out no more pairs than this.", least=1)
    max_length: int = flag(64, "Training pairs with more tokens on a side are dropped, and counted.", least=2)
    temperature: float = flag(5.0, "A task's files are drawn in proportion to size ** (1 / this).", least=0.01)

    seeds: int = flag(3, "Runs of each task. Raise it to extend a study.", least=1)
    vary: tuple[str, ...] = flag(STREAMS, "The random streams that differ between seeds.", choices=STREAMS)
    steps: int = flag(2000, "Training steps.", least=1)
    checkpoint_every: int = flag(100, "Steps between checkpoints. The last step is always saved.", least=1)

    size: str = flag("small", "The model's size; base is Marian's.", choices=tuple(_SIZES))
    width: int = _sized("The model's width.")
    layers: int = _sized("Blocks in the encoder, and in the decoder.")
    heads: int = _sized("Attention heads.")
    feed_forward: int = _sized("The feed-forward width.")
    source_vocabulary: int = _sized("Pieces in each task's source vocabulary.", least=8)
    target_vocabulary: int = _sized("Pieces in the shared target vocabulary.", least=8)

    batch_size: int = flag(64, "Sentence pairs in each step of each run.", least=1)
    learning_rate: float = _sized("The peak learning rate.", float, least=0)
    warmup_steps: int = _sized("Steps of linear warm-up.", least=0)
    decay: str = flag(
        "cooldown",
        "How the rate falls after warm-up. cooldown holds it, then lowers it to zero over the last quarter.",
        choices=("cooldown", "linear", "inverse_sqrt"),
    )
    weight_decay: float = flag(0.01, "AdamW's weight decay.", least=0)
    clip_norm: float = flag(1.0, "Each run's gradient is clipped to this norm.", least=1e-6)
    dropout: float = flag(0.1, "Dropout on embeddings and on each branch's output.", least=0, below=1)
    label_smoothing: float = flag(0.1, "Label smoothing.", least=0, below=1)
    train_dtype: str = flag(
        "auto", "auto is bfloat16 on accelerators, else float32.", choices=("auto", "float32", "bfloat16")
    )

    def __post_init__(self) -> None:
        for name, value in zip(_SIZED, _SIZES[self.size], strict=True):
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measuring:
    """What decides the tables, given the weights."""

    scheme: tuple[str, ...] = flag(("sublayer", "tokenwise"), "The schemes to measure.")
    beam_size: int = flag(4, "The beam's width.", least=1)
    length_factor: float = flag(2.0, "A translation may have this many tokens per source token, plus 8.", least=0)
    dtype: str = flag("float32", "The type that terms are computed in.", choices=("float32", "float64"))
    sentences: bool = flag(True, "Write sentence-level tables. --nosentences keeps only corpus-level ones.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """How the work is laid out. These change results only by rounding, and may differ on resuming."""

    run_mapping: str = flag(
        "auto",
        "How a device takes its runs: auto is loop on a CPU, else vmap.",
        choices=("auto", "vmap", "loop"),
    )
    runs_at_once: int | None = flag(None, "The most runs to train together. Default: what fits.", kind=int, least=1)
    coordinator: str | None = flag(
        None, "To use several hosts: HOST:PORT of the first, or auto under Slurm or on a TPU pod.", kind=str
    )
    process_count: int | None = flag(None, "With HOST:PORT: how many processes join.", kind=int, least=1)
    process_index: int | None = flag(None, "With HOST:PORT: this process's number, from 0.", kind=int, least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class External:
    """Checkpoints that were trained elsewhere."""

    models: str | None = flag(
        None,
        "To study models trained elsewhere: a table with the columns task, run, step and model (a hub name or a "
        "folder), and optionally revision and seed.",
        kind=str,
    )
    test: str | None = flag(
        None, "With --models: test pairs, as for study; or for language models, a sentence a line.", kind=str
    )
