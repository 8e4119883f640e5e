"""Shares of variance: as an answer, as a table, and between initialisations and data orders."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ... import stats
from ...stats.forks import parent_of
from ..conditions import DROPOUT_SEED, ORDER_SEED, STREAM_SEEDS, condition_of
from .kit import CANNOT_TELL, TOO_FEW, Answer, Section, Table, count, percents
from .shapes import names_of, varying

CROSSED_METHOD = "Variance is split between initialisation and data order by restricted maximum likelihood."
_STREAMS = {ORDER_SEED: "data order", DROPOUT_SEED: "dropout"}


def with_stream_seeds(final: pd.DataFrame) -> pd.DataFrame:
    """Adds order_seed and dropout_seed, from the column variant."""
    conditions = [condition_of(variant) for variant in final["variant"]]
    return final.assign(**{name: [one.get(name) for one in conditions] for name in STREAM_SEEDS})


def crossed_streams(final: pd.DataFrame) -> list[str]:
    return [name for name in STREAM_SEEDS if name in final and final.loc[:, name].nunique() > 1]


def initialisation_against_order(
    final: pd.DataFrame, value: str, name: str, by: Sequence[str], drawn: str | None = None
) -> tuple[Answer, Section, pd.DataFrame]:
    """With the section's table. `final` has a row for each seed and `crossed_streams`, in each group of `by`.

    `drawn` is what a seed draws, such as a new head, if that is not all its initial weights.
    """
    streams, final = crossed_streams(final), final.assign(seed=final["seed"].map(parent_of))
    factors = {"seed": drawn or "initialisation"} | {stream: _STREAMS[stream] for stream in streams}
    found = stats.crossed_variance(final, value=value, factors=list(factors), by=list(by))
    named_factors = found["factor"].replace(factors | {"residual": "their interaction"})
    found = found.rename(columns={"estimate": "variance"}).assign(factor=named_factors)
    levels = [
        count(final.loc[:, one].nunique(), "dropout seed" if one == DROPOUT_SEED else "data order") for one in streams
    ]
    rest = [
        f"{what.capitalize()} follows the initialisation's seed. "
        for one, what in _STREAMS.items()
        if one not in final or final.loc[:, one].isna().all()
    ]
    found = found.loc[:, [*by, "factor", "variance", "low", "high", "share", "n_units", "note", "n_failed"]]
    text = (
        f"Each of {count(final.loc[:, 'seed'].nunique(), 'initialisation')} was trained on each of "
        f"{' and '.join(levels)}. The variances are those of a random-effects model, fitted by restricted maximum "
        f"likelihood. {''.join(rest)}With few of any kind the intervals are wide, and the shares are rough."
    )
    named = found.assign(result=[one or name for one in names_of(varying(found.loc[:, list(by)]))])
    *others, last = factors.values()
    section = Section(
        f"{', '.join(others).capitalize()} against {last}", [text, share_table(named, f"The variance of {name}.")]
    )
    return (
        share_answer(
            f"Which matters {'most' if others[1:] else 'more'}, {', '.join(others)} or {last}?", named, section
        ),
        section,
        found,
    )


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
