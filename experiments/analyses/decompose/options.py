"""What `geomjax decompose` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import FORMATS, LargeModelOptions, flag
from ..translation.options import MeasureOptions

MOST_HEAT_MAPS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecomposeOptions(LargeModelOptions):
    input: str = flag("", f"Sentences, or pairs as for study. Blank lines are skipped. {FORMATS}", file=True)
    scheme: str = flag(
        "sublayer",
        "sublayer, components, heads, experts, tokenwise, tokens, tokenwise_fixed_gate, tokens_fixed_gate, "
        "tokens_secant, or your own as module:attribute.",
    )
    indicator: tuple[str, ...] = flag(
        (), "Your own, as module:attribute, beside the usual four. Repeatable.", repeated=True
    )
    stack: str | None = flag(None, "The stack to split; by default the last.", kind=str, choices=("encoder", "decoder"))
    decoding: str | None = flag(
        None,
        "Whether a decoder reads the given target or its own translation; by default the target, if given.",
        kind=str,
        choices=("forced", "beam"),
    )
    beam_size: int | None = flag(None, "The beam's width. Default: the model's own.", kind=int, least=1)
    length_factor: float = flag(
        MeasureOptions.length_factor,
        "A translation that never ends is cut at this many tokens per source token, plus 8.",
        least=0,
    )
    per_token: bool = flag(False, "Also write every token's indicators, to tokens/.")
    logits: bool = flag(False, "Also write what each term adds to the next token's logit less the mean, to logits/.")
    vectors: bool = flag(False, "Also write the terms themselves, to vectors/. They are large.")
    heat_maps: int = flag(
        3, "How many sentences the report shows token by token.", least=0, below=MOST_HEAT_MAPS + 1, decides=False
    )
    batch_size: int = flag(256, "The most sentences at a time.", least=1, decides=False)
    memory_gb: float | None = flag(
        None, "Working memory, beside the weights. Default: set by what is free.", kind=float, decides=False
    )
