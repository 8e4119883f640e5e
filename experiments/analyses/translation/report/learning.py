"""How far each task got, and how its indicators moved on the way."""

import numpy as np
import pandas as pd

from .....stats.failures import rate_interval
from ....estimates.frames import where
from ....reports.kit import Block, Curves, Details, Figure, Finding, Note, Section, Table, count, join, number, palette
from ....store.kinds import DIRECTIONAL, LANGUAGE_MODEL
from . import missing
from .answer import Answer
from .figures import ordered
from .study import Study, score_name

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


def learning_curves(study: Study) -> Answer:
    title = "Learning curves"
    stopped = _stopped(study)
    if study.score is None:
        note = f"Learning curves are left out, as {missing.scores(study)}."
        return Answer(Section(title, [Note(note)]), [f"{note} {stopped}".strip()], label="Training.")

    final = _final_scores(study, study.score)
    figure = _learning_figure(study)
    names = {score: score_name(score) for score in study.scores}
    table = final.rename(columns={"task": study.grouping, "step": "last step", **names})
    blocks: list[Block] = [figure] if figure.panels else []
    blocks.append(Details("Each run's last scores", [Table(table)]))
    blocks += [Note(stopped)] if stopped else []
    sentences = [_how_far(final, study), *([stopped] if stopped else [])]
    return Answer(Section(title, [Finding(sentences[0]), *blocks]), sentences, label="How far training got.")


def _final_scores(study: Study, score: str) -> pd.DataFrame:
    last = study.quality.dropna(subset=score).sort_values(["task", "run", "step"]).groupby("run").tail(1)
    return last.loc[:, ["task", "run", "step", *study.scores]]


def _how_far(final: pd.DataFrame, study: Study) -> str:
    score = str(study.score)
    if score == "loss" and not study.has_one_tokenizer:
        return "The runs have different tokenizers, so their losses are not compared."
    finished = final.loc[~final["run"].isin(list(study.diverged))]
    if finished.empty:
        return "No run finished its training."
    digits = 1 if finished[score].abs().max() >= 10 else 2
    parts = []
    for task, runs in finished.groupby("task"):
        values = runs[score].to_numpy(float)
        spread = f", {number(values.min(), digits)} to {number(values.max(), digits)}" if len(values) > 1 else ""
        parts.append(f"{number(values.mean(), digits)} for {task} ({count(len(values), 'run')}{spread})")
    first, last = finished["step"].min(), finished["step"].max()
    when = f"step {last:,.0f}" if first == last else f"steps {first:,.0f} to {last:,.0f}"
    text = f"At the last checkpoint ({when}), mean {score_name(score)} is {join(parts)}."
    if score == "loss" and (unigram := study.manifest.get("test", {}).get("unigram_loss")):
        text += f" The frequencies of tokens alone give {number(unigram, digits)}."
    return text


def _stopped(study: Study) -> str:
    runs = [f"{run} at step {step:,}" for run, step in sorted(study.diverged.items())]
    if not runs:
        return ""
    if study.grouping == "variant":
        consequence = "Comparisons are of the seeds that survived under both variants."
    else:
        consequence = (
            "Checkpoints before a divergence enter the correlations, but tests between runs are of the survivors."
        )
    if not study.drop_failed:
        consequence += " No claim is made about the next seed, unless --drop_failed asks for one among survivors."
    n_runs = len({*study.tasks, *study.diverged})
    low, high = rate_interval(len(runs), n_runs)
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
        panels.append(Curves(rows, "step", series="task", run="run", title=title, xlabel="step"))
    caption = f"Each line is one run, marked by its {study.grouping}."
    return Figure("learning-curves", caption, panels, looks=palette(tasks.values()))


def trajectories(study: Study) -> Answer:
    title = "Indicator trajectories"
    if study.geometry.empty:
        return Answer.left_out(title, missing.geometry(study))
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
    return Answer(Section(title, blocks))


def _trajectory_figure(study: Study, table: pd.DataFrame, layer: int, *, for_papers: bool) -> Figure:
    table = table.loc[table["layer"] == layer]
    scheme, terms, indicators = (
        table["scheme"].iloc[0],
        ordered(table["term"].unique()),
        ordered(table["indicator"].unique()),
    )
    caption = f"{scheme}, layer {layer}, {study.decoding} decoding. Each line is one seed."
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
        parts.append(Figure(f"{name}-{indicator}", f"Each term's {indicator} under {caption}", panels, looks=looks))
    panels = [panel for part in parts for panel in part.panels]
    return Figure(name, caption, panels, looks=looks, abreast=len(terms), for_papers=for_papers, parts=parts)
