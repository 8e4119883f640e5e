"""Answers that many pages give: which term leads, and whether the terms are exact."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .kit import Answer, Section, interval_of


def leader(question: str, rows: pd.DataFrame, name: str, meaning: str, section: Section, digits: int = 3) -> Answer:
    """The row with the highest estimate, by its column `name`, and the next whose interval overlaps its own.

    An estimate that has no interval is taken as exact.
    """
    first, *rest = rows.sort_values("estimate", ascending=False, kind="stable").to_dict("records")
    least = np.fmin(first["low"], first["estimate"])
    if rivals := [row for row in rest if least <= np.fmax(row["high"], row["estimate"])]:
        said = f"{first[name]}, or perhaps {rivals[0][name]}"
        return Answer(
            question, said, interval_of(first, digits), f"{meaning}; their intervals overlap", section=section
        )
    return Answer(question, str(first[name]), interval_of(first, digits), meaning, section=section)


def gap(row: Mapping[Any, Any], baseline: Mapping[Any, Any]) -> tuple[float, float]:
    """The least and the most by which one estimate exceeds another, if each lies in its interval.

    A baseline that has no interval is taken as exact.
    """
    low, high = (baseline["estimate"] if pd.isna(baseline[end]) else baseline[end] for end in ("low", "high"))
    return row["low"] - high, row["high"] - low


def exactness(error: float, section: Section | None = None) -> Answer:
    meaning = "the largest error, as a share of the embedding's length"
    return Answer(
        "How exactly do the terms sum to the embedding?", f"Within {error:.1e}", meaning=meaning, section=section
    )
