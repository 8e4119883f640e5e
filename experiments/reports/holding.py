"""Which findings of a set of runs hold in the next seed. A finding is an effect's sign, or which result is highest."""

from typing import Any

import numpy as np
import pandas as pd

from ... import stats
from ..estimates.frames import ENDS, group_numbers
from .aligning import CELL
from .kit import (
    NO,
    RUNS_FAILED,
    TOO_FEW,
    YES,
    Answer,
    Note,
    Section,
    Table,
    count,
    interval,
    interval_of,
    join,
    span,
)
from .shapes import QUANTITIES, names_of, quantities_of, series_name, varying
from .spread import LEVEL, ROUNDING, Spread, digits_for

HOLDING_METHOD = (
    "A finding holds in the next seed if its next-seed interval excludes zero, or for a ratio one, and its t-test over "
    "seeds passes at a false discovery rate of 5% among all findings. Otherwise it is said not to hold only if a run "
    "at hand contradicts it."
)
_RIVALS = ("term", "relation", "layer")  # The first of these keys that varies is the one whose highest is sought.
_NUMBERS = [*ENDS, "next_low", "next_high"]
_COLUMNS = ["finding", "where", "holds", "quantity", *_NUMBERS, "n_agreeing", "n_runs", "p_adjusted", "n_failed"]


def findings_of(spread: Spread) -> pd.DataFrame:
    """A row for each finding, the largest first, with its verdict in `holds`, its `question` and its CELL."""
    means = spread.final_intervals.dropna(subset="estimate")
    is_effect = means.reindex(columns=["null"])["null"].notna()
    parts = [
        rows for rows in (_leaders(spread, means.loc[~is_effect]), _signs(spread, means.loc[is_effect])) if len(rows)
    ]
    if not parts:
        return pd.DataFrame(columns=[*CELL, "question", *_COLUMNS])
    rows = stats.adjust_p_values(pd.concat(parts, ignore_index=True))
    holds = rows["is_clear"] & (rows["p_adjusted"] < LEVEL)
    cases = [holds, rows["n_agreeing"] < rows["n_runs"], rows["is_barred"]]
    rows = rows.assign(holds=np.select(cases, [YES, NO, RUNS_FAILED], TOO_FEW))
    return rows.loc[:, [*CELL, "question", *_COLUMNS]]


def holding_sections(findings: pd.DataFrame) -> tuple[list[Answer], list[Section]]:
    """What holds, and then what does not: as a count, as the leading findings of each kind, and in full."""
    if findings.empty:
        return [], []
    holds = findings["holds"] == YES
    held, rest = findings.loc[holds], findings.loc[~holds].sort_values("holds", key=lambda x: x != NO, kind="stable")
    caption = "Which result is highest is a finding about these data, and is measured by its lead over the closest."
    sections = [
        Section(title, [_listing(rows, caption if rows["quantity"].str.startswith("lead").any() else ""), *more])
        if len(rows)
        else Section(title, [Note(otherwise), *more])
        for title, rows, otherwise, more in (
            ("What holds in the next seed", held, "No finding is shown to hold.", [HOLDING_METHOD]),
            ("What does not", rest, "Every finding holds.", []),
        )
    ]
    answers = [_answer(row, sections[0]) for row in held.drop_duplicates("finding").head(2).to_dict("records")]
    answers += [
        _answer(row, sections[1])
        for row in rest.drop_duplicates("finding").head(3 - max(1, len(answers))).to_dict("records")
    ]
    if len(findings) > len(answers):
        kinds = {NO: "contradicted by a run", TOO_FEW: "with too few runs to tell", RUNS_FAILED: "with failed runs"}
        others = join(f"{n:,} {said}" for kind, said in kinds.items() if (n := sum(rest["holds"] == kind)))
        others = f"the rest: {others}" if others else "each is the sign of an effect, or which result is highest"
        verdict = f"{len(held):,} of {len(findings):,}"
        answers.insert(0, Answer("How many findings hold in the next seed?", verdict, "", others, section=sections[0]))
    return answers, sections


def _signs(spread: Spread, means: pd.DataFrame) -> pd.DataFrame:
    if means.empty:
        return means
    values = spread.final.merge(means.loc[:, [*CELL, "null", "estimate"]])
    with np.errstate(divide="ignore", invalid="ignore"):  # A ratio's null is 1, and it is averaged as a logarithm.
        effect = values["value"].where(values["null"] == 0, np.log(values["value"]))
    values = values.assign(value=effect * np.sign(values["estimate"] - values["null"]))
    tests = _tests(values).rename(columns={"estimate": "size"})
    rows = means.drop(columns="n_runs").merge(tests.loc[:, [*CELL, "size", "p", "n_agreeing", "n_runs", "is_fixed"]])
    rows = rows.loc[~rows["is_fixed"]].sort_values("size", ascending=False, kind="stable")
    labels = spread.labels_of(rows)
    quantities = quantities_of(labels, spread.quantity)
    places = names_of(labels.loc[:, _telling(spread, means)])
    sides = [
        f"{'above' if a > null else 'below'} {null:g}" for a, null in zip(rows["estimate"], rows["null"], strict=True)
    ]
    return rows.assign(
        finding=[f"{quantity} is {side}" for quantity, side in zip(quantities, sides, strict=True)],
        question=[f"the {quantity} be {side}" for quantity, side in zip(quantities, sides, strict=True)],
        where=places,
        quantity=quantities,
        is_clear=(rows["next_low"] > rows["null"]) | (rows["next_high"] < rows["null"]),
        is_barred=_is_barred(rows),
    ).pipe(_barring)


def _leaders(spread: Spread, means: pd.DataFrame) -> pd.DataFrame:
    """The highest result of each family leads every other in the next seed, or the finding does not hold."""
    labels = spread.labels_of(means)
    key = next((key for key in _RIVALS if key in labels and labels.loc[:, key].nunique() > 1), None)
    if key is None:
        return means.iloc[:0]
    means = means.assign(
        family=group_numbers(labels, [name for name in labels if name != key]),
        name=[series_name({key: cell}) for cell in labels[key]],
        where=names_of(labels.loc[:, [name for name in _telling(spread, means) if name != key]]),
        quantity=quantities_of(labels, spread.quantity),
        depth=labels["layer"].to_numpy() if "layer" in labels and key != "layer" else 0,
        is_barred=_is_barred(means),
    ).loc[labels[key].notna().to_numpy()]
    tops = means.loc[means.groupby("family")["estimate"].idxmax()]
    if key == "term" and "layer" in labels:  # That the input leads before any layer has written is no finding.
        tops = tops.loc[(tops["depth"] != 0) | ~tops["name"].isin(["input", "target"])]
    values = spread.final.merge(means.loc[:, [*CELL, "family", "name"]])
    own = values.merge(tops.loc[:, CELL]).loc[:, ["family", "run", "series", "value"]]
    leads = values.merge(own, on=["family", "run"], suffixes=("", "_top")).query("series != series_top")
    if leads.empty:
        return means.iloc[:0]
    leads = leads.assign(value=leads["value_top"] - leads["value"])
    tests = _tests(leads).merge(means.loc[:, [*CELL, "family", "name"]]).rename(columns={"name": "rival"})
    tests["weakness"] = tests["next_low"].fillna(tests["estimate"])
    families = tests.groupby("family")
    closest = tests.loc[families["weakness"].idxmin(), ["family", "rival", "n_runs", *_NUMBERS]].set_index("family")
    closest["p"], closest["is_fixed"] = families["p"].max(), families["is_fixed"].all()
    least_leads: Any = leads.groupby(["family", "run"])["value"].min()
    closest["n_agreeing"] = (least_leads > 0).groupby("family").sum()
    rows = tops.drop(columns=["n_runs", *_NUMBERS]).join(closest, on="family", how="inner")
    rows = rows.loc[~rows["is_fixed"]].sort_values(["depth", "estimate"], ascending=False, kind="stable")
    return rows.assign(
        finding=rows["name"] + " has the highest " + rows["quantity"],
        question=rows["name"] + " have the highest " + rows["quantity"],
        quantity="lead over " + rows["rival"],
        is_clear=rows["next_low"] > 0,
    ).pipe(_barring)


def _tests(values: pd.DataFrame) -> pd.DataFrame:
    """Of each cell's values against zero. A cell `is_fixed` if its runs agree to rounding, as at layer 0."""
    tests = stats.mean_interval(values.loc[:, [*CELL, "run", "value"]], value="value", run="run", by=CELL)
    cells: Any = values.assign(agrees=values["value"] > 0).groupby(CELL)
    is_fixed = cells["value"].std() <= ROUNDING * cells["value"].mean().abs()
    # Any one fork can contradict a finding, though a test counts only their parents.
    counts = cells["agrees"].agg(n_agreeing="sum", n_runs="size").assign(is_fixed=is_fixed)
    return tests.drop(columns="n_runs").join(counts, on=CELL)


def _telling(spread: Spread, means: pd.DataFrame) -> list[str]:
    return [key for key in varying(spread.labels_of(means)) if key not in QUANTITIES]


def _is_barred(means: pd.DataFrame) -> Any:
    """Whether runs failed, and the user did not say to drop them."""
    return (means["n_failed"] > 0) & means["next_low"].isna()


def _barring(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(**{name: rows[name].mask(rows["is_barred"]) for name in ("p", "next_low", "next_high")})


def _answer(row: Any, section: Section) -> Answer:
    opening = f"For {row['where']}: will" if row["where"] else "Will"
    question = f"{opening} {row['question']} in the next seed?"
    size = interval(row["estimate"], row["next_low"], row["next_high"], digits_for(row))
    what = f"its {row['quantity']}" if row["quantity"].startswith("lead") else "the mean"
    what += "" if pd.isna(row["next_low"]) else ", with the next seed's interval"
    agreeing = f"true in {row['n_agreeing']:.0f} of {count(int(row['n_runs']), 'run')}"
    said = f"{NO}, not in every run" if row["holds"] == NO else row["holds"]
    return Answer(question, said, size, f"{what}; {agreeing}", section=section)


def _listing(findings: pd.DataFrame, caption: str) -> Table:
    rows = pd.DataFrame(
        {
            "finding": row["finding"],
            "where": row["where"],
            "holds?": row["holds"],
            "true in": f"{row['n_agreeing']:.0f} of {count(int(row['n_runs']), 'run')}",
            "measured by": row["quantity"],
            "mean [95%]": interval_of(row, digits_for(row)),
            "next seed": span(row["next_low"], row["next_high"], digits_for(row)),
        }
        for row in findings.to_dict("records")
    )
    rows = rows.drop(columns=[] if any(rows["where"]) else "where")
    return Table(rows, f"The findings, with the largest first. {caption} They are also in findings.csv.")
