"""What `geomjax heads` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses
import re

from geomjax.errors import InputError

from ...options import LargeModelOptions, flag

PATHS = {f"path_{site}": site for site in ("queries", "keys", "values", "cross_queries")}
METHODS = ("direct", "zero", "mean", "patch", "gradient", *PATHS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsOptions(LargeModelOptions):
    input: str = flag("", "Prompts, as JSON Lines with text and answer, and optionally versus and other.", file=True)
    methods: tuple[str, ...] = flag(
        (),
        "direct is each head's own contribution. zero, mean and patch replace its output: by 0, by its mean over the "
        "prompts' tokens (first tokens apart), or by its output on the other text. gradient estimates patch for all "
        "heads and neurons from one backward pass. A path_ method patches only what reaches that input of --receivers. "
        "Default: direct, and patch if there are other texts, else mean.",
        choices=METHODS,
    )
    receivers: tuple[str, ...] = flag((), "The heads at which paths end: LAYER.HEAD, or LAYER for all of its heads.")
    confirm: int = flag(5, "How many of the strongest heads, and neurons, gradient also patches for real.", least=1)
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
        if bool(self.receivers) != bool(PATHS.keys() & self.methods):
            raise InputError(f"--receivers goes with a path among --methods: {', '.join(PATHS)}. Give both.")
        for name in self.receivers:
            if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", name):
                raise InputError(f"--receivers cannot hold {name!r}. Give LAYER.HEAD, such as 10.9, or a layer.")
        if self.follow and not self.matches:
            raise InputError("--follow needs --matches: the folder that geomjax similarity wrote for these runs.")
