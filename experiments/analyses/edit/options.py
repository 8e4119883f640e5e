"""What `geomjax edit` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import flag
from ..evaluate.options import EvaluateOptions

SCALED_SITES = ("attention", "mlp", "value", "exclude_self")
DIAGONAL_SITES = ("diagonal", "diagonal_renormalised")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EditOptions(EvaluateOptions):
    site: tuple[str, ...] = flag(
        SCALED_SITES,
        "Where to edit, one site at a time. The diagonal ones take no scales.",
        choices=(*SCALED_SITES, *DIAGONAL_SITES),
    )
    parallel: tuple[str, ...] = flag(
        (), "Shares of the parallel part to keep. Default: 1; without --perpendicular, each part is removed in turn."
    )
    perpendicular: tuple[str, ...] = flag(
        (), "Shares of the perpendicular part to keep, each with every --parallel. Default: 1."
    )
    layers: tuple[str, ...] = flag(
        (),
        "The blocks to edit together, from 1, such as 1,3,5-8, or FIRST:LAST:STEP. Repeat it to try several sets. "
        "Default: all.",
        repeated=True,
    )
    heads_per_group: tuple[str, ...] = flag(
        ("1",), "How many adjacent heads are split as one vector in value space; or all. Each is tried."
    )
    control: bool = flag(False, "Also run each scaled edit's control: changes as long, in random directions.")
    audit_windows: int = flag(4, "On how many windows to audit the size of each edit; 0 for none.", least=0)
