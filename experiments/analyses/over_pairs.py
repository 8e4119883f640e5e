"""Pairs of runs: which are compared, and the form that the contract takes for an analysis of them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from geomjax.errors import InputError

from ...checkpoints.references import Found, ModelReference, find_models
from ..options import ModelChoice
from .base import Analysis

ONE_RUN = "one run alone has nothing to be compared with"


class PairAnalysis(Analysis):
    """An analysis whose units of work are pairs of models. It is given the whole set, and loads what it needs.

    It has no `checkpoint` or `inference`, so each unit's key must hold the digests of its models' weights.
    """

    def __init__(self, options: Any, data: Any, found: Found) -> None:
        self.options, self.data, self.found = options, data, found


def side_by_side(found: Found) -> list[list[ModelReference]]:
    """The models of each step, with those that divergence took. Runs at their own last steps count as at one."""
    order = {run: place for place, run in enumerate(dict.fromkeys(one.run for one in [*found.models, *found.failed]))}
    models = sorted([*found.models, *found.failed], key=lambda model: order[model.run])
    if found.is_final:
        return [models]
    return [[model for model in models if model.step == step] for step in sorted({one.step for one in models})]


def pairs_of(found: Found) -> list[tuple[ModelReference, ModelReference]]:
    """Every two runs at each step, once."""
    return [pair for models in side_by_side(found) for pair in itertools.combinations(models, 2)]


def step_of(first: ModelReference, second: ModelReference) -> int | None:
    return first.step if first.step == second.step else None


def find_all(choices: Sequence[ModelChoice]) -> Found:
    """The models of several --model flags as one set. Where one name has several revisions, those name the runs."""
    each = [find_models(one.model, revision=one.revision, runs=one.run, steps=one.step) for one in choices]
    if len(each) == 1:
        return each[0]
    models = [model for found in each for model in found.models]
    names = [model.run for model in models]
    models = [
        dataclasses.replace(one, run=f"{one.run}@{one.revision}") if one.revision and names.count(one.run) > 1 else one
        for one in models
    ]
    failed = [model for found in each for model in found.failed]
    labels = [str(model) for model in [*models, *failed]]
    if len(set(labels)) < len(labels):
        raise InputError(
            f"{max(labels, key=labels.count)} is given twice. Leave one out, or name them apart in a table of models."
        )
    diverged = {run: step for found in each for run, step in found.diverged.items()}
    return Found(models, diverged, True, failed, is_final=len({model.run for model in models}) == len(models))
