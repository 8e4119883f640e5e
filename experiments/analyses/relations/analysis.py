"""`geomjax relations`: screens and evaluates every relation over trials, then writes tables and a report."""

import collections
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from etils import epath

from geomjax.errors import InputError
from geomjax.relations import Operator

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import tokenizer_digest
from ....checkpoints.operators import load_operator, save_operator, weights_checksum
from ....checkpoints.paths import locate
from ...data.facts import Relation, find_files, read_relation
from ...estimates.frames import ENDS, labelled
from ...options import numbers, whole_numbers
from ...reports.kit import count
from ...store.files import read_any_table
from ...store.manifest import read_manifest
from ..base import Analysis, Outcome, Saved, Unit
from .evaluation import Grid, Trial
from .options import RelationsOptions
from .prompts import leading_number
from .report import page
from .runner import Runner
from .tables import Summariser, correlations, fact_sums, operator_settings, over_relations
from .variants import Variant, fingerprint, stem

_LOG = logging.getLogger(__name__)

_SCORES = ["relation", "metric", "method", "estimate", "low", "high", "strict", "n_trials", "n_facts", "selection"]
_ONE_HALF = "all known facts lie in one half, so none is held out. Add facts or trials, or pass --selection=paper."


class _Data(NamedTuple):
    files: list[str]
    relations: list[Relation]
    others: dict[str, pd.DataFrame]  # Other models' relations.csv, by a label.


class Relations(Analysis):
    """A unit of work is one file of a trial: its screening, its outcomes if enough facts are known, or an operator."""

    name = "relations"
    subject = "Linear relations"
    Options = RelationsOptions
    headline = (("table", "relations"), ("method", "lre"))

    @classmethod
    def read(cls, options: Any) -> _Data:
        files = find_files(options.relation)
        relations = [read_relation(file, templates=options.template, header=options.header) for file in files]
        for name, copies in collections.Counter(map(stem, relations)).items():
            if copies > 1:
                raise InputError(f"{copies} relations are called {name}. Give each a name of its own.")
        variants = [variant for relation in relations for variant in _variants(relation, options)]
        if all(shortfalls := [_too_few_facts(variant, options) for variant in variants]):
            raise InputError(f"{relations[0].name} has {shortfalls[0]}")
        return _Data(list(map(str, files)), relations, dict(map(_other_model, options.compare_with)))

    def __init__(self, options: Any, data: _Data, checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        self._runner = Runner(checkpoint, memory_gb=options.memory_gb)
        self._summariser = Summariser(selection=options.selection, beta=options.beta, seed=options.seed)
        names = ("seed", "beta", "max_screened", "max_facts", "max_distracted")
        self._fixed_flags: dict[str, Any] = {name: getattr(options, name) for name in names} | {
            "layers": sorted(whole_numbers("layers", options.layers)) if options.layers else "all",
            "ranks": sorted(whole_numbers("ranks", options.ranks)),
            "betas": sorted({*numbers("betas", options.betas), options.beta}),
        }
        stack, flags = self._runner.stack, self._fixed_flags
        layers = range(stack.layers + 1) if flags["layers"] == "all" else flags["layers"]
        self._runner.check_layer(max(layers))
        ranks = sorted({min(rank, stack.width) for rank in flags["ranks"]})
        self._grid = Grid(layers=tuple(layers), betas=tuple(flags["betas"]), ranks=tuple(ranks), beta=flags["beta"])
        self._fingerprints = {stem(one): fingerprint(one, self._after_gaps(one)) for one in data.relations}
        self._operator_files: dict[str, Callable[[epath.Path], None]] = {}

    def files(self) -> list[str]:
        return self.data.files

    def shared_settings(self) -> dict[str, Any]:
        """Relations, templates and trials may be added. What all trials share may not change, nor a tried relation."""
        facts = {
            f"facts for {stem(relation)}": self._fingerprints[stem(relation)]
            for relation in self.data.relations
            if not all(_too_few_facts(variant, self.options) for variant in _variants(relation, self.options))
        }
        return self._fixed_flags | facts | {"tokens for the prompts": tokenizer_digest(self.checkpoint)}

    def work(self) -> tuple[()]:
        """None is known beforehand: each is fetched when the tables need it."""
        return ()

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        options = self.options
        tables = _joined([piece for relation in self.data.relations for piece in self._tables_of(relation)])
        sums = tables.pop("sums", None)
        tables |= _across_relations(tables, self.data.others, options.seed)
        draw = functools.partial(page, tables, options)
        failure, files = self._failure(tables), self._operator_files
        return Outcome(tables, draw, lambda: [] if sums is None else [sums], failure=failure, files=files)

    def _after_gaps(self, relation: Relation) -> list[str]:
        return [fact.object for fact in relation.facts if self._runner.tokenizer.gap(fact.object)]

    def _doubt_of_numbers(self, relation: Relation) -> str:
        """Faithfulness and causality see one token. Among years, a 1 would be right every time."""
        numbers_of = collections.defaultdict(set)
        for target in self._after_gaps(relation):
            numbers_of[self._runner.tokenizer.first_token(target)].add(leading_number(target))
        alike = max((sorted(found - {""}) for found in numbers_of.values()), key=len, default=[])
        if len(alike) < 2 or self.options.first_digit:
            return ""
        return (
            f"its scores would see only a number's first token, which is the same for {alike[0]} and {alike[1]}. To "
            "score that token all the same, pass --first_digit."
        )

    def _failure(self, tables: dict[str, Any]) -> str:
        if "relations" in tables or self.options.screen_only:
            return ""
        if tables["screening"]["trials_evaluated"].any():
            return _ONE_HALF
        for relation in self.data.relations:
            if (doubt := self._doubt_of_numbers(relation)) and doubt in set(tables["screening"]["note"]):
                return f"{relation.name} is not scored: {doubt}"
        first = tables["screening"].iloc[0]
        which = first["relation"]
        if len(self.data.relations) > 1:
            which = f"any of these relations, such as {which}"
        return (
            f"{self.options.model} does not know {which}: {first['note']} Try another --template, a larger model, "
            f"fewer --examples or a lower --min_known. {locate(self.options.out) / 'predictions.csv'} shows what it "
            "answers."
        )

    def _tables_of(self, relation: Relation) -> list[dict[str, pd.DataFrame]]:
        """Each variant's rows of each table. The first that can be evaluated stands for the relation."""
        pieces = []
        for variant in _variants(relation, self.options):
            pieces.append(self._tables(variant, leading=not any("relations" in piece for piece in pieces)))
        return pieces

    def _tables(self, variant: Variant, *, leading: bool) -> dict[str, pd.DataFrame]:
        options, screening = self.options, {"facts": len(variant.relation.facts), "trials_evaluated": 0}
        if shortfall := _too_few_facts(variant, options):
            return {"screening": pd.DataFrame([variant.labels | screening | {"note": shortfall}])}
        screened = [self._screened(variant, number) for number in range(options.trials)]
        known = [rows.loc[rows["known"], "fact"].tolist() for rows in screened]
        outcomes, fresh, doubt = {}, {}, self._doubt_of_numbers(variant.relation)
        enough = [number for number, facts in enumerate(known) if len(facts) >= _min_known(variant, options)]
        for number in () if doubt else enough:
            unit, facts = self._unit(variant, number, "outcomes.parquet"), known[number][: options.max_facts]
            if not options.screen_only:
                evaluate = functools.partial(self._evaluate, variant, number, facts, {} if outcomes else fresh)
                outcomes[number] = self._stored(unit, evaluate)
            elif (saved := self.find(unit)) is not None:
                outcomes[number] = saved[unit.name]

        predictions = pd.concat(screened, ignore_index=True)
        tables = {"predictions": predictions, "screening": self._screening(variant, predictions, len(outcomes))}
        if doubt and enough:
            tables["screening"]["note"] = doubt
            _LOG.warning(f"{variant.relation.name} is not scored: {doubt}")
        if outcomes:
            joined = pd.concat(outcomes.values(), ignore_index=True)
            tables |= self._summariser.tables(joined, in_depth=leading)
            if tables["variants"].empty:
                tables["screening"]["note"] = _ONE_HALF
            elif leading:
                tables["relations"] = tables["variants"]
                tables["operators"] = self._save_operator(variant, min(outcomes), joined, fresh)
        tests = predictions.loc[predictions["role"] == "test"]
        sums = [fact_sums(tests, "known", table="screening")]
        if "relations" in tables:
            sums += self._summariser.sums(pd.concat(outcomes.values(), ignore_index=True))
        tables["sums"] = pd.concat(sums, ignore_index=True)
        return {name: labelled(rows, variant.labels) for name, rows in tables.items()}

    def _unit(self, variant: Variant, number: int, name: str) -> Unit:
        """A unit is named as its one file is."""
        return Unit(variant.file(number, name), key=[self._fingerprints[stem(variant.relation)], self._fixed_flags])

    def _stored(self, unit: Unit, compute: Callable[[], Any]) -> Any:
        return self.fetch(unit, lambda _: {unit.name: compute()})[unit.name]

    def _screened(self, variant: Variant, number: int) -> pd.DataFrame:
        def screen() -> pd.DataFrame:
            rows = self._trial(variant, number).screen(self.options.max_screened)
            _LOG.info(
                "%s, trial %d: %d of %d known", variant, number, rows["known"].sum(), len(rows) - variant.examples
            )
            return rows

        return self._stored(self._unit(variant, number, "facts.parquet"), screen)

    def _evaluate(self, variant: Variant, number: int, known: list[int], fresh: dict[int, Operator]) -> pd.DataFrame:
        """A trial's outcomes. Its operators are put in `fresh`, by layer."""
        start = time.monotonic()
        outcomes, operators = self._trial(variant, number).evaluate(known, self._grid, self.options.max_distracted)
        fresh.update({operator.layer: operator for operator in operators})
        _LOG.info("%s, trial %d: evaluated in %.0f s", variant, number, time.monotonic() - start)
        return outcomes

    def _screening(self, variant: Variant, predictions: Any, evaluated: int) -> pd.DataFrame:
        tests, needed = predictions[predictions["role"] == "test"], _min_known(variant, self.options)
        known = tests.groupby("trial")["known"].sum()
        share = self._summariser.shares([tests.assign(what="known")], ["what"], "known").iloc[0]
        asked, note = len(tests) // len(known), ""
        if skipped := int((known < needed).sum()):
            note = f"it predicts at most {known.max()} of {asked} test facts, and a trial needs {needed}."
            if skipped < len(known):
                note = f"{count(skipped, 'trial')} skipped, with fewer than {needed} known facts."
        row = {"facts": len(variant.relation.facts), "asked": asked, "known": known.mean()}
        row |= {name: share[name] for name in ENDS} | {"collisions": tests["collides"].mean()}
        row |= {"trials_known": len(known) - skipped, "trials_evaluated": evaluated, "note": note}
        row["generalises_over"] = share["generalises_over"]
        return pd.DataFrame([row]).astype({"asked": "Int64", "trials_known": "Int64"})

    def _save_operator(
        self, variant: Variant, number: int, outcomes: pd.DataFrame, fresh: dict[int, Operator]
    ) -> pd.DataFrame:
        """Saves the first trial's operator. Only the chosen layer is stored, since each takes the width squared."""
        layer, beta, rank = operator_settings(outcomes, self.options.selection)

        def estimate() -> Callable[[epath.Path], None]:
            operator = fresh.get(layer) or self._trial(variant, number).estimate([layer])[0][0]
            return functools.partial(save_operator, operator)

        stored = self._stored(self._unit(variant, number, f"layer{layer}.safetensors"), estimate)
        names = {"relation": variant.relation.name, "model": self.options.model}
        names["weights_checksum"] = weights_checksum(self.checkpoint)
        file = f"operators/{stem(variant.relation)}.safetensors"
        settings = {"beta": beta, "rank": rank, **names}
        self._operator_files[file] = lambda path: save_operator(load_operator(stored).replace(**settings), path)
        row = {"trial": number, "layer": layer, "beta": beta, "rank": rank, "file": file}
        return pd.DataFrame([row]).astype({"rank": "Int64"})

    def _trial(self, variant: Variant, number: int) -> Trial:
        return Trial(runner=self._runner, **vars(variant), number=number, seed=self.options.seed)


def _variants(relation: Relation, options: RelationsOptions) -> list[Variant]:
    templates = relation.templates if options.all_templates or options.template else relation.templates[:1]
    examples = whole_numbers("examples", options.examples, least=1)
    return [Variant(relation, template, count) for template in templates for count in examples]


def _min_known(variant: Variant, options: RelationsOptions) -> int:
    return options.min_known or variant.examples + 1


def _too_few_facts(variant: Variant, options: RelationsOptions) -> str:
    facts, tests, most = len(variant.relation.facts), _min_known(variant, options), options.max_screened
    if facts < variant.examples + tests:
        return (
            f"too few facts: {facts}, where a trial needs {variant.examples} as examples and {tests} to test. "
            "Add facts, or lower --examples or --min_known."
        )
    if most is not None and most < tests:
        raise InputError(f"--max_screened={most} is below the {tests} known facts that a trial needs. Raise it.")
    return ""


def _other_model(folder: str) -> tuple[str, pd.DataFrame]:
    """A label and the relations.csv of another model."""
    manifest, table = read_manifest(folder), locate(folder) / "relations.csv"
    if manifest is None or manifest.get("command") != "relations" or not table.exists():
        raise InputError(f"--compare_with={folder} holds no finished results. Give the --out of geomjax relations.")
    return f"{manifest['flags']['model']} ({folder})", read_any_table(table, text=["relation"])


def _joined(pieces: Sequence[dict[str, pd.DataFrame]]) -> dict[str, Any]:
    """Rows that have only some of the columns, as for a relation with too few facts, come last."""
    by_name = collections.defaultdict(list)
    for name, rows in (item for piece in pieces for item in piece.items() if len(item[1])):
        by_name[name].append(rows)
    fullest_first = {name: sorted(parts, key=lambda rows: -rows.shape[1]) for name, parts in by_name.items()}
    return {name: pd.concat(parts, ignore_index=True) for name, parts in fullest_first.items()}


def _across_relations(tables: dict[str, Any], others: dict[str, Any], seed: int) -> dict[str, Any]:
    if "relations" not in tables:
        return {}
    scores = tables["relations"]
    return {
        "relations": scores[[*_SCORES, *scores.columns.difference(_SCORES, sort=False)]],
        "means": over_relations(scores, ["metric", "method"], seed),
        "correlations": correlations(scores, tables["curves"], others, seed),
    }
