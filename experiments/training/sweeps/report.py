"""One page over the whole grid: quality at the last step, and whether each study tells the same story."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from etils import epath

from .... import stats
from ....checkpoints.study import StudyCheckpoints
from ....stats.failures import RECORD
from ...analyses.translation.report.study import SERIES, score_name
from ...conditions import ORDER_SEED
from ...estimates.differences import ADJUSTMENT, against_baseline, paired_differences
from ...estimates.frames import groups_of, labelled, stacked, where
from ...reports.crossed import CROSSED_METHOD, initialisation_against_order
from ...reports.differences import report_differences
from ...reports.kit import (
    RUNS_FAILED,
    TOO_FEW,
    YES,
    Answer,
    Block,
    Details,
    Figure,
    HeatMap,
    Intervals,
    Names,
    Note,
    Page,
    Section,
    Table,
    count,
    interval_of,
    join,
    span,
    write_page,
    write_paper,
)
from ...reports.kit.publishing import publishing
from ...reports.spread import BOUNDED_METHOD, mean_method, runs_cell
from ...store.diverged import with_diverged
from ...store.files import read_any_table, read_own_table, read_parquet, save_table
from ...store.manifest import read_manifest
from .grid import Point


class _Part(NamedTuple):
    answers: list[Answer]
    sections: list[Section]
    method: str
    picture: Figure | None = None


def write_sweep_report(folder: epath.Path, points: Sequence[Point], *, paper: bool = False) -> None:
    """The first finished point is the baseline. Unfinished ones are named, and left out."""
    with publishing(folder) as store:
        _write(store.results, points, paper=paper or store.has_paper)


def _write(folder: epath.Path, points: Sequence[Point], *, paper: bool) -> None:
    finished = [point for point in points if point.is_finished()]
    quality = pd.concat([_labelled(_quality_of(point), point) for point in finished], ignore_index=True)
    save_table(quality, folder / "sweep_quality.csv")
    last_step = {point.label: (read_manifest(point.folder) or {})["flags"]["steps"] for point in finished}
    final = quality.loc[quality["step"] == quality["study"].map(last_step.get)]

    score = "bleu" if "bleu" in quality else "loss"
    final = final.assign(task=groups_of(final))

    cautions = []
    tests = [read_parquet(point.folder / "test.parquet") for point in finished]
    if not all(test.equals(tests[0]) for test in tests):
        cautions.append("The studies were scored on different test text, so their scores are not compared.")
        final = final.iloc[:0]
    elif (
        score == "loss" and len({StudyCheckpoints(point.folder).vocabulary(None).serialised for point in finished}) > 1
    ):
        cautions.append("The studies have different vocabularies, so their losses are not compared.")
        final = final.iloc[:0]
    elif len({(read_manifest(point.folder) or {})["flags"].get("objective") for point in finished}) > 1:
        cautions.append("The studies have different objectives, so their losses are not compared.")
        final = final.iloc[:0]
    parts = [_quality(folder, final, score), _crossed(folder, final, score), _correlations(folder, finished, score)]
    parts = list(filter(None, parts))
    methods = [part.method for part in parts]
    if unfinished := [point.label for point in points if point not in finished]:
        cautions.append(f"Not finished, and left out: {'; '.join(unfinished)}.")
        methods.append(cautions[-1])
    for point in finished:
        if diverged := (read_manifest(point.folder) or {}).get("diverged"):
            cautions.append(f"With {point.label}, {join(diverged)} diverged: its means are over the rest.")
    listing = pd.DataFrame([{**point.values, "report": f"{point.folder.name}/report.html"} for point in finished])
    studies = Section("The studies", [Table(listing, "Each study has a report of its own.")])
    page = Page(
        "A sweep",
        subtitle=f"{len(finished)} of {count(len(points), 'study', 'studies')}, over {join(points[0].values)}.",
        answers=[answer for part in parts for answer in part.answers],
        picture=next(filter(None, (part.picture for part in parts)), None),
        cautions=cautions,
        sections=[*(section for part in parts for section in part.sections), studies],
        methods=methods,
    )
    if paper:
        write_paper(page, _shared_manifest(finished), folder)
    write_page(page, folder)


def _shared_manifest(finished: Sequence[Point]) -> dict[str, Any]:
    """What is true of every study. The grid's flags stand as conditions."""

    def shared(tables: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in tables[0].items() if all(other.get(key) == value for other in tables)}

    manifests = [read_manifest(point.folder) or {} for point in finished]
    flags = shared([manifest["flags"] for manifest in manifests])
    grid = {name: dict.fromkeys(str(point.values[name]) for point in finished) for name in finished[0].values}
    flags["condition"] = [*flags.get("condition", []), *(f"{name}={','.join(grid[name])}" for name in grid)]
    diverged = {
        f"{run} ({point.label})": step
        for point, manifest in zip(finished, manifests, strict=True)
        for run, step in (manifest.get("diverged") or {}).items()
    }
    return shared(manifests) | {"flags": flags, "diverged": diverged}


def _quality_of(point: Point) -> pd.DataFrame:
    path = point.folder / "quality.csv"
    return with_diverged(read_own_table(path), path).drop(columns=RECORD, errors="ignore")


def _crossed(folder: epath.Path, final: pd.DataFrame, score: str) -> _Part | None:
    column = f"flag_{ORDER_SEED}"
    if final.empty or column not in final:
        return None
    by = ["task", *(name for name in final if name.startswith("flag_") and name != column)]
    answer, section, table = initialisation_against_order(
        final.rename(columns={column: ORDER_SEED}), score, f"final {score_name(score)}", by
    )
    save_table(table, folder / "sweep_crossed.csv")
    return _Part([answer], [section], CROSSED_METHOD)


def _quality(folder: epath.Path, final: pd.DataFrame, score: str) -> _Part | None:
    if final.empty:
        return None
    labels, name = list(dict.fromkeys(final["study"])), score_name(score)
    # The variants of a seed are paired, so they count as one run.
    roles: dict[str, Any] = {"value": score, "run": "seed", "task": "task"}
    roles |= {"runs": "shared" if "variant" in final else "separate", "bounds": (0, 100) if score == "bleu" else None}
    digits = 1 if score == "bleu" else 3
    means = stats.mean_interval(final, **roles, by="study")
    means = means.set_index("study").loc[labels].reset_index()
    save_table(means, folder / "sweep_means.csv")
    listing = pd.DataFrame(
        {"study": row["study"], "runs": runs_cell(row), "mean [95%]": interval_of(row, digits)}
        | {"next seed": span(row["next_low"], row["next_high"], digits), "over": row["generalises_over"]}
        for row in means.to_dict("records")
    )
    sections = [Section("Quality", [Table(listing, f"Final {name}, averaged over tasks, as in sweep_means.csv.")])]
    best, *others = means.sort_values("estimate", ascending=score != "bleu").to_dict("records")
    is_clear = all(best["low"] > row["high"] or best["high"] < row["low"] for row in others)
    meaning = "averaged over tasks" + ("" if is_clear else "; its interval does not set it apart from all the others")
    meaning += "; runs failed, so only survivors are ranked" if means.loc[:, "n_failed"].any() else ""
    question = f"Which study has the {'highest' if score == 'bleu' else 'lowest'} final {name}?"
    answers = [Answer(question, best["study"], interval_of(best, digits), meaning, section=sections[0])]
    caption = f"Final {name}, averaged over tasks, with 95% intervals over seeds. Grey dots are single runs."
    runs = final.loc[:, ["study", "task", "run"]].assign(value=final[score])
    panel = Intervals(
        stacked({"mean": means, "one run": runs}, "mark"), Names("study"), run="run", xlabel=f"final {name}"
    )
    method = f"Final {name} is averaged over tasks. {mean_method(means)}"
    if score == "bleu":
        method += f" {BOUNDED_METHOD}"
    if len(labels) > 1:
        method += f" Studies are compared with the first by two-sided t-tests, with {ADJUSTMENT}."
        changes = paired_differences(final, against_baseline(labels), condition="study", paired=None, **roles)
        save_table(changes, folder / "sweep_comparisons.csv")
        text = "Each study is set against the first. Seeds are paired where the studies share them."
        own = final.loc[final["study"] == labels[0]].groupby("seed")[score].mean()
        more, section = report_differences(changes, lambda _: f"final {name}", text, [own.std()] * len(changes))
        answers += more
        sections.append(section)
    return _Part(answers, sections, method, Figure(f"sweep-{score}", caption, [panel]))


def _correlations(folder: epath.Path, finished: Sequence[Point], score: str) -> _Part | None:
    paths = [(point, point.folder / "correlations.csv") for point in finished]
    tables = [_labelled(read_any_table(path), point) for point, path in paths if path.exists()]
    if not tables:
        return None
    table = pd.concat(tables, ignore_index=True)
    save_table(table, folder / "sweep_correlations.csv")
    name, decoding = score_name(score), "beam" if score == "bleu" else "forced"
    shown = where(table, decoding=decoding, transform="levels", quality=score).dropna(subset="estimate")
    if shown.empty:
        return None
    clear = shown.loc[shown["p_adjusted"] < 0.05].groupby(SERIES)["estimate"]
    studies, same_sign = len(finished), clear.min() * clear.max() > 0
    n_series, alike = len(shown.drop_duplicates(SERIES)), int(((clear.size() == studies) & same_sign).sum())
    opposed = int((~same_sign).sum())
    blocks: list[Block] = [
        f"A series follows {name} in a study at a false discovery rate of 5%. Any two curves that rise and level off "
        "correlate: each study's own report has the controls."
    ]
    if without := [point.label for point in finished if point.label not in set(shown["study"])]:
        blocks.append(
            Note(f"There are no correlations with {name} for {'; '.join(without)}, where it did not change in a run.")
        )
    last = shown.loc[shown["layer"] == shown.groupby("study")["layer"].transform("max")]
    figures = {}
    for indicator, rows in last.groupby("indicator"):
        caption = f"Spearman's ρ of the last layer's {indicator} with {name} over training, pooled over runs."
        panel = HeatMap(rows, Names("study"), Names("term", blocks="scheme"), scale=f"ρ with {name}", has_numbers=True)
        figure = figures[indicator] = Figure(f"sweep-{indicator}", caption, [panel])
        blocks.append(figure if indicator == "cosine" else Details(str(indicator), [figure]))
    method = "Spearman's ρ is taken along each run's checkpoints, and pooled over runs on Fisher's z scale."
    section = Section("Geometry against quality", blocks)
    is_barred = ((shown["n_failed"] > 0) & shown["p"].isna() & shown["low"].notna()).any()
    said = RUNS_FAILED if is_barred else f"{YES}: {alike} of {n_series} series" if alike else TOO_FEW
    meaning = "" if is_barred else f"{opposed} go in opposite directions in two studies"
    answer = Answer(f"Does an indicator follow {name} one way in every study?", said, meaning=meaning, section=section)
    return _Part([answer], [section], method, figures.get("cosine") or next(iter(figures.values())))


def _labelled(table: pd.DataFrame, point: Point) -> pd.DataFrame:
    return labelled(table, {"study": point.label, **{f"flag_{name}": value for name, value in point.values.items()}})
