"""Paired differences between conditions, as answers and a section."""

import math
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from .kit import (
    RUNS_FAILED,
    TOO_FEW,
    Answer,
    Section,
    Table,
    allowing_for_pick,
    count,
    interval_of,
    overall,
    p_cell,
    p_value,
    span,
    survives,
)
from .spread import LEVEL, digits_for, runs_cell

_MOST_ANSWERS = 2


def report_differences(
    paired: pd.DataFrame, about: Callable[[Any], str], text: str, seed_sd: Any
) -> tuple[list[Answer], Section]:
    """`paired` has rows of paired.csv. `about` says what a row is a difference in, and `text` how they were made.

    `seed_sd` has the standard deviation between seeds under each row's baseline.
    """
    paired = paired.assign(margin=list(seed_sd))
    rows = paired.to_dict("records")
    names = [", ".join(filter(None, [difference_name(row), about(row)])) for row in rows]
    caption = "Each condition less its baseline."
    section = Section("Paired differences", [text, Table(difference_table(paired, names), caption)])
    if len(rows) <= _MOST_ANSWERS:
        return [difference_answer(row, about(row), section) for row in rows], section
    sizes = paired.assign(is_clear=paired["p_adjusted"] < LEVEL, size=paired["estimate"].abs()).reset_index(drop=True)
    place = sizes.sort_values(["is_clear", "size"], ascending=False).index[0]
    top, verdict = rows[place], overall([difference_verdict(row) for row in rows])
    meaning = f"the largest difference, allowing for the pick: {names[place]}"
    top = allowing_for_pick(top, len(rows))
    return [Answer("Do the conditions differ?", verdict, _size(top), meaning, section=section)], section


def difference_name(row: Any) -> str:
    return f"{_spaced(row['condition'])} − {_spaced(row['baseline'])}"


def difference_verdict(row: Any) -> str:
    """A difference is denied only if its interval lies within the row's `margin`: what a change of seed does."""
    if pd.isna(row["p_adjusted"]):
        return RUNS_FAILED if row["n_failed"] else TOO_FEW
    if row["p_adjusted"] < LEVEL:
        side = "lower" if row["estimate"] < 0 else "higher"
        return f"Yes: {side}, in the next seed too" if survives(row) else f"Yes: {side} on average"
    is_small = max(-row["low"], row["high"]) < row.get("margin", math.nan)
    return "No, less than seeds do" if is_small else TOO_FEW


def difference_answer(row: Any, about: str, section: Section) -> Answer:
    condition, baseline = _spaced(row["condition"]), _spaced(row["baseline"])
    question = f"Does {condition} differ from {baseline}" + (f" in {about}?" if about else "?")
    meaning = f"the mean difference over {count(int(row['n_runs']), 'seed' if row.get('paired', True) else 'run')}"
    meaning += f"; {count(int(row['n_failed']), 'run')} failed" if row["n_failed"] else ""
    said = difference_verdict(row)
    if said == TOO_FEW and row["low"] * row["high"] > 0 and pd.notna(row["p_adjusted"]):
        meaning += f"; but among all comparisons, {p_value(row['p_adjusted'], 'adjusted p')}"
    return Answer(question, said, _size(row), meaning, section=section)


def difference_table(paired: pd.DataFrame, names: list[str], digits: int | None = None) -> pd.DataFrame:
    """The differences as they are shown. By default each has the decimals that its interval needs."""

    def cells(name: str, row: Any) -> dict[str, object]:
        n = digits or digits_for(row)
        return {
            "difference": name,
            "differs?": difference_verdict(row),
            "seeds": runs_cell(row),
            **({"paired?": row["paired"]} if "paired" in row else {}),
            "mean [95%]": interval_of(row, n),
            **({"joint interval": span(row["joint_low"], row["joint_high"], n)} if "joint_low" in row else {}),
            "next seed": span(row["next_low"], row["next_high"], n),
            "adjusted p": p_cell(row["p_adjusted"]),
            "over": row["generalises_over"],
            "note": row["note"],
        }

    return pd.DataFrame(map(cells, names, paired.to_dict("records")))


def _spaced(condition: object) -> str:
    """With a space between its settings, so that a line never breaks inside a number."""
    return re.sub(r"\+(?=\w+=)", ", ", str(condition))


def _size(row: Any) -> str:
    return interval_of(row, digits_for(row)) + (" (log)" if "logarithms" in row["note"] else "")
