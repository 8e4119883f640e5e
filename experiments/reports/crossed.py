"""Initialisations crossed with data orders: which of the two the variance between runs comes from."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ... import stats
from ..conditions import ORDER_SEED
from .kit import Section, Table, count, join, percent

CROSSED_METHOD = "Variance is split between initialisation and data order by restricted maximum likelihood."
_FACTORS = {"seed": "initialisation", ORDER_SEED: "data order", "residual": "their interaction"}


def initialisation_against_order(
    final: pd.DataFrame, value: str, name: str, by: Sequence[str]
) -> tuple[list[str], Section, pd.DataFrame]:
    """Sentences, a section and its table. `final` has a row for each seed and order_seed, in each group of `by`."""
    found = stats.crossed_variance(final, value=value, factors=["seed", ORDER_SEED], by=list(by))
    found = found.rename(columns={"estimate": "variance"}).assign(factor=found["factor"].replace(_FACTORS))
    found = found.loc[:, [*by, "factor", "variance", "low", "high", "share", "n_units", "note", "n_failed"]]
    size = f"{count(final.loc[:, 'seed'].nunique(), 'initialisation')} and "
    size += count(final.loc[:, ORDER_SEED].nunique(), "data order")
    varying = [column for column in by if found.loc[:, column].nunique() > 1]
    sentences = []
    for _, rows in found.groupby(list(by), sort=False):
        where = "".join(f"{rows[column].iloc[0]}: " for column in varying)
        if rows.loc[:, "share"].isna().all():
            sentences.append(f"{where}The variance of {name} cannot be split ({rows['note'].iloc[0]}).")
            continue
        parts = join(_part(row) for row in rows.to_dict("records"))
        failed = rows["n_failed"].iloc[0]
        among = f", among the survivors: {count(failed, 'run')} failed" if failed else ""
        sentences.append(f"{where}Over {size}, the variance of {name} is {parts}{among}.")
    text = (
        "Every initialisation was trained on every data order. The variances are those of a random-effects model, "
        "fitted by restricted maximum likelihood, with 95% intervals. Dropout follows the initialisation's seed. With "
        "few of either kind the intervals are wide, and the shares are rough."
    )
    shown = found.assign(**{column: found[column].map("{:.3g}".format) for column in ("variance", "low", "high")})
    return sentences, Section("Initialisation against data order", [text, Table(shown)]), found


def _part(row: Any) -> str:
    deviations = (row[column] ** 0.5 for column in ("variance", "low", "high"))
    return f"{percent(row['share'])} {row['factor']} " + "(standard deviation {:.2g} [{:.2g}, {:.2g}])".format(
        *deviations
    )
