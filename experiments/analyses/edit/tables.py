"""From the scores of single units to estimates and intervals."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from geomjax.directional.edits import VALUE_SITES

from ..evaluating.pairing import ratio_of_sums
from ..evaluating.perplexity import independent_unit, summarise_perplexity
from ..evaluating.tasks import ALL_CHOICE, KINDS, estimate, level_and_change
from ..frames import ENDS
from .grid import UNEDITED, Setting

Scores = dict[Setting, pd.DataFrame]  # Of one task.
_WHOLE_NUMBERS = ("heads_per_group", "layer")


def make_tables(stores: Mapping[str, pd.DataFrame], settings: Sequence[Setting], seed: int) -> dict[str, pd.DataFrame]:
    """edits, scores, contrasts, parts and audit; each only if it has rows."""
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in ("edits", "scores", "contrasts", "parts", "audit")}
    for kind, task, scores in _by_task(stores, [UNEDITED, *settings]):
        rows["edits"] += _perplexities(scores, seed) if kind == "text" else []
        rows["scores"] += _scores(kind, task, scores, seed)
        rows["contrasts"] += _contrasts(kind, task, scores, seed)
    if "parts" in stores:
        rows["parts"] += _parts(stores["parts"], seed)
    for setting in settings if "audit" in stores else ():
        own = stores["audit"].loc[stores["audit"]["edit"] == setting.edit]
        rows["audit"] += [setting._asdict() | row for row in _means(own, seed, by_layer=False)]
    tables = {name: pd.DataFrame(found) for name, found in rows.items() if found}
    return {name: x.astype({c: "Int64" for c in _WHOLE_NUMBERS if c in x}) for name, x in tables.items()}


def _by_task(stores: Mapping[str, pd.DataFrame], settings: Sequence[Setting]) -> Iterator[tuple[str, str, Scores]]:
    for kind in filter(stores.__contains__, KINDS):
        tasks: list[Scores] = []
        for task, rows in stores[kind].groupby("task", sort=False):
            by_edit = dict(iter(rows.groupby("edit")))
            tasks.append({setting: by_edit[setting.edit] for setting in settings if setting.edit in by_edit})
            yield kind, str(task), tasks[-1]
        if kind == "choice" and len(tasks) > 1:
            everywhere = [setting for setting in settings if all(setting in scores for scores in tasks)]
            yield (
                kind,
                ALL_CHOICE,
                {setting: pd.concat([scores[setting] for scores in tasks]) for setting in everywhere},
            )


def _perplexities(scores: Scores, seed: int) -> Iterator[dict[str, Any]]:
    baseline = summarise_perplexity(scores[UNEDITED], scores[UNEDITED], seed=seed)
    for setting, rows in scores.items():
        if setting != UNEDITED:
            summary = summarise_perplexity(rows, scores[UNEDITED], seed=seed)
            unedited = {f"unedited_{name}": baseline[name] for name in ("perplexity", "word_perplexity")}
            described = setting._asdict()
            label = {"edit": described.pop("edit")}
            yield described | summary | unedited | label


def _scores(kind: str, task: str, scores: Scores, seed: int) -> Iterator[dict[str, Any]]:
    for (setting, rows), metric in itertools.product(scores.items(), KINDS[kind].metrics):
        baseline = None if setting == UNEDITED else scores[UNEDITED]
        yield (
            setting._asdict() | {"task": task, "metric": metric} | level_and_change(kind, metric, rows, baseline, seed)
        )


def _contrasts(kind: str, task: str, scores: Scores, seed: int) -> Iterator[dict[str, Any]]:
    metric = next(iter(KINDS[kind].metrics))
    for first, second in itertools.permutations(scores, 2):
        if asks := _question(first, second):
            about = {"contrast": asks, "edit": first.edit, "against": second.edit, "task": task, "metric": metric}
            yield about | estimate(kind, metric, scores[first], scores[second], seed=seed)


def _question(first: Setting, second: Setting) -> str | None:
    """What the difference between two edits tests, if they differ in just that."""
    differs = {name for name, a, b in zip(Setting._fields, first, second, strict=True) if a != b} - {"edit"}
    if first.control or first.changes_nothing or second.changes_nothing:
        return None
    if second.control:
        return "control" if differs == {"control"} else None
    if differs == {"parallel", "perpendicular"} and first.parallel == second.perpendicular == 1:
        return "part" if first.perpendicular == second.parallel else None
    if second.site == "value" and first.parallel == 1 and first.heads_per_group == 1:
        return None  # A head's self message is parallel, so these two are one edit, and differ only by rounding.
    if first.site == "exclude_self" and differs == (
        {"site"} if second.site in VALUE_SITES else {"site", "heads_per_group"}
    ):
        return "site"
    return None


def _parts(sums: pd.DataFrame, seed: int) -> Iterator[dict[str, Any]]:
    # The residual sites are measured again with each grouping of heads.
    sums = sums.drop_duplicates(["site", "heads_per_group", "window", "layer", "measure"])
    for _, rows in sums.groupby(["site", "heads_per_group"], sort=False):
        site, group, width = rows[["site", "heads_per_group", "width"]].iloc[0]
        for row in _means(rows, seed, by_layer=True):
            chance = 1 / width if row["measure"] == "parallel_energy" else np.nan
            yield {"site": site, "heads_per_group": group or None} | row | {"isotropic": chance}


def _means(sums: pd.DataFrame, seed: int, *, by_layer: bool) -> Iterator[dict[str, Any]]:
    """Means over tokens: in all layers together, where `layer` is None, and if asked in each."""
    for measure, rows in sums.groupby("measure", sort=False):
        for layer, some in [(None, rows), *(rows.groupby("layer") if by_layer else ())]:
            mean = ratio_of_sums(some["total"], some["count"], some[independent_unit(some)], seed=seed)
            yield ({"layer": layer} if by_layer else {}) | {"measure": measure} | {end: mean[end] for end in ENDS}
