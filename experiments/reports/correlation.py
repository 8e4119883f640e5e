"""The verdict on a correlation across a handful of things, such as compressed models or relations."""

import math
from collections.abc import Mapping
from typing import Any

from .kit import YES, too_few, verdict


def is_positive(row: Mapping[Any, Any], margin: float, units: str) -> str:
    """Too few points have no interval. Their permutation test can then say yes, but never no."""
    if math.isnan(row["low"]):
        return YES if row["p"] < 0.05 and row["estimate"] > 0 else too_few(units)
    return verdict(row["low"], row["high"], side="above", margin=margin, units=units)
