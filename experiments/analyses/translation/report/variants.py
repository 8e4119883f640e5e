"""Does a variant of training change the score by more than the seed does? Variants are paired by seed."""

import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd

from ..... import stats
from .....stats.bounds import Bounds
from ....conditions import without_order
from ....estimates.frames import stacked
from ....reports.conditions import by_seed
from ....reports.kit import (
    GREY,
    Block,
    Figure,
    Finding,
    Note,
    Section,
    Table,
    band,
    color_map,
    count,
    interval_of,
    legend,
    next_seed_clause,
    number,
    p_cell,
    p_value,
    panel_grid,
    span,
    survives,
)
from ....reports.spread import failure_clause
from ....store.kinds import VARIANTS
from . import missing
from .answer import Answer
from .figures import Canvas, steps_axis
from .study import Study, has, score_name
from .verdicts import LEVEL, Row

_TITLE = "Paired differences"
_LABEL = "Does a variant change the result by more than the seed does?"
_DIGITS = 4
_MOST_COMPARED = 4  # With more variants, each is compared with the first alone.


def compare_variants(study: Study) -> Answer:
    if study.score is None:
        return Answer.left_out(_TITLE, missing.scores(study), _LABEL)
    table = study.quality.dropna(subset=study.score)
    last = table["step"].max()
    table = study.with_failed(table).assign(value=lambda rows: rows[study.score])
    is_averaged = len(set(table["task"])) > len(set(table["variant"].map(without_order)))
    table = by_seed(table.assign(variant=table["variant"].map(without_order)), "value", ["step"])
    last = table.loc[(table["step"] <= last), "step"].max()
    final = table.loc[table["step"] == last]
    variants = sorted(dict.fromkeys(final["variant"]), key=_place)
    if len(variants) < 2:
        reason = f"only one variant has reached step {last:,.0f} in quality.csv. The same command resumes the others"
        return Answer.left_out(_TITLE, reason, _LABEL)

    score, baseline = score_name(study.score), variants[0]
    differences = _every_pair(final, variants, drop_failed=study.drop_failed)
    bounds = Bounds.of_score(study.score, final["value"].to_numpy(float))
    means = stats.mean_interval(
        final, value="value", run="seed", by="variant", bounds=bounds, drop_failed=study.drop_failed
    ).drop(columns=["p", "p_adjusted"])
    by_step = _compare(table, baseline, by="step", drop_failed=study.drop_failed).drop(columns=["p", "p_adjusted"])
    tables = {"variant_differences": differences, "variant_differences_by_step": by_step, "variant_means": means}
    for result in tables.values():
        result.insert(0, "quality", study.score)

    against_baseline = differences.loc[differences["baseline"] == baseline]
    sentences = [_verdict(row, score) for row in against_baseline.to_dict("records")]
    sentences += filter(None, [_noise(final, against_baseline, score)])
    colors = color_map(table["variant"])
    caption = (
        f"First panel: the difference in {score} at step {last:,.0f}. Dots are single seeds, thick lines 95% "
        "intervals, and thin lines those that hold for all comparisons at once. Second panel: the difference from "
        f"{baseline} over training, with 95% intervals that hold one at a time."
    )
    draw = functools.partial(_draw, final=final, differences=differences, by_step=by_step, colors=colors, score=score)
    single = [
        _seed_differences(final, variant, other).reset_index(name="estimate").assign(condition=variant, baseline=other)
        for variant, other in zip(differences["condition"], differences["baseline"], strict=True)
    ]
    drawn = {"last step": differences, "one seed": pd.concat(single), "over training": by_step}
    family = (
        f" The {len(differences)} comparisons at the last step are one family: p is adjusted by Holm's method, and the "
        "joint intervals are Bonferroni's."
    )
    blocks: list[Block] = [
        *map(Finding, sentences),
        "Runs of one seed start from the same weights and see the same batches, so each seed gives one difference "
        "between two variants. Intervals are Student's t over those, and speak of new seeds on this training and "
        f"test text, at this size.{family if len(differences) > 1 else ''}",
        Figure("variant-differences", caption, draw, height=3.4, data=stacked(drawn, "mark")),
        Table(_listing(differences), f"The {score} at step {last:,.0f}, of one variant less another's."),
    ]
    if is_averaged:
        blocks.append(Note("Each seed's score is first averaged over the tasks and any crossed data orders."))
    notes = dict.fromkeys(note for note in differences["note"] if note)
    blocks += [Note(f"In some comparisons: {'; '.join(notes)}.")] if notes else []
    return Answer(Section(_TITLE, blocks), sentences, _LABEL, tables)


def _place(variant: str) -> int:
    """Kinds of suppression have their own order. Conditions keep the user's."""
    kind = variant.partition("+")[0]
    return VARIANTS.index(kind) if kind in VARIANTS else 0


def _compare(table: pd.DataFrame, baseline: str, **options: Any) -> pd.DataFrame:
    roles: dict[str, Any] = {"value": "value", "condition": "variant", "run": "seed"}
    return stats.compare(table, baseline=baseline, paired=True, **roles, **options)


def _every_pair(final: pd.DataFrame, variants: list[str], *, drop_failed: bool) -> pd.DataFrame:
    pairs, rows = list(itertools.combinations(variants, 2)), []
    if len(variants) > _MOST_COMPARED:
        pairs = pairs[: len(variants) - 1]
    for baseline, variant in pairs:
        two = final.loc[final["variant"].isin([baseline, variant])]
        joint = _compare(two, baseline, confidence=1 - LEVEL / len(pairs))
        spread = _seed_differences(final, variant, baseline).std()
        usual = _compare(two, baseline, drop_failed=drop_failed)
        rows.append(usual.assign(joint_low=joint["low"], joint_high=joint["high"], sd=spread))
    return stats.adjust_p_values(pd.concat(rows, ignore_index=True), method="holm").assign(step=final["step"].iloc[0])


def _seed_differences(final: pd.DataFrame, variant: str, baseline: str) -> pd.Series:
    wide = final.pivot(index="seed", columns="variant", values="value")
    return (wide.loc[:, variant] - wide.loc[:, baseline]).dropna()


def _verdict(row: Row, score: str) -> str:
    variant, baseline = row["condition"], row["baseline"]
    if pd.isna(row["estimate"]):
        failed = f": {count(row['n_failed'], 'run')} failed" if row["n_failed"] else ""
        return f"No seed has finished under both {variant} and {baseline}{failed}."
    size = f"{interval_of(row, _DIGITS)} over {count(row['n_runs'], 'seed')}"
    if pd.isna(row["p_adjusted"]) and row["n_failed"]:
        untested = f"The variant {variant} is not tested against {baseline}"
        return f"{untested}. In {score} it differs by {size}{failure_clause(row)}."
    if pd.isna(row["p_adjusted"]):
        return f"There are too few runs to tell whether {variant} differs from {baseline} in {score}: {size}."
    size += f", {p_value(row['p_adjusted'], 'adjusted p')}{next_seed_clause(row, _DIGITS)}"
    if row["p_adjusted"] >= LEVEL:
        return f"The variant {variant} is not shown to differ from {baseline} in {score}: {size}{failure_clause(row)}."
    side = "lower" if row["estimate"] < 0 else "higher"
    lasts = "so that survives a change of seed" if survives(row) else "so one seed may show the opposite"
    return f"The variant {variant} has {side} {score} than {baseline}: {size}, {lasts}{failure_clause(row)}."


def _noise(final: pd.DataFrame, against_baseline: pd.DataFrame, score: str) -> str:
    if not has(against_baseline, "sd"):
        return ""
    baseline = against_baseline["baseline"].iloc[0]
    own = final.loc[final["variant"] == baseline, "value"]
    least, most = (number(value, _DIGITS) for value in against_baseline["sd"].agg(["min", "max"]))
    return (
        f"Under {baseline}, {score} is {number(own.mean(), _DIGITS)}, with a standard deviation of "
        f"{number(own.std(), _DIGITS)} between seeds. That of one seed's paired difference is "
        f"{least if least == most else f'{least} to {most}'}."
    )


def _name(row: Row) -> str:
    return f"{row['condition']} − {row['baseline']}"


def _listing(differences: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Row) -> dict[str, object]:
        return {
            "comparison": _name(row),
            "seeds": row["n_runs"],
            "estimate [95%]": interval_of(row, _DIGITS),
            "joint interval": span(row["joint_low"], row["joint_high"], _DIGITS),
            "next seed": span(row["next_low"], row["next_high"], _DIGITS),
            "adjusted p": p_cell(row["p_adjusted"]),
        }

    return pd.DataFrame(map(cells, differences.to_dict("records")))


def _draw(
    canvas: Canvas,
    final: pd.DataFrame,
    differences: pd.DataFrame,
    by_step: pd.DataFrame,
    colors: dict[str, str],
    score: str,
) -> None:
    left, right = panel_grid(canvas, 2, in_column=(1, max(1.5, 0.4 + 0.25 * len(differences))))
    rows = differences.to_dict("records")
    for place, row in enumerate(rows):
        color, seeds = colors[row["condition"]], _seed_differences(final, row["condition"], row["baseline"])
        left.plot(seeds, np.full(len(seeds), place + 0.25), ".", color=GREY)
        left.plot([row["joint_low"], row["joint_high"]], [place] * 2, color=color, linewidth=0.8)
        left.plot([row["low"], row["high"]], [place] * 2, color=color, linewidth=2.6, solid_capstyle="butt")
        left.plot(row["estimate"], place, "o", color=color, markersize=6)
    left.axvline(0, color=GREY, linewidth=0.8)
    left.set_yticks(range(len(rows)), list(map(_name, rows)))
    left.set(xlabel=f"difference in {score}", ylim=(len(rows) - 0.4, -0.5))
    left.locator_params(axis="x", nbins=6)

    curves = {str(variant): curve for variant, curve in by_step.groupby("condition")}
    for variant, curve in curves.items():
        band(right, curve["step"], curve["low"], curve["high"], colors[variant])
        right.plot(curve["step"], curve["estimate"], ".-", color=colors[variant])
    right.axhline(0, color=GREY, linewidth=0.8)
    right.set(xlabel="step", ylabel=f"{score}, less that of {by_step['baseline'].iloc[0]}")
    steps_axis(right)
    legend(canvas, {variant: colors[variant] for variant in sorted(curves, key=_place)})
