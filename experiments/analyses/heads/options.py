"""What `geomjax heads` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from geomjax.errors import InputError

from ...options import LargeModelOptions, flag

METHODS = ("direct", "zero", "mean", "patch")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsOptions(LargeModelOptions):
    input: str = flag("", "Prompts, as JSON Lines with text and answer, and optionally versus and other.", file=True)
    methods: tuple[str, ...] = flag(
        (),
        "direct is each head's own contribution. zero, mean and patch replace its output: by 0, by its mean over the "
        "prompts' tokens (first tokens apart), or by its output on the other text. Default: direct, and patch if "
        "there are other texts, else mean.",
        choices=METHODS,
    )
    batch_size: int | None = flag(
        None,
        "Prompts at a time. Default: 512 tokens' worth on a CPU, and 8192 elsewhere.",
        kind=int,
        least=1,
        decides=False,
    )
    # These change only how runs are pooled, which every call does afresh.
    matches: str = flag(
        "",
        "The folder of geomjax similarity, or its matches.csv. Pools each head with its matches in the other runs, "
        "in place of pooling by rank.",
        decides=False,
    )
    follow: str = flag(
        "",
        "With --matches: the RUN whose heads are followed, or RUN:LAYER.HEAD for one head. Default: the first run.",
        decides=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.follow and not self.matches:
            raise InputError("--follow needs --matches: the folder that geomjax similarity wrote for these runs.")
