"""What `geomjax measure` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import flag
from ...store.kinds import DIRECTIONAL


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """What decides the tables, given the weights."""

    scheme: tuple[str, ...] = flag(
        ("sublayer", "tokenwise"),
        f"The schemes to measure. Add {DIRECTIONAL} for the parallel and perpendicular parts of each update.",
    )
    beam_size: int = flag(4, "The beam's width.", least=1)
    length_factor: float = flag(2.0, "A translation may have this many tokens per source token, plus 8.", least=0)
    bleu_tokenizer: str = flag(
        "auto",
        "How BLEU splits words. auto goes by the references: zh for Chinese, char for Japanese, Thai and other "
        "scripts without spaces, and otherwise 13a. A study that has scores keeps its own.",
        choices=("auto", "13a", "intl", "zh", "char", "ja-mecab", "ko-mecab", "none"),
    )
    dtype: str = flag("float32", "The type that terms are computed in.", choices=("float32", "float64"))
    sentences: bool = flag(True, "Write sentence-level tables. --nosentences keeps only corpus-level ones.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExternalOptions:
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
