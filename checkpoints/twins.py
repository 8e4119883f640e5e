"""Refuses a set of models in which two seeds or steps have the same weights.

Such twins would narrow an interval over seeds, or draw a learning curve that training never followed.
"""

import collections
from collections.abc import Callable, Iterable, Sequence

from geomjax.errors import InputError

from .digests import digest, weights_digest
from .huggingface.loading import sample_weight
from .marian.files import is_marian_file
from .marian.loading import sample_marian_weight
from .model_table import SHARED_WEIGHTS
from .references import ModelReference


def refuse_twins(models: Iterable[ModelReference]) -> None:
    """Compares the models of each task that were trained elsewhere. Only those alike in one weight are read whole."""
    by_task = collections.defaultdict(list)
    for model in models:
        if not model.in_study and not model.shared_weights:
            by_task[model.task, model.source_language, model.target_language].append(model)
    for of_task in by_task.values():
        for alike in _alike(of_task, _sample_digest):
            for first, *others in _alike(alike, lambda model: weights_digest(model.load())):
                raise InputError(
                    f"{_described(first)} has the same weights as {' and '.join(map(_described, others))}, so they "
                    "are not different seeds or steps. Name each one's own checkpoint, or leave out the copies. If "
                    f"they truly are equal, as at a shared start, write yes in the column {SHARED_WEIGHTS} of a "
                    "table of models."
                )


def _alike(models: Sequence[ModelReference], key: Callable[[ModelReference], str]) -> list[list[ModelReference]]:
    """The groups of two or more that have one key."""
    if len(models) < 2:
        return []
    groups = collections.defaultdict(list)
    for model in models:
        try:
            groups[key(model)].append(model)
        except InputError as error:
            raise InputError(f"{model}: {error}") from error.__cause__
    return [group for group in groups.values() if len(group) > 1]


def _sample_digest(model: ModelReference) -> str:
    if is_marian_file(model.location):
        return digest(sample_marian_weight(model.location))
    return digest(sample_weight(model.location, model.revision))


def _described(model: ModelReference) -> str:
    return f"{model} ({model.location}{f', revision {model.revision}' if model.revision else ''})"
