"""Decides how the heads, neurons and experts of a set of runs are pooled, from their starts and from the flags."""

import re
from collections.abc import Mapping, Sequence

from geomjax.errors import InputError

from ...checkpoints.references import Found, ModelReference
from ..data.matches import matches_file, read_matched_heads
from ..estimates.numbering import Numbering, varies_initialisation
from ..store.manifest import read_manifest


def numbering_of(found: Found, matches: str = "", follow: str = "") -> Numbering:
    """One decision for all steps. `matches` and `follow` are the flags of `geomjax heads`."""
    if matches:
        return _following(list(dict.fromkeys(model.run for model in found.models)), matches, follow)
    models = [*found.models, *found.failed]
    starts = starts_of(models)
    conditions = {(model.task, model.variant) for model in models}
    kinds = {(model.task, model.variant, starts[model.run]) for model in models}
    return Numbering(starts=starts, keeps_numbers=len(kinds) == len(conditions))


def starts_of(models: Sequence[ModelReference]) -> dict[str, str]:
    """By run, a name that is the same for runs which are known to have had the same initial weights."""
    studies = {model.location for model in models if model.in_study}
    manifests = {study: read_manifest(study) or {} for study in studies}

    def start(model: ModelReference) -> str:
        if model.in_study:  # Initial weights are drawn from the task and the seed, whatever the condition.
            manifest = manifests[model.location]
            drawn = f"{model.task}, seed {model.seed if varies_initialisation(manifest) else 0}"
            return manifest.get("start", {}).get("shared") or drawn
        return f"start {model.start}" if model.start else f"run {model.run}"

    return {model.run: start(model) for model in models}


def refuse_other_matches(matches: str, weights: Mapping[ModelReference, str], dtype: str) -> None:
    """Studies name their runs alike, so matches are held to the weights in any manifest beside them."""
    manifest = read_manifest(matches_file(matches).parent) or {}
    if manifest.get("flags", {}).get("dtype") != dtype:  # In another type, the same weights have another digest.
        return
    for model, own in weights.items():
        if manifest.get("settings", {}).get(f"weights for {model}", own) != own:
            raise InputError(f"in {matches}, {model} had other weights. Give the matches of these very runs.")


def _following(runs: list[str], path: str, follow: str) -> Numbering:
    if len(runs) < 2:
        raise InputError("--matches follows heads through several runs. Give --run=all, or leave it out.")
    one_head = None if follow in runs else re.fullmatch(r"(.*):(\d+)\.(\d+)", follow)
    reference = one_head[1] if one_head else follow or runs[0]
    if reference not in runs:
        raise InputError(f"--follow={follow} names no run. Give RUN or RUN:LAYER.HEAD, of {', '.join(runs)}.")
    matches = read_matched_heads(path, reference, runs)
    if one_head:
        layer, head = int(one_head[2]), int(one_head[3])
        matches = matches.loc[(matches["layer"] == layer) & (matches["head"] == head)]
        if matches.empty:
            raise InputError(f"{path} has no head {head} in layer {layer}. Layers count from 1, and heads from 0.")
    return Numbering(reference=reference, matches=matches)
