"""What `geomjax lens` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import AnalysisOptions, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class LensOptions(AnalysisOptions):
    operator: str = flag(
        "", "A file from the operators folder of geomjax relations. Without it, the logit lens alone.", file=True
    )
    transfer: bool = flag(False, "Allow an operator that was estimated on other weights.")
    prompt: tuple[str, ...] = flag((), "A text to look at. Repeatable.", repeated=True)
    input: str = flag("", "A file of further prompts, one a line.", file=True)
    beta: float | None = flag(None, "In place of the operator's own.", kind=float, least=0)
    top: int = flag(3, "How many tokens of each cell go to lens.csv.", least=1, below=101)
