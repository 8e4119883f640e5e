"""The page of any table of estimates from one model, such as that of a user's analysis."""

from collections.abc import Sequence

import pandas as pd

from .kit import Answer, Page, Section, count, interval_of
from .shapes import names_of, shaped, varying
from .spread import digits_for


def page_of_estimates(name: str, model: str, units: str, table: pd.DataFrame, sections: Sequence[Section]) -> Page:
    """`table` has its keys, then estimate, low and high. Its highest and lowest results lead the page."""
    keys = list(table)[: list(table).index("estimate")]
    known = table.dropna(subset="estimate")
    if known.empty:
        return Page(name, subtitle=model, cautions=["No result is a number."], sections=sections)
    labels, section = known.loc[:, keys], next(iter(sections), None)
    ranked = known.assign(result=names_of(varying(labels))).sort_values("estimate").to_dict("records")

    def answer(end: str, row: dict, rival: dict | None) -> Answer:
        size, meaning = interval_of(row, digits_for(row)), f"over {count(int(row['n_units']), 'unit', units)}"
        if rival is None:
            return Answer(f"How large is {name}?", size, meaning=meaning, section=section)
        is_clear = row["low"] > rival["high"] or row["high"] < rival["low"]
        meaning += "" if is_clear else f"; not clearly {end}er than {rival['result']}"
        return Answer(f"Where is {name} {end}est?", row["result"], size, meaning, section=section)

    if len(ranked) == 1:
        answers = [answer("", ranked[0], None)]
    else:
        answers = [answer("high", ranked[-1], ranked[-2]), answer("low", ranked[0], ranked[1])]
    _, picture = shaped(name, labels, known.loc[:, ["estimate", "low", "high"]], name, units)
    return Page(name, subtitle=model, answers=answers, picture=picture, sections=sections)
