"""Does a variant of training change the score by more than the seed does? Variants are paired by seed."""

import pandas as pd

from ..... import stats
from .....stats.bounds import Bounds
from ....conditions import without_order
from ....estimates.differences import against_baseline, by_seed, every_pair, paired_differences
from ....estimates.frames import stacked
from ....reports.differences import difference_answer, difference_name, difference_table
from ....reports.kit import Block, Curves, Figure, Intervals, Names, Note, Section, Table, interval_of, palette
from ....store.kinds import VARIANTS
from . import missing
from .part import Part
from .study import Study, score_name
from .verdicts import LEVEL

_TITLE = "Paired differences"
_QUESTION = "Do the variants differ?"
_DIGITS = 4
_MOST_ANSWERS = 5
_MOST_COMPARED = 4  # With more variants, each is compared with the first alone.


def compare_variants(study: Study) -> Part:
    if study.score is None:
        return Part.left_out(_TITLE, missing.scores(study), _QUESTION)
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
        return Part.left_out(_TITLE, reason, _QUESTION)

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

    seed_sd = final.groupby("variant")["value"].std()
    judged = differences.assign(margin=differences["baseline"].map(seed_sd.get))
    family = (
        f" The {len(differences)} comparisons at the last step are one family: p is adjusted by Holm's method, and the "
        "joint intervals are Bonferroni's."
    )
    listing = difference_table(judged, list(map(difference_name, judged.to_dict("records"))), _DIGITS)
    listing.insert(len(listing.columns) - 2, "sd of one seed's", differences["sd"].to_numpy())
    own = pd.DataFrame(
        {"variant": row["variant"], "mean [95%]": interval_of(row, _DIGITS), "sd": seed_sd[row["variant"]]}
        for row in means.to_dict("records")
    )
    last_step, over_training = _figures(final, differences, by_step, score)
    blocks: list[Block] = [
        Table(listing, f"The {score} at step {last:,.0f}, of one variant less another's.", digits=_DIGITS),
        "Runs of one seed start from the same weights and see the same batches, so each seed gives one difference "
        "between two variants. Intervals are Student's t over those, and speak of new seeds on this training and "
        f"test text, at this size.{family if len(differences) > 1 else ''}",
        over_training,
        Table(own, f"Each variant's {score}, with its standard deviation between seeds.", digits=_DIGITS),
    ]
    if is_averaged:
        blocks.append(Note("Each seed's score is first averaged over the tasks and any crossed data orders."))
    section, from_baseline = Section(_TITLE, blocks), judged.loc[judged["baseline"] == baseline]
    largest = from_baseline["estimate"].abs().fillna(-1).nlargest(_MOST_ANSWERS).index.sort_values()
    answers = [difference_answer(row, score, section) for row in from_baseline.loc[largest].to_dict("records")]
    cut = f"Of {len(from_baseline)} differences from {baseline}, the first screen has the {len(answers)} largest."
    return Part(section, answers, tables, picture=last_step, cautions=[cut] * (len(answers) < len(from_baseline)))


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


def _figures(
    final: pd.DataFrame, differences: pd.DataFrame, by_step: pd.DataFrame, score: str
) -> tuple[Figure, Figure]:
    """The differences at the last step, and over training."""
    rows, baseline = differences.to_dict("records"), differences["baseline"].iloc[0]
    seeds = {
        difference_name(row): _seed_differences(final, row["condition"], row["baseline"]).to_frame("value")
        for row in rows
    }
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
    at_last = (
        f"The difference in {score} at step {final['step'].iloc[0]:,.0f}. Dots are single seeds, thick lines 95% "
        "intervals, and thin lines those that hold for all comparisons at once."
    )
    over_training = f"The difference from {baseline} over training, with 95% intervals that hold one at a time."
    looks = palette([baseline, *by_step["condition"]])
    return (
        Figure("variant-differences", at_last, panels[:1], looks=looks, has_legend=False),
        Figure("variant-differences-by-step", over_training, panels[1:], looks=looks),
    )
