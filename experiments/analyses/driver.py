"""Runs any analysis on one model, on every model of a set, or on every pair, through the store."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.digests import digest, model_digest, tokenizer_digest
from ...checkpoints.model_table import LANGUAGE_OPTIONS
from ...checkpoints.paths import file_name
from ...checkpoints.references import LAST, Found, ModelReference, different_steps, find_models
from ...checkpoints.twins import refuse_twins
from ..data.corpus import formats_of
from ..estimates.estimate import NO_UNITS
from ..estimates.over_runs import AtStep, OverRuns
from ..inference.loop import computing
from ..options import ModelChoice, flags_with
from ..reports.kit import Page, join, write_page, write_paper
from ..reports.over_runs import report_over_runs
from ..store.files import read_parquet
from ..store.folders import changed_flags
from ..store.manifest import new_manifest, read_manifest
from ..store.mixing import joined
from ..store.results import MANIFEST, PAGE, Manifest, Store, open_store
from ..store.upgrade import digest_marians_rule, holding_to_weights
from ..store.user_code import code_of
from .base import Analysis, Outcome, deciding_flags
from .numbering import numbering_of, refuse_other_matches
from .over_pairs import ONE_RUN, PairAnalysis, find_all, side_by_side

_LOG = logging.getLogger(__name__)
_SUMS = "sums.parquet"

Tables = dict[str, pd.DataFrame]


def run_analysis(kind: type[Analysis], options: Any, models: Found | Checkpoint | None = None) -> Tables:
    """Writes the folder `options.out`, and returns its tables. By default the models are those that the flags name."""
    if options.overwrite and getattr(options, "extend", False):
        raise InputError("--extend keeps the results in --out, and --overwrite discards them. Give only one.")
    data = kind.read(options)
    if issubclass(kind, PairAnalysis):
        return _over_pairs(kind, options, data, models or find_all(options.choices()))
    if models is None:
        first, *others = options.choices()
        models = find_models(first.model, revision=first.revision, runs=first.run, steps=first.step)
        if models.is_set and others:
            raise InputError("a set of runs cannot be compared with a second --model. Give one or the other.")
    languages = [getattr(options, name, None) for name in LANGUAGE_OPTIONS]
    if isinstance(models, Found):
        models = models.in_languages(*languages)
    elif any(languages):
        raise InputError("the model is loaded already. Give its languages to geomjax.load.")
    if isinstance(models, Found) and models.is_set:
        if not kind.takes_sets:
            raise InputError(f"{kind.name} draws one model. Name one run and one step.")
        return _OverRuns(kind, options, data, models).run()
    if kind.follows_matches and options.matches:
        raise InputError("--matches follows heads through several runs. Give --run=all, or leave it out.")

    with open_store(options.out, kind.name) as store:
        analysis = kind(options, data, _load(models.models[0], options) if isinstance(models, Found) else models)
        outcome = _run(analysis, store, _asked(analysis, _user_code(kind, options)))
        return _publish(outcome, store, options, is_of_one_model=True)


def _over_pairs(kind: type[PairAnalysis], options: Any, data: Any, found: Found | Checkpoint) -> Tables:
    """All the pairs are units of one folder, so a run that is added costs only its own pairs."""
    if not isinstance(found, Found):
        raise InputError(f"{ONE_RUN}. Give what load_runs returns, or a list of names.")
    refuse_twins(found.models)
    with open_store(options.out, kind.name) as store:
        analysis = kind(options, data, found)
        known = {
            "runs": {str(model): model.labels for model in found.models},
            "settings": analysis.shared_settings(),
            "code": _user_code(kind, options),
            "analysis_version": kind.version,
        }
        flags, inputs = dataclasses.asdict(options), analysis.input_hashes
        asked = new_manifest(flags=flags, inputs=inputs, **known, identity=digest(known))
        _begin(store, asked, kind, options, (_load(model, options) for model in found.models))
        outcome = analysis.complete(store)
        store.save_tables(outcome.tables)
        return _publish(outcome, store, options, is_of_one_model=False)


def _publish(outcome: Outcome, store: Store, options: Any, *, is_of_one_model: bool) -> Tables:
    page = outcome.page()
    write_page(page, store.results)
    if options.paper or store.has_paper:
        page = _with_methods(page, outcome) if is_of_one_model else page
        write_paper(page, store.manifest | dict(outcome.facts), store.results)
    store.finish(**outcome.facts)
    if outcome.failure:
        raise InputError(outcome.failure)
    _LOG.info("Wrote %s.", store.folder / PAGE)
    return dict(outcome.tables)


def _with_methods(page: Page, outcome: Outcome) -> Page:
    """A page that does not say what its intervals cover has the usual ones, over the units of its sums."""
    methods = list(page.methods)
    if not methods:
        units = dict.fromkeys(unit for sums in outcome.sums() for unit in sums.loc[sums["unit"] != NO_UNITS, "units"])
        methods = [f"95% intervals are bootstrapped over {join(units)}."] if units else []
    if methods:
        methods.append("Every interval holds the model's weights fixed, and says nothing of another training run.")
    return dataclasses.replace(page, methods=methods)


def _load(model: ModelReference, options: Any) -> Checkpoint:
    return model.load(getattr(options, "dtype", "float32"), shard=getattr(options, "shard", False))


def _user_code(kind: type[Analysis], options: Any) -> dict[str, str] | None:
    """What the manifest says of a user's analysis, scheme or indicators. None where all are built in."""
    named = [getattr(options, "scheme", None) or "", *np.ravel(getattr(options, "indicator", ())).tolist()]
    return code_of(kind, *named)


def _asked(analysis: Analysis, code: dict[str, str] | None) -> Manifest:
    """The manifest of a call on one model. Its `identity` is a digest of all that decides the results."""
    flags, inputs = dataclasses.asdict(analysis.options), analysis.input_hashes
    origin = dict(analysis.checkpoint.origin)
    known = {
        "weights": model_digest(analysis.checkpoint),
        "tokenizer": tokenizer_digest(analysis.checkpoint),
        "languages": origin.get("languages"),
        "code": code,
        "analysis_version": analysis.version if analysis.version > 1 else None,
    }
    record = {name: value for name, value in known.items() if value} | {"settings": analysis.shared_settings()}
    by_content = sorted(inputs, key=lambda path: inputs[path])
    identity = digest(deciding_flags(analysis.options), sorted(inputs.values()), formats_of(by_content), record)
    if "extend" in flags:
        files = flags_with(analysis.options, "file", True)
        record["calls"] = [deciding_flags(analysis.options) | {name: flags[name] for name in files}]
    # A commit is no part of the identity, since it may change only a README.
    return new_manifest(flags=flags, inputs=inputs, **record | origin, identity=identity)


def _begin(
    store: Store, asked: Manifest, kind: type[Analysis], options: Any, models: Iterable[Checkpoint] = ()
) -> None:
    """`models` are those whose digests `asked` holds."""
    if store.earlier and not options.overwrite:
        digest_marians_rule(store.earlier, asked, models)
        deciding = deciding_flags(options)
        defaults = {field.name: field.default for field in dataclasses.fields(options) if field.name in deciding}
        is_users = not kind.__module__.startswith("geomjax.")
        asked = joined(store.folder, store.earlier, asked, defaults, compare_code=is_users)
    store.begin(asked, overwrite=options.overwrite)


def _run(analysis: Analysis, store: Store, asked: Manifest) -> Outcome:
    options = analysis.options
    compared = (_load(model, options) for one in options.choices()[1:] for model in find_all([one]).models)
    _begin(store, asked, type(analysis), options, itertools.chain([analysis.checkpoint], compared))
    with holding_to_weights(store.folder, store.earlier, asked, store.results), computing(analysis.checkpoint):
        outcome = analysis.complete(store)
        for name, write in outcome.files.items():
            write(store.results / name)
        store.save_tables(outcome.tables)
    return outcome


class _OverRuns:
    """Each model gets a folder of its own, without a page. Only one is in memory at a time."""

    def __init__(self, kind: type[Analysis], options: Any, data: Any, found: Found) -> None:
        self._kind, self._options, self._data, self._found = kind, options, data, found
        self._code = _user_code(kind, options)
        runs, steps = {model.run for model in found.models}, {model.step for model in found.models}
        if not found.is_final and 1 < len(runs) == len(steps) == len(found.models) and not found.failed:
            raise InputError(different_steps(list(steps)))
        self._folders = {model: f"runs/{file_name(model.run)}/step-{model.step}" for model in found.models}
        following = (options.matches, options.follow) if kind.follows_matches else ()
        self._numbering = numbering_of(found, *following)
        if (naming := kind.flag_naming_heads(options)) and len(runs) > 1 and not self._numbering.keeps_numbers:
            raise InputError(
                f"{naming} names single heads, whose numbers mean nothing in another seed. Give whole layers, or "
                "one --run."
            )

    def run(self) -> Tables:
        refuse_twins(self._found.models)
        options, runs = self._options, {folder: model.labels for model, folder in self._folders.items()}
        with open_store(options.out, self._kind.name) as store:
            identity = digest(deciding_flags(options), runs)
            asked = new_manifest(flags=dataclasses.asdict(options), inputs={}, runs=runs, identity=identity)
            if "runs" in store.earlier and not options.overwrite:
                self._refuse_dropping(store, asked)
            _begin(store, asked, self._kind, options)
            facts = self._analyse_all(store)
            if self._numbering.matches is not None:
                weights = {model: one["weights"] for model, one in facts.items()}
                refuse_other_matches(options.matches, weights, options.dtype)

            steps = [self._at_one_step(store, together, facts) for together in side_by_side(self._found)]
            failures = {str(model): one["failure"] for model, one in facts.items() if one["failure"]}
            if not any(steps):
                raise InputError(next(iter(failures.values()), "no run gave a result."))
            tables, page = report_over_runs(
                self._kind.name,
                self._kind.subject,
                [step for step in steps if step],
                dict(self._kind.headline),
                self._found.diverged,
                failures,
                self._numbering,
            )
            tables, page = self._kind.between_runs(
                options, self._found, lambda one: store.nested(self._folders[one]), tables, page
            )
            store.save_tables(tables)
            write_page(page, store.results)
            store.manifest["inputs"] = next(iter(facts.values()))["inputs"]
            if options.paper or store.has_paper:
                write_paper(page, store.manifest, store.results)
            errors = [one["max_reconstruction_error"] for one in facts.values()]
            store.finish(
                diverged=self._found.diverged,
                max_reconstruction_error=max((error for error in errors if error is not None), default=None),
            )
        _LOG.info("Wrote %s.", store.folder / PAGE)
        return tables

    def _analyse_all(self, store: Store) -> dict[ModelReference, Manifest]:
        """Returns the manifest of each model's folder."""
        held = [] if self._options.overwrite else store.earlier.get("folders", [])
        earlier = {folder: manifest for folder in held if (manifest := read_manifest(store.folder / folder))}
        calls = {name: one.get("calls", []) for name, one in earlier.items() if one["finished"]}
        # Those already begun come first, so that a call that disagrees with them is refused before new work.
        models, facts = sorted(self._folders, key=lambda model: self._folders[model] not in earlier), {}
        for model in tqdm(models, unit="model", mininterval=1):
            for options in self._missed_calls(calls, model):
                self._one(store, model, options, self._kind.read(options))
            facts[model] = self._one(store, model, self._options, self._data)
        return facts

    def _one(self, parent: Store, model: ModelReference, options: Any, data: Any) -> Manifest:
        """Analyses a model, unless its folder has that result already. Returns the folder's manifest."""
        which = {"run": model.run, "step": model.step} if model.in_study else {"revision": model.revision}
        options = options.choosing(ModelChoice(model=model.location, **which))
        folder = parent.nested(self._folders[model])
        try:
            analysis = self._kind(dataclasses.replace(options, out=str(folder)), data, _load(model, options))
            asked = _asked(analysis, self._code)
            with open_store(folder, self._kind.name, lock=False) as store:
                parent.list_nested(self._folders[model])
                if store.is_finished(asked["identity"]):
                    return store.earlier
                outcome = _run(analysis, store, asked)
                if sums := [table for table in outcome.sums() if len(table)]:
                    store.save_tables({_SUMS: pd.concat(sums, ignore_index=True)})
                store.finish(**outcome.facts, failure=outcome.failure)
        except InputError as error:
            raise InputError(f"{model}: {error}") from error.__cause__
        return read_manifest(folder) or {}

    def _missed_calls(self, calls: dict[str, list[dict[str, Any]]], model: ModelReference) -> Iterator[Any]:
        """The options of the calls that only other models have had, so that under --extend all have every result."""
        had = list(calls.get(self._folders[model], ()))
        for call in (call for folder in self._folders.values() for call in calls.get(folder, ())):
            if all(changed_flags(one, call, flags_with(self._options, "file", True)) for one in had):
                had.append(call)
                flags = {name: tuple(one) if isinstance(one, list) else one for name, one in call.items()}
                # A file may have moved since, and this call's is held to the same content.
                moved = [name for name in flags_with(self._options, "file", True) if getattr(self._options, name)]
                flags |= {name: getattr(self._options, name) for name in moved if flags.get(name)}
                yield dataclasses.replace(self._options, **flags, extend=True)

    def _at_one_step(
        self, store: Store, models: Sequence[ModelReference], facts: dict[ModelReference, Manifest]
    ) -> AtStep | None:
        """A model that diverged, or gave no result, stays among the runs as one that failed."""
        measured = {model for model in models if model in facts and _SUMS in facts[model]["files"]}
        if not measured:
            return None
        runs = pd.DataFrame([model.labels for model in models]).astype({"seed": "Int64"})
        sums = [read_parquet(store.nested(self._folders[one]) / _SUMS) if one in measured else None for one in models]
        tokenizers = [facts[one]["tokenizer"] if one in measured else None for one in models]
        return OverRuns(runs, sums, tokenizers, self._numbering, drop_failed=self._options.drop_failed).tables()

    def _refuse_dropping(self, store: Store, asked: Manifest) -> None:
        """Runs and steps may be added, but none left out.

        As a study grows, the same --step comes to mean other steps. The folders of the earlier ones stay.
        """
        earlier = store.earlier
        held = [folder for folder in earlier["runs"] if (store.folder / folder / MANIFEST).exists()]
        dropped = [earlier["runs"][folder] for folder in held if folder not in asked["runs"]]
        if (earlier["flags"].get("step") or LAST) == (asked["flags"]["step"] or LAST):
            runs = {*(model.run for model in self._found.models), *self._found.diverged}
            dropped = [one for one in dropped if one["run"] not in runs]
        if dropped:
            names = join(f"{one['run']} at step {one['step']}" for one in dropped)
            raise InputError(f"{store.folder} also holds {names}. Ask for those too, or pass --overwrite to drop them.")
