"""The page of `geomjax compress`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from geomjax.compression.errors import SITES, isotropic_shares

from ...estimates.frames import where
from ...reports.kit import (
    Block,
    Details,
    Finding,
    Note,
    Page,
    Section,
    Table,
    count,
    covers,
    interval,
    interval_of,
    join,
    number,
    p_value,
)
from . import figures
from .correlations import CORRELATIONS, DIFFERENCES, FEWEST_MODELS, OVER_MODELS
from .options import CompressOptions
from .tables import DENSE, Tables

_SITE = "block"  # Of the findings. The tables have every site.
_COEFFICIENTS = {"spearman": "Spearman", "pearson_of_logs": "Pearson, of logarithms"}
_QUALITIES = {
    "loss": "the rise in loss",
    "accuracy": "the fall in accuracy",
    "answer_loss": "the rise in the right answers' loss",
    "retrieval": "the fall in retrieval",
}


class Summary(NamedTuple):
    options: CompressOptions
    tables: Tables
    width: int
    data: Mapping[str, Any]
    warnings: Sequence[str]


def make_page(summary: Summary) -> Page:
    tables = summary.tables
    models = tables.compression.loc[tables.compression["method"] != DENSE]
    errors = tables.errors.loc[tables.errors["positions"] == "all"]
    quality, direction = _quality(summary), _direction(errors, summary.width)
    tracking = _tracking(models, where(errors, site=_SITE), tables.correlations)
    caption = "Each block's error on the dense model's input, over the size of the dense update, with 95% intervals."
    layers = figures.layers(caption, tables.layers)
    return Page(
        f"Compression error in {summary.options.short_name}",
        subtitle=f"{count(len(models), 'compressed model')}, on {count(summary.data['scored']['tokens'], 'token')}",
        findings=[
            Finding(_cost(models), label="What does compression cost?", section=quality),
            Finding(_shares(errors, summary.width), label="Which way does the error point?", section=direction),
            Finding(
                "\n".join([_verdict(tables.correlations), *summary.warnings]),
                label="Which part tracks quality?",
                section=tracking,
            ),
        ],
        sections=[quality, direction, tracking, Section("Layer by layer", [layers]), _method(summary)],
        methods=_methods(summary),
    )


def _cost(models: pd.DataFrame) -> str:
    ordered = models.sort_values("perplexity_ratio").to_dict("records")
    ends = ordered if len(ordered) < 3 else [ordered[0], ordered[-1]]
    ratios = [f"{_ratio(row)} under {row['method']}" for row in ends]
    if len(ordered) < 3:
        return f"Perplexity is multiplied by {join(ratios)}."
    return f"Perplexity is multiplied by between {join(ratios)}."


def _shares(errors: pd.DataFrame, width: int) -> str:
    spans = {}
    for part in ("perpendicular", "parallel"):
        shares = where(errors, site=_SITE, measure=f"{part}_share")["estimate"].dropna().tolist()
        if not shares:
            return "No block has any error."
        spans[part] = " to ".join(dict.fromkeys(number(share, 3) for share in (min(shares), max(shares))))
    control = {part: number(share, 3) for part, share in isotropic_shares(width).items()}
    return (
        f"At a block's output, the perpendicular part is {spans['perpendicular']} times the total error and the "
        f"parallel part {spans['parallel']} times. An error in a random direction would give "
        f"{control['perpendicular']} and {control['parallel']}."
    )


def _verdict(correlations: pd.DataFrame) -> str:
    if correlations.empty:
        return f"A correlation needs at least {FEWEST_MODELS} compressed models, and an interval over models 8."
    chosen = where(correlations, quality="loss", site=_SITE, positions="all", coefficient="spearman", over=OVER_MODELS)
    rows = {row["statistic"]: row for row in chosen.to_dict("records")}
    each = [f"{_estimate(rows[part])} for the {part} error" for part in ("perpendicular", "parallel", "total")]
    lines = [f"Over {rows['total']['n_runs']} models, Spearman's correlation with the rise in loss is {join(each)}."]
    for statistic, (_, other) in DIFFERENCES.items():
        row = rows[statistic]
        if row["low"] > 0 or row["high"] < 0:
            verdict = f"tracks it {'better' if row['low'] > 0 else 'worse'} than"
        else:
            verdict = "is not shown to track it better than"
        lines.append(f"The perpendicular error {verdict} the {other} error: the difference is {_estimate(row)}.")
    return "\n".join(lines)


def _quality(summary: Summary) -> Section:
    models, scores = summary.tables.compression, where(summary.tables.scores, metric="accuracy")
    rows = models.to_dict("records")
    shown = pd.DataFrame(
        {
            "model": models["method"],
            "perplexity": models["perplexity"],
            "per word": models["word_perplexity"],
            "over the dense model's": ["–" if row["method"] == DENSE else _ratio(row) for row in rows],
        }
    )
    blocks: list[Block] = [*map(Note, summary.warnings), Table(shown, "Perplexity a token, with paired 95% intervals.")]
    if not scores.empty:
        accuracy = pd.DataFrame({"model": models["method"]})
        for task, of_task in scores.groupby("task", sort=False):
            changes = 100 * of_task.loc[:, ["change", "change_low", "change_high"]].to_numpy()
            accuracy[f"{task} (%)"] = 100 * of_task["estimate"].to_numpy()
            accuracy[f"{task}: change"] = ["–", *(interval(change, low, high, 1) for change, low, high in changes[1:])]
        blocks.append(Table(accuracy, "Accuracy, and its change in points, with paired 95% intervals.", digits=1))
    return Section("Quality", blocks)


def _direction(errors: pd.DataFrame, width: int) -> Section:
    def table(site: str) -> Table:
        of_site = where(errors, site=site)
        columns = {"model": list(dict.fromkeys(of_site["method"]))}
        for measure in ("total", "perpendicular", "parallel", "isotropic_parallel", "alpha"):
            rows = where(of_site, measure=measure).to_dict("records")
            columns[measure.replace("_", " ")] = [interval_of(row, 3) for row in rows]
        return Table(pd.DataFrame(columns), f"Errors at the {site} site: means over tokens and layers.")

    caption = "The parallel part's share of the error, with 95% intervals."
    return Section(
        "The direction of the error",
        [
            f"In {width} dimensions a random error is almost wholly perpendicular, so a large perpendicular part "
            "says little. What tells errors apart is how far the parallel part exceeds that of the isotropic control, "
            "an error of the same size in a random direction. A negative alpha means that the update shrank.",
            figures.direction(caption, errors, isotropic_shares(width)["parallel"]),
            table(_SITE),
            Details("The other sites", [table(site) for site in SITES if site != _SITE]),
        ],
    )


def _tracking(models: pd.DataFrame, errors: pd.DataFrame, correlations: pd.DataFrame) -> Section:
    caption = "The rise in loss against each part of the error at a block's output, with 95% intervals over text."
    blocks: list[Block] = [figures.tracking(caption, models, errors)]
    if not correlations.empty:
        of_all = where(correlations, positions="all")
        others = [(quality, site) for quality in dict.fromkeys(of_all["quality"]) for site in reversed(SITES)]
        first, *rest = [_correlation_table(of_all, quality, site) for quality, site in others]
        blocks += [
            Note(
                "Any measure of size correlates with quality over models that range from mild to harsh. Both parts of "
                "the isotropic control are fixed shares of the total, and so correlate exactly as it does. Direction "
                "matters only where a part beats the total, or where “parallel given total” is not zero; and even "
                "then it may only mark the kind of method."
            ),
            first,
            "An interval over text holds for these very models. An interval over models treats them as a random draw "
            "of ways to compress, which settings of one method are not: take it as a rough guide. Under 8 models "
            "there is a permutation p-value instead. No interval is given where every resample agrees.",
            Details("Other sites and measures of quality", rest),
        ]
    return Section("Error against quality", blocks)


def _correlation_table(correlations: pd.DataFrame, quality: str, site: str) -> Table:
    chosen, statistics = where(correlations, quality=quality, site=site), [*CORRELATIONS, *DIFFERENCES]
    columns = {"error": statistics}
    for coefficient, label in _COEFFICIENTS.items():
        for over, rows in where(chosen, coefficient=coefficient).groupby("over", sort=False):
            if not rows.dropna(subset="estimate").empty:
                ordered = rows.set_index("statistic").loc[statistics].to_dict("records")
                columns[f"{label}, over {over}"] = [
                    _estimate(row, 2 if coefficient == "spearman" else 3) for row in ordered
                ]
    return Table(pd.DataFrame(columns), f"Correlations of the error at the {site} site with {_QUALITIES[quality]}.")


def _methods(summary: Summary) -> list[str]:
    sentences = [
        *(block for block in _method(summary).blocks if isinstance(block, str)),
        f"Bootstrapped {covers(summary.tables.scores)}, and changes are paired with the dense model.",
    ]
    if len(summary.tables.correlations):
        sentences.append(
            "Correlations across compressed models have one interval over text and, from eight models on, one over "
            "models; fewer models get a permutation test."
        )
    return sentences


def _method(summary: Summary) -> Section:
    options, data = summary.options, summary.data

    def size(windows: Mapping[str, int]) -> str:
        return f"{count(windows['windows'], 'window')} ({count(windows['tokens'], 'token')})"

    blocks: list[Block] = [
        f"Perplexity is over {size(data['scored'])} of {options.input}, and errors are split on "
        f"{size(data['errors'])} among them. Each compressed block reads the dense model's input to it, and its MLP "
        "reads its own attention's result. The error is its update less the dense update, and is split against the "
        "dense update."
    ]
    if calibration := data.get("calibration"):
        blocks.append(
            f"Wanda and AWQ were calibrated on {size(calibration)} of {calibration['file']}. Left out for overlapping "
            f"the evaluation text: {count(calibration['lines_left_out'], 'line')} and "
            f"{count(calibration['windows_left_out'], 'window')}. No interval covers another draw of calibration text."
        )
    if data["tasks"]:
        asked = join(f"{questions} of {task}" for task, questions in data["tasks"].items())
        blocks.append(f"Questions: {asked}. Correlations pool the tasks of one kind.")
    return Section("What was measured", blocks)


def _ratio(row: Mapping[Any, Any]) -> str:
    return interval(row["perplexity_ratio"], row["perplexity_ratio_low"], row["perplexity_ratio_high"])


def _estimate(row: Mapping[Any, Any], digits: int = 2) -> str:
    text = interval_of(row, digits)
    return f"{text} ({p_value(row['p'])})" if math.isnan(row["low"]) and not math.isnan(row["p"]) else text
