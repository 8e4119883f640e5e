"""What `geomjax relations` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import RANGES, AnalysisOptions, flag, repeats

BETA = 2.25  # The paper's, for GPT-J and GPT-2 XL.
EXAMPLES = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelationsOptions(AnalysisOptions):
    relation: tuple[str, ...] = flag(
        (), "A relation's JSON file, a folder of them, or a table of subjects and objects. Repeatable.", repeated=True
    )
    template: tuple[str, ...] = flag(
        (),
        "A prompt with {} for the subject: needed for a table, and in place of a JSON file's own. Repeat it to "
        "compare templates.",
        repeated=True,
    )
    all_templates: bool = flag(False, "Compare all of a JSON file's few-shot templates. Otherwise the first is used.")
    header: bool = flag(True, "Whether a table's first row names its columns. If it is a fact, pass --noheader.")
    first_digit: bool = flag(False, "Score numbers by their first token, even where that does not tell them apart.")
    trials: int = repeats(5, "Draws of examples for each relation. The paper has 24.")
    seed: int = flag(0, "Of examples, edit targets and resampling.", least=0)
    examples: tuple[str, ...] = flag(
        (str(EXAMPLES),), "How many facts an operator is estimated from. Give several to compare them."
    )
    layers: tuple[str, ...] = flag((), f"Where subjects are read; 0 is the token embedding. {RANGES} Default: all.")
    ranks: tuple[str, ...] = flag(
        ("4", "8", "16", "32", "48", "64", "96", "128", "192", "256", "312"),
        f"The ranks of edits, cut to the model's width. {RANGES} The paper has 0:312:8.",
    )
    betas: tuple[str, ...] = flag(("0:5:0.25",), f"The scales of W to try. {RANGES}")
    beta: float = flag(BETA, "The one beta of lre_fixed_beta and of the lens. The paper has 8 for LLaMA.", least=0)
    selection: str = flag(
        "held_out",
        "Choose layer, rank and beta on the other half of the facts, or as the paper does, on those reported.",
        choices=("held_out", "paper"),
    )
    min_known: int | None = flag(
        None, "Skip a trial with fewer known test facts. Default: one more than --examples.", kind=int, least=2
    )
    max_screened: int | None = flag(
        None, "The most test facts that a trial asks the model. Default: all.", kind=int, least=2
    )
    max_facts: int = flag(100, "The most known facts that a trial evaluates, drawn at random.", least=2)
    max_distracted: int = flag(20, "The most test facts that a trial tries to distract the model from.", least=0)
    screen_only: bool = flag(False, "Only count the facts that the model knows.")
    compare_with: tuple[str, ...] = flag(
        (), "The --out of another model, to correlate with across relations. Repeatable.", repeated=True
    )
    memory_gb: float | None = flag(
        None, "Working memory, beside the weights. Default: set by what is free.", kind=float, decides=False
    )
