"""Shares of variance: as an answer, as a table, and between initialisations and data orders."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ... import stats
from ..conditions import ORDER_SEED
from .kit import CANNOT_TELL, TOO_FEW, Answer, Section, Table, count, percents
from .shapes import names_of, varying

CROSSED_METHOD = "Variance is split between initialisation and data order by restricted maximum likelihood."
_FACTORS = {"seed": "initialisation", ORDER_SEED: "data order", "residual": "their interaction"}


def initialisation_against_order(
    final: pd.DataFrame, value: str, name: str, by: Sequence[str]
) -> tuple[Answer, Section, pd.DataFrame]:
    """With the section's table. `final` has a row for each seed and order_seed, in each group of `by`."""
    found = stats.crossed_variance(final, value=value, factors=["seed", ORDER_SEED], by=list(by))
    found = found.rename(columns={"estimate": "variance"}).assign(factor=found["factor"].replace(_FACTORS))
    found = found.loc[:, [*by, "factor", "variance", "low", "high", "share", "n_units", "note", "n_failed"]]
    text = (
        f"Each of {count(final.loc[:, 'seed'].nunique(), 'initialisation')} was trained on each of "
        f"{count(final.loc[:, ORDER_SEED].nunique(), 'data order')}. The variances are those of a random-effects "
        "model, fitted by restricted maximum likelihood. Dropout follows the initialisation's seed. With few of either "
        "kind the intervals are wide, and the shares are rough."
    )
    named = found.assign(result=[one or name for one in names_of(varying(found.loc[:, list(by)]))])
    section = Section("Initialisation against data order", [text, share_table(named, f"The variance of {name}.")])
    return share_answer("Which matters more, initialisation or data order?", named, section), section, found


def share_answer(question: str, shares: pd.DataFrame, section: Section) -> Answer:
    """The shares of one `result`: of several, the one in which the first factor's share is the median."""
    groups = [rows for _, rows in shares.groupby("result", sort=False) if rows.loc[:, "share"].notna().all()]
    if not groups:
        return Answer(question, CANNOT_TELL, meaning=shares["note"].iloc[0], section=section)
    rows = sorted(groups, key=lambda rows: rows["share"].iloc[0])[(len(groups) - 1) // 2]
    first, *others = rows.sort_values("variance", ascending=False).to_dict("records")
    is_clear = all(first["low"] > other["high"] for other in others)
    split = ", ".join(map(" ".join, zip(percents(rows["share"]), rows["factor"], strict=True)))
    meaning = f"of {first['result']}" + (", the median result" if len(groups) > 1 else "")
    meaning += ", among the survivors" if first["n_failed"] else ""
    return Answer(question, f"Mostly {first['factor']}" if is_clear else TOO_FEW, split, meaning, section=section)


def share_table(shares: pd.DataFrame, caption: str) -> Table:
    def cells(row: Any, share: str) -> dict[str, Any]:
        variances = [row[end] for end in ("variance", "low", "high")]
        return {
            "result": row["result"],
            "factor": row["factor"],
            "share": share,
            "variance [95%]": _with_ends(variances),
            "standard deviation [95%]": _with_ends([variance**0.5 for variance in variances]),
            "failed runs": row["n_failed"],
            "note": row["note"],
        }

    rows = pd.DataFrame(
        one
        for _, own in shares.groupby("result", sort=False)
        for one in map(cells, own.to_dict("records"), percents(own["share"]))
    )
    return Table(rows.drop(columns=[] if rows.loc[:, "failed runs"].any() else "failed runs"), caption)


def _with_ends(numbers: list[float]) -> str:
    return "{:.3g} [{:.3g}, {:.3g}]".format(*numbers).replace(" [nan, nan]", "").replace("nan", "–")
