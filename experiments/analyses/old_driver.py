"""Runs any analysis on one model, or on every model of a set, through the store."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
from tqdm import tqdm

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.digests import digest, model_digest, tokenizer_digest
from ...checkpoints.huggingface.loading import Pretrained
from ...checkpoints.model_table import LANGUAGE_OPTIONS
from ...checkpoints.paths import file_name
from ...checkpoints.references import LAST, Found, ModelReference, different_steps, find_models
from ...checkpoints.twins import refuse_twins
from ..data.corpus import content_of, formats_of
from ..estimates.estimate import NO_UNITS
from ..estimates.over_runs import AtStep, OverRuns
from ..inference.loop import computing
from ..options import ModelChoice, flags_with
from ..reports.kit import Page, has_paper, join, write_page, write_paper
from ..reports.over_runs import RESULTS, report_over_runs
from ..store.files import read_parquet
from ..store.folders import changed_flags, refuse_mixing
from ..store.manifest import new_manifest, read_manifest
from ..store.store import MANIFEST, Manifest, Store, open_store
from .base import BaseAnalysis, Outcome

_LOG = logging.getLogger(__name__)
_SUMS = "sums.parquet"

Tables = dict[str, pd.DataFrame]


def run_analysis(kind: type[BaseAnalysis], options: Any, models: Found | Checkpoint | None = None) -> Tables:
    """Writes the folder `options.out`, and returns its tables. By default the models are those that the flags name."""
    if options.overwrite and getattr(options, "extend", False):
        raise InputError("--extend keeps the results in --out, and --overwrite discards them. Give only one.")
    data = kind.read(options)
    if models is None:
        first, *others = options.choices()
        models = find(first)
        if models.is_set and others:
            raise InputError("a set of runs cannot be compared with a second --model. Give one or the other.")
    languages = [getattr(options, name, None) for name in LANGUAGE_OPTIONS]
    if isinstance(models, Found):
        models = models.in_languages(*languages)
    elif any(languages):
        raise InputError("the model is loaded already. Give its languages to geomjax.load.")
    if isinstance(models, Found) and models.is_set:
        if not kind.takes_sets:
            raise InputError(f"{kind.layout.command} draws one model. Name one run and one step.")
        return _OverRuns(kind, options, data, models).run()

    with open_store(options.out, kind.layout) as store:
        if "runs" in store.earlier and not options.overwrite:
            refuse_mixing(store.folder, ["they are of a set of runs, not of one model"])
        analysis = kind(options, data, _load(models.models[0], options) if isinstance(models, Found) else models)
        outcome = _run(analysis, store, _asked(analysis, content_of, kind.user_code(options)))
        page = outcome.page()
        path = write_page(page, store.results)
        if options.paper or has_paper(store.folder):
            write_paper(_with_methods(page, outcome), store.manifest, store.results)
        store.finish(**outcome.facts)
    if outcome.failure:
        raise InputError(outcome.failure)
    _LOG.info("Wrote %s.", store.folder / path.name)
    return dict(outcome.tables)


def find(choice: ModelChoice) -> Found:
    return find_models(choice.model, revision=choice.revision, runs=choice.run, steps=choice.step)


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


def _asked(analysis: BaseAnalysis, hash_file: Callable[[str], str], code: dict[str, str] | None) -> Manifest:
    inputs = {path: hash_file(path) for path in analysis.files()}
    record = {"weights": model_digest(analysis.checkpoint), **analysis.record()}
    if code:
        record["code"] = code
    if analysis.version > 1:
        record["analysis_version"] = analysis.version
    origin = analysis.checkpoint.origin if isinstance(analysis.checkpoint, Pretrained) else {}
    if "languages" in origin:
        record["languages"] = origin["languages"]
    by_content = sorted(inputs, key=lambda path: inputs[path])
    identity = digest(
        _deciding(analysis.options),
        sorted(inputs.values()),
        formats_of(by_content),
        record,
    )
    record |= origin  # A commit is no part of the identity, since it may change only a README.
    return new_manifest(flags=dataclasses.asdict(analysis.options), inputs=inputs, **record, identity=identity)


def _deciding(options: Any) -> dict[str, Any]:
    """The flags that decide results, less the files, which are known by their content."""
    others = [*flags_with(options, "decides", False), *flags_with(options, "file", True)]
    return {name: value for name, value in dataclasses.asdict(options).items() if name not in others}


def _run(analysis: BaseAnalysis, store: Store, asked: Manifest) -> Outcome:
    def reconcile(earlier: Manifest, asked: Manifest) -> Manifest:
        before, now = (" to ".join(one.get("languages", ["none"])) for one in (earlier, asked))
        if before != now:
            refuse_mixing(store.folder, [f"the languages were {before}, not {now}"])
        return analysis.reconcile(store, earlier, asked)

    store.begin(asked, reconcile, overwrite=analysis.options.overwrite)
    with computing(analysis.checkpoint):
        outcome = analysis.run(store)
    store.save_tables(outcome.tables)
    return outcome


class _OverRuns:
    """Each model gets a folder of its own, without a page. Only one is in memory at a time."""

    def __init__(self, kind: type[BaseAnalysis], options: Any, data: Any, found: Found) -> None:
        self._kind, self._options, self._data, self._found = kind, options, data, found
        self._hash_file, self._code = functools.cache(content_of), kind.user_code(options)
        runs, steps = {model.run for model in found.models}, {model.step for model in found.models}
        if not found.is_final and 1 < len(runs) == len(steps) == len(found.models) and not found.failed:
            raise InputError(different_steps(list(steps)))
        self._folders = {model: f"runs/{file_name(model.run)}/step-{model.step}" for model in found.models}

    def run(self) -> Tables:
        refuse_twins(self._found.models)
        options, layout = self._options, self._kind.layout
        layout = dataclasses.replace(layout, results=RESULTS, kept=[f"runs/*/*/{MANIFEST}"], witness=None)
        with open_store(options.out, layout) as store:
            if store.earlier and "runs" not in store.earlier and not options.overwrite:
                refuse_mixing(store.folder, ["they are of one model, not of a set of runs"])
            runs = {folder: model.labels for model, folder in self._folders.items()}
            asked = new_manifest(
                flags=dataclasses.asdict(options), inputs={}, runs=runs, identity=digest(_deciding(options), runs)
            )
            store.begin(asked, functools.partial(self._with_earlier_runs, store), overwrite=options.overwrite)
            # Those already begun come first, so that a call that disagrees with them is refused before new work.
            models = sorted(
                self._folders, key=lambda model: not (store.work / self._folders[model] / MANIFEST).exists()
            )
            facts = {}
            for model in tqdm(models, unit="model", mininterval=1):
                for earlier in self._missed_calls(store, model):
                    self._one(store, model, earlier, self._kind.read(earlier))
                facts[model] = self._one(store, model, options, self._data)

            steps = [self._at_one_step(store, together, facts) for together in self._by_step()]
            failures = {str(model): own["failure"] for model, own in facts.items() if own["failure"]}
            if not any(steps):
                raise InputError(next(iter(failures.values()), "no run gave a result."))
            tables, page = report_over_runs(
                layout.command,
                [step for step in steps if step],
                dict(self._kind.headline),
                self._found.diverged,
                failures,
            )
            store.save_tables(tables)
            path = write_page(page, store.results)
            if options.paper or has_paper(store.folder):
                write_paper(page, store.manifest | {"inputs": facts[models[0]]["inputs"]}, store.results)
            errors = [own["max_reconstruction_error"] for own in facts.values()]
            store.finish(
                inputs=facts[models[0]]["inputs"],
                diverged=self._found.diverged,
                extensions=self._calls(store),
                max_reconstruction_error=max((error for error in errors if error is not None), default=None),
            )
        _LOG.info("Wrote %s.", store.folder / path.name)
        return tables

    def _one(self, parent: Store, model: ModelReference, options: Any, data: Any) -> Manifest:
        """Analyses a model, unless its folder has that result already. Returns the folder's manifest."""
        which = {"run": model.run, "step": model.step} if model.in_study else {"revision": model.revision}
        options = options.choosing(ModelChoice(model=model.location, **which))
        folder = parent.work / self._folders[model]
        try:
            analysis = self._kind(dataclasses.replace(options, out=str(folder)), data, _load(model, options))
            asked = _asked(analysis, self._hash_file, self._code)
            with open_store(folder, self._kind.layout, lock=False) as store:
                if not store.earlier:  # Listed before it is written, so that a stop leaves nothing unowned.
                    parent.keeping(f"{self._folders[model]}/{MANIFEST}")
                elif store.is_finished(asked["identity"]) and "tokenizer" in store.earlier:
                    return store.earlier
                outcome = _run(analysis, store, asked)
                if sums := [table for table in outcome.sums() if len(table)]:
                    store.save_tables({_SUMS: pd.concat(sums, ignore_index=True)})
                store.finish(**outcome.facts, tokenizer=tokenizer_digest(analysis.checkpoint), failure=outcome.failure)
        except InputError as error:
            raise InputError(f"{model}: {error}") from error.__cause__
        return read_manifest(folder) or {}

    def _missed_calls(self, store: Store, model: ModelReference) -> Iterator[Any]:
        """The options of what --extend gathered before this model was added, so that all models have every result."""
        for call in store.manifest.get("extensions", ()):
            if self._folders[model] not in call["folders"]:
                flags = {name: tuple(one) if isinstance(one, list) else one for name, one in call["flags"].items()}
                yield dataclasses.replace(self._options, **flags, extend=True)

    def _calls(self, store: Store) -> list[dict[str, Any]]:
        """Of an analysis that can be extended: each distinct call, and the models that have had it."""
        if not hasattr(self._options, "extend"):
            return []
        incidental = flags_with(self._options, "decides", False)
        files = flags_with(self._options, "file", True)
        now = {name: one for name, one in store.manifest["flags"].items() if name in files or name not in incidental}
        earlier = [call["flags"] for call in store.manifest.get("extensions", ()) if changed_flags(call["flags"], now)]
        return [{"flags": flags, "folders": list(self._folders.values())} for flags in [*earlier, now]]

    def _by_step(self) -> list[list[ModelReference]]:
        """The models to set side by side, with those that divergence took."""
        models = [*self._found.models, *self._found.failed]
        if self._found.is_final:
            return [models]
        return [[model for model in models if model.step == step] for step in sorted({one.step for one in models})]

    def _at_one_step(
        self, store: Store, models: Sequence[ModelReference], facts: dict[ModelReference, Manifest]
    ) -> AtStep | None:
        """A model that diverged, or gave no result, stays among the runs as one that failed."""
        measured = {model for model in models if model in facts and _SUMS in facts[model]["files"]}
        if not measured:
            return None
        runs = pd.DataFrame([model.labels for model in models]).astype({"seed": "Int64"})
        sums = [read_parquet(store.work / self._folders[one] / _SUMS) if one in measured else None for one in models]
        return OverRuns(runs, sums, [facts[one]["tokenizer"] if one in measured else None for one in models]).tables()

    def _with_earlier_runs(self, store: Store, earlier: Manifest, asked: Manifest) -> Manifest:
        """Runs and steps may be added. Each model's own folder refuses other weights, flags or code.

        As a study grows, the same --step comes to mean other steps. The folders of the earlier ones stay.
        """
        held = [folder for folder in earlier["runs"] if (store.folder / folder / MANIFEST).exists()]
        dropped = [earlier["runs"][folder] for folder in held if folder not in asked["runs"]]
        if (earlier["flags"].get("step") or LAST) == (asked["flags"]["step"] or LAST):
            runs = {*(model.run for model in self._found.models), *self._found.diverged}
            dropped = [one for one in dropped if one["run"] not in runs]
        if dropped:
            names = join(f"{one['run']} at step {one['step']}" for one in dropped)
            raise InputError(f"{store.folder} also holds {names}. Ask for those too, or pass --overwrite to drop them.")
        return asked | {"extensions": earlier.get("extensions", [])}
