"""A user's own task, as the shared stages see it."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from geomjax.errors import InputError
from geomjax.training import Objective

from ....checkpoints.digests import digest
from ....checkpoints.study import Description, Run, StudyCheckpoints
from ...inference.hardware import Hardware
from ...store.manifest import read_manifest
from ..design import TrainingData
from ..feeds import Feed
from ..sampling import typed_key
from ..settings import RunOptions
from ..start import NOTHING_TO_TRAIN, Beginning
from ..trainer import scalars_of
from .batches import RecordedFeed
from .data import Source
from .programs import programs_of, tracing_environment
from .replay import Horizon, first_difference

_LOG = logging.getLogger(__name__)
_HINT = "Restore it, or choose another out. If you are sure that the runs so far would be the same, pass verify=False."
_CHANGES = {
    "data": "data now gives other batches: its program has changed",
    "initial": "the initial weights have changed",
    "loss": "the loss has changed, or has another gradient",
    "optimiser": "the optimiser has changed, as it does if its schedule depends on the number of steps",
    "evaluation": "the loss has changed on the batches of evaluate",
}


@dataclasses.dataclass(frozen=True)
class OwnTask:
    beginning: Beginning
    source: Source
    runs: list[Run]
    batch: Any  # The first.
    objective: Objective
    evaluations: dict[str, Any]
    hardware: Hardware
    verify: bool
    has_default_optimiser: bool

    def prepare(self, stored: StudyCheckpoints, settings: RunOptions) -> TrainingData:
        key, condition = typed_key(np.zeros(2, np.uint32)), scalars_of(self.runs[0])
        params = jax.eval_shape(self.objective.first_params, key, self.objective.inherited)
        if not jax.tree.leaves(params):
            raise InputError(NOTHING_TO_TRAIN)
        description = self.beginning.description._replace(extra=list(params.get("extra", ())) or None)
        facts: dict[str, Any] = {
            "data": {task: {} for task in self.source.tasks},
            "arrays": self.source.digest,
            "default_optimiser": self.has_default_optimiser,
            "evaluate": {name: digest(*jax.tree.leaves(batch)) for name, batch in self.evaluations.items()},
        }
        checkpoints = set(settings.checkpoint_steps)
        if manifest := read_manifest(stored.folder.parent):
            _refuse_changes(stored, description, facts, manifest)
            checkpoints.update(manifest["checkpoint_steps"])
        trained = [group for group in stored.groups() if group.steps()]
        programs = programs_of(self.objective, self.batch, condition, self.evaluations)
        facts |= {"programs": {"data": self.source.programs, **programs}, "traced_with": tracing_environment()}
        resumed: dict[Sequence[Run], RecordedFeed] = {}

        def recorded_feed(runs: Sequence[Run], row_multiple: int) -> Feed:
            group = next((group for group in stored.groups() if group.runs == runs), None)
            if group and group.runs in resumed:
                return resumed[group.runs]
            feed = self.source.feed(runs, row_multiple)
            return RecordedFeed(feed, group, checkpoints, data.first_step) if group else feed

        def check_resumed(manifest: dict[str, Any], furthest: int) -> None:
            if self.verify and trained:
                self._check_programs(stored, manifest, data, settings)
            for group in trained if self.source.is_on_host else ():
                resumed[group.runs] = RecordedFeed(self.source.feed(group.runs, 1), group, checkpoints, data.first_step)
                if (steps := resumed[group.runs].catch_up()) and self.verify:
                    raise InputError(f"data now gives other batches, within steps {steps[0]} to {steps[-1]}. {_HINT}")
            for feed in resumed.values():
                feed.save()

        def backward(params: Any, frozen: Any) -> Any:
            loss = functools.partial(
                self.objective.loss_of, frozen=frozen, batch=self.batch, key=key, condition=condition
            )
            return jax.vjp(loss, params, has_aux=True)[1]

        shared = {weight.shape for weight in jax.tree.leaves(self.objective.frozen)}
        saved = jax.tree.leaves(jax.eval_shape(backward, params, self.objective.frozen))
        for_backward = [array for array in saved if array.shape not in shared]
        data = TrainingData(
            description=description,
            runs=self.runs,
            objective=lambda _: self.objective,
            feed=self.source.feed,
            weight_bytes=_bytes(params),
            working_bytes=2 * (_bytes(params) + _bytes(for_backward)),
            facts=facts,
            check_resumed=check_resumed,
            evaluations=self.evaluations,
            is_untried=not trained,
        )
        data = self.beginning.completing(data, settings)
        return dataclasses.replace(data, feed=recorded_feed) if self.source.is_on_host else data

    def _check_programs(
        self, stored: StudyCheckpoints, manifest: dict[str, Any], data: TrainingData, settings: RunOptions
    ) -> None:
        """An upgrade changes traced programs too. Only training again can tell that from a change of the user's."""
        before, now = manifest["programs"], data.facts["programs"]
        changed = [name for name in now if before.get(name) != now[name]]
        if not changed:
            return
        tracing = data.facts["traced_with"]
        upgraded = [name for name, version in manifest["traced_with"].items() if tracing.get(name) != version]
        if not upgraded:
            raise InputError(f"{_CHANGES[changed[0]]}. {_HINT}")
        since = f"{' and '.join(upgraded)} changed after the runs began"
        _LOG.info(f"As {since}, seed 0 is trained again to check your functions, once. verify=False skips that.")
        found = first_difference(stored, data, self.batch, settings, self.hardware, manifest["checkpoint_steps"])
        if isinstance(found, Horizon):
            beyond = f"rounding alone changes the runs too much to compare them beyond step {found.step}"
            # The model's code is no part of these two programs.
            if found.step == data.first_step or {"data", "optimiser"} & {*before} & {*changed}:
                raise InputError(f"{since}, and {beyond}. If your functions are as they were, pass verify=False.")
            _LOG.warning(f"Your functions train as they did, as far as can be told: {beyond}.")
        elif found:
            raise InputError(
                f"when it is trained again, {found}. Either the data, the loss or the optimiser has changed, or "
                f"rounding has, as {since}. {_HINT}"
            )


def _refuse_changes(
    stored: StudyCheckpoints, now: Description, facts: dict[str, Any], manifest: dict[str, Any]
) -> None:
    names = {"data": "the tasks have", "arrays": "data has", "evaluate": "evaluate has"}
    changes = [f"{name} changed" for key, name in names.items() if manifest[key] != facts[key]]
    if stored.model_file.exists():
        before = stored.description
        changes += _differences("config", dataclasses.asdict(before.config), dataclasses.asdict(now.config))
        if before.config == now.config and before.words != now.words:
            changes.append("the vocabulary has changed")
        if before.extra != now.extra:
            changes.append("extra_params has other names")
    if changes:
        raise InputError(
            f"{stored.folder.parent} cannot go on: {'; '.join(changes)}. Restore that, or choose another out."
        )


def _differences(name: str, before: Any, now: Any) -> list[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        return [change for key in now for change in _differences(f"{name}.{key}", before[key], now[key])]
    return [] if before == now else [f"{name} was {before}, not {now}"]


def _bytes(shapes: Any) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in jax.tree.leaves(shapes))
