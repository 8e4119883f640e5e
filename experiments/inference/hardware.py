"""The flags that lay work out on devices and hosts. Loads nothing heavy."""

import dataclasses

from ..options import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """How the work is laid out. These change results only by rounding, and may differ on resuming."""

    run_mapping: str = flag(
        "auto",
        "How a device takes its runs: auto is loop on a CPU, else vmap.",
        choices=("auto", "vmap", "loop"),
    )
    runs_at_once: int | None = flag(None, "The most runs to train together. Default: what fits.", kind=int, least=1)
    rematerialise: bool = flag(
        False,
        "Save memory in training by computing each block's activations twice. Always done where a run would not fit.",
    )
    coordinator: str | None = flag(
        None, "To use several hosts: HOST:PORT of the first, or auto under Slurm or on a TPU pod.", kind=str
    )
    process_count: int | None = flag(None, "With HOST:PORT: how many processes join.", kind=int, least=1)
    process_index: int | None = flag(None, "With HOST:PORT: this process's number, from 0.", kind=int, least=0)
