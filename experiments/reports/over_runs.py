"""The one page, and the tables, of an analysis over a set of runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...stats.failures import RECORD
from ..estimates.differences import ADJUSTMENT
from ..estimates.frames import group_numbers, groups_of, where
from ..estimates.numbering import Numbering
from ..estimates.over_runs import OVER_RUNS, AtStep
from ..estimates.ranks import SUM
from . import run_map
from .aligning import CELL, INTERPOLATED, common_last_step, last_steps
from .differences import report_differences
from .holding import HOLDING_METHOD, findings_of, holding_sections
from .kit import YES, Answer, Block, Details, Page, Section, count, covers, join
from .outlying import outlier_section
from .ranks import extreme_ranks, pooling_method
from .shapes import QUANTITIES, names_of, quantities_of, varying
from .spread import BOUNDED_METHOD, Spread, at_most
from .whole_curves import curve_map, difference_section

_LABELS = ("task", "run", "seed", "step", "variant")
# An edit's label says all of these.
_SPELT_OUT = ("site", "parallel", "perpendicular", "layers", "heads_per_group", "control")
# What the plain estimates of the built-in tables are.
_QUANTITIES = {"shares": "share", "heads": "effect", "differences": "score less the whole embedding's"}
_SUMMED = "layer's summed"
MOST_ANSWERS = 6
_NEGLIGIBLE = 0.05  # Of the largest result of its kind. No seeds are planned for a smaller one.


def report_over_runs(
    command: str,
    subject: str,
    steps: Sequence[AtStep],
    headline: Mapping[str, Any],
    diverged: Mapping[str, int],
    failures: Mapping[str, str],
    numbering: Numbering,
) -> tuple[dict[str, pd.DataFrame], Page]:
    """`headline` picks the rows that lead the page. `failures` says why some models have no main result."""
    *by_step, parts_by_step = zip(*steps, strict=True)
    by_run, variance, paired, nulls = map(_joined, by_step)
    parts = max(parts_by_step, key=len)
    keys = [name for name in variance.columns if name not in (*_LABELS, *OVER_RUNS)]
    order = {run: place for place, run in enumerate(dict.fromkeys(by_run["run"]))}
    by_run = by_run.sort_values("run", key=lambda runs: runs.map(order), kind="stable", ignore_index=True)
    labels = by_run.loc[:, keys].drop_duplicates(ignore_index=True)
    labels["series"] = group_numbers(labels, keys)
    everything = _spread(by_run, variance, nulls.drop_duplicates(), labels, command, has_curves=len(steps) > 1)
    headed = where(labels, **{key: value for key, value in headline.items() if key in labels})
    headed = headed if len(headed) else labels
    leading = extreme_ranks(headed) if parts and numbering.is_by_rank else headed
    main = _part_of(everything, leading)
    outliers, plans = main.outliers(), _sizeable(main).seeds_needed(None)

    # A probe's findings are its differences from the whole, and not its scores.
    effects = where(labels, table="differences") if "table" in labels else labels.iloc[:0]
    findings = findings_of(_part_of(everything, effects) if len(effects) else main)
    findings = findings.sort_values("quantity", key=lambda x: x.str.startswith(_SUMMED), kind="stable")
    answers, sections = holding_sections(findings)
    drawn = _starred(_part_of(everything, headed), findings)
    sections += drawn.sections()
    answers += main.answers(sections[-1], most=1 if answers else 4)
    if len(paired) and len(compared := paired.merge(leading)):
        more, section = _differences(compared, main)
        answers += more
        sections.append(section)
    apart, section = outlier_section(main, outliers)
    answers.append(apart)
    sections += [main.planning_section(plans), section]
    if len(mapped := curve_map(main)):
        answer, section = difference_section(main, mapped)
        answers.append(answer)
        sections.append(section)
    pooling = [pooling_method(numbering, parts)] if parts else []
    sections.append(_other_tables(everything, labels))
    left_out = [
        f"{run} diverged at step {step:,}, and is counted as failed from there on." for run, step in diverged.items()
    ]
    left_out += [f"{model} gave no result: {why}" for model, why in failures.items()]
    cautions = [*_gaps(main), *main.cautions(diverged), *filter(None, [" ".join(left_out)]), *pooling]

    def labelled(result: pd.DataFrame) -> pd.DataFrame:
        if "variant" in by_run and by_run.loc[:, "task"].nunique() == 1:
            result = result.rename(columns={"task": "variant"})
        return (
            labels.merge(result).drop(columns="series").dropna(axis=1, how="all")
            if len(result)
            else result.drop(columns="series")
        )

    by_run = by_run.drop(columns=RECORD)
    tables = {"by_run": by_run, "variance": variance, "outliers": labelled(outliers), "seeds_needed": labelled(plans)}
    tables |= {"map": labelled(mapped)} if len(mapped) else {}
    tables |= {"findings": labelled(findings.drop(columns=["question", "where"]))} if len(findings) else {}
    models = len(by_run.loc[:, ["run", "step"]].drop_duplicates())
    sizes = count(len(order), "run") + f", {count(models, 'checkpoint')} in all" * (models > len(order)) + "."
    methods = [*main.methods(), BOUNDED_METHOD, *([HOLDING_METHOD] if len(findings) else []), *pooling, *left_out]
    if len(mapped):
        methods.append(run_map.METHOD)
    if len(paired):
        methods.append(f"Conditions are paired by seed, with {ADJUSTMENT} of p at each step; {covers(paired)}.")
    page = Page(
        f"{subject or command}, over seeds",
        subtitle=sizes,
        answers=at_most(answers, MOST_ANSWERS),
        picture=drawn.picture(),
        cautions=cautions,
        sections=sections,
        methods=methods,
    )
    return tables | ({"paired": paired} if len(paired) else {}), page


def _joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """An empty table would turn the others' numbers into objects."""
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def _gaps(main: Spread) -> list[str]:
    """Names the runs that lack a result which others have, as one that was added after an edit does."""
    has: Any = main.values.groupby(["task", "run"], sort=False)["series"].nunique()
    lacking = has[has < has.groupby("task").transform("max")].index.get_level_values("run")
    return [f"Some results rest on fewer runs, since they are missing for {join(lacking)}."] if len(lacking) else []


def _spread(
    by_run: pd.DataFrame,
    variance: pd.DataFrame,
    nulls: pd.DataFrame,
    labels: pd.DataFrame,
    command: str,
    *,
    has_curves: bool,
) -> Spread:
    def placed(table: pd.DataFrame) -> pd.DataFrame:
        table = table.merge(labels, "left")
        return table.assign(task=groups_of(table), step=table["step"].astype(int) if has_curves else 0)

    values = placed(by_run).loc[:, ["series", "task", "run", "step", "value", RECORD]]
    values = values.loc[values[RECORD] | values["value"].notna()].assign(**{INTERPOLATED: False})
    intervals = placed(variance.merge(nulls, "left")).loc[:, ["series", "task", "step", *OVER_RUNS, "null"]]
    last = last_steps(values)
    common = common_last_step(values)
    # Nothing is interpolated here, so a cell that lacks the common step is given at its own.
    last.loc[last.index.isin(values.loc[values["step"] == common].set_index(["series", "task"]).index)] = common
    keys = labels.set_index("series")
    for name in keys.filter(_SPELT_OUT) if "edit" in keys else ():
        keys[name] = keys[name].astype(object).mask(keys["edit"].notna())
    keys = keys.replace({"subset": {r"\+": " + "}}, regex=True)  # So that a long one can be broken into lines.
    keys["metric"] = [_quantity(row, command) for row in labels.to_dict("records")]
    keys = keys.drop(columns="table", errors="ignore")
    return Spread(values, intervals.astype({"null": float}), last, {}, command, "step" if has_curves else None, keys)


def _quantity(labels: Mapping[Any, Any], command: str) -> str:
    """What a result's metric is called. That is "value" where another of its keys names the quantity."""
    table, metric = str(labels.get("table", command)), labels["metric"]
    if metric not in ("estimate", "value", SUM):
        return "change in " * (table == "changes") + metric.replace("_", " ")
    is_named = any(pd.notna(labels.get(key)) for key in QUANTITIES if key != "metric") and table not in _QUANTITIES
    quantity = "value" if is_named else _QUANTITIES.get(table, table)
    return f"{_SUMMED} {quantity}" if metric == SUM else quantity


def _part_of(everything: Spread, labels: pd.DataFrame) -> Spread:
    """Some series, named by what tells them apart."""
    keys = everything.labels.loc[labels["series"]].dropna(axis=1, how="all")
    quantities = quantities_of(keys, everything.quantity)
    quantity = join(dict.fromkeys(one for one in quantities if not one.startswith(_SUMMED)), most=3)
    told = varying(keys.drop(columns=list(QUANTITIES), errors="ignore").assign(quantity=quantities))
    names = dict(zip(keys.index, names_of(told), strict=True))
    return dataclasses.replace(everything.only(keys.index), names=names, quantity=quantity, labels=keys)


def _sizeable(main: Spread) -> Spread:
    rows = main.final_intervals
    sizes = rows["estimate"].abs()
    largest: Any = sizes.groupby(np.array(quantities_of(main.labels_of(rows), main.quantity))).transform("max")
    is_ratio = rows["null"] == 1
    return main.only(rows.loc[is_ratio | ~(sizes < _NEGLIGIBLE * largest), "series"])


def _starred(spread: Spread, findings: pd.DataFrame) -> Spread:
    """With a star for each effect whose sign holds."""
    held = pd.MultiIndex.from_frame(findings.loc[findings["holds"] == YES, CELL])
    rows = spread.intervals
    is_starred = pd.MultiIndex.from_frame(rows.loc[:, CELL]).isin(held) & rows["null"].notna()
    return dataclasses.replace(spread, intervals=rows.assign(starred=is_starred))


def _last(paired: pd.DataFrame) -> pd.DataFrame:
    """Each difference at the last step that at least half of its pairs reach."""
    keys = ["condition", "baseline", "series"]
    reached = paired["n_runs"] + paired["n_failed"]
    common = paired.loc[2 * reached >= paired.groupby(keys)["n_runs"].transform("max")]
    return common.loc[common["step"].isna() | (common["step"] == common.groupby(keys)["step"].transform("max"))]


def _differences(paired: pd.DataFrame, main: Spread) -> tuple[list[Answer], Section]:
    def about(row: Any) -> str:
        name = main.names[row["series"]] or main.quantity
        return f"{name} at step {row['step']:,}" if main.along else name

    text = (
        "Runs of two conditions that share a seed are a pair, and each pair gives one difference. The intervals hold "
        "one at a time."
    )
    last = _last(paired)
    seed_sd = main.final_intervals.loc[:, [*CELL, "seed_sd"]].rename(columns={"task": "baseline"})
    return report_differences(last, about, text, last.loc[:, ["series", "baseline"]].merge(seed_sd, "left")["seed_sd"])


def _other_tables(everything: Spread, labels: pd.DataFrame) -> Section:
    blocks: list[Block] = [
        "by_run.csv has each model's numbers, and variance.csv their intervals. Each model's own tables are in runs/. "
        "For its own page, give the same command its --run and --step, with that folder as --out."
    ]
    tables = list(labels.groupby("table", sort=False)) if "table" in labels else []
    blocks += [Details(f"The table {name}", [_part_of(everything, own).listing()]) for name, own in tables]
    return Section("Every result", blocks)
