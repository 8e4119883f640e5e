"""How far each task got, and how its indicators moved on the way."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from .....stats.failures import rate_interval
from .....stats.forks import parent_of
from ....estimates.frames import where
from ....reports.kit import (
    CANNOT_TELL,
    Answer,
    Block,
    Curves,
    Details,
    Figure,
    Note,
    Section,
    Table,
    count,
    join,
    number,
    palette,
)
from ....reports.whole_curves import named_curves
from ....store.kinds import DIRECTIONAL, LANGUAGE_MODEL
from . import missing
from .figures import ordered
from .part import Part
from .study import Study, score_name

LEARNING_PICTURE = "quality-over-training"
_HOW_FAR = "How far did training get?"
_MOST_FOLDED_LAYERS = 6
_MOST_TERMS = 8
_TERMS = (
    "Each scheme splits an embedding e into terms z that sum to it. An indicator compares a term with "
    "the whole, averaged over tokens: cosine is their cosine, norm_ratio is ‖z‖/‖e‖, importance is "
    "z·e/‖e‖² and distance is ‖z − e‖. A series is one indicator of one term at one layer, over training."
)
_PARTS = (
    "Under directional, a term is an update y, split into parts parallel and perpendicular to a reference r: the "
    "stream that it joins or, for value and exclude_self, the token's own value in each head. Averaged over tokens, "
    "parallel_ratio is ‖par‖/‖perp‖, parallel_energy is ‖par‖²/‖y‖², update_ratio is ‖y‖/‖r‖ and alpha is y·r/‖r‖²."
)


def learning_curves(study: Study) -> Part:
    title = "Learning curves"
    cautions = list(filter(None, [_stopped(study)]))
    if study.score is None:
        return Part(Section(title, [Note(f"Left out, as {missing.scores(study)}.")]), cautions=cautions)

    final, score = _final_scores(study, study.score), score_name(study.score)
    finished = final.loc[~final["run"].isin(list(study.diverged))]
    names = {name: score_name(name) for name in study.scores}
    each = final.rename(columns={"task": study.grouping, "step": "last step", **names})
    figure = _learning_figure(study)
    blocks: list[Block] = [figure] if figure.panels else []
    by_name: list[Block] = [Table(each, "Each run's scores at its last checkpoint.")]
    section, picture = Section(title, blocks), None
    if study.score == "loss" and not study.has_one_tokenizer:
        answer = Answer(
            _HOW_FAR, CANNOT_TELL, meaning="the runs have different tokenizers, so their losses are not compared"
        )
    else:
        own = next(panel for panel in figure.panels if panel.ylabel == score)
        picture = Figure(
            LEARNING_PICTURE,
            f"Each line is one run's {score}, marked by its {study.grouping}.",
            [dataclasses.replace(own, title="")],
            looks=figure.looks,
        )
        curves = own.rows.assign(panel=own.rows["task"] if own.rows.loc[:, "task"].nunique() > 1 else "")
        titles = list(dict.fromkeys(curves["panel"]))
        by_name.insert(0, named_curves("runs", f"Each run's {score}, by name.", curves, titles, [], ("step", score)))
        answer = _how_far(finished, study, section)
        blocks += [_means(finished, study)] if len(finished) else []
    blocks.append(Details("Each run by name", by_name))
    return Part(section, [answer], picture=picture, cautions=cautions)


def _final_scores(study: Study, score: str) -> pd.DataFrame:
    last = study.quality.dropna(subset=score).sort_values(["task", "run", "step"]).groupby("run").tail(1)
    return last.loc[:, ["task", "run", "step", *study.scores]]


def _how_far(finished: pd.DataFrame, study: Study, section: Section) -> Answer:
    if finished.empty:
        return Answer(_HOW_FAR, "No run finished", section=section)
    scores: Any = finished[study.score]
    ends = dict.fromkeys(number(end, _digits(scores)) for end in (scores.min(), scores.max()))
    first, last = finished["step"].agg(["min", "max"])
    when = f"step {last:,.0f}" if first == last else f"steps {first:,.0f} to {last:,.0f}"
    said = f"To a {score_name(str(study.score))} of {number(scores.mean(), _digits(scores))}"
    return Answer(_HOW_FAR, said, " to ".join(ends), f"over {count(len(scores), 'run')}, at {when}", section=section)


def _means(finished: pd.DataFrame, study: Study) -> Table:
    score = str(study.score)
    rows = finished.groupby("task")[score].agg(runs="size", mean="mean", lowest="min", highest="max")
    caption = f"The {score_name(score)} of the runs that finished, at their last checkpoints."
    if score == "loss" and (unigram := study.manifest.get("test", {}).get("unigram_loss")):
        caption += f" The frequencies of tokens alone give {number(unigram)}."
    return Table(rows.rename_axis(study.grouping).reset_index(), caption, digits=_digits(finished[score]))


def _digits(scores: Any) -> int:
    return 1 if scores.abs().max() >= 10 else 2


def _stopped(study: Study) -> str:
    runs = [f"{run} at step {step:,}" for run, step in sorted(study.diverged.items())]
    if not runs:
        return ""
    if study.grouping == "variant":
        consequence = "Comparisons are of the seeds that survived under both variants."
    else:
        consequence = (
            "Checkpoints before a divergence enter the correlations, but comparisons between runs are of the survivors."
        )
    if not study.drop_failed:
        consequence += " There is no p-value or next-seed interval, unless --drop_failed asks for them among survivors."
    n_runs = len({*study.tasks, *study.diverged})
    n_parents = len(set(map(parent_of, {*study.tasks, *study.diverged})))
    low, high = rate_interval(len(runs) * n_parents / n_runs, n_parents)
    rate = f"That is {len(runs) / n_runs:.0%} [{low:.0%}, {high:.0%}] of {n_runs} runs."
    return f"{count(len(runs), 'run')} diverged: {join(runs, most=len(runs))}. {rate} {consequence}"


def _learning_figure(study: Study) -> Figure:
    scores = [score for score in study.scores if score != "loss" or study.has_one_tokenizer]
    sources = {score_name(score): (study.quality, score) for score in scores}
    if len(study.training):
        sources["training loss"] = (study.training, "loss")
    tasks, panels = study.tasks, []
    for title, (table, column) in sources.items():
        groups = table["run"].map(tasks.get).fillna(table["task"])  # The training log has no variants in that column.
        rows = table.loc[:, ["task", "run", "step"]].assign(task=groups, value=table[column]).dropna(subset="value")
        panels.append(Curves(rows, "step", series="task", run="run", title=title, xlabel="step", ylabel=title))
    caption = f"Scores over training. Each line is one run, marked by its {study.grouping}."
    return Figure("learning-curves", caption, panels, looks=palette(tasks.values()))


def trajectories(study: Study) -> Part:
    title = "Indicator trajectories"
    if study.geometry.empty:
        return Part.left_out(title, missing.geometry(study))
    shown = study.shown
    schemes = set(shown["scheme"])
    blocks: list[Block] = [_TERMS] if schemes - {DIRECTIONAL} else []
    if DIRECTIONAL in schemes:
        suppressed = " Updates are read before any suppression." if study.manifest.get("kind") == LANGUAGE_MODEL else ""
        blocks.append(_PARTS + suppressed)
    for scheme in ordered(shown["scheme"].unique()):
        table = shown.loc[shown["scheme"] == scheme]
        *earlier, last = sorted(table["layer"].unique())
        earlier = [layer for layer in earlier if layer != 0]
        spread = np.linspace(0, len(earlier) - 1, min(len(earlier), _MOST_FOLDED_LAYERS)).round().astype(int)
        blocks.append(_trajectory_figure(study, table, last, for_papers=True))
        if folded := [earlier[place] for place in spread]:
            figures = [_trajectory_figure(study, table, layer, for_papers=False) for layer in folded]
            blocks.append(Details(f"{scheme}: {'layers' if len(folded) > 1 else 'layer'} {join(folded)}", figures))
    return Part(Section(title, blocks))


def _trajectory_figure(study: Study, table: pd.DataFrame, layer: int, *, for_papers: bool) -> Figure:
    table = table.loc[table["layer"] == layer]
    scheme, terms, indicators = (
        table["scheme"].iloc[0],
        ordered(table["term"].unique()),
        ordered(table["indicator"].unique()),
    )
    caption = f"in layer {layer} over training ({scheme} scheme, {study.decoding} decoding). Each line is one seed."
    if len(terms) > _MOST_TERMS:
        caption += f" These are the first {_MOST_TERMS} of {len(terms)} terms."
        terms = terms[:_MOST_TERMS]
    name, looks = f"trajectories-{scheme}-layer-{layer}", palette(study.tasks.values())
    parts = []
    for indicator in indicators:
        rows = where(table, indicator=indicator)
        panels = [
            Curves(
                where(rows, term=term), "step", series="task", run="run", title=term, xlabel="step", ylabel=indicator
            )
            for term in terms
        ]
        parts.append(Figure(f"{name}-{indicator}", f"Each term's {indicator} {caption}", panels, looks=looks))
    panels = [panel for part in parts for panel in part.panels]
    return Figure(
        name,
        f"Each term's indicators {caption}",
        panels,
        looks=looks,
        abreast=len(terms),
        for_papers=for_papers,
        parts=parts,
    )
