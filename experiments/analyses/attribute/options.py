"""What `geomjax attribute` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import FORMATS, LargeModelOptions, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttributeOptions(LargeModelOptions):
    input: str = flag(
        "",
        "Texts. An encoder-decoder's may have targets, as for study. FILE:A+B gives a classifier pairs, and a language "
        f"model prompts with their continuations. {FORMATS}",
        file=True,
    )
    by: str = flag("word", "What is listed and shown. Masking is always by token.", choices=("word", "token"))
    rule: str = flag("secant", "The slope of an activation f: f(x) / x, or f'(x).", choices=("secant", "tangent"))
    decoding: str | None = flag(
        None,
        "Whether an encoder-decoder explains the given target or its own translation; by default the target, if given.",
        kind=str,
        choices=("forced", "beam"),
    )
    max_tokens: int = flag(8, "The most that a language model writes, where no continuation is given.", least=1)
    masked: int = flag(
        200, "How many sentences, drawn at random, are tested by masking. Each takes up to 27 forward passes.", least=0
    )
    seed: int = flag(0, "Of that draw, and of the random order.", least=0)
    examples: int = flag(3, "How many sentences the report shows.", least=0, below=101, decides=False)
    memory_gb: float | None = flag(
        None, "Working memory, beside the weights. Default: set by what is free.", kind=float, decides=False
    )
