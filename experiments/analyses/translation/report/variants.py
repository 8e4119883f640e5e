"""Does a variant of training change the score by more than the seed does? Variants are paired by seed."""

import pandas as pd

from ..... import stats
from .....stats.bounds import Bounds
from ....conditions import without_order
from ....estimates.differences import against_baseline, by_seed, every_pair, paired_differences
from ....estimates.frames import stacked
from ....reports.differences import difference_table
from ....reports.kit import (
    Block,
    Curves,
    Figure,
    Finding,
    Intervals,
    Names,
    Note,
    Section,
    Table,
    count,
    interval_of,
    next_seed_clause,
    number,
    p_value,
    palette,
    survives,
)
from ....reports.spread import failure_clause
from ....store.kinds import VARIANTS
from . import missing
from .answer import Answer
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
    differences = _last_differences(final, variants, drop_failed=study.drop_failed)
    bounds = Bounds.of_score(study.score, final["value"].to_numpy(float))
    means = stats.mean_interval(
        final, value="value", run="seed", by="variant", bounds=bounds, drop_failed=study.drop_failed
    ).drop(columns=["p", "p_adjusted"])
    pairs = [(baseline, variant) for variant in sorted(set(table["variant"]) - {baseline})]
    by_step = paired_differences(table, pairs, by=["step"], drop_failed=study.drop_failed)
    by_step = by_step.drop(columns=["p", "p_adjusted"])
    tables = {"variant_differences": differences, "variant_differences_by_step": by_step, "variant_means": means}
    for result in tables.values():
        result.insert(0, "quality", study.score)

    from_baseline = differences.loc[differences["baseline"] == baseline]
    sentences = [_verdict(row, score) for row in from_baseline.to_dict("records")]
    sentences += filter(None, [_noise(final, from_baseline, score)])
    family = (
        f" The {len(differences)} comparisons at the last step are one family: p is adjusted by Holm's method, and the "
        "joint intervals are Bonferroni's."
    )
    listing = difference_table(differences, list(map(_name, differences.to_dict("records"))), _DIGITS)
    blocks: list[Block] = [
        *map(Finding, sentences),
        "Runs of one seed start from the same weights and see the same batches, so each seed gives one difference "
        "between two variants. Intervals are Student's t over those, and speak of new seeds on this training and "
        f"test text, at this size.{family if len(differences) > 1 else ''}",
        _figure(final, differences, by_step, score),
        Table(listing, f"The {score} at step {last:,.0f}, of one variant less another's."),
    ]
    if is_averaged:
        blocks.append(Note("Each seed's score is first averaged over the tasks and any crossed data orders."))
    return Answer(Section(_TITLE, blocks), sentences, _LABEL, tables)


def _place(variant: str) -> int:
    """Kinds of suppression have their own order. Conditions keep the user's."""
    kind = variant.partition("+")[0]
    return VARIANTS.index(kind) if kind in VARIANTS else 0


def _last_differences(final: pd.DataFrame, variants: list[str], *, drop_failed: bool) -> pd.DataFrame:
    pairs = every_pair(variants) if len(variants) <= _MOST_COMPARED else against_baseline(variants)
    joint = paired_differences(final, pairs, confidence=1 - LEVEL / len(pairs))
    return paired_differences(final, pairs, drop_failed=drop_failed).assign(
        joint_low=joint["low"],
        joint_high=joint["high"],
        sd=[_seed_differences(final, variant, baseline).std() for baseline, variant in pairs],
        step=final["step"].iloc[0],
    )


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


def _noise(final: pd.DataFrame, from_baseline: pd.DataFrame, score: str) -> str:
    if not has(from_baseline, "sd"):
        return ""
    baseline = from_baseline["baseline"].iloc[0]
    own = final.loc[final["variant"] == baseline, "value"]
    least, most = (number(value, _DIGITS) for value in from_baseline["sd"].agg(["min", "max"]))
    return (
        f"Under {baseline}, {score} is {number(own.mean(), _DIGITS)}, with a standard deviation of "
        f"{number(own.std(), _DIGITS)} between seeds. That of one seed's paired difference is "
        f"{least if least == most else f'{least} to {most}'}."
    )


def _name(row: Row) -> str:
    return f"{row['condition']} − {row['baseline']}"


def _figure(final: pd.DataFrame, differences: pd.DataFrame, by_step: pd.DataFrame, score: str) -> Figure:
    rows, baseline = differences.to_dict("records"), differences["baseline"].iloc[0]
    seeds = {_name(row): _seed_differences(final, row["condition"], row["baseline"]).to_frame("value") for row in rows}
    single = pd.concat(seeds, names=["comparison"]).reset_index()
    last = stacked({"last step": differences.assign(comparison=list(seeds)), "one seed": single}, "mark")
    panels = [
        Intervals(
            last,
            Names("comparison"),
            series="condition",
            run="seed",
            outer="joint",
            rules={0: ""},
            xlabel=f"difference in {score}",
        ),
        Curves(
            by_step.assign(mark="over training"),
            "step",
            series="condition",
            rules={0: ""},
            xlabel="step",
            ylabel=f"{score}, less that of {baseline}",
        ),
    ]
    caption = (
        f"First panel: the difference in {score} at step {final['step'].iloc[0]:,.0f}. Dots are single seeds, thick "
        "lines 95% intervals, and thin lines those that hold for all comparisons at once. Second panel: the difference "
        f"from {baseline} over training, with 95% intervals that hold one at a time."
    )
    return Figure("variant-differences", caption, panels, looks=palette([baseline, *by_step["condition"]]))
