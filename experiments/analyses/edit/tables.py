"""From the scores of single units to sums, and from those to estimates and intervals."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from geomjax.directional.edits import VALUE_SITES

from ...estimates.estimate import ABOUT, estimate, make_sums
from ...estimates.frames import ENDS, group_numbers
from ..evaluate.perplexity import independent_units, perplexity_sums, summarise_perplexity
from ..evaluate.tables import metric_sums, score_sums, scores_table
from ..evaluate.tasks import ALL_CHOICE, KINDS
from .grid import UNEDITED, Setting

Scores = dict[Setting, pd.DataFrame]  # Of one task.
Tables = dict[str, pd.DataFrame]


def make_tables(stores: Mapping[str, pd.DataFrame], settings: Sequence[Setting], seed: int) -> tuple[Tables, Tables]:
    """edits, scores, contrasts, parts and audit, each only if it has rows; and the sums behind each."""
    pieces: dict[str, list[pd.DataFrame]] = {name: [] for name in ("edits", "scores", "contrasts", "parts", "audit")}
    perplexities = []
    for kind, task, scores in _by_task(stores, [UNEDITED, *settings]):
        for setting, rows in scores.items():
            baseline = None if setting == UNEDITED else scores[UNEDITED]
            pieces["scores"] += score_sums(kind, task, rows, baseline, edit=setting.edit)
            if kind == "text" and baseline is not None:
                pieces["edits"] += perplexity_sums(rows, baseline, table="edits", edit=setting.edit)
        pieces["contrasts"] += _contrasts(kind, task, scores)
        perplexities += _perplexities(scores, seed) if kind == "text" else []
    if "parts" in stores:
        pieces["parts"].append(_parts(stores["parts"]))
    if "audit" in stores:
        order = pd.DataFrame({"edit": [setting.edit for setting in settings]})
        pieces["audit"].append(_over_tokens(order.merge(stores["audit"]), ["edit", "measure"], "audit"))
    sums = {name: pd.concat(found, ignore_index=True) for name, found in pieces.items() if found}

    described = pd.DataFrame([UNEDITED, *settings]).astype(
        {"heads_per_group": "Int64", "parallel": float, "perpendicular": float}
    )
    tables = {"edits": pd.DataFrame(perplexities).astype({"heads_per_group": "Int64"})} if perplexities else {}
    tables["scores"] = _described(scores_table(sums["scores"], "edit", seed), described)
    if "contrasts" in sums:
        found = estimate(sums["contrasts"], seed=seed).drop(columns="metric")
        found = found.rename(columns={"evaluation": "task", "score": "metric"})
        tables["contrasts"] = found.loc[:, ["contrast", "edit", "against", "task", "metric", *ENDS, "p", *ABOUT]]
    if "parts" in sums:
        tables["parts"] = _parts_table(estimate(sums["parts"], seed=seed), stores["parts"])
    if "audit" in sums:
        tables["audit"] = _described(
            estimate(sums["audit"], seed=seed).loc[:, ["edit", "measure", *ENDS, *ABOUT]], described
        )
    return tables, {name: _described(rows, described) if "edit" in rows else rows for name, rows in sums.items()}


def _described(table: pd.DataFrame, settings: pd.DataFrame) -> pd.DataFrame:
    """With the columns of each edit's setting first."""
    table = table.merge(settings, "left", "edit")
    return table.loc[:, list(dict.fromkeys([*(["table"] if "table" in table else []), *settings, *table]))]


def _by_task(stores: Mapping[str, pd.DataFrame], settings: Sequence[Setting]) -> Iterator[tuple[str, str, Scores]]:
    for kind in (kind for kind in KINDS if kind in stores):
        tasks: list[Scores] = []
        for task, rows in stores[kind].groupby("task", sort=False):
            by_edit = dict(iter(rows.groupby("edit")))
            tasks.append({setting: by_edit[setting.edit] for setting in settings if setting.edit in by_edit})
            yield kind, str(task), tasks[-1]
        if kind == "choice" and len(tasks) > 1:
            everywhere = [setting for setting in settings if all(setting in scores for scores in tasks)]
            pooled = {setting: pd.concat([scores[setting] for scores in tasks]) for setting in everywhere}
            yield kind, ALL_CHOICE, pooled


def _perplexities(scores: Scores, seed: int) -> Iterator[dict[str, Any]]:
    baseline = summarise_perplexity(scores[UNEDITED], scores[UNEDITED], seed=seed)
    for setting, rows in scores.items():
        if setting != UNEDITED:
            summary = summarise_perplexity(rows, scores[UNEDITED], seed=seed)
            unedited = {f"unedited_{name}": baseline[name] for name in ("perplexity", "word_perplexity")}
            described = setting._asdict()
            label = {"edit": described.pop("edit")}
            about = {name: summary.pop(name) for name in ABOUT}
            yield described | summary | unedited | label | about


def _contrasts(kind: str, task: str, scores: Scores) -> Iterator[pd.DataFrame]:
    score = next(iter(KINDS[kind].metrics))
    for first, second in itertools.permutations(scores, 2):
        if asks := _question(first, second):
            about = {"contrast": asks, "edit": first.edit, "against": second.edit, "evaluation": task}
            yield metric_sums(kind, score, scores[first], scores[second], table="contrasts", **about)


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


def _parts(rows: pd.DataFrame) -> pd.DataFrame:
    """In all layers together, where `layer` is empty, and then in each."""
    # The residual sites are measured again with each grouping of heads.
    rows = rows.drop_duplicates(["site", "heads_per_group", "window", "layer", "measure"])
    rows = rows.astype({"layer": "Int64", "heads_per_group": "Int64"}).replace({"heads_per_group": {0: pd.NA}})
    both = pd.concat([rows.assign(layer=pd.array([pd.NA] * len(rows), "Int64")), rows], ignore_index=True)
    order = group_numbers(both, ["site", "heads_per_group", "measure"])
    return _over_tokens(
        both.iloc[np.argsort(order, kind="stable")], ["site", "heads_per_group", "layer", "measure"], "parts"
    )


def _parts_table(found: pd.DataFrame, measured: pd.DataFrame) -> pd.DataFrame:
    widths = measured.drop_duplicates(["site", "heads_per_group"]).set_index(["site", "heads_per_group"])["width"]
    width = np.array([widths[key] for key in zip(found["site"], found["heads_per_group"].fillna(0), strict=True)])
    found["isotropic"] = np.where(found["measure"] == "parallel_energy", 1 / width, np.nan)
    return found.loc[:, ["site", "heads_per_group", "layer", "measure", *ENDS, "isotropic", *ABOUT]]


def _over_tokens(rows: pd.DataFrame, keys: list[str], table: str) -> pd.DataFrame:
    units = independent_units(rows)
    sums = rows.loc[:, keys].assign(unit=units, total=rows["total"], weight=rows["count"])
    return make_sums(sums, f"{units.name}s", table=table)
