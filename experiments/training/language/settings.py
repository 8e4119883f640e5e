"""What a study of language models is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from geomjax.errors import InputError

from ...analyses.translation.options import MeasureOptions
from ...options import FORMATS, flag
from ...store.kinds import DIRECTIONAL, VARIANTS
from ..settings import RecipeOptions, inherited, sized

FACTS = "facts:invented"

# width, layers, heads, feed_forward, learning_rate, warmup_steps, vocabulary, context
_SIZES = {
    "tiny": (64, 2, 2, 160, 6e-3, 100, 1000, 64),
    "small": (128, 4, 4, 352, 3e-3, 300, 4000, 128),
    "medium": (384, 6, 6, 1024, 1e-3, 1000, 16000, 512),
    "base": (768, 12, 12, 2048, 6e-4, 2000, 32000, 1024),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Text:
    input: tuple[str, ...] = flag(
        (), f"Text to train on, or {FACTS} for the built-in facts. Repeatable. {FORMATS}", repeated=True
    )
    test: str | None = flag(None, "A file of text to measure on. Default: lines held out from --input.", kind=str)
    holdout_one_in: int = flag(40, "Without --test, hold out one line in this many.", least=2)
    max_test_lines: int = flag(2000, "Hold out no more lines than this.", least=1)
    check_languages: bool = flag(
        True, "Refuse a test text of which the vocabulary cannot spell over 5%.", decides=False
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModelOptions(RecipeOptions, _Text):
    """What decides the weights of any language model. `suppress` has variants, and `pretrain` has none."""

    SIZED = (*RecipeOptions.SIZED, "vocabulary", "context")
    SIZES = _SIZES

    seeds: int = inherited("seeds", 5, "Runs, of each variant if there are any. Raise it to extend a study.")
    checkpoint_every: int = inherited("checkpoint_every", 250)
    size: str = inherited("size", "tiny", "The model's size; base is about GPT-2's.")
    batch_size: int = inherited("batch_size", 16, "Windows of text in each step of each run.")
    decay: str = inherited("decay", "cosine")
    adam_beta2: float = inherited("adam_beta2", 0.95)
    weight_decay: float = inherited("weight_decay", 0.1)
    dropout: float = inherited("dropout", 0.0)
    label_smoothing: float = inherited("label_smoothing", 0.0)
    vocabulary: int = sized("Pieces in the vocabulary.", least=8)
    context: int = sized("Tokens in a window, and the most that the model will ever read.", least=2)
    objective: str = flag(
        "causal",
        "causal predicts the next token with a Llama-style model; masked predicts hidden ones with a BERT-style one.",
        choices=("causal", "masked"),
    )
    variants: tuple[str, ...] = flag((), "What to suppress. More may be added to a study.", choices=VARIANTS)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "variants", tuple(variant for variant in VARIANTS if variant in self.variants))
        if not self.is_masked and self.width // self.heads % 2:
            raise InputError(f"--width={self.width} over --heads={self.heads} must be even, for rotary positions.")

    @property
    def is_masked(self) -> bool:
        return self.objective == "masked"

    @property
    def measuring(self) -> MeasureOptions:
        return MeasureOptions(scheme=(DIRECTIONAL if self.variants else "sublayer",), sentences=False)
