"""What a study is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from geomjax.errors import InputError

from ..conditions import DROPOUT_SEED, ORDER_SEED, STREAM_SEEDS, parse_conditions
from ..options import check_rules, flag, repeats
from ..store.kinds import MAIN_SET

STREAMS = ("initialisation", "order", "dropout")
CONDITIONS = ("learning_rate", "dropout", "weight_decay", "label_smoothing", *STREAM_SEEDS)
ADAPTED = ("query", "value")


def sized(help: str, kind: type = int, least: float = 1) -> Any:
    return flag(None, f"{help} Default: set by --size.", kind=kind, least=least)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Which runs any task trains, for how long, and what is saved of them."""

    seeds: int = repeats(3, "Runs of each task. Raise it to extend a study.")
    vary: tuple[str, ...] = flag(STREAMS, "The random streams that differ between seeds.", choices=STREAMS)
    order_seed: int | None = flag(None, "Give every run this seed's data order. Default: its own.", kind=int, least=0)
    condition: tuple[str, ...] = flag(
        (),
        f"NAME=VALUE,VALUE...: train every seed under each value, side by side. NAME is {', '.join(CONDITIONS)}. "
        "Repeat the flag for every combination.",
        repeated=True,
    )
    steps: int = flag(2000, "Training steps. Raise it to go on, where --decay allows.", least=1)
    checkpoint_every: int = flag(100, "Steps between checkpoints. The last step is always saved.", least=1)
    checkpoint_start: bool = flag(False, "Also save the untrained weights, as step 0.")
    checkpoints_per_decade: int = flag(0, "Also save this many in every tenfold of steps, log-spaced.", least=0)
    keep_every: int | None = flag(
        None,
        "Once measured, keep only the weights of the last step and of multiples of this. Default: all.",
        kind=int,
        least=1,
        decides=False,
    )
    keep_optimiser: tuple[str, ...] = flag(
        (),
        "Checkpoints to keep whole, so that they can be forked: steps, or all. The last two always are.",
        decides=False,
    )
    tensorboard: bool = flag(False, "Write curves to tensorboard/. Needs the extra of that name.", decides=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "vary", tuple(stream for stream in STREAMS if stream in self.vary))
        if self.seeds > 1 and not self._varied_streams:
            raise InputError("nothing would differ between seeds. Name a stream in --vary, or use --seeds=1.")
        for step in set(self.keep_optimiser) - {"all", *map(str, self.checkpoint_steps)}:
            raise InputError(f"--keep_optimiser has {step}, which is no checkpoint's step. See --checkpoint_every.")

    def check_seeds_differ_after_start(self, reason: str) -> None:
        """For runs that begin at the same weights."""
        if self.seeds > 1 and self._varied_streams == ["initialisation"]:
            raise InputError(
                f"nothing would differ between seeds, as {reason}. Name order or dropout in --vary, or use --seeds=1."
            )

    @property
    def _varied_streams(self) -> list[str]:
        idle = {
            "order": self.order_seed is not None or ORDER_SEED in self.grid,
            "dropout": not self._has_dropout() or DROPOUT_SEED in self.grid,
        }
        return [stream for stream in self.vary if not idle.get(stream)]

    @property
    def grid(self) -> dict[str, list[float]]:
        """The values of each condition."""
        return parse_conditions(self.condition)

    def runs(self, tasks: Sequence[str], variants: Sequence[str | None] = (None,)) -> list[tuple]:
        """The fields of each `Run`."""
        conditions = [tuple(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]
        every = itertools.product(variants, conditions, range(self.seeds), tasks)
        return [(task, seed, variant, condition) for variant, condition, seed, task in every]

    @property
    def checkpoint_steps(self) -> list[int]:
        steps = {*range(self.checkpoint_every, self.steps, self.checkpoint_every), self.steps}
        steps.update(log_spaced(self.checkpoints_per_decade, self.steps))
        return sorted({0, *steps} if self.checkpoint_start else steps)

    def _has_dropout(self) -> bool:
        """Whether the third random stream is used."""
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class StartOptions:
    """Which weights of a trained model go on learning."""

    freeze: tuple[str, ...] = flag(
        (),
        "Weights that stay as they are, by parts of their names, such as *embedding*,blocks/1-4. A ! before one takes "
        "weights back. They are held and stored once for all seeds.",
    )
    adapter_rank: int = flag(0, "Freeze the model, and train low-rank adapters (LoRA) of this rank.", least=0)
    adapter_alpha: float | None = flag(
        None, "Adapters are scaled by this over their rank. Default: the rank.", kind=float, least=1e-6
    )
    adapt: tuple[str, ...] = flag(ADAPTED, "The kernels that get adapters, named as in --freeze.")

    def check_adapters(self) -> None:
        if not self.adapter_rank and (self.adapter_alpha or tuple(self.adapt) != ADAPTED):
            raise InputError("--adapt and --adapter_alpha are for adapters. Give --adapter_rank too.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearningOptions(RunOptions):
    """How a built-in task learns, whatever its model."""

    evaluate: tuple[str, ...] = flag(
        (), "NAME=FILE: a further set to measure on, like --test, and kept out of training. Repeatable.", repeated=True
    )

    batch_size: int = flag(64, "Sentence pairs in each step of each run.", least=1)
    learning_rate: float = sized("The peak learning rate.", float, least=0)
    warmup_steps: int = sized("Steps of linear warm-up.", least=0)
    decay: str = flag(
        "cooldown",
        "How the rate falls after warm-up. cooldown holds it, then lowers it to zero over the last quarter; cosine "
        "ends at a tenth. Only under inverse_sqrt and constant can a finished study go on.",
        choices=("cooldown", "linear", "inverse_sqrt", "cosine", "constant"),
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
        for name, values in self.grid.items():
            if name not in CONDITIONS:
                raise InputError(f"--condition cannot vary {name}. Choose from {', '.join(CONDITIONS)}, or use sweep.")
            for value in values:
                check_rules(f"--condition={name}", value, _field(name).metadata)
        super().__post_init__()

    @property
    def evaluation_files(self) -> dict[str, str]:
        files = {}
        for text in self.evaluate:
            name, _, file = text.partition("=")
            if not file or not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"--evaluate={text} is not NAME=FILE, with a NAME of letters and digits, such as dev.")
            if name.casefold() in map(str.casefold, (*files, MAIN_SET)):
                raise InputError(f"--evaluate cannot name a second set {name}. The one of --test is called {MAIN_SET}.")
            files[name] = file
        return files

    def _has_dropout(self) -> bool:
        return any(self.grid.get("dropout", [self.dropout]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeOptions(LearningOptions):
    """A built-in task that trains from random weights. A subclass adds the text and its vocabularies."""

    SIZED: ClassVar[Sequence[str]] = ("width", "layers", "heads", "feed_forward", "learning_rate", "warmup_steps")
    SIZES: ClassVar[Mapping[str, Sequence[float]]]  # For each --size, a value of each of SIZED.

    size: str = flag("small", "The model's size; base is Marian's.", choices=("tiny", "small", "medium", "base"))
    width: int = sized("The model's width.")
    layers: int = sized("Blocks in each stack.")
    heads: int = sized("Attention heads.")
    feed_forward: int = sized("The feed-forward width.")
    norm: str | None = flag(
        None,
        "Whether norms come before each branch or after it. Default: before in a causal language model, else after.",
        kind=str,
        choices=("before", "after"),
    )

    def __post_init__(self) -> None:
        for name, value in zip(self.SIZED, self.SIZES[self.size], strict=True):
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        if self.width % self.heads:
            raise InputError(f"--width={self.width} must be a multiple of --heads={self.heads}.")
        super().__post_init__()

    def placement(self, usual: str) -> dict[str, Any]:
        """Where a stack's norms stand, as fields of its config."""
        return {"norm_placement": self.norm or usual, "final_norm": (self.norm or usual) == "before"}


def log_spaced(per_decade: int, last: int) -> list[int]:
    """From 1. They do not depend on the last step, so a study that goes on keeps them."""
    count = math.ceil(per_decade * math.log10(last)) + 1 if per_decade else 0
    steps = (round(10 ** (number / per_decade)) for number in range(count))
    return sorted({step for step in steps if step <= last})


def _field(name: str) -> dataclasses.Field:
    return next(field for field in dataclasses.fields(RecipeOptions) if field.name == name)


def inherited(name: str, default: Any, help: str | None = None) -> Any:
    """A flag of `RecipeOptions`, with another default."""
    field = _field(name)
    return flag(default, **{**field.metadata, "help": help or field.metadata["help"]})
