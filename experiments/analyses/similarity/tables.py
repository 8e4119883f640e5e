"""From what each pair measured to the tables: scores beside their floors, means over seeds, and universal units."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from geomjax.matching import Matches, floor_of, universality

from .... import stats
from ....checkpoints.references import Found, ModelReference
from ....stats.forks import parent_of
from ...estimates.frames import ENDS, groups_of, labelled
from ..base import Saved
from ..over_pairs import pairs_of, side_by_side, step_of
from .activations import EMBEDDING, Wanted
from .models import Member, Models, Untrained

KEYS = ["layer", "term", "measure"]
BETWEEN = "between conditions"  # In place of a condition, for the pairs whose runs are not seeds of one.
_SCORES = [*KEYS, "value"]
_FLOOR = ["floor", "floor_low", "floor_high"]
_NO_FLOOR = (np.nan,) * len(_FLOOR)
_ATTENTION = {"head": "self_attention", "cross_head": "cross_attention"}


class Results:
    def __init__(
        self, found: Found, models: Models, wanted: Wanted, saved: Mapping[tuple[Member, Member], Saved], options: Any
    ) -> None:
        self._found, self._models, self._wanted, self._saved, self._options = found, models, wanted, saved, options
        runs = pd.DataFrame([model.labels for model in [*found.models, *found.failed]]).drop_duplicates("run")
        runs = runs.fillna({"variant": "none"})
        self._conditions: dict[str, str] = dict(zip(runs["run"], groups_of(runs), strict=True))
        untrained = collections.defaultdict(dict)
        for (first, second), one in saved.items():
            if isinstance(first, Untrained) and isinstance(second, Untrained):
                untrained[first.reader, second.reader][first.number, second.number] = one
        self._floors = {readers: _floors(pairs) for readers, pairs in untrained.items()}
        self._match_floors = {readers: _match_floors(pairs) for readers, pairs in untrained.items() if wanted.kinds}

    def tables(self) -> dict[str, pd.DataFrame]:
        """Those that apply, by the names of their files."""
        tables = {"history": self._history()}
        if any(pair in self._saved for pair in pairs_of(self._found)):
            pairs = self._pairs()
            tables |= {
                "pairs": pairs.drop(columns=_FLOOR[1:]),
                "similarity": self._means(pairs),
                "tasks": self._tasks(pairs),
            }
            tables["map"] = self._map(pairs)
            if self._wanted.kinds:
                tables |= self._matches()
        return {name: table for name, table in tables.items() if len(table)}

    def _readers(self, pair: tuple[ModelReference, ModelReference]) -> tuple[int, int]:
        first, second = sorted(map(self._models.reader_of, pair))
        return first, second

    def _scores(self, pair: tuple[ModelReference, ModelReference]) -> list[tuple]:
        """Rows of layer, term, measure and value, then the floor and its interval."""
        floors = self._floors[self._readers(pair)]
        return [(*key, value, *floors.get(tuple(key), _NO_FLOOR)) for *key, value in self._saved[pair]["scores"]]

    def _pairs(self) -> pd.DataFrame:
        """A pair with a failed run has every row, without a value."""
        pairs = pairs_of(self._found)
        scores = {pair: self._scores(pair) for pair in pairs if pair in self._saved}
        empty = [
            (*key, np.nan, *_NO_FLOOR) for key in dict.fromkeys(row[:3] for rows in scores.values() for row in rows)
        ]
        table = pd.DataFrame(
            [(a.run, b.run, self._step(a, b), *row) for a, b in pairs for row in scores.get((a, b), empty)],
            columns=pd.Index(["first", "second", "step", *_SCORES, *_FLOOR]),
        )
        return self._with_own_layers(table.astype({"step": "Int64"}))

    def _step(self, first: ModelReference, second: ModelReference) -> int | None:
        """Empty for all pairs where runs are taken at last steps that differ, since those pairs are one set."""
        is_mixed = self._found.is_final and len({model.step for model in self._found.models}) > 1
        return None if is_mixed else step_of(first, second)

    def _history(self) -> pd.DataFrame:
        rows = [
            (first.run, first.step, second.step, *row)
            for first, second in self._saved
            if isinstance(first, ModelReference) and isinstance(second, ModelReference) and first.run == second.run
            for row in self._scores((first, second))
        ]
        table = pd.DataFrame(rows, columns=pd.Index(["run", "step", "last_step", *_SCORES, *_FLOOR]))
        table.insert(0, "condition", table["run"].map(self._conditions.get))
        return table.drop(columns=_FLOOR[1:]).sort_values(
            ["condition", "run", "step"], kind="stable", ignore_index=True
        )

    def _means(self, pairs: pd.DataFrame) -> pd.DataFrame:
        first, second = (pairs[side].map(self._conditions.get) for side in ("first", "second"))
        pairs, by = pairs.assign(condition=first.where(first == second, BETWEEN)), ["condition", "step", *KEYS]
        means = stats.pair_interval(pairs, value="value", by=by, drop_failed=self._options.drop_failed)
        floors: Any = pairs.groupby(by, dropna=False, as_index=False)[_FLOOR].mean()
        means = means.merge(floors, "left", on=by)
        for end in ("low", "high", "next_low", "next_high", *_FLOOR[1:]):
            # The range of each measure. Debiased CKA may be below 0.
            means[end] = means[end].clip(lower=np.where(means["measure"].str.startswith("cka"), -1, 0), upper=1)
        leading = [*by, *ENDS, *_FLOOR]
        return means.loc[:, [*leading, *means.columns.drop(leading)]]

    def _tasks(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """Whether seeds are closer than conditions. All measures are one family of tests."""
        sizes = collections.Counter(self._conditions.values())
        if len(sizes) < 2 or max(sizes.values()) < 2:
            return pd.DataFrame()
        # Turned round, so that higher is closer in every measure.
        signed = pairs.assign(value=pairs["value"].where(pairs["measure"] != "divergence", -pairs["value"]))
        tests = stats.compare_pairs(
            signed,
            value="value",
            task=self._conditions,
            closer="higher",
            by=["step", *KEYS],
            seed=self._options.seed,
            drop_failed=self._options.drop_failed,
        )
        tests.loc[tests["measure"] == "divergence", ["within", "across"]] *= -1
        return tests

    def _map(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """By the last layer's CKA, at the last step that has two runs."""
        rows = pairs.loc[(pairs["layer"] == self._wanted.depth) & (pairs["term"] == EMBEDDING)]
        rows = rows.loc[rows["measure"] == "cka"]
        rows = at_last_step(rows, rows.dropna(subset="value"))
        if rows["value"].count() < 3:
            return pd.DataFrame()
        return stats.map_pairs(rows, value="value", closer="higher", task=self._conditions, by="step")

    def _matches(self) -> dict[str, pd.DataFrame]:
        matches, universal = [], []
        for models in side_by_side(self._found):
            tables = {
                pair: self._saved[pair]["matches"] for pair in itertools.combinations(models, 2) if pair in self._saved
            }
            for (first, second), table in tables.items():
                floors = self._match_floors[self._readers((first, second))]
                table["floor"] = [floors[key] for key in zip(table["kind"], table["layer"], strict=True)]
                matches.append(
                    labelled(table, {"first": first.run, "second": second.run, "step": self._step(first, second)})
                )
            universal += self._universal(models, tables)
        both = {"matches": self._with_own_layers(pd.concat(matches, ignore_index=True))}
        if universal:
            both["universal"] = pd.concat(universal, ignore_index=True)
        stack = self._models.readers[0].request.stack
        return {
            name: table.astype({"step": "Int64"}).assign(
                stack=stack,
                attention=table["kind"].map(_ATTENTION.get),
                kind=table["kind"].replace("cross_head", "head"),
            )
            for name, table in both.items()
        }

    def _universal(self, models: list[ModelReference], tables: Mapping[Any, pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """Each run's units against its fellow seeds, or if it has none against all other seeds. Each has one vote."""
        matches: Any = collections.defaultdict(dict)
        floors: Any = collections.defaultdict(dict)
        for pair, table in tables.items():
            for key, rows in table.groupby(["kind", "layer"], sort=False):
                matches[key][pair] = Matches(*(rows[name].to_numpy() for name in ("unit", "match", "score")))
                floors[key][pair] = rows["floor"].iloc[0]
        for model in models:
            own = [pair for pair in tables if model in pair and _seed_of(pair[0]) != _seed_of(pair[1])]
            own = [pair for pair in own if len({self._conditions[one.run] for one in pair}) == 1] or own
            by_seed = collections.defaultdict(list)
            for pair in own:
                by_seed[_seed_of(pair[1 - pair.index(model)])].append(pair)
            fellows = [one for one in models if self._conditions[one.run] == self._conditions[model.run]]
            labels = {"condition": self._conditions[model.run], "run": model.run}
            for (kind, layer), of_layer in matches.items() if own else ():
                stack = self._models.stack_of(model)
                size = stack.feed_forward_width if kind == "neuron" else stack.heads
                votes = [
                    universality({pair: of_layer[pair] for pair in pairs}, floors[kind, layer], model, size)
                    for pairs in by_seed.values()
                ]
                score, share = np.mean(votes, axis=0)
                yield pd.DataFrame(
                    labels
                    | {"step": self._step(*own[0]), "kind": kind, "layer": layer, "unit": range(size), "score": score}
                    | {"floor": np.mean([floors[kind, layer][pair] for pair in own]), "share": share}
                    | {"universal": share > 0.5, "n_runs": len(by_seed) + 1}
                    | {"n_failed": sum(one not in self._models.weights for one in fellows)}
                )

    def _with_own_layers(self, table: pd.DataFrame) -> pd.DataFrame:
        """Where depths differ, `layer` is the shallowest model's, and two more columns give each run's own."""
        depths = {model.run: self._models.stack_of(model).layers for model in self._models.weights}
        for side in ("first", "second") if len(set(depths.values())) > 1 else ():
            places = zip(table[side], table["layer"], strict=True)
            own = [self._wanted.layer_in(depths[run], layer) if run in depths else None for run, layer in places]
            table[f"{side}_layer"] = pd.array(own, "Int64")
        return table


def at_last_step(table: pd.DataFrame, scored: pd.DataFrame | None = None) -> Any:
    """The rows of the last step of `scored`, by default of the table. Empty steps are all one."""
    steps = (table if scored is None else scored)["step"].dropna()
    return table.loc[table["step"] == steps.max()] if len(steps) else table


def _seed_of(model: ModelReference) -> Hashable:
    """What a run has in common with its forks, and with itself under other conditions: they share their units."""
    return (model.task, model.seed) if model.in_study else parent_of(model.run)


def _floors(untrained: Mapping[tuple[int, int], Saved]) -> dict[tuple, tuple[float, ...]]:
    """By layer, term and measure: the mean over pairs of untrained models, and the ends of its interval."""
    rows = [(*pair, *row) for pair, saved in untrained.items() for row in saved["scores"]]
    table = pd.DataFrame(rows, columns=pd.Index(["first", "second", *_SCORES]))
    means = stats.pair_interval(table, value="value", by=KEYS).loc[:, [*KEYS, *ENDS]]
    return {row[: len(KEYS)]: row[len(KEYS) :] for row in means.itertuples(index=False, name=None)}


def _match_floors(untrained: Mapping[tuple[int, int], Saved]) -> dict[Any, float]:
    matches = pd.concat([pair["matches"] for pair in untrained.values()])
    return {key: floor_of(rows["score"].to_numpy()) for key, rows in matches.groupby(["kind", "layer"])}
