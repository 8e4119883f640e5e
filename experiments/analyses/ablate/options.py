"""What `geomjax ablate` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses
import re

from geomjax.errors import InputError

from ...options import LargeModelOptions, flag
from ..translation.options import MeasureOptions

# The site and the stack of each kind of attention.
KINDS = {
    "encoder": ("heads", "encoder"),
    "self_attention": ("heads", "decoder"),
    "cross_attention": ("cross_heads", "decoder"),
}
_NAME = re.compile(rf"all|({'|'.join(KINDS)})(\.[0-9]+){{0,2}}")
(_TOKENIZER,) = (field.metadata for field in dataclasses.fields(MeasureOptions) if field.name == "bleu_tokenizer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AblateOptions(LargeModelOptions):
    input: str = flag("", "Sources with their references, in any form that study reads.", file=True)
    heads: tuple[str, ...] = flag(
        (),
        "KIND.LAYER.HEAD, where KIND is encoder, or the decoder's self_attention or cross_attention. KIND.LAYER, KIND "
        "and all stand for each of their heads. Layers count from 1, and heads from 0.",
    )
    together: bool = flag(False, "Ablate these heads all at once, and not each in turn.")
    method: str = flag(
        "zero", "What replaces a head's output: 0, or its mean over the pairs' tokens.", choices=("zero", "mean")
    )
    beam_size: int | None = flag(None, "The beam's width. Default: the model's own.", kind=int, least=1)
    length_factor: float = flag(
        2.0, "Cuts an endless translation at this many tokens per source token, plus 8.", least=0
    )
    bleu_tokenizer: str = flag("auto", "How BLEU splits words, as in measure.", choices=_TOKENIZER["choices"])

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.heads or [""]:
            if not _NAME.fullmatch(name):
                raise InputError(
                    f"--heads cannot hold {name!r}. Give names such as cross_attention.3.0, encoder.2 or all."
                )
