"""What `geomjax compress` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import flag
from ..evaluate.options import EvaluateOptions

USUAL_METHODS = ("rtn4", "awq4", "wanda50", "wanda4:8", "wanda2:4")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressOptions(EvaluateOptions):
    methods: tuple[str, ...] = flag(
        (),
        "What to simulate: wanda50 (percent pruned), wanda2:4 (kept of each group), rtn4, awq4 or awq4_clip (bits), "
        f"with any numbers. Default: {','.join(USUAL_METHODS)}; or none, with --compressed.",
    )
    compressed: tuple[str, ...] = flag(
        (), "Your own compressed copy, as FOLDER or NAME=FOLDER, in floating point. Repeatable.", repeated=True
    )
    calibration: str = flag("", "Running text for Wanda and AWQ, other than --input.", file=True)
    calibration_windows: int = flag(128, "How many windows to draw from it.", least=1)
    group_size: int = flag(128, "How many consecutive inputs are rounded on one grid.", least=2)
    error_windows: int = flag(32, "On how many of the scored windows to split the errors.", least=1)
    seed: int = flag(0, "For calibration windows, shots, planted facts and resampling.", least=0, below=2**31)
    extend: bool = flag(
        False, "Add these compressed models to those in --out, with the same model and data.", decides=False
    )
