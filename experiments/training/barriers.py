"""barriers.csv: how far the loss rises on the straight line between two forks of one parent."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from etils import epath

from geomjax.models.layers import widened_weights
from geomjax.training import barrier

from ...checkpoints.study import Group, Run, StudyCheckpoints
from ..store.checksums import record_checksums
from ..store.files import read_own_table, save_table
from ..store.kinds import BARRIERS
from .design import TrainingData
from .sampling import typed_key
from .trainer import scalars_of

_LOG = logging.getLogger(__name__)
_MOST_FORKS = 8  # Of a parent. Pairs grow with their square.
_TRAINING_BATCHES = 4


def save_barriers(folder: epath.Path, data: TrainingData, step: int) -> None:
    """At the last step, without dropout: on the same training batches for all, and on each batch of `evaluations`."""
    stored, path = StudyCheckpoints(folder), folder / BARRIERS
    groups = {run: group for group in stored.groups() for run in group.runs}
    families: dict[tuple[Run, Any], list[Run]] = {}
    for run in stored.runs():
        families.setdefault((data.parents[run][1], run.condition), []).append(run)
    families = {family: runs[:_MOST_FORKS] for family, runs in families.items() if len(runs) > 1}
    wanted = {(run.name, step) for runs in families.values() for run in runs[1:]}
    if not wanted or (path.exists() and wanted <= set(read_own_table(path).set_index(["second", "step"]).index)):
        return
    lines = {variant: _Line(data, variant) for variant in dict.fromkeys(parent.variant for parent, _ in families)}
    rows = []
    for (parent, _), runs in families.items():
        labels = {"task": parent.task, **({"variant": runs[0].label} if runs[0].label else {}), "parent": parent.name}
        weights = {run: _finite_weights(stored, groups[run], run, step) for run in runs}
        rows += [labels | {"step": step} | row for row in lines[parent.variant].rows(parent, weights)]
    table = pd.DataFrame(rows)
    save_table(table, path)
    record_checksums(folder, BARRIERS)
    highest = table.loc[table["data"] == "training", "barrier"].max()
    _LOG.info(f"Between two forks of a parent, the training loss rises by {highest:.3g} at most. See {path}.")


def _finite_weights(stored: StudyCheckpoints, group: Group, run: Run, step: int) -> Any:
    return stored.trained(group, run, step) if step in group.steps() and run in group.finite_runs(step) else None


class _Line:
    """The loss between the weights of two runs of a variant."""

    def __init__(self, data: TrainingData, variant: str | None) -> None:
        self._data, self._objective = data, data.objective(variant)
        self._frozen = jax.device_put(self._objective.frozen)
        self._loss = jax.jit(lambda *given: self._objective.loss(*given)[0])
        # Adapters are merged first, since a line between their factors is a curve between the weights.
        self._whole = jax.jit(lambda trained, frozen: widened_weights(self._objective.whole(trained, frozen)))

    def rows(self, parent: Run, weights: dict[Run, Any]) -> Iterator[dict[str, Any]]:
        """A pair with a run that diverged has no value."""
        sets = {"training": self._training_batches(parent)}
        sets |= {name: [batch] for name, batch in self._data.evaluations.items()}
        for (first, second), name in itertools.product(itertools.combinations(weights, 2), sets):
            found = np.nan
            if weights[first] is not None and weights[second] is not None:
                ends = (self._whole(weights[run], self._frozen) for run in (first, second))
                found = barrier(lambda params, run=first, name=name: self._mean_loss(params, run, sets[name]), *ends)
            yield {"first": first.name, "second": second.name, "data": name, "barrier": found}

    def _mean_loss(self, params: Any, run: Run, batches: Sequence[Any]) -> float:
        key, condition = typed_key(np.zeros(2, np.uint32)), {**scalars_of(run), "dropout": 0.0}
        return float(np.mean([self._loss(params, batch, key, condition) for batch in batches]))

    def _training_batches(self, parent: Run) -> list[Any]:
        feed: Any = self._data.feed([Run(parent.task, 0)], 1)
        return [
            feed.batch(feed.shared, jax.tree.map(lambda x, place=place: x[0, place], draws), np.int32(step))
            for steps, draws in feed.draws(range(1, _TRAINING_BATCHES + 1))
            for place, step in enumerate(steps)
        ]
