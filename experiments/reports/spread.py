"""How a value spreads over seeds: the tables, figures and answers that the pages over runs share."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ... import stats
from ...stats import forks
from ...stats.failures import RECORD, Tally
from ...stats.outliers import outlying
from ..estimates.frames import ENDS, stacked, where
from .aligning import CELL, INTERPOLATED
from .kit import (
    CANNOT_TELL,
    RUNS_FAILED,
    TOO_FEW,
    Answer,
    Block,
    Curves,
    Figure,
    Note,
    Section,
    Table,
    count,
    covers,
    interval,
    interval_of,
    join,
    number,
    palette,
    span,
)
from .shapes import quantities_of, shaped

LEVEL = 0.05
ROUNDING = 1e-6  # Runs that differ by less than this share of their mean do not vary.
MOST_PANELS, MOST_SENTENCES = 12, 6
_MOST_COLORS = 8  # With more tasks, bands and a legend would hide the curves.
_DIFFERENCES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)  # Of the mean, where the user names none.
_PLANS = 3  # For each result.
_SMALLEST_EFFECT = 0.2  # In standard deviations between seeds: Cohen's "small", which takes 394 seeds to find.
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
        labels: The keys of each series, by its number. They decide the shape of the figures.
    """

    values: pd.DataFrame
    intervals: pd.DataFrame
    last: pd.Series
    names: Mapping[int, str]
    quantity: str
    along: str | None
    labels: pd.DataFrame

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
            values, unit = own["value"].to_numpy(float), forks.tested_units(own["run"])
            if apart := outlying(np.bincount(unit, values) / np.bincount(unit), LEVEL / len(cells)):
                places = [place for one in apart for place in np.flatnonzero(unit == one)]
                others = np.delete(values, places)
                rows.append(own.iloc[places].assign(others_mean=others.mean(), others_sd=others.std(ddof=1)))
        return pd.concat(rows) if rows else self.final.iloc[:0].assign(others_mean=[], others_sd=[])

    def seeds_needed(self, difference: float | None) -> pd.DataFrame:
        """series, task, difference, and the seeds with which a t-test finds it between two unpaired conditions.

        The default differences are the first few shares of the mean that are not lost in the noise between seeds.
        """
        rows = self.at_last_step.loc[:, [*CELL, "run", "value", RECORD]]
        cells: Any = rows.groupby(CELL)["value"].agg(["mean", "std"]).reset_index()
        if difference:
            asked = cells.assign(difference=difference)
        else:
            asked = cells.merge(pd.DataFrame({"share": _DIFFERENCES}), "cross")
            asked = asked.assign(difference=asked["share"] * asked["mean"].abs())
            is_lost = asked["difference"] < _SMALLEST_EFFECT * asked["std"]
            is_fixed = asked["std"] <= ROUNDING * asked["mean"].abs()
            asked = asked.loc[(asked["difference"] > 0) & ~is_lost & ~is_fixed].groupby(CELL).head(_PLANS)
        rows = rows.merge(asked.loc[:, [*CELL, "difference"]])
        columns = [*CELL, "difference", "seeds", "low", "high", "n_runs", "note", "n_failed"]
        if rows.empty:
            return pd.DataFrame(columns=columns)
        scaled = rows.assign(value=rows["value"] / rows["difference"])
        table = stats.seeds_needed(scaled, value="value", run="run", by=[*CELL, "difference"], difference=1)
        return table.sort_values([*CELL, "difference"], ignore_index=True).loc[:, columns]

    def labels_of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The keys and then the task of these rows, which have the columns of CELL."""
        labels = self.labels.rename(columns={"task": "task "}).loc[rows["series"]].reset_index(drop=True)
        return labels.assign(task=rows["task"].to_numpy())

    def name_of(self, row: Any) -> str:
        parts = [self.names[row["series"]], row["task"] if self.values.loc[:, "task"].nunique() > 1 else ""]
        return ", ".join(part for part in parts if part) or self.quantity

    def answers(self, section: Section | None, most: int = 4) -> list[Answer]:
        """What the next seed will give: in each cell, or if there are more than `most`, where seeds spread most."""
        rows = self.final_intervals
        if len(rows) <= most:
            return [self._answer(row, section) for row in rows.to_dict("records")]
        row = rows.loc[rows["seed_sd"].fillna(-1).idxmax()].to_dict()
        size = interval(row["estimate"], row["next_low"], row["next_high"], digits_for(row))
        meaning = "its mean" + ("" if math.isnan(row["next_low"]) else ", with the next seed's interval")
        question = f"Which of {len(rows):,} results varies most between seeds?"
        said = TOO_FEW if math.isnan(row["seed_sd"]) else self.name_of(row)
        return [Answer(question, said, size, meaning, section=section)]

    def cautions(self, diverged_at: Mapping[str, int] | None = None) -> list[str]:
        """Names the runs that failed or stop early, and says what was done to set like beside like."""
        parts = (self._failures(diverged_at or {}), self._matching(), fork_cautions(set(self.values["run"])))
        return [" ".join(lines) for lines in parts if lines]

    def _failures(self, diverged_at: Mapping[str, int]) -> list[str]:
        lines, seen = [], set()
        has_failed = self.values.groupby(CELL)[RECORD].transform("any")
        for (series, task), own in self.values.loc[has_failed].groupby(CELL):  # pyright: ignore
            failed = own.loc[own[RECORD]].groupby("run")["step"].min()
            if (cell := (task, *failed.index)) in seen:  # One run fails in all its series.
                continue
            seen.add(cell)
            names = tuple(self._failed_run(str(run), step, diverged_at) for run, step in failed.items())
            runs = own.loc[:, "run"].unique()
            tally = Tally(
                names, len(failed), len(runs), forks_a_parent=len(runs) / len(set(map(forks.parent_of, runs)))
            )
            lines.append(f"{self.name_of({'series': series, 'task': task})}: {tally}.")
        if not lines:
            return []
        if len(lines) > MOST_SENTENCES:
            lines[MOST_SENTENCES:] = [f"Runs failed in {len(lines) - MOST_SENTENCES:,} more results: see variance.csv."]
        return [*lines, "Estimates are of the survivors."]

    def _failed_run(self, run: str, step: float, diverged_at: Mapping[str, int]) -> str:
        name = f"run {run}" if run.isdigit() else run
        if run in diverged_at:
            return f"{name} at step {diverged_at[run]:,}"
        return f"{name} by {self.along} {step:,.10g}" if self.along else name

    def _matching(self) -> list[str]:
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
        runs = self.values.loc[:, [*CELL, "run"]].drop_duplicates().merge(self.final_intervals.loc[:, CELL])
        lacking = runs.merge(self.at_last_step, "left").loc[lambda rows: rows["step"].isna()]
        has_tasks: Any = self.values.groupby("run")["task"].nunique().max() > 1
        if early := dict.fromkeys(lacking["run"] + " of " + lacking["task"] if has_tasks else lacking["run"]):
            lines.append(f"Left out for lack of a last value: {count(len(early), 'run')} ({join(early)}).")
        return lines

    @property
    def has_curves(self) -> bool:
        return bool(self.along and self.values.loc[:, "step"].nunique() > 1)

    def picture(self) -> Figure | None:
        """For the first screen: the curves of one or two series, and otherwise the last values."""
        is_few = self.values.loc[:, "series"].nunique() <= 2
        if self.has_curves and (is_few or self.final.empty):
            return self.curves_figure()
        return self._last_values[1] if len(self.final) else None

    def sections(self) -> Iterator[Section]:
        """Each seed's curve, and its last value beside both intervals."""
        if self.has_curves:
            yield Section("Each seed's curve", [self.curves_figure()])
        blocks: list[Block] = [self.seeds_figure()] if len(self.final) else [Note("No run has a value.")]
        yield Section("The mean and the next seed", [*blocks, self.listing(), READING])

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
        steps = list(set(self.final_intervals["step"]))
        when = f" at {self.along} {steps[0]:,.10g}" if self.along and len(steps) == 1 else ""
        caption = f"The mean {self.quantity} over runs{when}, with the standard deviation between seeds."
        rows = pd.DataFrame(map(self._cells, self.final_intervals.to_dict("records")))
        return Table(rows if len(steps) > 1 else rows.drop(columns="at", errors="ignore"), caption)

    def planning_section(self, plans: pd.DataFrame) -> Section:
        plans = plans.astype(dict.fromkeys(["seeds", "low", "high"], float))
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
        ]
        shares = join(f"{share:.0%}" for share in _DIFFERENCES)
        blocks: list[Block] = [
            "With this many seeds in each of two unpaired conditions that spread like these runs, a t-test finds the "
            "difference four times in five. Conditions that share their seeds often need fewer. Unless a difference "
            f"was given, they are the first {_PLANS} of {shares} of the mean that reach a "
            "fifth of the standard deviation between seeds."
        ]
        if rows:
            blocks.append(Table(pd.DataFrame(rows), "The seeds to train, as in seeds_needed.csv."))
        if unplanned := len(self.final_intervals) - len(plans.drop_duplicates(CELL)):
            blocks.append(Note(f"Left out for being near zero or constant: {count(unplanned, 'result')}."))
        return Section("Seeds needed", blocks)

    def _answer(self, row: Any, section: Section | None) -> Answer:
        name = self.name_of(row)
        name = f"{self.quantity} in {name}" if name == row["task"] else name
        question, digits = f"What will the next seed give for {name}?", digits_for(row)
        if not row["n_runs"]:
            return Answer(question, "Every run failed" if row["n_failed"] else CANNOT_TELL, section=section)
        meaning = f"the mean of {count(int(row['n_runs']), 'run')}"
        meaning += f" at {self.along} {row['step']:,.10g}" if self.along else ""
        if not math.isnan(row["next_low"]):
            said = f"{number(row['next_low'], digits)} to {number(row['next_high'], digits)}"
        elif row["n_failed"]:
            said, meaning = RUNS_FAILED, f"{meaning}; {row['n_failed']:.0f} more failed"
        else:
            said, meaning = TOO_FEW if row["n_runs"] < 2 else CANNOT_TELL, f"{meaning}; {row['note']}"
        return Answer(question, said, interval_of(row, digits), meaning, section=section)

    def _cells(self, row: Any) -> dict[str, Any]:
        digits = digits_for(row)
        return {
            "result": self.name_of(row),
            "at": f"{self.along} {row['step']:,.10g}",
            "runs": runs_cell(row),
            "mean [95%]": interval_of(row, digits),
            "next seed": span(row["next_low"], row["next_high"], digits),
            "sd": f"{number(row['seed_sd'], 3)} (log)"
            if _says_logarithm(row["note"])
            else number(row["seed_sd"], digits),
            "over": row["generalises_over"],
            "note": row["note"],
        }

    def curves_figure(self) -> Figure:
        """Each run's curve, under the mean of its task."""
        return self._curves

    def seeds_figure(self) -> Figure:
        """The last values, in the shape that their labels have."""
        return self._last_values[0]

    @functools.cached_property
    def _curves(self) -> Figure:
        looks, labels = palette(self.values["task"]), self.labels.loc[self.values["series"].unique()]
        has_runs, n_series = len(looks) <= _MOST_COLORS, len(labels)
        if n_series > MOST_PANELS and "layer" in labels:
            labels = labels.loc[labels["layer"] == labels["layer"].max()]
        labels = labels.head(MOST_PANELS)
        caption = f"The mean {self.quantity} by {self.along}. "
        has_next = len(looks) == 1  # Several tasks' dashes would hide the curves.
        if has_runs:
            caption += "Thin lines are single runs. Bands hold 95% intervals of the mean"
            caption += ", and dashes those of the next seed." if has_next else "."
        else:
            caption += "Each line is the mean of one task's runs."
        if len(labels) < n_series:
            caption += f" Of {n_series:,} results, these are {len(labels)}{' in the last layer' * ('layer' in labels)}."
        panels = []
        for series, quantity in zip(labels.index, quantities_of(labels, self.quantity), strict=True):
            one = self.only([series])
            rows = self._marks(one.values, one.intervals)
            panel = Curves(
                rows if has_runs else where(rows, mark="mean").drop(columns=["low", "high", "next_low", "next_high"]),
                "step",
                series="task",
                run="run",
                outer="next" if has_next else None,
                title="" if self.names[series] == quantity else self.names[series],
                xlabel=self.along or "",
                ylabel=quantity,
            )
            panels.append(panel)
        return Figure("curves", caption, panels, looks=looks, has_legend=has_runs and len(looks) > 1)

    @functools.cached_property
    def _last_values(self) -> tuple[Figure, Figure]:
        means = self.final_intervals
        runs = self.final.merge(means.loc[:, CELL].assign(row=range(len(means)))).loc[:, ["row", "run", "value"]]
        results = means.filter([*ENDS, "next_low", "next_high", "null", "starred"])
        return shaped("seeds", self.labels_of(means), results, self.quantity, "seeds", runs)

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


def at_most(answers: Sequence[Answer], most: int) -> list[Answer]:
    """Keeps a first screen short. The last answers that are left open go first, as their sections say no more."""
    is_open = [answer.verdict in (TOO_FEW, CANNOT_TELL) for answer in answers]
    kept = sorted(range(len(answers)), key=lambda n: (is_open[n] and n >= most // 2, n))[:most]
    return [answers[n] for n in sorted(kept)]


def runs_cell(row: Any) -> str | int:
    """How many runs stand behind a result from `stats`, and how many more failed."""
    return f"{row['n_runs']:.0f} (+{row['n_failed']:.0f} failed)" if row["n_failed"] else int(row["n_runs"])


def digits_for(row: Any) -> int:
    """Enough decimals to show two figures of the interval's width, or three of an estimate that has none."""
    width = row["high"] - row["low"]
    size = width if width > ROUNDING * abs(row["estimate"]) else abs(row["estimate"]) / 10
    return int(np.clip(1 - math.floor(math.log10(size)), 0, 8)) if 0 < size < math.inf else 2


def fork_cautions(runs: Collection[Any]) -> list[str]:
    """Says that forks are not seeds. It is empty where no run is one."""
    note = forks.note_of(len(runs), len(set(map(forks.parent_of, runs))))
    return [f"The {note} in every interval and test, since forks share their parent's luck."] if note else []
