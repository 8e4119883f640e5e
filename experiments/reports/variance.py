"""The variance report of any tidy table of runs. Loads no JAX."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from etils import epath

from ... import stats
from ...checkpoints.paths import PathLike
from ...stats import checks
from ...stats.bounds import Bounds
from ...stats.codes import group_codes
from ...stats.failures import RECORD
from ...stats.forks import parent_codes, with_forks_as_seeds
from ...stats.groups import split
from ...stats.results import beside
from ...stats.roles import Roles
from ..estimates.over_runs import OVER_RUNS
from ..store.manifest import new_manifest
from ..store.results import open_store
from . import run_map
from .aligning import CELL, lined_up, run_keys
from .conditions import with_conditions
from .crossed import share_answer, share_table
from .holding import HOLDING_METHOD, findings_of, holding_sections
from .kit import Answer, Note, Page, Section, count, covers, write_page, write_paper
from .outlying import outlier_section
from .shapes import series_name
from .spread import BOUNDED_METHOD, MOST_PANELS, Spread, at_most
from .whole_curves import ARRIVAL_METHOD, arrival_section, curve_map, difference_section

_LOG = logging.getLogger(__name__)
_MOST_ANSWERS = 7


def variance_report(
    table: pd.DataFrame,
    *,
    value: str,
    run: str = "run",
    task: str | None = "task",
    along: str | None = "step",
    by: str | Sequence[str] | None = None,
    out: PathLike,
    runs: str | None = None,
    bounds: tuple[float, float] | None = None,
    difference: float | None = None,
    paper: bool = False,
    drop_failed: bool = False,
    match: bool = True,
    threshold: float | None = None,
    direction: str | None = None,
) -> epath.Path:
    """Writes one page on how a value varies with the seed, with its tables, and returns the path of the page.

    Args:
        table: A row for each run, at each step, for each of the things that `by` tells apart.
        value: The column of numbers.
        run: The column that names the run, or its seed.
        task: The column that names each run's task or condition. The default serves only if the table has it.
        along: The column that orders a run's checkpoints. Likewise.
        by: Columns whose every combination is a series of its own, such as a layer or a metric. A column
            `variant` always is: the page then also compares its conditions, paired by the column `seed`.
        out: The folder to write. An earlier variance report there is replaced; other results are refused.
        runs: "shared" or "separate", as in `stats.mean_interval`. The default holds for both.
        bounds: The value's range, such as (0, 1). The scores in geomjax's own tables need none.
        difference: The smallest difference that matters, for the seeds needed. By default, shares of the mean.
        paper: Also write paper/: LaTeX tables, figures one column wide, and a methods paragraph.
        drop_failed: Give next-seed intervals and p-values although runs failed. They are then of the survivors alone.
        match: Compare all tasks and series at one step, and series on the tasks that they share. Otherwise each is
            taken at its own last step, on its own tasks.
        threshold: Also say when each run first reaches this value, as `stats.time_to_reach` does.
        direction: "rising" or "falling", where the curves leave it in doubt which way the threshold is reached.
    """
    known_of_runs = getattr(table, "attrs", {})  # As `runs.measure` and `runs.log` give it.
    by, table = checks.column_list(by), checks.data_frame(table)
    taken = (value, run, *by)
    if task == "task" and (task not in table or task in taken):
        task = None
    if along == "step" and (along not in table or along in taken):
        along = None
    has_variants = _has_variants(table, [*taken, task, along], run)
    if has_variants:  # They are not further seeds.
        by = [*by, "variant"]
    if difference is not None:
        checks.positive("difference", difference)
    if threshold is None and direction is not None:
        raise stats.TableError("direction says which way a threshold is reached. Give the threshold too.")
    if threshold is not None and along is None:
        raise stats.TableError("a threshold needs curves. Name the column of steps with `along`.")
    # This refuses rows that repeat a run and a step, and drops exact copies.
    _, groups = split(table, [value], Roles(task=task, run=run, along=along, runs=runs), by, one_row_each=True)
    if not any(group.n_rows or group.failures.n_failed for group in groups):
        raise stats.TableError(f"no row has both a {value!r} and a {run!r}.")

    limits = Bounds.of_column(bounds, table, value)
    bounds = None if limits == Bounds() else limits
    labels = _series_labels(table, by)
    spread = spread_of(table, value, run, task, along, by, bounds, drop_failed=drop_failed, match=match)
    is_training_mean = value in known_of_runs.get("means_over_steps", ())
    if is_training_mean:
        spread = dataclasses.replace(spread, quantity=f"mean training {value}")

    def labelled(result: pd.DataFrame, *, step: bool = False) -> pd.DataFrame:
        """With the user's own names for the columns that name things."""
        own = labels.loc[result["series"]].reset_index(drop=True)
        for ours, theirs in (("task", task), ("step", along if step else None)):
            if theirs and ours in result:
                own[theirs] = result[ours].to_numpy()
        return beside(own, result.drop(columns=["series", "task", "step"], errors="ignore").reset_index(drop=True))

    outliers, plans = spread.outliers(), spread.seeds_needed(difference)
    are_shared = any(group.model is not None for group in groups)
    overall = _overall(spread, runs=runs, bounds=bounds, drop_failed=drop_failed, match=match)
    shares = _shares(spread, are_shared=are_shared)
    tables = {
        "variance": labelled(spread.intervals, step=True),
        "seeds_needed": labelled(plans),
        "outliers": labelled(outliers, step=True),
        **{name: labelled(result) for name, result in (("shares", shares), ("overall", overall)) if len(result)},
    }
    findings = findings_of(spread)
    tables |= {"findings": labelled(findings.drop(columns=["question", "where"]))} if len(findings) else {}
    page = _page(spread, findings, shares, overall, outliers, plans, known_of_runs.get("diverged", {}))
    if threshold is not None and along is not None:
        medians, times = _arrivals(table, value, run, task, along, by, threshold=threshold, direction=direction)
        answers, section = arrival_section(spread, medians, times, threshold)
        page = _with_part(page, [*answers, *page.answers], section, ARRIVAL_METHOD)
        tables |= {"time_to_reach": labelled(medians), "arrivals": labelled(times)}
    if len(mapped := curve_map(spread)):
        answer, section = difference_section(spread, mapped)
        page = _with_part(page, [*page.answers, answer], section, run_map.METHOD)
        tables["map"] = labelled(mapped)
    if is_training_mean:
        meaning = (
            f"Each value of {value} is a mean over the training batches since the checkpoint before. For the score of "
            "the weights at that step, give geomjax.train a batch to evaluate."
        )
        cautions = [f"Not final scores. {meaning}", *page.cautions]
        page = dataclasses.replace(page, cautions=cautions, methods=[*page.methods, meaning])
    if bounds:
        page = dataclasses.replace(page, methods=[*page.methods, BOUNDED_METHOD])
    if has_variants and "seed" in table:
        keys = [name for name in (task, *by[:-1]) if name]
        final = _final_rows(spread, with_forks_as_seeds(table), value, run, task, by)
        page, more = with_conditions(
            page, final, value, keys, along, drop_failed=drop_failed, drawn=known_of_runs.get("drawn")
        )
        tables |= more
    page = dataclasses.replace(page, answers=at_most(page.answers, _MOST_ANSWERS))
    flags = {"value": value, "run": run, "task": task, "along": along, "by": by, "runs": runs, "bounds": bounds}
    flags |= {"drop_failed": drop_failed, "match": match, "threshold": threshold, "direction": direction}
    with open_store(out, "report") as store:
        store.begin(new_manifest(flags=flags | {"difference": difference}, inputs={}))
        store.save_tables(tables)
        path = store.folder / write_page(page, store.results).name
        if paper or store.has_paper:
            write_paper(page, store.manifest, store.results)
        store.finish()
    _LOG.info("Wrote %s.", path)
    return path


def _arrivals(
    table: pd.DataFrame, value: str, run: str, task: str | None, along: str, by: list[str], **goal: Any
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each cell's median time and each run's time, from the checkpoints as they were logged."""
    is_labelled = table.loc[:, [run, *filter(None, [task])]].notna().to_numpy().all(axis=1)
    keys: Any = run_keys(table, run, task, by)[is_labelled]
    table = table.loc[is_labelled]
    cells = {"_series": keys.get_level_values("series"), "_task": keys.get_level_values("task")}
    options = {"value": value, "run": run, "along": along, "by": list(cells), **goal}
    medians, times = (
        function(table.assign(**cells), **options).rename(columns=dict(zip(cells, CELL, strict=True)))
        for function in (stats.time_to_reach, stats.arrival_times)
    )
    return medians, times.astype({"run": str})


def _with_part(page: Page, answers: list[Answer], section: Section, method: str) -> Page:
    return dataclasses.replace(
        page, answers=answers, sections=[*page.sections, section], methods=[*page.methods, method]
    )


def _has_variants(table: pd.DataFrame, taken: list[str | None], run: str) -> bool:
    """Whether runs that no column in use tells apart were trained under different conditions."""
    if "variant" not in table or "variant" in taken or run not in table:
        return False
    keys = [name for name in taken[1:] if name and name in table and name != run]
    variants: Any = table.groupby(group_codes(table, keys))["variant"].nunique()
    return bool((variants > 1).any())


def _final_rows(
    spread: Spread, table: pd.DataFrame, value: str, run: str, task: str | None, by: list[str]
) -> pd.DataFrame:
    """Each run's result at the last step, with the user's own labels and its seed."""
    labels = table.loc[:, list(dict.fromkeys([*by, "seed", *filter(None, [task])]))]
    labels = labels.set_axis(run_keys(table, run, task, by))
    last = spread.at_last_step
    own = labels.loc[~labels.index.duplicated()].loc[pd.MultiIndex.from_frame(last.loc[:, [*CELL, "run"]])]
    results = {name: last[ours].to_numpy() for name, ours in ((value, "value"), ("step", "step"), (RECORD, RECORD))}
    # In the order of the table, whose first condition is the baseline.
    return own.assign(**results).loc[labels.index.drop_duplicates().intersection(own.index)].reset_index(drop=True)


def _series_labels(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    labels = table.loc[:, by].set_axis(group_codes(table, by))
    return labels.loc[~labels.index.duplicated()]


def spread_of(
    table: pd.DataFrame,
    value: str,
    run: str,
    task: str | None,
    along: str | None,
    by: list[str],
    bounds: tuple[float, float] | None = None,
    *,
    drop_failed: bool = False,
    match: bool = True,
) -> Spread:
    values, last = lined_up(table, value, run, task, along, by, match=match)
    place = [*CELL, "step"]
    limits = bounds or Bounds()
    intervals = stats.mean_interval(values, value="value", run="run", by=place, bounds=limits, drop_failed=drop_failed)
    labels = _series_labels(table, by)
    names = {series: series_name(row) for series, row in labels.to_dict("index").items()}
    return Spread(values, intervals.loc[:, [*place, *OVER_RUNS]], last, names, str(value), along, labels)


def _overall(spread: Spread, **options: Any) -> pd.DataFrame:
    """The mean over tasks of their last values."""
    if spread.at_last_step.loc[:, "task"].nunique() < 2:
        return pd.DataFrame()
    rows = spread.at_last_step.drop(columns="step")
    found = stats.mean_interval(rows, value="value", run="run", task="task", by="series", **options)
    return found.loc[:, ["series", *OVER_RUNS]]


def _shares(spread: Spread, *, are_shared: bool) -> pd.DataFrame:
    """series, factor, variance, its interval, and its share: of the last values among tasks, or else along the runs."""
    if spread.final.loc[:, "task"].nunique() > 1:
        rows, factors = spread.final, ["task", "run"] if are_shared else ["task"]
        names = {"run": "seed", "residual": "seed by task" if are_shared else "seed"}
    elif spread.values.loc[:, "step"].nunique() > 1 and len(spread.final):
        rows, factors = spread.values.merge(spread.final.loc[:, [*CELL, "run"]]), ["step", "run"]
        rows = rows.loc[~rows[RECORD]]
        names = {"step": str(spread.along), "run": "seed", "residual": f"seed by {spread.along}"}
    else:
        return pd.DataFrame()
    if (parents := parent_codes(rows["run"])) is not None:
        # What was the seed's share is split between the parents and their forks.
        names = {"run": "fork", "parent": "seed", "residual": names["residual"].replace("seed", "fork")}
        rows = rows.assign(parent=parents)
        factors = [factors[0], *["parent"] * bool(parents.any()), *factors[1:]]
    shown = list(dict.fromkeys(rows["series"]))[-MOST_PANELS:]  # Each fit takes a tenth of a second or more.
    found = stats.crossed_variance(rows.loc[rows["series"].isin(shown)], value="value", factors=factors, by="series")
    found = found.rename(columns={"estimate": "variance"}).assign(factor=found["factor"].replace(names))
    n_failed: Any = spread.at_last_step.groupby("series")[RECORD].sum()
    found["n_failed"] = found["series"].map(n_failed)
    return found.loc[:, ["series", "factor", "variance", "low", "high", "share", "n_units", "note", "n_failed"]]


def _page(
    spread: Spread,
    findings: pd.DataFrame,
    shares: pd.DataFrame,
    overall: pd.DataFrame,
    outliers: pd.DataFrame,
    plans: pd.DataFrame,
    diverged: Mapping[str, int],
) -> Page:
    answers, sections = holding_sections(findings)
    sections += spread.sections()
    means = sections[-1]
    if len(overall):
        last = spread.at_last_step.assign(task="all tasks", step=0)
        pooled = dataclasses.replace(
            spread,
            values=last,
            intervals=overall.assign(task="all tasks", step=0),
            last=last.groupby(CELL)["step"].max(),
            names={series: f"{name or spread.quantity}, averaged over tasks" for series, name in spread.names.items()},
            along=None,
        )
        sections.append(Section("Averaged over tasks", [pooled.listing()]))
        answers += pooled.answers(sections[-1]) if len(overall) == 1 else []
    answers += spread.answers(means, most=2 if answers else 4)
    named = shares.assign(result=[spread.names[series] or spread.quantity for series in shares.get("series", ())])  # pyright: ignore
    sections.append(_share_section(spread, named))
    answers += [share_answer("Where does the variance come from?", named, sections[-1])] if len(shares) else []
    apart, section = outlier_section(spread, outliers)
    sections += [spread.planning_section(plans), section]
    cautions = spread.cautions(diverged)
    values = spread.values
    sizes = [count(len(values.loc[:, ["task", "run"]].drop_duplicates()), "run")]
    if values.loc[:, "task"].nunique() > 1:
        runs: Any = values.groupby("task")["run"].nunique()
        sizes = [count(len(runs), "task"), f"up to {count(runs.max(), 'run')} each"]
    if spread.along:
        sizes.append(count(values.loc[:, "step"].nunique(), "checkpoint"))
    methods = [f"We analysed how {spread.quantity} varies with the seed ({', '.join(sizes)}).", *spread.methods()]
    if len(overall):
        methods.append(f"For the mean over tasks, {covers(overall)}.")
    if len(shares):
        methods.append("Variance is split by restricted maximum likelihood, with profile-likelihood intervals.")
    methods += [HOLDING_METHOD] if len(findings) else []
    return Page(
        f"How {spread.quantity} varies with the seed",
        subtitle=f"{', '.join(sizes)}.",
        answers=[*answers, apart],
        picture=spread.picture(),
        cautions=cautions,
        sections=sections,
        methods=[*methods, *cautions],
    )


def _share_section(spread: Spread, shares: pd.DataFrame) -> Section:
    if shares.empty:
        note = "With one task and one checkpoint, all variance within a series is the seed's."
        return Section("Shares of variance", [Note(note)])
    text = (
        "A random-effects model, fitted by restricted maximum likelihood. With several tasks it splits their last "
        "values. With one, it splits all checkpoints: the seed's share is then a lasting lead or lag."
    )
    if shares.loc[:, "series"].nunique() < spread.values.loc[:, "series"].nunique():
        text += f" These are the last {MOST_PANELS} series; geomjax variance --factors fits any others."
    return Section(
        "Shares of variance",
        [text, share_table(shares, "Each result's shares sum to 100%. They are also in shares.csv.")],
    )
