"""From several runs' sums to intervals over seeds and units together, and to paired differences."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.errors import InputError

from ... import stats
from ...stats.failures import RECORD
from ...stats.results import join_notes
from .differences import against_baseline, paired_differences, with_adjusted_p
from .estimate import ABOUT, GROUP, NO_UNITS, TRAITS, added_within, keys_of, presented, unlogged
from .frames import ENDS, group_numbers, groups_of

OVER_RUNS = [*ENDS, "next_low", "next_high", "seed_sd", "n_runs", *ABOUT, "n_failed"]
PAIRED = [*OVER_RUNS[:-1], "p", "p_adjusted", "n_failed"]  # The columns of paired.csv, after its labels.
_MODEL = "model number"
_MIXED_STEPS = "the runs are at different steps"
_UNPAIRED = "the runs' tokenizers differ, so their units cannot be paired"


class AtStep(NamedTuple):
    """Several runs at one step. Its step is empty where their steps differ."""

    by_run: pd.DataFrame
    variance: pd.DataFrame
    paired: pd.DataFrame
    nulls: pd.DataFrame  # The keys of the metrics that are changes, and in `null` the value that means none.


class OverRuns:
    """Several runs' sums at one step, with a row of `runs` for each: task, run, seed, step and any variant.

    A run that has failed has None for its sums and its tokenizer.
    """

    def __init__(
        self, runs: pd.DataFrame, sums: Sequence[pd.DataFrame | None], tokenizers: Sequence[str | None]
    ) -> None:
        self._runs, self._tokenizers = runs.reset_index(drop=True), pd.Series(tokenizers)
        self.conditions = [name for name in ("task", "variant") if name in runs]
        known: Any = {model: rows for model, rows in enumerate(sums) if rows is not None}
        rows = pd.concat(known, names=[_MODEL])
        self.keys = keys_of(rows)
        for name in {*self.keys} & {*runs.columns, *OVER_RUNS, RECORD, "value", "condition", "baseline", "series"}:
            raise InputError(f"tables over runs have a column {name!r} of their own. Give that key another name.")
        rows = rows.reset_index(level=0).reset_index(drop=True)
        rows[GROUP] = group_numbers(rows, self.keys)
        self._labels = rows.drop_duplicates(GROUP).set_index(GROUP).loc[:, [*self.keys, *TRAITS]]
        self._cells = added_within(rows, [GROUP, _MODEL, "unit"])
        totals = added_within(self._cells, [GROUP, _MODEL])
        self._values = totals.loc[:, [GROUP, _MODEL]].assign(
            value=totals["total"] / totals["weight"].where(totals["weight"] > 0), whole=totals["weight"]
        )
        # Where nothing was counted, a value is undefined. Where something was, it has to be a number.
        self._values[RECORD] = (totals["weight"] > 0) & ~np.isfinite(totals["total"])
        failed = [
            pd.DataFrame({GROUP: self._labels.index, _MODEL: model, RECORD: True})
            for model, rows in enumerate(sums)
            if rows is None
        ]
        self._values = pd.concat([self._values, *failed], ignore_index=True)

    def tables(self) -> AtStep:
        has_sums = self._tokenizers.notna()
        steps = set(self._runs.loc[has_sums, "step"])
        step = steps.pop() if len(steps) == 1 else None
        variance, paired = self._variance(), self._paired()
        variance.insert(len(self.conditions), "step", pd.array([step] * len(variance), "Int64"))
        paired.insert(2, "step", pd.array([step] * len(paired), "Int64"))
        if step is None:
            for table in (variance, paired):
                table["note"] = [join_notes(note, _MIXED_STEPS) for note in table["note"]]
        changes = self._labels.loc[self._labels["is_change"]]
        nulls = changes.loc[:, self.keys].assign(null=changes["is_log"].astype(float))
        return AtStep(self._by_run(), variance, paired, nulls)

    def _by_run(self) -> pd.DataFrame:
        rows = self._values.join(self._labels, on=GROUP).join(self._runs, on=_MODEL).sort_values([_MODEL, GROUP])
        rows["value"] = unlogged(rows["value"], rows["is_log"])
        return rows.loc[:, [*self._runs.columns, *self.keys, "value", RECORD]]

    def _variance(self) -> pd.DataFrame:
        """A row for each condition and metric, over new seeds and units."""
        tables = []
        for _, members in self._runs.groupby(self.conditions, sort=False):
            condition = {name: members[name].iloc[0] for name in self.conditions}
            for rows, unit, note in self._observations(members.index):
                rows = rows.assign(run=pd.Categorical(rows[_MODEL].map(members["run"].get), members["run"].unique()))
                found = stats.mean_interval(rows, value="value", run="run", sentence=unit, by=GROUP)
                tables.append(self._described(found, note).assign(**condition))
        return pd.concat(tables).loc[:, [*self.conditions, *self.keys, *OVER_RUNS]]

    def _paired(self) -> pd.DataFrame:
        """Each condition less its baseline, where they share seeds, paired by seed and by unit. Logs stay logs."""
        runs = self._runs.assign(condition=groups_of(self._runs))
        families = [rows for _, rows in runs.groupby("task", sort=False)] if "variant" in runs else [runs]
        tables = []
        for pair in (pair for family in families for pair in against_baseline(family["condition"])):
            two = runs.loc[runs["condition"].isin(pair)].dropna(subset="seed")
            if two.duplicated(["condition", "seed"]).any():
                continue  # Runs that repeat a seed have no one partner.
            partners = two.loc[two.duplicated("seed", keep=False), ["condition", "seed"]]
            for rows, unit, note in self._observations(partners.index) if len(partners) else ():
                rows = rows.join(partners.rename(columns={"condition": "variant"}), on=_MODEL)
                if rows.loc[:, "variant"].nunique() == 2:
                    found = paired_differences(rows, [pair], by=[GROUP], sentence=unit)
                    tables.append(self._described(found, note, is_difference=True))
        columns = ["condition", "baseline", *self.keys, *PAIRED]
        return with_adjusted_p(pd.concat(tables)).loc[:, columns] if tables else pd.DataFrame(columns=columns)

    def _observations(self, members: pd.Index) -> Iterator[tuple[pd.DataFrame, str | None, str]]:
        """Tables of group, model and value, each with the name of its column of units, if any, and a note."""
        values = self._values.loc[self._values[_MODEL].isin(list(members))]
        is_undefined = ~values[RECORD] & values["value"].isna()
        values = values.loc[~is_undefined | is_undefined.groupby(values[GROUP]).transform("all")]
        cells = self._cells.loc[self._cells[_MODEL].isin(list(members))]
        units = cells.loc[(cells["unit"] != NO_UNITS) & (cells["weight"] > 0), [GROUP, "unit"]].drop_duplicates()
        n_units = units.groupby(GROUP).size()
        units = units.loc[units[GROUP].map(n_units) > 1]
        is_crossed = values[GROUP].isin(units[GROUP])
        if self._tokenizers.loc[members].nunique() > 1:
            yield values, None, _UNPAIRED
            return
        if not is_crossed.all():
            yield values.loc[~is_crossed], None, ""
        if is_crossed.any():
            # A ratio of sums is, to first order, the plain mean of these: its value, plus each unit's influence.
            grid = values.merge(units).merge(cells, "left").fillna({"total": 0, "weight": 0})
            influence = (grid["total"] - grid["value"] * grid["weight"]) / grid["whole"]
            grid["value"] += grid[GROUP].map(n_units) * influence
            yield grid.loc[:, [GROUP, _MODEL, "unit", "value", RECORD]], "unit", ""

    def _described(self, found: pd.DataFrame, note: str, *, is_difference: bool = False) -> pd.DataFrame:
        found = found.join(self._labels, on=GROUP)
        of_logs = "a difference of logarithms" if is_difference else "seed_sd is that of the logarithm"
        found["note"] = [
            join_notes(earlier, note, of_logs if is_log else "")
            for earlier, is_log in zip(found["note"], found["is_log"], strict=True)
        ]
        if is_difference:
            found = found.assign(is_log=False, least=-math.inf, most=math.inf)
        return presented(found, over_seeds=True)
