"""Question 2: does an indicator move with corpus-level quality over training?"""

import dataclasses
from collections.abc import Mapping

import pandas as pd

from ....estimates.frames import where
from ....reports.kit import Block, Details, Figure, Note, Points, Section, Table, palette, percent, survives
from . import figures, missing, verdicts
from .corpus_statistics import KEYS, TRANSFORMS, correlate_corpus
from .own_run import is_found
from .part import Part
from .signs import sign_disagreements
from .study import SERIES, Study, has, score_name

_TITLE = "Corpus-level quality"
_QUESTION = "Does an indicator follow quality over training?"
_UNFOUND = "link not shown"
_COLUMNS = {
    "p_adjusted": "adjusted p",
    "step_control": "against step",
    "other_seed": "against another seed",
}


def corpus_quality(study: Study, own: Mapping[str, pd.DataFrame] | None = None) -> list[Part]:
    """`own` has the tables of the own-run test."""
    if reason := missing.corpus_tables(study):
        return [Part.left_out(_TITLE, reason, _QUESTION)]
    corpus = correlate_corpus(study, own["own_run"] if own else None)
    tables = {"correlations": corpus.pooled, "correlations_by_run": corpus.runs}
    pooled, runs = (table.loc[table["decoding"] == study.decoding] for table in tables.values())
    score = score_name(str(study.score))
    levels, single = (where(table, transform="levels") for table in (pooled, runs))
    among, repool = int(levels["low"].count()), verdicts.repool(runs, KEYS)
    families = {
        scheme: verdicts.with_control(
            verdicts.follows(family, repool, among, is_barred=study.bars_claims), where(single, scheme=scheme), score
        )
        for scheme, family in verdicts.schemes(levels)
    }
    blocks: list[Block] = [verdicts.table_of(families, f"Whether series follow {score} over training, by scheme.")]
    section = Section(_TITLE, blocks)
    meaning = "the strongest ρ, allowing for the pick. Any two rising curves correlate"
    part = Part(section, [verdicts.answer_of(_QUESTION, families.values(), meaning, section)], tables)
    if not has(pooled, "estimate"):
        return [part]

    blocks.append(
        f"Spearman's ρ between each series ({study.decoding} decoding) and {score} is taken within a run: of "
        "the values (levels), of the differences between all pairs of checkpoints (pairs), and of the "
        f"changes between neighbours (successive). The verdicts count levels. {verdicts.generalises(pooled)}"
    )
    if study.score == "loss":
        blocks.append(Note("Loss falls as quality rises, so an indicator with a negative ρ rises with quality."))
    blocks += [
        *_overviews(pooled, score),
        Table(_summary(pooled, runs), _SUMMARY_CAPTION),
        Section("The two controls", _controls(pooled, runs, score)),
    ]
    picture = None
    if own:
        links, controls = (where(own[name], decoding=study.decoding) for name in ("own_run", "own_run_control"))
        picture = _picture(levels, links, controls, score)
    return [dataclasses.replace(part, picture=picture), sign_disagreements(runs, score)]


def _picture(levels: pd.DataFrame, links: pd.DataFrame, controls: pd.DataFrame, score: str) -> Figure | None:
    """Both main answers at once: each series' correlation over training, against its link in the own-run test."""
    own = links.loc[:, SERIES].assign(link=links["estimate"], **{_UNFOUND: ~is_found(links)})
    rows = levels.loc[:, [*SERIES, "estimate"]].rename(columns={"estimate": "rho"}).merge(own).dropna()
    if rows.empty:
        return None
    control = controls["estimate"].iloc[0]
    panel = Points(
        rows,
        "rho",
        value="link",
        series="scheme",
        hollow=_UNFOUND,
        rules={0: "", **({} if pd.isna(control) else {control: "the positive control"})},
        xlabel=f"ρ with {score} over training",
        ylabel=f"link to its own run's {score}",
        settings={"xlim": (-1.05, 1.05), "ylim": (-1.05, 1.05)},
    )
    caption = (
        "Each point is a series: one indicator of one term of the embedding, such as their cosine, at one layer. Far "
        f"to the left or right, it moves with {score} over training. Far up or down, it tells which seed is ahead."
    )
    return Figure("follows-quality", caption, [panel], looks=palette(figures.ordered(rows["scheme"])))


def _by_transform(pooled: pd.DataFrame) -> dict[str, pd.DataFrame]:
    panels = {name: pooled.loc[pooled["transform"] == name] for name in TRANSFORMS}
    return {name: table for name, table in panels.items() if has(table, "estimate")}


def _overviews(pooled: pd.DataFrame, score: str) -> list[Figure]:
    marked = pooled.assign(starred=verdicts.is_clear(pooled), boxed=pooled["exceeds_other_seed"].fillna(False))
    caption = (
        f"ρ with {score}, pooled over runs. A star marks an adjusted p below 0.05, and a frame a series that "
        "passes the own-run test. Hatched series are constant or undefined."
    )
    return figures.overviews("corpus-overview", caption, _by_transform(marked), scale=f"ρ with {score}")


_SUMMARY_CAPTION = (
    "Sizes describe single runs: the median and largest |ρ| over all runs and series, and the share above "
    "0.9. The controls are median sizes too. Evenly spaced steps have no successive changes to correlate."
)


def _summary(pooled: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for scheme, of_scheme in verdicts.schemes(pooled):
        for transform, family in _by_transform(of_scheme).items():
            single = verdicts.rows_of(runs, family.iloc[0].to_dict(), ["scheme", "transform"])
            sizes = single["estimate"].dropna().abs()
            lasting = sum(map(survives, family.to_dict("records")))
            rows.append(
                {
                    "scheme": scheme,
                    "transform": transform,
                    "series": family["estimate"].count(),
                    "clear of zero": sum(verdicts.is_clear(family)) if has(family, "p") else None,
                    "next seed clear of zero": lasting if has(family, "next_low") else None,
                    "median size": sizes.median(),
                    "largest": sizes.max(),
                    "above 0.9": percent(sum(sizes > 0.9) / len(sizes)),
                    "step control": verdicts.median_size(single, "step_control"),
                    "other-seed control": verdicts.median_size(single, "other_seed"),
                    "own, in those runs": verdicts.median_size(single.dropna(subset="other_seed")),
                }
            )
    return pd.DataFrame(rows, dtype=object).drop(columns=[] if _has_lone_runs(runs) else "own, in those runs")


def _has_lone_runs(runs: pd.DataFrame) -> bool:
    """Whether the other-seed control covers some of the tasks but not all."""
    return 0 < len(set(runs.dropna(subset="other_seed")["task"])) < len(set(runs["task"]))


def _controls(pooled: pd.DataFrame, runs: pd.DataFrame, score: str) -> list[Block]:
    blocks: list[Block] = [
        "Any two curves that rise and level off correlate. So each indicator is also correlated with the "
        f"step, and with the {score} of other seeds of its task. These describe, and cannot decide: the shared "
        "curve swamps whatever is a run's own. The own-run test removes it."
    ]
    if has(pooled, "other_seed"):
        blocks.append(_control_figure(runs, score))
    else:
        blocks.append(Note(f"The other-seed control is left out, as {missing.seeds('two runs of one task')}."))
    caption = f"The last layer's correlations with {score}, beside both controls."
    if _has_lone_runs(runs):
        caption += " The other-seed control pools only the tasks that have several seeds."
    controls = {"other_seed": f"another seed's {score}", "step_control": "the step"}
    if panels := _by_transform(verdicts.last_layer(pooled)):
        blocks.append(figures.intervals("corpus-intervals", caption, panels, "ρ", controls=controls, runs=runs))
    for transform, family in _by_transform(pooled).items():
        table = Table(
            verdicts.listing(family, _COLUMNS), f"Each series' ρ with {score} ({transform}), as in correlations.csv."
        )
        blocks.append(Details(f"Every series: {transform}", [table]))
    return blocks


def _control_figure(runs: pd.DataFrame, score: str) -> Figure:
    caption = (
        f"Each point is one series of one run. On the diagonal, another seed's {score} fits the indicator "
        "as well as the run's own does."
    )
    panels = [
        Points(
            rows,
            "other_seed",
            series="scheme",
            has_diagonal=True,
            title=transform,
            xlabel=f"ρ with another seed's {score}",
            ylabel=f"ρ with the run's own {score}",
            sharey=True,
            settings={"xlim": (-1.05, 1.05), "ylim": (-1.05, 1.05)},
        )
        for transform, rows in _by_transform(runs.dropna(subset="other_seed")).items()
    ]
    return Figure("corpus-other-seed", caption, panels, looks=palette(figures.ordered(runs["scheme"])))
