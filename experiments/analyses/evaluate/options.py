"""Which model is scored, and on what. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import FORMATS, LargeModelOptions, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(LargeModelOptions):
    input: str = flag("", f"Running text. {FORMATS}", file=True)
    window: int | None = flag(None, "Tokens a window. Default: 1024, or all the model's positions.", kind=int, least=1)
    windows: int | None = flag(None, "Score only this many windows, evenly spaced. Default: all.", kind=int, least=1)
    document_start: str | None = flag(
        None,
        "A regular expression for the lines that open a document. No window then spans two, and intervals resample "
        "documents, not windows.",
        kind=str,
    )
    choice: tuple[str, ...] = flag(
        (),
        "Multiple-choice questions in JSON Lines or Parquet, as FILE or NAME=FILE: ARC, PIQA, HellaSwag, WinoGrande, "
        "BoolQ or a plain layout. Repeatable. FILE:KEY shows that key's passage before each question, and FILE:none "
        "shows none.",
        repeated=True,
    )
    questions: int | None = flag(
        None, "Score only this many of each file, evenly spaced. Default: all.", kind=int, least=1
    )
    shots: int = flag(0, "Questions of the same file that are answered before each, and not scored.", least=0)
    retrieval: tuple[str, ...] = flag((), "Context lengths, in tokens, at which to retrieve facts planted in --input.")
    examples: int = flag(50, "Contexts of each length.", least=1)
    facts: int = flag(4, "Facts in each context, of which one is asked for.", least=1)
    batch_size: int | None = flag(
        None,
        "Windows at a time. Default: 512 tokens' worth on a CPU, and 8192 elsewhere.",
        kind=int,
        least=1,
        decides=False,
    )
    seed: int = flag(0, "For shots, planted facts, random directions and resampling.", least=0, below=2**31)
    extend: bool = flag(False, "Add to the results in --out, which must be of the same model.", decides=False)
