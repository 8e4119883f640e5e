"""The page of `geomjax compress`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from geomjax.compression.errors import SITES, isotropic_shares

from ...estimates.frames import where
from ...reports.correlation import is_positive
from ...reports.kit import (
    Answer,
    Block,
    Details,
    Note,
    Page,
    Section,
    Table,
    allowing_for_pick,
    any_above,
    count,
    covers,
    interval,
    interval_of,
    join,
    number,
    p_value,
    too_few,
)
from . import figures
from .correlations import CORRELATIONS, DIFFERENCES, FEWEST_MODELS, OVER_MODELS
from .options import CompressOptions
from .tables import DENSE, Tables

_SITE = "block"  # Of the answers. The tables have every site.
_SMALL = 0.1  # A smaller difference between two correlations is of no interest.
_MEASURES = (
    "total",
    "perpendicular",
    "parallel",
    "isotropic_parallel",
    "alpha",
    "perpendicular_share",
    "parallel_share",
)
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
    error_units: int  # How many windows, passages or documents the errors' intervals are over.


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
        answers=[
            _cost(models, quality),
            _leaning(errors.assign(n_units=summary.error_units), summary.width, direction),
            *_which_tracks(tables.correlations, tracking),
        ],
        picture=figures.cost(models),
        cautions=summary.warnings,
        sections=[quality, direction, tracking, Section("Layer by layer", [layers]), _method(summary)],
        methods=_methods(summary),
    )


def _cost(models: pd.DataFrame, section: Section) -> Answer:
    ordered = models.sort_values("perplexity_ratio", na_position="last").to_dict("records")
    ends = " to ".join(dict.fromkeys(number(row["perplexity_ratio"]) for row in (ordered[0], ordered[-1])))
    meaning = f"{'the least, ' * (len(ordered) > 1)}under {ordered[0]['method']}"
    return Answer("What does compression cost?", f"Perplexity × {ends}", _ratio(ordered[0]), meaning, section=section)


def _leaning(errors: pd.DataFrame, width: int, section: Section) -> Answer:
    question, control = (
        "Is the error more parallel to the update than a random one?",
        isotropic_shares(width)["parallel"],
    )
    shares = where(errors, site=_SITE, measure="parallel_share").dropna(subset="estimate")
    if shares.empty:
        return Answer(question, "No block has any error", section=section)
    rows = shares.sort_values("estimate").to_dict("records")
    said = any_above(rows, [control] * len(rows), "windows")
    meaning = f"the parallel share under {rows[-1]['method']}{', the largest' * (len(rows) > 1)}"
    meaning += f", against {number(control, 3)}{'; allowing for the pick' * (len(rows) > 1)}"
    return Answer(
        question, said, interval_of(allowing_for_pick(rows[-1], len(rows), (0, 1)), 3), meaning, section=section
    )


def _which_tracks(correlations: pd.DataFrame, section: Section) -> Iterator[Answer]:
    question = "Does the perpendicular error track the rise in loss"
    if correlations.empty:
        meaning = f"a correlation needs {FEWEST_MODELS} compressed models, and an interval over models 8"
        yield Answer(f"{question}?", too_few("models"), meaning=meaning, section=section)
        return
    chosen = where(correlations, quality="loss", site=_SITE, positions="all", coefficient="spearman", over=OVER_MODELS)
    rows = {row["statistic"]: row for row in chosen.to_dict("records")}
    own = rows["perpendicular"]
    meaning = f"Spearman's correlation over {own['n_runs']} models"
    yield Answer(f"{question}?", is_positive(own, _SMALL, "models"), _estimate(own), meaning, section=section)
    for statistic, (_, other) in DIFFERENCES.items():
        row, meaning = rows[statistic], "the difference between their correlations"
        said = is_positive(row, _SMALL, "models")
        yield Answer(f"Does it do so better than the {other} error?", said, _estimate(row), meaning, section=section)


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
    blocks: list[Block] = [Table(shown, "Perplexity a token, with paired 95% intervals.")]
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
        for measure in _MEASURES:
            rows = where(of_site, measure=measure).to_dict("records")
            columns[measure.replace("_", " ")] = [interval_of(row, 3) for row in rows]
        return Table(pd.DataFrame(columns), f"Errors at the {site} site: means over tokens and layers.")

    control = {part: number(share, 3) for part, share in isotropic_shares(width).items()}
    caption = "The parallel part's share of the error, with 95% intervals."
    return Section(
        "The direction of the error",
        [
            f"In {width} dimensions a random error has a perpendicular share of {control['perpendicular']} and a "
            f"parallel share of {control['parallel']}, so a large perpendicular part "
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
