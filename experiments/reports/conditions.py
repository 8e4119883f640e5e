"""Adds to a variance report what conditions that share their seeds can show."""

import dataclasses
from typing import Any

import pandas as pd

from ... import stats
from ...stats.codes import group_codes
from ...stats.failures import RECORD
from ..conditions import ORDER_SEED, condition_of, without_order
from ..estimates.frames import last
from ..estimates.over_runs import OVER_RUNS
from .crossed import CROSSED_METHOD, initialisation_against_order
from .kit import Finding, Page, Section, Table, count, covers, interval_of, next_seed_clause, p_value, survives
from .spread import MOST_SENTENCES, digits_for, failure_clause, series_name


def with_conditions(
    page: Page, final: pd.DataFrame, value: str, by: list[str], along: str | None, *, drop_failed: bool
) -> tuple[Page, dict[str, pd.DataFrame]]:
    """`final` has variant, seed and step, and a row for each run at the step where conditions are compared."""
    final = final.dropna(subset=["variant", "seed"]).astype({"variant": str})
    final = final.assign(series=group_codes(final, by))
    if final.duplicated(["series", "variant", "seed"]).any():  # Runs that repeat a seed have no one partner.
        return page, {}
    varying = [name for name in by if final.loc[:, name].nunique() > 1]
    orders = [condition_of(variant).get(ORDER_SEED) for variant in final["variant"]]
    final = final.assign(variant=final["variant"].map(without_order), **{ORDER_SEED: orders})

    findings, sections, tables, methods = [], [], {}, [*page.methods]
    if final.loc[:, ORDER_SEED].nunique() > 1:
        sentences, section, tables["crossed"] = initialisation_against_order(final, value, value, [*by, "variant"])
        findings.append(
            Finding("\n".join(sentences[:MOST_SENTENCES]), label="Initialisation or order?", section=section)
        )
        sections.append(section)
        methods.append(CROSSED_METHOD)
    if final.loc[:, "variant"].nunique() > 1:
        paired = tables["paired"] = paired_differences(final, value, [*by, "step"], drop_failed=drop_failed)
        sentences = [_sentence(row, value, varying, along) for row in paired.head(MOST_SENTENCES).to_dict("records")]
        text = (
            "Runs of one seed start from the same weights and see the same batches, so each seed gives one difference. "
            "p is adjusted for all of these by Holm's method. Where data orders were crossed, each seed is first "
            "averaged over them, and intervals speak of new initialisations on those orders."
        )
        sections.append(Section("Paired differences", [text, Table(paired, "All are in paired.csv.", digits=4)]))
        findings.append(Finding("\n".join(sentences), label="Paired by seed.", section=sections[-1]))
        methods.append(f"Conditions are paired by seed, in two-sided t-tests with Holm's adjustment; {covers(paired)}.")
    first, *rest = page.findings
    findings, sections = [first, *findings, *rest], [*page.sections, *sections]
    return dataclasses.replace(page, findings=findings, sections=sections, methods=methods), tables


def by_seed(table: pd.DataFrame, value: str, keys: list[str]) -> pd.DataFrame:
    """Each seed's mean over its tasks or data orders. It has failed if it did on any, and is left out if it lacks one.

    In `table` and in the result, RECORD marks what has failed.
    """
    table = table.loc[table[RECORD] | table[value].notna()]
    summary = {value: (value, "mean"), "size": (value, "size"), RECORD: (RECORD, "any")}
    cells = table.groupby([*keys, "variant", "seed"], sort=False, dropna=False).agg(**summary).reset_index()
    whole = cells.groupby(group_codes(cells, keys))["size"].transform("max")
    cells[value] = cells[value].mask(cells[RECORD])
    return cells.loc[cells[RECORD] | (cells["size"] == whole)].drop(columns="size")


def paired_differences(final: pd.DataFrame, value: str, keys: list[str], *, drop_failed: bool) -> pd.DataFrame:
    """Each variant less the first, or less `none`."""
    variants = list(dict.fromkeys(final["variant"]))
    baseline = "none" if "none" in variants else variants[0]
    roles: dict[str, Any] = {"value": value, "condition": "variant", "run": "seed", "by": keys}
    found = stats.compare(by_seed(final, value, keys), **roles, baseline=baseline, paired=True, drop_failed=drop_failed)
    columns = [*keys, "condition", "baseline", *OVER_RUNS, "p", "p_adjusted"]
    return last(stats.adjust_p_values(found, method="holm").loc[:, columns], ["n_failed"])


def _sentence(row: Any, value: str, varying: list[str], along: str | None) -> str:
    where = [series_name({name: row[name] for name in varying}), f"{along} {row['step']:,.10g}" if along else ""]
    digits = digits_for(row)
    text = f"{value} under {row['condition']}, less that under {row['baseline']}"
    text += f" ({', '.join(filter(None, where))})" if any(where) else ""
    if pd.isna(row["p_adjusted"]):
        return f"{text}: {interval_of(row, digits)}, with no test ({row['note']})."
    text += f": {interval_of(row, digits)} over {count(int(row['n_runs']), 'seed')}, "
    text += p_value(row["p_adjusted"], "adjusted p") + next_seed_clause(row, digits)
    return f"{text}{'; that survives a change of seed' if survives(row) else ''}{failure_clause(row)}."
