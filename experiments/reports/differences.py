"""Paired differences between conditions, as a finding and a section."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from .kit import Finding, Section, Table, count, interval_of, next_seed_clause, p_cell, p_value, span, survives
from .spread import MOST_SENTENCES, digits_for, failure_clause


def report_differences(paired: pd.DataFrame, about: Callable[[Any], str], text: str) -> tuple[Finding, Section]:
    """`paired` has rows of paired.csv. `about` says what a row is a difference in, and `text` how they were made."""
    rows = paired.to_dict("records")
    names = [", ".join(filter(None, [f"{row['condition']} − {row['baseline']}", about(row)])) for row in rows]
    section = Section("Paired differences", [text, Table(difference_table(paired, names), "All are in paired.csv.")])
    largest = paired.loc[:, "estimate"].abs().fillna(-1).reset_index(drop=True).nlargest(MOST_SENTENCES).index
    lines = [f"Of {len(rows):,} differences, these are the largest."] if len(rows) > MOST_SENTENCES else []
    lines += [_sentence(names[n], rows[n]) for n in sorted(largest)]
    verdict = "\n".join(lines) or "No seed has a value under two conditions."
    return Finding(verdict, label="Paired by seed.", section=section), section


def difference_table(paired: pd.DataFrame, names: list[str], digits: int | None = None) -> pd.DataFrame:
    """The differences as they are shown. By default each has the decimals that its interval needs."""

    def cells(name: str, row: Any) -> dict[str, object]:
        n = digits or digits_for(row)
        return {
            "difference": name,
            "pairs": int(row["n_runs"]),
            "mean [95%]": interval_of(row, n),
            **({"joint interval": span(row["joint_low"], row["joint_high"], n)} if "joint_low" in row else {}),
            "next seed": span(row["next_low"], row["next_high"], n),
            "adjusted p": p_cell(row["p_adjusted"]),
            "note": row["note"],
        }

    return pd.DataFrame(map(cells, names, paired.to_dict("records")))


def _sentence(name: str, row: Any) -> str:
    digits = digits_for(row)
    size = interval_of(row, digits) + (" in the logarithm" if "logarithms" in row["note"] else "")
    if pd.isna(row["p_adjusted"]):
        return f"{name}: {size}, with no test ({row['note']})."
    over = f"{row['generalises_over']} ({count(int(row['n_runs']), 'pair')})"
    test = p_value(row["p_adjusted"], "adjusted p") + next_seed_clause(row, digits)
    lasts = "; that survives a change of seed" if survives(row) else ""
    return f"{name}: {size} over {over}, {test}{lasts}{failure_clause(row)}."
