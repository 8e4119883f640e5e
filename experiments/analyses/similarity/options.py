"""What `geomjax similarity` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import FORMATS, SeveralModels, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimilarityOptions(SeveralModels):
    input: str = flag("", f"A text a line, or for translation pairs as for study. {FORMATS}", file=True)
    sources: tuple[str, ...] = flag(
        (),
        "TASK=FILE: pairs that have the targets of --input, and the sources that this task's runs read. Repeatable.",
        repeated=True,
    )
    scheme: str = flag(
        "sublayer", "The terms to compare: sublayer, components, tokenwise, or your own as module:attribute."
    )
    stack: str | None = flag(None, "The stack to read; by default the last.", kind=str, choices=("encoder", "decoder"))
    match: tuple[str, ...] = flag(("heads", "neurons"), "What to match.", choices=("heads", "neurons", "none"))
    tokens: int = flag(4096, "Of a longer input, whole texts are sampled until they have this many tokens.", least=16)
    untrained: int = flag(4, "Untrained models of each shape, whose pairs give the floors.", least=2, below=101)
    seed: int = flag(0, "Chooses the sample, its halves and the untrained weights.", least=0)
    dtype: str = flag("float32", "The type of the weights.", choices=("float32", "float64", "bfloat16"))
