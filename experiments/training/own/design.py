"""A user's own task, as the shared stages see it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from geomjax.errors import InputError
from geomjax.models import TransformerConfig
from geomjax.training import Objective

from ....checkpoints.digests import digest
from ....checkpoints.study import Description, Run, StudyCheckpoints
from ...harness.manifest import read_manifest
from ..design import TrainingData
from ..sampling import typed_key
from ..settings import Plan
from ..trainer import scalars_of
from .behaviour import behaviour_of, check_same
from .data import Source


@dataclasses.dataclass(frozen=True)
class OwnTask:
    config: TransformerConfig
    words: list[str]
    source: Source
    runs: list[Run]
    batches: list[Any]  # The first few.
    objective: Objective
    evaluations: dict[str, Any]
    verify: bool

    def prepare(self, stored: StudyCheckpoints, settings: Plan) -> TrainingData:
        key = typed_key(np.zeros(2, np.uint32))
        params = jax.eval_shape(self.objective.initial, key)
        description = Description(self.config, words=self.words, extra=list(params.get("extra", ())) or None)
        facts: dict[str, Any] = {
            "data": {task: {} for task in self.source.tasks},
            "arrays": self.source.digest,
            "evaluate": {name: digest(*jax.tree.leaves(batch)) for name, batch in self.evaluations.items()},
        }
        condition, steps = scalars_of(self.runs[0]), settings.checkpoint_steps
        if manifest := read_manifest(stored.folder.parent):
            _refuse_changes(stored, description, facts, manifest)
            condition = {name: np.float32(value) for name, value in manifest["behaviour"]["condition"].items()}
            steps += manifest["checkpoint_steps"]
        facts["behaviour"] = behaviour_of(self.objective, self.batches, condition, steps)

        def check_resumed(manifest: dict[str, Any], furthest: int) -> None:
            if self.verify and any(group.steps() for group in stored.groups()):
                check_same(manifest["behaviour"], facts["behaviour"], furthest)

        def loss(params: Any) -> Any:
            return self.objective.loss(params, self.batches[0], key, condition)

        for_backward = jax.eval_shape(lambda params: jax.vjp(loss, params, has_aux=True)[1], params)
        return TrainingData(
            description=description,
            runs=self.runs,
            objective=lambda _: self.objective,
            feed=self.source.feed,
            weight_bytes=_bytes(params),
            working_bytes=2 * (_bytes(params) + _bytes(for_backward)),
            facts=facts,
            check_resumed=check_resumed,
            evaluations=self.evaluations,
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
