"""Adds to a variance report what conditions that share their seeds can show."""

import dataclasses
from typing import Any

import pandas as pd

from ...stats.codes import group_codes
from ..conditions import without_order
from ..estimates.differences import ADJUSTMENT, against_baseline, by_seed, paired_differences
from ..estimates.over_runs import PAIRED
from .crossed import CROSSED_METHOD, crossed_streams, initialisation_against_order, with_stream_seeds
from .differences import report_differences
from .kit import Page, covers
from .shapes import series_name


def with_conditions(
    page: Page,
    final: pd.DataFrame,
    value: str,
    by: list[str],
    along: str | None,
    *,
    drop_failed: bool,
    drawn: str | None = None,
) -> tuple[Page, dict[str, pd.DataFrame]]:
    """`final` has variant, seed and step, and a row for each run at the step where conditions are compared."""
    final = final.dropna(subset=["variant", "seed"]).astype({"variant": str})
    final = final.assign(series=group_codes(final, by))
    if final.duplicated(["series", "variant", "seed"]).any():  # Runs that repeat a seed have no one partner.
        return page, {}
    varying = [name for name in by if final.loc[:, name].nunique() > 1]
    final = with_stream_seeds(final).assign(variant=final["variant"].map(without_order))

    answers, sections, tables, methods = [], [], {}, [*page.methods]
    if crossed_streams(final):
        answer, section, tables["crossed"] = initialisation_against_order(final, value, value, [*by, "variant"], drawn)
        answers.append(answer)
        sections.append(section)
        methods.append(CROSSED_METHOD)
    if final.loc[:, "variant"].nunique() > 1:
        keys, pairs = [*by, "step"], against_baseline(final["variant"])
        paired = paired_differences(by_seed(final, value, keys), pairs, value=value, by=keys, drop_failed=drop_failed)
        paired = tables["paired"] = paired.loc[:, [*keys, "condition", "baseline", *PAIRED]]

        def about(row: Any) -> str:
            where = [
                series_name({name: row[name] for name in varying}),
                f"{along} {row['step']:,.10g}" if along else "",
            ]
            return ", ".join(filter(None, [value, *where]))

        text = (
            "Runs of one seed start from the same weights and see the same batches, so each seed gives one difference. "
            "p is adjusted for all of these by Holm's method. Where data orders were crossed, each seed is first "
            "averaged over them, and intervals speak of new initialisations on those orders."
        )
        spread: Any = by_seed(final, value, keys).groupby([*keys, "variant"], dropna=False)[value].std()
        seed_sd = spread.rename("sd").reset_index().rename(columns={"variant": "baseline"})
        more, section = report_differences(paired, about, text, paired.merge(seed_sd, "left")["sd"])
        answers = [*more, *answers]
        sections.append(section)
        methods.append(f"Conditions are paired by seed, in two-sided t-tests with {ADJUSTMENT}; {covers(paired)}.")
    answers, sections = [*answers, *page.answers], [*sections, *page.sections]
    return dataclasses.replace(page, answers=answers, sections=sections, methods=methods), tables
