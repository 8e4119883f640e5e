"""What a study shows before it is measured, and beside its main test set."""

import dataclasses

import pandas as pd

from ..... import stats
from .....stats.bounds import Bounds
from .....stats.failures import RECORD
from ....conditions import without_order
from ....estimates.frames import groups_of, where
from ....estimates.over_runs import OVER_RUNS
from ....reports.crossed import crossed_streams, initialisation_against_order, with_stream_seeds
from ....reports.kit import Answer, Section, Table, count, interval_of, join, number, span
from ....reports.spread import diverged_sentence, runs_cell
from ....reports.variance import spread_of
from ....store.files import read_own_table
from .part import Part
from .study import Study, score_name

_LABELS = ("task", "run", "variant", "seed", "step")


def unfinished(study: Study) -> str:
    """Says so, if the study is still running or was stopped. Otherwise it is empty."""
    planned = study.manifest.get("flags", {}).get("steps")
    if not planned or study.training.empty:
        return ""
    trained, measured = (
        table.loc[~table["run"].isin(list(study.diverged))].groupby("run")["step"].max()
        for table in (study.training, study.quality)
    )
    measured = measured.reindex(trained.index, fill_value=0)
    waiting = study.manifest.get("n_runs", 0) - len({*study.training["run"], *study.diverged})
    parts = []
    if (trained < planned).any() or waiting > 0:
        parts.append(f"has trained to step {_span(trained)} of {planned:,}")
    if waiting > 0:
        parts.append(f"has not begun {count(waiting, 'run')}")
    if len(study.quality) and (measured < trained).any():
        parts.append(f"has measured to step {_span(measured)}")
    return f"This study is not finished: it {join(parts)}. Every figure here may yet change." if parts else ""


def training_log(study: Study) -> Part:
    """The logged scalars over seeds, for a study that has no measurements."""
    log = study.training.drop(columns="learning_rate", errors="ignore")
    names = [name for name in log if name not in _LABELS]
    if log.loc[:, names].isna().to_numpy().all():
        return Part.left_out("Training log", "no run has trained yet")
    log = study.with_failed(log)
    rows = log.assign(task=groups_of(log)).melt(["task", "run", "step", RECORD], names, "scalar", "value")
    rows = rows.loc[rows[RECORD] | rows["value"].notna()]
    spread = spread_of(rows, "value", "run", "task", "step", ["scalar"], drop_failed=study.drop_failed)
    bounded = [
        Bounds.of_score(name, log[name].to_numpy(float)).applied(where(spread.intervals, series=series), "t")
        for series, name in spread.names.items()
    ]
    spread = dataclasses.replace(spread, intervals=pd.concat(bounded))
    table = spread.intervals.assign(scalar=spread.intervals["series"].map(spread.names.get))
    tables = {"training_variance": table.loc[:, ["scalar", "task", "step", *OVER_RUNS]]}
    text = "Training scalars are means over the steps since the checkpoint before. Nothing else has been measured."
    section = Section("Training log", [text, *spread.sections()])
    cautions = [diverged_sentence(study.diverged)] if study.diverged else []
    return Part(section, spread.answers(section, most=6), tables, picture=spread.picture(), cautions=cautions)


def evaluation_sets(study: Study) -> Part | None:
    path = study.folder / "evaluations.csv"
    if study.score is None or not path.exists() or study.score not in (table := read_own_table(path, str)):
        return None
    table = table.loc[table["run"].isin(list(study.tasks))].astype({study.score: float})
    table = study.with_failed(table.assign(task=table["run"].map(study.tasks.get)))
    final = table.loc[table["step"] == table["step"].max()]
    means = stats.mean_interval(final, value=study.score, run="run", by=["set", "task"], drop_failed=study.drop_failed)
    means = means.loc[:, ["set", "task", *OVER_RUNS]]
    listing = pd.DataFrame(
        {"set": row["set"], study.grouping: row["task"], "runs": runs_cell(row), "mean [95%]": interval_of(row)}
        | {"next seed": span(row["next_low"], row["next_high"]), "note": row["note"]}
        for row in means.to_dict("records")
    )
    text = (
        "The rest of this page is about the set named test. Each other set has the same tables in evaluations/NAME, "
        "and geomjax report --study takes that folder too."
    )
    score = score_name(study.score)
    caption = f"The {score} on each set at the last checkpoint, as in evaluation_means.csv."
    section = Section("Evaluation sets", [Table(listing, caption), text])
    ends = " to ".join(dict.fromkeys(number(end) for end in means["estimate"].agg(["min", "max"])))
    answer = Answer(f"What is {score} on all {count(len(set(means['set'])), 'set')}?", ends, section=section)
    return Part(section, [answer], {"evaluation_means": means})


def crossed_orders(study: Study) -> Part | None:
    table, score = study.quality, study.score
    if score is None or "variant" not in table:
        return None
    final = study.with_failed(table).loc[lambda rows: rows["step"] == table["step"].max()]
    if not crossed_streams(final := with_stream_seeds(final)):
        return None
    group = [without_order(task.replace(", ", "+")) or "all" for task in final["task"]]
    final = final.assign(group=group)
    answer, section, shares = initialisation_against_order(final, score, f"final {score_name(score)}", ["group"])
    return Part(section, [answer], {"crossed": shares})


def _span(steps: pd.Series) -> str:
    least, most = (int(step) for step in steps.agg(["min", "max"]).fillna(0))
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"
