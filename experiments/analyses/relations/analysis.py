"""`geomjax relations`: screens and evaluates every relation over trials, then writes tables and a report."""

import collections
import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError
from geomjax.relations import Operator

from ...checkpoints.operators import load_operator, save_operator
from ...checkpoints.paths import locate
from ...checkpoints.storage import sha256
from ..digests import model_digest
from ..files import read_parquet, save_parquet, save_table
from ..folders import claiming, remove
from ..frames import labelled
from ..manifest import write_manifest
from ..options import numbers, whole_numbers
from ..reporting import count, write_page
from . import folder, summary
from .evaluation import Grid, Trial
from .facts import Relation, find_files, read_relation
from .folder import Variant
from .options import Options
from .report import page
from .runner import Runner

_LOG = logging.getLogger(__name__)

_SCORES = ["relation", "metric", "method", "estimate", "low", "high", "strict", "n_trials", "n_facts", "selection"]
_ONE_HALF = "all known facts lie in one half, so none is held out. Add facts or trials, or pass --selection=paper."


def run_sweep(options: Options) -> None:
    out, files = locate(options.out), find_files(options.relation)
    relations = [read_relation(file, templates=options.template, header=options.header) for file in files]
    for name, copies in collections.Counter(map(folder.stem, relations)).items():
        if copies > 1:
            raise InputError(f"{copies} relations are called {name}. Give each a name of its own.")
    sweep = Sweep(options, out)
    variants = [variant for relation in relations for variant in sweep.variants(relation)]
    if all(shortfalls := [sweep.too_few_facts(variant) for variant in variants]):
        raise InputError(f"{relations[0].name} has {shortfalls[0]}")
    others = dict(map(folder.other_model, options.compare_with))

    with claiming(out, folder.COMMAND, folder.WRITES) as (_, earlier):
        seen = folder.fingerprints(out, earlier, sweep.fixed_flags, relations)
        if not earlier:
            _ = sweep.grid  # A model or a layer that does not exist should leave nothing behind.
        write_manifest(
            out,
            flags=dataclasses.asdict(options),
            inputs=earlier.get("inputs", {}) | {str(file): sha256(file) for file in files},
            command=folder.COMMAND,
            fixed_flags=sweep.fixed_flags,
            relations=seen,
            weights=earlier.get("weights") or sweep.weights,
        )
        tables = _joined([piece for relation in relations for piece in sweep.tables(relation)])
        tables |= _across_relations(tables, others, options.seed)
        remove(out, folder.SUMMARIES)  # They are all redrawn from trials/.
        for name, table in tables.items():
            save_table(table, out / f"{name}.csv")
        report = write_page(page(tables, options), out)
    if "relations" not in tables and not options.screen_only:
        if tables["screening"]["trials_evaluated"].any():
            raise InputError(_ONE_HALF)
        first = tables["screening"].iloc[0]
        which = first["relation"] if len(relations) == 1 else f"any of these relations, such as {first['relation']}"
        raise InputError(
            f"{options.model} does not know {which}: {first['note']} Try another --template, a larger model, "
            f"fewer --examples or a lower --min_known. {out / 'predictions.csv'} shows what it answers."
        )
    _LOG.info("Wrote %s", report)


class Sweep:
    """Computes only what the folder lacks, and loads the model only then."""

    def __init__(self, options: Options, out: epath.Path) -> None:
        self._options, self._out = options, out
        self.weights: str | None = None  # Their digest, once the model is loaded.
        self._examples = whole_numbers("examples", options.examples, least=1)
        self._summariser = summary.Summariser(selection=options.selection, beta=options.beta, seed=options.seed)
        names = ("model", "revision", "run", "step", "seed", "beta", "max_screened", "max_facts", "max_distracted")
        self.fixed_flags: dict[str, Any] = {name: getattr(options, name) for name in names} | {
            "layers": sorted(whole_numbers("layers", options.layers)) if options.layers else "all",
            "ranks": sorted(whole_numbers("ranks", options.ranks)),
            "betas": sorted({*numbers("betas", options.betas), options.beta}),
        }

    @functools.cached_property
    def runner(self) -> Runner:
        checkpoint = self._options.load().checkpoint
        runner, self.weights = Runner(checkpoint, memory_gb=self._options.memory_gb), model_digest(checkpoint)
        folder.check_weights(self._out, self.weights)
        return runner

    @functools.cached_property
    def grid(self) -> Grid:
        stack, flags = self.runner.stack, self.fixed_flags
        layers = range(stack.layers + 1) if flags["layers"] == "all" else flags["layers"]
        self.runner.check_layer(max(layers))
        ranks = sorted({min(rank, stack.width) for rank in flags["ranks"]})
        return Grid(layers=tuple(layers), betas=tuple(flags["betas"]), ranks=tuple(ranks), beta=flags["beta"])

    def variants(self, relation: Relation) -> list[Variant]:
        templates = relation.templates[: None if self._options.all_templates or self._options.template else 1]
        return [Variant(relation, template, examples) for template in templates for examples in self._examples]

    def too_few_facts(self, variant: Variant) -> str:
        facts, tests, most = len(variant.relation.facts), self._min_known(variant), self._options.max_screened
        if facts < variant.examples + tests:
            return (
                f"too few facts: {facts}, where a trial needs {variant.examples} as examples and {tests} to test. "
                "Add facts, or lower --examples or --min_known."
            )
        if most is not None and most < tests:
            raise InputError(f"--max_screened={most} is below the {tests} known facts that a trial needs. Raise it.")
        return ""

    def tables(self, relation: Relation) -> list[dict[str, pd.DataFrame]]:
        """Each variant's rows of each table. The first that can be evaluated stands for the relation."""
        pieces = []
        for variant in self.variants(relation):
            pieces.append(self._tables(variant, leading=not any("relations" in piece for piece in pieces)))
        return pieces

    def _tables(self, variant: Variant, *, leading: bool) -> dict[str, pd.DataFrame]:
        options, screening = self._options, {"facts": len(variant.relation.facts), "trials_evaluated": 0}
        if shortfall := self.too_few_facts(variant):
            return {"screening": pd.DataFrame([variant.labels | screening | {"note": shortfall}])}
        screened = [self._screened(variant, number) for number in range(options.trials)]
        known = [rows.loc[rows["known"], "fact"].tolist() for rows in screened]
        outcomes, fresh = {}, {}
        for number in (number for number, facts in enumerate(known) if len(facts) >= self._min_known(variant)):
            file = variant.file(self._out, number, "outcomes.parquet")
            if not file.exists() and not options.screen_only:
                operators = self._evaluate(variant, number, known[number][: options.max_facts], file)
                fresh = fresh if outcomes else {operator.layer: operator for operator in operators}
            if file.exists():
                outcomes[number] = read_parquet(file)

        predictions = pd.concat(screened, ignore_index=True)
        tables = {"predictions": predictions, "screening": self._screening(variant, predictions, len(outcomes))}
        if outcomes:
            joined = pd.concat(outcomes.values(), ignore_index=True)
            tables |= self._summariser.tables(joined, in_depth=leading)
            if tables["variants"].empty:
                tables["screening"]["note"] = _ONE_HALF
            elif leading:
                tables["relations"] = tables["variants"]
                tables["operators"] = self._save_operator(variant, min(outcomes), joined, fresh)
        return {name: labelled(rows, variant.labels) for name, rows in tables.items()}

    def _screened(self, variant: Variant, number: int) -> pd.DataFrame:
        file = variant.file(self._out, number, "facts.parquet")
        if not file.exists():
            rows = self._trial(variant, number).screen(self._options.max_screened)
            save_parquet(rows, file)
            asked = len(rows) - variant.examples
            _LOG.info("%s, trial %d: %d of %d known", variant, number, rows["known"].sum(), asked)
        return read_parquet(file)

    def _evaluate(self, variant: Variant, number: int, known: list[int], file: epath.Path) -> list[Operator]:
        start = time.monotonic()
        outcomes, operators = self._trial(variant, number).evaluate(known, self.grid, self._options.max_distracted)
        save_parquet(outcomes, file)
        _LOG.info("%s, trial %d: evaluated in %.0f s", variant, number, time.monotonic() - start)
        return operators

    def _screening(self, variant: Variant, predictions: Any, evaluated: int) -> pd.DataFrame:
        tests, needed = predictions[predictions["role"] == "test"], self._min_known(variant)
        known = tests.groupby("trial")["known"].sum()
        share = self._summariser.shares([tests.assign(what="known")], ["what"], "known").iloc[0]
        asked, note = len(tests) // len(known), ""
        if skipped := int((known < needed).sum()):
            note = f"it predicts at most {known.max()} of {asked} test facts, and a trial needs {needed}."
            if skipped < len(known):
                note = f"{count(skipped, 'trial')} skipped, with fewer than {needed} known facts."
        row = {"facts": len(variant.relation.facts), "asked": asked, "known": known.mean()}
        row |= {name: share[name] for name in ("estimate", "low", "high")} | {"collisions": tests["collides"].mean()}
        row |= {"trials_known": len(known) - skipped, "trials_evaluated": evaluated, "note": note}
        return pd.DataFrame([row]).astype({"asked": "Int64", "trials_known": "Int64"})

    def _save_operator(
        self, variant: Variant, number: int, outcomes: pd.DataFrame, fresh: dict[int, Operator]
    ) -> pd.DataFrame:
        """That of the first trial. Only the chosen layer is stored, since each takes the width squared."""
        layer, beta, rank = summary.operator_settings(outcomes, self._options.selection)
        kept = variant.file(self._out, number, f"layer{layer}.safetensors")
        if not kept.exists():
            save_operator(fresh.get(layer) or self._trial(variant, number).estimate([layer])[0][0], kept)
        names = {"relation": variant.relation.name, "model": self._options.model}
        file = f"operators/{folder.stem(variant.relation)}.safetensors"
        save_operator(load_operator(kept).replace(beta=beta, rank=rank, **names), self._out / file)
        row = {"trial": number, "layer": layer, "beta": beta, "rank": rank, "file": file}
        return pd.DataFrame([row]).astype({"rank": "Int64"})

    def _trial(self, variant: Variant, number: int) -> Trial:
        return Trial(
            runner=self.runner,
            relation=variant.relation,
            template=variant.template,
            examples=variant.examples,
            number=number,
            seed=self._options.seed,
        )

    def _min_known(self, variant: Variant) -> int:
        return self._options.min_known or variant.examples + 1


def _joined(pieces: Sequence[dict[str, pd.DataFrame]]) -> dict[str, Any]:
    """Rows that have only some of the columns, as for a relation with too few facts, come last."""
    by_name = collections.defaultdict(list)
    for name, rows in (item for piece in pieces for item in piece.items() if len(item[1])):
        by_name[name].append(rows)
    fullest_first = {name: sorted(own, key=lambda rows: -rows.shape[1]) for name, own in by_name.items()}
    return {name: pd.concat(own, ignore_index=True) for name, own in fullest_first.items()}


def _across_relations(tables: dict[str, Any], others: dict[str, Any], seed: int) -> dict[str, Any]:
    if "relations" not in tables:
        return {}
    scores = tables["relations"]
    return {
        "relations": scores[[*_SCORES, *scores.columns.difference(_SCORES, sort=False)]],
        "means": summary.over_relations(scores, ["metric", "method"], seed),
        "correlations": summary.correlations(scores, tables["curves"], others, seed),
    }
