"""The one page, and the tables, of an analysis over a set of runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ...stats.failures import RECORD
from ..estimates.differences import ADJUSTMENT
from ..estimates.frames import group_numbers, groups_of, where
from ..estimates.numbering import Numbering
from ..estimates.over_runs import OVER_RUNS, AtStep
from ..estimates.ranks import SUM
from . import run_map
from .aligning import INTERPOLATED, common_last_step, last_steps
from .differences import report_differences
from .kit import (
    Block,
    Details,
    Finding,
    Page,
    Section,
    count,
    covers,
    join,
)
from .ranks import extreme_ranks, pooling_method, strongest_findings
from .spread import BOUNDED_METHOD, READING, Spread, series_name
from .whole_curves import curve_map, difference_section

_LABELS = ("task", "run", "seed", "step", "variant")
# An edit's label says all of these.
_SPELT_OUT = ("site", "parallel", "perpendicular", "layers", "heads_per_group", "control")


def report_over_runs(
    command: str,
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
    leading = where(labels, **{key: value for key, value in headline.items() if key in labels})
    leading = leading if len(leading) else labels
    leading = extreme_ranks(leading) if parts and numbering.is_by_rank else leading

    everything = _spread(by_run, variance, nulls.drop_duplicates(), labels, has_curves=len(steps) > 1)
    names = {row.pop("series"): _name(row, headline) for row in leading.to_dict("records")}
    quantity = join(dict.fromkeys(filter(None, map(_quantity, leading.to_dict("records")))), most=3)
    main = dataclasses.replace(everything.only(leading["series"]), names=names, quantity=quantity or command)
    outliers, plans = main.outliers(), main.seeds_needed(None)

    sections = list(main.sections())
    findings = [Finding(text, label="Caution.") for text in _gaps(main)]
    findings += strongest_findings(main, leading, parts) if parts else []
    findings.append(Finding("\n".join(main.sentences()), label=f"{quantity or command}.", section=sections[-1]))
    if len(paired):
        finding, section = _differences(paired.merge(leading), main)
        findings.append(finding)
        sections.append(section)
    apart, section = main.outlier_section(outliers)
    sections += [main.planning_section(plans), section]
    findings.append(apart)
    if len(mapped := curve_map(main)):
        finding, section = difference_section(main, mapped)
        findings.append(finding)
        sections.append(section)
    sections.append(_other_tables(everything, labels))
    findings += [*main.failure_findings(diverged), *main.matching_findings()]
    left_out = [
        f"{run} diverged at step {step:,}, and is counted as failed from there on." for run, step in diverged.items()
    ]
    if left_out := [*left_out, *(f"{model}: {why}" for model, why in failures.items())]:
        findings.append(Finding("\n".join(left_out), label="No result."))
    pooling = [pooling_method(numbering, parts)] if parts else []
    findings += [Finding(text, label="Which is which.") for text in pooling]
    findings.append(Finding(READING, label="Reading these."))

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
    models = len(by_run.loc[:, ["run", "step"]].drop_duplicates())
    sizes = f"{count(len(order), 'run')}, {count(models, 'model')} in all."
    methods = [*main.methods(), BOUNDED_METHOD, *pooling, *left_out]
    if len(mapped):
        methods.append(run_map.METHOD)
    if len(paired):
        methods.append(f"Conditions are paired by seed, with {ADJUSTMENT} of p at each step; {covers(paired)}.")
    page = Page(f"{command} over seeds", subtitle=sizes, findings=findings, sections=sections, methods=methods)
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
    by_run: pd.DataFrame, variance: pd.DataFrame, nulls: pd.DataFrame, labels: pd.DataFrame, *, has_curves: bool
) -> Spread:
    def placed(table: pd.DataFrame) -> pd.DataFrame:
        table = table.merge(labels, "left")
        return table.assign(task=groups_of(table), step=table["step"].astype(int) if has_curves else 0)

    values = placed(by_run).loc[:, ["series", "task", "run", "step", "value", RECORD]]
    values = values.loc[values[RECORD] | values["value"].notna()].assign(**{INTERPOLATED: False})
    intervals = placed(variance.merge(nulls, "left")).loc[:, ["series", "task", "step", *OVER_RUNS, "null"]]
    names = {row.pop("series"): _name(row, {"table": None}) for row in labels.to_dict("records")}
    last = last_steps(values)
    common = common_last_step(values)
    # Nothing is interpolated here, so a cell that lacks the common step is given at its own.
    last.loc[last.index.isin(values.loc[values["step"] == common].set_index(["series", "task"]).index)] = common
    return Spread(values, intervals.astype({"null": float}), last, names, "value", "step" if has_curves else None)


def _name(labels: Mapping[Any, Any], known: Mapping[str, Any]) -> str:
    """Without what the heading says already."""
    hidden = {*known, *(_SPELT_OUT if isinstance(labels.get("edit"), str) else ())}
    if labels["metric"] in ("estimate", "value"):
        hidden.add("metric")
    return series_name({key: cell for key, cell in labels.items() if key not in hidden})


def _quantity(labels: Mapping[Any, Any]) -> str:
    return labels.get("table", "") if labels["metric"] in ("estimate", "value", SUM) else labels["metric"]


def _last(paired: pd.DataFrame) -> pd.DataFrame:
    """Each difference at the last step that at least half of its pairs reach."""
    keys = ["condition", "baseline", "series"]
    reached = paired["n_runs"] + paired["n_failed"]
    common = paired.loc[2 * reached >= paired.groupby(keys)["n_runs"].transform("max")]
    return common.loc[common["step"].isna() | (common["step"] == common.groupby(keys)["step"].transform("max"))]


def _differences(paired: pd.DataFrame, main: Spread) -> tuple[Finding, Section]:
    def about(row: Any) -> str:
        name = main.names[row["series"]]
        return f"{name} at step {row['step']:,}".lstrip() if main.along else name

    text = (
        "Runs of two conditions that share a seed are a pair, and each pair gives one difference. The intervals hold "
        "one at a time."
    )
    return report_differences(_last(paired), about, text)


def _other_tables(everything: Spread, labels: pd.DataFrame) -> Section:
    blocks: list[Block] = [
        "by_run.csv has each model's numbers, and variance.csv their intervals. Each model's own tables are in runs/. "
        "For its own page, give the same command its --run and --step, with that folder as --out."
    ]
    for name, own in labels.groupby("table", sort=False) if "table" in labels else ():
        blocks.append(Details(f"{name}.csv", [everything.only(own["series"]).listing()]))
    return Section("Every result", blocks)
