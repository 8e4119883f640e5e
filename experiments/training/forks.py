"""Forks: runs that go on from another study's checkpoint, optimiser included, under other data orders."""

import dataclasses
import hashlib
import logging
import types
from collections.abc import Sequence
from typing import Any, cast

import jax
from etils import epath

from geomjax.errors import InputError
from geomjax.recipe import Recipe
from geomjax.training import Objective

from ...checkpoints import orbax_store
from ...checkpoints.digests import digest
from ...checkpoints.paths import matching
from ...checkpoints.references import ALL, Found, find_models
from ...checkpoints.study import Group, Run, StudyCheckpoints
from ..conditions import DROPOUT_SEED, ORDER_SEED
from ..estimates.numbering import varies_initialisation
from ..store.folders import with_defaults
from ..store.manifest import read_manifest
from .built_in import recipe_of
from .design import Design, TrainingData
from .sampling import stream_seed
from .settings import LearningOptions, RunOptions
from .start import Beginning
from .trainer import scalars_of

_LOG = logging.getLogger(__name__)


class Parents(Beginning):
    """Runs of one study, at one step."""

    def __init__(self, found: Found) -> None:
        steps, first = sorted({model.step for model in found.models}), found.models[0]
        if not first.in_study:
            raise InputError(
                "only runs that geomjax trained have an optimiser to go on with. To start from the weights alone, give "
                "geomjax.train one model, from geomjax.load."
            )
        if len(steps) > 1:
            raise InputError(
                f"these runs have checkpoints at {', '.join(map(str, steps))}, and forks begin at one. Choose, as in "
                f"load_runs(..., steps={steps[0]})."
            )
        self.study, self.step = first.location, first.step
        self.stored, self.manifest = StudyCheckpoints(self.study), read_manifest(self.study) or {}
        names = {model.run for model in found.models}
        groups = {run: group for group in self.stored.groups() for run in group.runs}
        self.groups = {run: groups[run] for run in self.stored.runs() if run.name in names}
        super().__init__(self.stored.description)

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(run.task for run in self.groups))

    def forks(self, settings: RunOptions) -> dict[Run, tuple[Group, Run]]:
        """Each fork, and where its parent is stored. A parent has `settings.seeds` under each further condition."""
        if settings.steps <= self.step:
            raise InputError(
                f"--steps={settings.steps} is the step to train up to, and the forks begin at {self.step}. Raise it."
            )
        settings.check_seeds_differ_after_start("forks begin at the same weights")
        forks = {}
        for _, number, _, further in settings.runs([""]):
            for parent, group in self.groups.items():
                condition = tuple((dict(parent.condition) | dict(further)).items())
                fork = parent._replace(condition=condition, fork=(*parent.fork, number))
                fork = fork._replace(streams=self._streams(parent, fork, settings, dict(further)))
                if any(other.name == fork.name for other in forks):
                    raise InputError(
                        f"two parents differ only in a condition that the forks replace, so both would give "
                        f"{fork.name}. Fork the runs of one of its values."
                    )
                forks[fork] = group, parent
        return forks

    @property
    def recipe(self) -> Recipe:
        """Of a built-in task."""
        flags: Any = types.SimpleNamespace(**with_defaults(self.manifest["flags"], LearningOptions))
        return recipe_of(flags)

    def check_rate(self, steps: int, decay: str | None = None) -> None:
        """Of a built-in task: refuses a schedule that `steps` alone stretches to another rate where the forks begin."""
        recipe = self.recipe
        before, now = (float(one.rate(self.step)) for one in (recipe, dataclasses.replace(recipe, steps=steps)))
        if decay in (None, recipe.decay) and before != now:
            remedy = f"Keep --steps={recipe.steps}, or choose" if self.step < recipe.steps else "Choose"
            raise InputError(
                f"the parents' rate falls towards step {recipe.steps}. With --steps={steps}, it would jump from "
                f"{before:.3g} to {now:.3g} where the forks begin, at step {self.step}. {remedy} the forks' own "
                "schedule, as with --decay=constant and a --learning_rate; in Python, with an optimiser."
            )

    def completing(self, data: TrainingData, settings: RunOptions) -> TrainingData:
        """For a loss that knows nothing of how the parents' weights are stored."""

        def objective(variant: str | None) -> Objective:
            return dataclasses.replace(data.objective(variant), **self._weights(variant))

        def save(folder: epath.Path) -> None:
            for path in matching(self.stored.folder, "vocabularies/*.spm", "start/*"):
                copy = StudyCheckpoints(folder).folder / path.parent.name / path.name
                copy.parent.mkdir(parents=True, exist_ok=True)
                path.copy(copy, overwrite=True)

        held = sum(x.nbytes for x in jax.tree.leaves(self.stored.frozen))
        return self.forking(dataclasses.replace(data, objective=objective, save=save, shared_bytes=held), settings)

    def forking(self, data: TrainingData, settings: RunOptions) -> TrainingData:
        """The same training, of forks in place of new runs."""
        forks, earlier = self.forks(settings), self.manifest.get("start", {})
        weights = {
            run.name: digest(self.step, *jax.tree.leaves(self.stored.trained(group, run, self.step)))
            for run, group in self.groups.items()
        }
        facts = {"name": self.study, "step": self.step, "weights": weights, "shared": earlier.get("shared")}
        facts |= {"varies": varies_initialisation(self.manifest)}
        return dataclasses.replace(
            data, runs=list(forks), parents=forks, first_step=self.step, facts=data.facts | {"start": facts}
        )

    def _weights(self, variant: str | None = None) -> dict[str, Any]:
        run = next(run for run in self.groups if variant in (None, run.variant))
        return {
            "initial": lambda _: {},
            "inherited": self.stored.trained(self.groups[run], run, self.step),  # To check the loss on.
            "frozen": self.stored.frozen,
            "whole": lambda trained, frozen: self.stored.whole(run, trained, frozen),
        }

    def _streams(self, parent: Run, fork: Run, settings: RunOptions, further: dict[str, float]) -> tuple:
        """A stream that is not varied stays the parent's. No condition enters a new seed, so conditions are paired."""
        flags = self.manifest["flags"]
        hashed = hashlib.sha256(repr((fork.seed, fork.fork)).encode()).digest()
        new = 2**30 + int.from_bytes(hashed[:4], "little") // 4  # Beyond any run's own seed, and within an int32.
        given = {"order": further.get(ORDER_SEED, settings.order_seed), "dropout": further.get(DROPOUT_SEED)}
        seeds = {}
        for stream, fixed in given.items():
            own = (
                new if stream in settings.vary else stream_seed(parent, stream, flags["vary"], flags.get("order_seed"))
            )
            seeds[stream] = own if fixed is None else int(fixed)
        return tuple(seeds.items())


def forked(design: Design, study: str, runs: str | None, step: int | None) -> Design:
    """A built-in task's study, as forks. It reads its data with the parents' vocabularies."""
    found = find_models(study, runs=runs or ALL, steps=step)
    for run, broke_at in found.diverged.items():
        _LOG.warning(f"{run} diverged at step {broke_at}, and has no forks.")
    parents = Parents(found)
    _check_same_data(design, parents.manifest)
    forks = parents.forks(design.settings)
    parents.check_rate(design.settings.steps, cast(LearningOptions, design.settings).decay)

    def prepare(_: StudyCheckpoints, settings: RunOptions) -> TrainingData:
        data = design.prepare(parents.stored, settings)
        if missing := set(parents.tasks) - {run.task for run in data.runs}:
            raise InputError(f"the parents were trained on the task {min(missing)}, which the forks need too.")
        ours, theirs = data.description, parents.description
        divisions = [one.start and one.start.division for one in (ours, theirs)]
        starts = [facts.get("start", {}).get("shared") for facts in (data.facts, parents.manifest)]
        if ours.config != theirs.config or divisions[0] != divisions[1] or starts[0] != starts[1]:
            raise InputError(f"forks have the model of {parents.study}. Leave out the flags that change it.")
        return parents.forking(data, settings)

    return dataclasses.replace(design, prepare=prepare, runs_together=len(forks))


def _check_same_data(design: Design, parents: dict[str, Any]) -> None:
    """On other files or another split, forks could be measured on what their parents were trained on."""
    before, now = with_defaults(parents["flags"], design.settings), dataclasses.asdict(design.settings)
    splitting = [name for name in now if name.startswith(("holdout_", "max_test_")) and now[name] != before[name]]
    if changed := [*design.changed_inputs(parents), *splitting]:
        raise InputError(
            f"--{changed[0]} differs from the parents'. Forks keep their parents' training and test data, so leave it "
            "out. To go on with other data, give one run to geomjax finetune."
        )


def check_optimisers(data: TrainingData, runs: Sequence[Run]) -> None:
    """Refuses forks whose parents' checkpoints lack the state of this optimiser."""
    for group, run in {data.parents[run][0]: run for run in runs}.items():
        step, study, objective = data.first_step, group.folder.parents[1], data.objective(run.variant)
        kept = [one for one in group.steps() if orbax_store.has_item(group.folder, one, "optimiser")]
        if kept and step not in kept:
            raise InputError(
                f"{study} did not keep the optimiser of step {step}, only of {', '.join(map(str, kept))}. Fork from "
                f"those. Or train the same seeds again in another --out, with --keep_optimiser={step}: they repeat "
                "exactly. Or start from the weights alone, with a new optimiser: give geomjax.train the model of "
                f"geomjax.load(..., run={data.parents[run][1].name!r}, step={step})."
            )
        params = jax.eval_shape(objective.first_params, jax.random.key(0), objective.inherited)
        state = jax.eval_shape(objective.optimiser(scalars_of(run)).init, params)
        if not orbax_store.holds(group.folder, step, "optimiser", state):
            raise InputError(
                f"the runs of {study} were trained with another kind of optimiser, whose state this one cannot take "
                "over. Give theirs, at any learning rate. To start from the weights alone, give geomjax.train one "
                "model, from geomjax.load."
            )
