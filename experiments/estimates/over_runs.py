"""From several runs' sums to intervals over seeds and units together, and to paired differences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.errors import InputError

from ... import stats
from ...stats.failures import RECORD
from ...stats.forks import with_forks_as_seeds
from ...stats.results import join_notes
from .differences import against_baseline, paired_differences, with_adjusted_p
from .estimate import ABOUT, GROUP, NO_UNITS, TRAITS, added_within, keys_of, presented, unlogged
from .frames import ENDS, group_numbers, groups_of, stacked
from .numbering import Numbering
from .ranks import RANK, by_rank, parts_in, without_parts

OVER_RUNS = [*ENDS, "next_low", "next_high", "seed_sd", "n_runs", *ABOUT, "n_failed"]
PAIRED = [*OVER_RUNS[:-1], "p", "p_adjusted", "n_failed"]  # The columns of paired.csv, after its labels.
_MODEL = "model number"
_MIXED_STEPS = "the runs are at different steps"
_UNPAIRED = "the runs' tokenizers differ, so their units cannot be paired"
_UNSPLIT = "with no units to halve, it is ranked on the data that measure it, which favours the extremes"


class AtStep(NamedTuple):
    """Several runs at one step. Its step is empty where their steps differ."""

    by_run: pd.DataFrame
    variance: pd.DataFrame
    paired: pd.DataFrame
    nulls: pd.DataFrame  # The keys of the metrics that are changes, and in `null` the value that means none.
    parts: list[str]  # Those of head, neuron and expert that the results are of.


class OverRuns:
    """Several runs' sums at one step, with a row of `runs` for each: task, run, seed, step and any variant.

    A run that has failed has None for its sums and its tokenizer. `numbering` says how heads, neurons and experts are
    pooled: by default, by rank.
    """

    def __init__(
        self,
        runs: pd.DataFrame,
        sums: Sequence[pd.DataFrame | None],
        tokenizers: Sequence[str | None],
        numbering: Numbering | None = None,
        *,
        drop_failed: bool = False,
    ) -> None:
        self._runs, self._tokenizers = runs.reset_index(drop=True), pd.Series(tokenizers)
        self._numbering, self._drop_failed = numbering or Numbering(), drop_failed
        self.conditions = [name for name in ("task", "variant") if name in runs]
        self._given = {model: rows for model, rows in enumerate(sums) if rows is not None}
        self._parts = list(dict.fromkeys(part for rows in self._given.values() for part in parts_in(rows)))
        self._pooled, self._holders = {}, {}
        for model, rows in self._given.items():
            self._pooled[model], holders = self._numbering.applied(self._runs.at[model, "run"], rows)
            if holders is not None:
                self._holders[model] = holders
        self._results = _Results(dict.fromkeys(self._runs.index) | self._pooled, self._tokenizers, self._is_ranked)
        self.keys = self._results.keys
        for name in {*self.keys} & {*runs.columns, *OVER_RUNS, RECORD, "value", "condition", "baseline", "series"}:
            raise InputError(f"tables over runs have a column {name!r} of their own. Give that key another name.")

    @property
    def _is_ranked(self) -> bool:
        return bool(self._parts) and self._numbering.is_by_rank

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
        changes = self._results.labels.loc[self._results.labels["is_change"]]
        nulls = changes.loc[:, self.keys].assign(null=changes["is_log"].astype(float))
        return AtStep(self._by_run(), variance, paired, nulls, self._parts)

    def _by_run(self) -> pd.DataFrame:
        rows = (
            self._results.values.join(self._results.labels, on=GROUP)
            .join(self._runs, on=_MODEL)
            .sort_values([_MODEL, GROUP])
        )
        rows["value"] = unlogged(rows["value"], rows["is_log"])
        own = []
        if self._holders:
            holders = stacked(self._holders, _MODEL)
            own = [name for name in holders if name not in rows]
            rows = rows.merge(holders.astype({name: "Int64" for name in own if name != "match_score"}), "left")
        return rows.loc[:, [*self._runs.columns, *self.keys[:-1], *own, "metric", "value", RECORD]]

    def _variance(self) -> pd.DataFrame:
        """A row for each condition and metric, over new seeds and units."""
        tables = []
        for _, members in self._runs.groupby(self.conditions, sort=False):
            condition = {name: members[name].iloc[0] for name in self.conditions}
            for rows, unit, note in self._results.observations(members.index):
                rows = rows.assign(run=pd.Categorical(rows[_MODEL].map(members["run"].get), members["run"].unique()))
                found = stats.mean_interval(
                    rows, value="value", run="run", sentence=unit, by=GROUP, drop_failed=self._drop_failed
                )
                tables.append(self._results.described(found, note).assign(**condition))
        return pd.concat(tables).loc[:, [*self.conditions, *self.keys, *OVER_RUNS]]

    def _paired(self) -> pd.DataFrame:
        """Each condition less its baseline, where they share seeds, paired by seed and by unit. Logs stay logs."""
        runs = with_forks_as_seeds(self._runs).assign(condition=groups_of(self._runs))
        families = [rows for _, rows in runs.groupby("task", sort=False)] if "variant" in runs else [runs]
        tables = []
        for pair in (pair for family in families for pair in against_baseline(family["condition"])):
            two = runs.loc[runs["condition"].isin(pair)].dropna(subset="seed")
            if two.duplicated(["condition", "seed"]).any():
                continue  # Runs that repeat a seed have no one partner.
            partners = two.loc[two.duplicated("seed", keep=False), ["condition", "seed"]]
            results = self._paired_results(partners)
            for rows, unit, note in results.observations(partners.index) if len(partners) else ():
                rows = rows.join(partners.rename(columns={"condition": "variant"}), on=_MODEL)
                if rows.loc[:, "variant"].nunique() == 2:
                    found = paired_differences(rows, [pair], by=[GROUP], sentence=unit, drop_failed=self._drop_failed)
                    tables.append(results.described(found, note, is_difference=True))
        columns = ["condition", "baseline", *self.keys, *PAIRED]
        return with_adjusted_p(pd.concat(tables)).loc[:, columns] if tables else pd.DataFrame(columns=columns)

    def _paired_results(self, partners: pd.DataFrame) -> "_Results":
        """Partners that share a start are compared part by part, and others never by number.

        They are ranked together, since the baseline's highest part would fall in any condition that merely differs.
        """
        if not self._parts or self._numbering.matches is not None or not set(partners.index) & set(self._given):
            return self._results
        sums = {model: self._pooled.get(model) for model in partners.index}
        for _, two in partners.groupby("seed"):
            measured = [model for model in two.index if model in self._given]
            is_shared = self._numbering.share_a_start(*self._runs["run"][two.index])
            if self._is_ranked and is_shared and len(measured) == 2:
                sums |= zip(measured, by_rank([self._given[model] for model in measured]).sums, strict=True)
            elif not self._is_ranked and not is_shared:
                sums |= {model: without_parts(self._pooled[model]) for model in measured}
        return _Results(sums, self._tokenizers, self._is_ranked)


class _Results:
    """Runs' sums under shared keys, by the number of each model. GROUP numbers the results."""

    def __init__(self, sums: Mapping[int, pd.DataFrame | None], tokenizers: pd.Series, is_ranked: bool) -> None:
        self._tokenizers = tokenizers
        known: Any = {model: rows for model, rows in sums.items() if rows is not None}
        rows = pd.concat(known, names=[_MODEL])
        self.keys = keys_of(rows)
        rows = rows.reset_index(level=0).reset_index(drop=True)
        rows[GROUP] = group_numbers(rows, self.keys)
        self.labels = rows.drop_duplicates(GROUP).set_index(GROUP).loc[:, [*self.keys, *TRAITS]]
        self._cells = added_within(rows, [GROUP, _MODEL, "unit"])
        totals = added_within(self._cells, [GROUP, _MODEL])
        self.values = totals.loc[:, [GROUP, _MODEL]].assign(
            value=totals["total"] / totals["weight"].where(totals["weight"] > 0), whole=totals["weight"]
        )
        # Where nothing was counted, a value is undefined. Where something was, it has to be a number.
        self.values[RECORD] = (totals["weight"] > 0) & ~np.isfinite(totals["total"])
        failed = [
            pd.DataFrame({GROUP: self.labels.index, _MODEL: model, RECORD: True})
            for model, rows in sums.items()
            if rows is None
        ]
        self.values = pd.concat([self.values, *failed], ignore_index=True)
        n_units = self._cells.loc[self._cells["weight"] > 0].groupby(GROUP)["unit"].nunique()
        ranks = self.labels.index[self.labels[RANK].notna()] if is_ranked else []
        self._unsplit = n_units.index[n_units == 1].intersection(ranks)

    def observations(self, members: pd.Index) -> Iterator[tuple[pd.DataFrame, str | None, str]]:
        """Tables of group, model and value, each with the name of its column of units, if any, and a note."""
        values = self.values.loc[self.values[_MODEL].isin(list(members))]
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

    def described(self, found: pd.DataFrame, note: str, *, is_difference: bool = False) -> pd.DataFrame:
        found = found.join(self.labels, on=GROUP)
        of_logs = "a difference of logarithms" if is_difference else "seed_sd is that of the logarithm"
        is_unsplit = found[GROUP].isin(self._unsplit)
        found.loc[is_unsplit, ["next_low", "next_high"]] = math.nan  # Or noise would be said to survive.
        found["note"] = [
            join_notes(earlier, note, of_logs if is_log else "", _UNSPLIT if unsplit else "")
            for earlier, is_log, unsplit in zip(found["note"], found["is_log"], is_unsplit, strict=True)
        ]
        if is_difference:
            found = found.assign(is_log=False, least=-math.inf, most=math.inf)
        return presented(found, over_seeds=True)
