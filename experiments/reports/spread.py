"""How a value spreads over seeds: the tables, figures and sentences that both kinds of variance page share."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ... import stats
from ...stats.failures import RECORD, Tally
from ...stats.outliers import odd_one_out, outlying
from ..estimates.frames import stacked, where
from .aligning import CELL, INTERPOLATED
from .kit import (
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
    covers,
    interval_of,
    join,
    next_seed_clause,
    number,
    palette,
    percent,
    span,
    survives,
)

LEVEL = 0.05
MOST_PANELS, MOST_ROWS, MOST_SENTENCES = 12, 48, 6
_MOST_COLORS = 8  # With more tasks, bands and a legend would hide the curves.
_DIFFERENCES = (0.01, 0.02, 0.05)  # Of the mean, where the user names none.
READING = (
    "Brackets hold 95% intervals. That of the mean narrows as seeds are added. The next-seed interval does not: it "
    "holds what one new seed would give, if seeds spread normally and no rare kind of run is missing from these."
)
BOUNDED_METHOD = "The interval of a bounded score is cut at its range, and widened to that on the logit scale."
NEXT_SEED_METHOD = "A next-seed interval is a 95% prediction interval for one new seed, and assumes normal runs."


@dataclasses.dataclass(frozen=True)
class Spread:
    """Several runs' values. A *series* is one thing that was measured, and a *cell* is a series in one task.

    Attributes:
        values: series (a number), task, run, step and value, with a row for each run at each step; and whether the
            run had failed by then (RECORD), and whether the value is INTERPOLATED.
        intervals: series, task, step, and the columns of variance.csv; in `null`, any value that means no effect.
        last: The step of each cell's final result.
        names: Each series' name.
        quantity: What the values are, for axes.
        along: What the steps are called, or None where there is one.
    """

    values: pd.DataFrame
    intervals: pd.DataFrame
    last: pd.Series
    names: Mapping[int, str]
    quantity: str
    along: str | None

    @functools.cached_property
    def at_last_step(self) -> pd.DataFrame:
        """Each cell's rows at its last step, with those of failed runs."""
        return self.values.loc[self.values["step"] == self.values.join(self.last.rename("last"), on=CELL)["last"]]

    @functools.cached_property
    def final(self) -> pd.DataFrame:
        """The survivors' values there."""
        return self.at_last_step.loc[~self.at_last_step[RECORD], [*CELL, "run", "step", "value"]]

    @functools.cached_property
    def final_intervals(self) -> pd.DataFrame:
        return self.intervals.merge(self.at_last_step.loc[:, [*CELL, "step"]].drop_duplicates())

    def only(self, series: Any) -> "Spread":
        values, intervals = (table.loc[table["series"].isin(series)] for table in (self.values, self.intervals))
        return dataclasses.replace(self, values=values, intervals=intervals)

    def outliers(self) -> pd.DataFrame:
        """series, task, run, step, value, and the mean and sd of the cell's other runs. All cells are one family."""
        cells, rows = [own for _, own in self.final.groupby(CELL)], []
        for own in cells:
            values = own["value"].to_numpy(float)
            if places := outlying(values, LEVEL / len(cells)):
                others = np.delete(values, places)
                rows.append(own.iloc[places].assign(others_mean=others.mean(), others_sd=others.std(ddof=1)))
        return pd.concat(rows) if rows else self.final.iloc[:0].assign(others_mean=[], others_sd=[])

    def seeds_needed(self, difference: float | None) -> pd.DataFrame:
        """series, task, difference, and the seeds with which a t-test finds it between two unpaired conditions."""
        rows = self.at_last_step
        size: Any = rows.groupby(CELL)["value"].transform("mean").abs()
        plans = []
        for step in [pd.Series(difference, size.index)] if difference else [share * size for share in _DIFFERENCES]:
            scaled = rows.assign(difference=step, value=rows["value"] / step.where(step > 0))
            plans.append(stats.seeds_needed(scaled, value="value", run="run", by=[*CELL, "difference"], difference=1))
        table = pd.concat(plans).sort_values([*CELL, "difference"], ignore_index=True)
        return table.loc[:, [*CELL, "difference", "seeds", "low", "high", "n_runs", "note", "n_failed"]]

    def name_of(self, row: Any) -> str:
        parts = [self.names[row["series"]], row["task"] if self.values.loc[:, "task"].nunique() > 1 else ""]
        return ", ".join(part for part in parts if part) or self.quantity

    def sentences(self) -> list[str]:
        """How large, how sure and over what: for each cell, or for the few whose seeds spread most."""
        rows = self.final_intervals
        lead = []
        if len(rows) > MOST_SENTENCES:
            lead = [f"Of {len(rows):,} results, these {MOST_SENTENCES} vary most between seeds."]
            rows = rows.sort_values("seed_sd", ascending=False, kind="stable").head(MOST_SENTENCES).sort_index()
        return lead + [self._sentence(row) for row in rows.to_dict("records")]

    def failure_findings(self, diverged_at: Mapping[str, int] | None = None) -> list[Finding]:
        """Names the runs that failed, with their rate. It is empty if none did."""
        lines, seen = [], set()
        has_failed = self.values.groupby(CELL)[RECORD].transform("any")
        for (series, task), own in self.values.loc[has_failed].groupby(CELL):  # pyright: ignore
            failed = own.loc[own[RECORD]].groupby("run")["step"].min()
            if (cell := (task, *failed.index)) in seen:  # One run fails in all its series.
                continue
            seen.add(cell)
            names = tuple(self._failed_run(str(run), step, diverged_at or {}) for run, step in failed.items())
            tally = Tally(names, len(failed), own.loc[:, "run"].nunique())
            lines.append(f"{self.name_of({'series': series, 'task': task})}: {tally}.")
        if not lines:
            return []
        if len(lines) > MOST_SENTENCES:
            lines[MOST_SENTENCES:] = [f"Runs failed in {len(lines) - MOST_SENTENCES:,} more results: see variance.csv."]
        return [Finding("\n".join([*lines, "Estimates are of the survivors."]), label="Failed runs.")]

    def _failed_run(self, run: str, step: float, diverged_at: Mapping[str, int]) -> str:
        name = f"run {run}" if run.isdigit() else run
        if run in diverged_at:
            return f"{name} at step {diverged_at[run]:,}"
        return f"{name} by {self.along} {step:,.10g}" if self.along else name

    def matching_findings(self) -> list[Finding]:
        """Says what was done to set like beside like. It is empty if nothing was."""
        lines = []
        cells = (
            self.values.loc[:, CELL]
            .drop_duplicates()
            .merge(self.at_last_step.loc[:, CELL].drop_duplicates(), "left", indicator=True)
        )
        absent = [
            self.name_of(row).replace(", ", "/") for row in cells.loc[cells["_merge"] == "left_only"].to_dict("records")
        ]
        if self.last.nunique() == 1 and (absent or self.values["step"].max() > self.last.iloc[0]):
            step = f"{self.along} {self.last.iloc[0]:,.10g}"
            lines.append(
                f"Results are compared at {step}, the last that {'nearly ' if absent else ''}all reach with most of "
                "their runs. Later values are in the curves and in variance.csv."
            )
            lines += [f"Left out, having no value at {step}: {join(absent)}."] if absent else []
        elif self.last.nunique() > 1:
            lines.append(f"Each result is at its own last {self.along}, so they are not to be compared.")
        if self.values.loc[:, INTERPOLATED].any():
            lines.append(f"Where runs logged at different values of {self.along}, they are interpolated linearly.")
        return [Finding("\n".join(lines), label="Like with like.")] if lines else []

    def sections(self) -> Iterator[Section]:
        """Each seed's curve, and its last value beside both intervals."""
        if self.along and self.values.loc[:, "step"].nunique() > 1:
            yield Section("Each seed's curve", [self._curves_figure()])
        blocks = [self._seeds_figure(), self.listing()] if len(self.final_intervals) else [Note("No run has a value.")]
        yield Section("The mean and the next seed", blocks)

    def methods(self) -> list[str]:
        """For a paper: how many runs there are, and how they were summed up."""
        rows = self.final_intervals
        if rows.empty:
            return []
        fewest, most = (int(n) for n in rows["n_runs"].agg(["min", "max"]))
        first, last = rows["step"].agg(["min", "max"])
        runs = count(most, "run") if fewest == most else f"{fewest} to {most} runs"
        steps = f"{last:,.10g}" if first == last else f"{first:,.10g} to {last:,.10g}"
        when = f", at {self.along} {steps}" if self.along else ""
        sentences = [f"Each final result is the mean of {runs}{when}.", mean_method(rows)]
        if rows.loc[:, "next_low"].notna().any():
            sentences.append(NEXT_SEED_METHOD)
        return [*sentences, "Outlying runs were sought by Rosner's generalised ESD test at 5%, and none was removed."]

    def listing(self) -> Table:
        return Table(
            pd.DataFrame(map(self._cells, self.final_intervals.to_dict("records"))), "All are in variance.csv."
        )

    def outlier_section(self, outliers: pd.DataFrame) -> tuple[Finding, Section]:
        """Names the runs that lie apart, and those that stop early."""
        runs = self.values.loc[:, [*CELL, "run"]].drop_duplicates().merge(self.final_intervals.loc[:, CELL])
        lacking = runs.merge(self.at_last_step, "left").loc[lambda rows: rows["step"].isna()]
        has_tasks: Any = (
            self.values.loc[:, "task"].nunique() > 1 and self.values.groupby("run")["task"].nunique().max() > 1
        )
        unfinished = list(dict.fromkeys(lacking["run"] + " of " + lacking["task"] if has_tasks else lacking["run"]))
        most: Any = self.final.groupby(CELL).size().max() if len(self.final) else 0
        if len(outliers):
            lines = [
                f"{row['run']} lies apart: {self.name_of(row)} is {row['value']:.4g}, where the other runs have "
                f"{row['others_mean']:.4g} with a standard deviation of {row['others_sd']:.2g}."
                for row in outliers.drop_duplicates(["task", "run"]).head(MOST_SENTENCES).to_dict("records")
            ]
            lines.append("Outlying runs stay in every interval, which they make less trustworthy.")
        else:
            caveat = ", though so few runs can hide much" if most < 5 else ""
            when = f" at the last {self.along}" if self.along else ""
            lines = [f"No run lies further from the others than chance allows{when}{caveat}."]
        untested = [
            own.iloc[place]
            for _, own in self.final.groupby(CELL)
            if len(own) < 10 and (place := odd_one_out(own["value"].to_numpy(float))) is not None
        ]
        if untested and not len(outliers):
            lines = []
        lines += [
            f"{row['run']} alone differs: {self.name_of(row)} is {row['value']:.4g}. "
            "The other runs tie, so no test applies."
            for row in untested[:MOST_SENTENCES]
        ]
        if unfinished:
            lines.append(f"Left out for lack of a last value: {count(len(unfinished), 'run')} ({join(unfinished)}).")
        blocks: list[Block] = [
            Finding("\n".join(lines)),
            "The test is Rosner's generalised ESD, at 5% over all results together. It sets aside up to a fifth of the "
            "runs in turn, and two among seven or more. More failures than that can hide each other.",
        ]
        if len(outliers):
            named = outliers.assign(series=[self.name_of(row) for row in outliers.to_dict("records")])
            blocks.append(Table(named.drop(columns=["task", "step"]), "All are in outliers.csv.", digits=4))
        section = Section("Outlying seeds", blocks)
        return Finding("\n".join(lines), label="Outlying seeds.", section=section), section

    def planning_section(self, plans: pd.DataFrame) -> Section:
        plans = plans.dropna(subset="difference").astype(dict.fromkeys(["seeds", "low", "high"], float))
        rows = [
            {
                "result": self.name_of(row),
                "difference": f"{row['difference']:.3g}",
                "seeds": number(row["seeds"], 0),
                "if the spread is at either end of its interval": (
                    f"{number(row['low'], 0)} to {number(row['high'], 0)}"
                ),
            }
            for row in plans.to_dict("records")
            if row["difference"]
        ]
        text = (
            "With this many seeds in each of two unpaired conditions that spread like these runs, a t-test finds the "
            f"difference four times in five. Unless one was given, differences are {join(map(percent, _DIFFERENCES))} "
            "of the mean. Conditions that share their seeds often need fewer."
        )
        return Section("Seeds needed", [text, Table(pd.DataFrame(rows), "All are in seeds_needed.csv.")])

    def _sentence(self, row: Any) -> str:
        when = f" at {self.along} {row['step']:,.10g}" if self.along else ""
        digits, runs = digits_for(row), count(int(row["n_runs"]), "run")
        size = f"{self.name_of(row)}{when}: {interval_of(row, digits)}"
        if row["n_failed"] and not row["n_runs"]:
            return f"{self.name_of(row)}{when}: every run failed."
        if math.isnan(row["low"]):
            return f"{size} in {runs}, with no interval ({row['note']})."
        size += f" over {row['generalises_over']} ({runs}){next_seed_clause(row, digits)}"
        null = row.get("null", math.nan)
        if survives({end: row[end] - null for end in ("next_low", "next_high")}):
            size += f"; that it is {'above' if row['estimate'] > null else 'below'} {null:g} survives a change of seed"
        return f"{size}{failure_clause(row)}."

    def _cells(self, row: Any) -> dict[str, Any]:
        digits = digits_for(row)
        return {
            "result": self.name_of(row),
            "runs": f"{row['n_runs']:.0f} (+{row['n_failed']:.0f} failed)" if row["n_failed"] else int(row["n_runs"]),
            "mean [95%]": interval_of(row, digits),
            "next seed": span(row["next_low"], row["next_high"], digits),
            "sd": f"{number(row['seed_sd'], 3)} (log)"
            if _says_logarithm(row["note"])
            else number(row["seed_sd"], digits),
            "over": row["generalises_over"],
            "note": row["note"],
        }

    def _curves_figure(self) -> Figure:
        looks, shown = palette(self.values["task"]), list(dict.fromkeys(self.values["series"]))
        has_runs = len(looks) <= _MOST_COLORS
        caption = "Thin lines are single runs. Bands hold 95% intervals of the mean, and dashes those of the next seed."
        if not has_runs:
            caption = "Each line is the mean of one task's runs. variance.csv has their intervals."
        if len(shown) > MOST_PANELS:
            caption += f" These are the last {MOST_PANELS} of {len(shown)} series."
        panels = []
        for series in shown[-MOST_PANELS:]:
            one = self.only([series])
            rows = self._marks(one.values, one.intervals)
            panel = Curves(
                rows if has_runs else where(rows, mark="mean").drop(columns=["low", "high", "next_low", "next_high"]),
                "step",
                series="task",
                run="run",
                outer="next",
                title=self.names[series],
                xlabel=self.along or "",
                ylabel=self.quantity,
            )
            panels.append(panel)
        return Figure("curves", caption, panels, looks=looks, has_legend=has_runs and len(looks) > 1)

    def _seeds_figure(self) -> Figure:
        caption = (
            "Dots are single runs. Thick lines are 95% intervals of the mean, and thin ones those of the next seed."
        )
        if len(self.final_intervals) > MOST_ROWS:
            caption += f" These are the last {MOST_ROWS} of {len(self.final_intervals):,} results."
        means = self.final_intervals.tail(MOST_ROWS)
        means = means.assign(row=range(len(means)), result=list(map(self.name_of, means.to_dict("records"))))
        panel = Intervals(
            self._marks(self.final.merge(means.loc[:, [*CELL, "row", "result"]]), means),
            Names("row", "result"),
            series="task",
            run="run",
            outer="next",
            rules=dict.fromkeys(means["null"].dropna() if "null" in means else (), ""),
            xlabel=self.quantity,
        )
        return Figure("seeds", caption, [panel], looks=palette(self.values["task"]), has_legend=False)

    def _marks(self, values: pd.DataFrame, intervals: pd.DataFrame) -> pd.DataFrame:
        """Means and single runs in one table, with their series by name."""
        runs = values.drop(columns=[RECORD, INTERPOLATED], errors="ignore")
        table = stacked({"mean": intervals, "one run": runs}, "mark")
        return table.assign(series=[self.names[series] or self.quantity for series in table["series"]])


def mean_method(means: pd.DataFrame) -> str:
    """Of results from `stats.mean_interval` over runs."""
    is_crossed = means.dropna(subset="low")["generalises_over"].str.contains(" and ").any()
    how = "Student's t, combined with a bootstrap of the data" if is_crossed else "Student's t"
    has_logarithms = any(map(_says_logarithm, means["note"]))
    logs = " Perplexities and their ratios are averaged as logarithms." if has_logarithms else ""
    return f"Means over runs use {how}; {covers(means)}.{logs}"


def _says_logarithm(note: object) -> bool:
    return "logarithm" in str(note)


def diverged_sentence(diverged: Mapping[str, int]) -> str:
    named = join((f"{run} at step {step:,}" for run, step in diverged.items()), most=len(diverged))
    return f"{count(len(diverged), 'run')} diverged: {named}. Later estimates are of the survivors."


def failure_clause(row: Any) -> str:
    """To end a sentence on a result from `stats`."""
    if not row["n_failed"]:
        return ""
    barred = ", and says nothing of the next seed" if math.isnan(row["next_low"]) else ""
    return f"; {count(int(row['n_failed']), 'run')} failed, so this is of the survivors{barred}"


def digits_for(row: Any) -> int:
    """Enough decimals to show two figures of the interval's width, or three of an estimate that has none."""
    width = row["high"] - row["low"]
    size = width if width > 0 else abs(row["estimate"]) / 10
    return int(np.clip(1 - math.floor(math.log10(size)), 0, 8)) if 0 < size < math.inf else 2


def series_name(labels: Mapping[Any, Any]) -> str:
    """Such as "layer 2, bias, cosine". Empty labels are left out."""
    known = {name: cell for name, cell in labels.items() if pd.notna(cell)}
    numbers = {
        name: f"{name} {cell:.10g}" if isinstance(cell, float) else f"{name} {cell}" for name, cell in known.items()
    }
    return ", ".join(cell if isinstance(cell, str) else numbers[name] for name, cell in known.items())
