"""From the scores of single units to sums, and from those to estimates and intervals."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from geomjax.directional.edits import VALUE_SITES

from ...estimates.differences import with_adjusted_p
from ...estimates.estimate import ABOUT, estimate, make_sums
from ...estimates.frames import ENDS, group_numbers, last
from ..evaluate.perplexity import independent_units, perplexity_sums, summarise_perplexity
from ..evaluate.tables import Scores, by_task, metric_sums, score_sums, scores_table, without_change
from ..evaluate.tasks import KINDS
from .grid import UNEDITED, Setting

Tables = dict[str, pd.DataFrame]


def make_tables(units: Mapping[str, pd.DataFrame], settings: Sequence[Setting], seed: int) -> tuple[Tables, Tables]:
    """edits, scores, contrasts, parts and audit, each only if it has rows; and the sums behind each."""
    named = {setting.edit: setting for setting in [UNEDITED, *settings]}
    tasks = list(by_task(units, "edit", list(named)))
    text = next((scores.versions for scores in tasks if scores.kind == "text"), {})
    edited = {edit: rows for edit, rows in text.items() if edit != UNEDITED.edit}
    sums = {}
    if edited:
        each = (perplexity_sums(rows, text[UNEDITED.edit], table="edits", edit=edit) for edit, rows in edited.items())
        sums["edits"] = pd.concat(each, ignore_index=True)
    sums["scores"] = without_change(score_sums(tasks, "edit"), "edit", UNEDITED.edit)
    if contrasts := [contrast for scores in tasks for contrast in _contrasts(scores, named)]:
        sums["contrasts"] = pd.concat(contrasts, ignore_index=True)
    if "parts" in units:
        sums["parts"] = _parts(units["parts"])
    if "audit" in units:
        order = pd.DataFrame({"edit": list(named)})
        sums["audit"] = _over_tokens(order.merge(units["audit"]), ["edit", "measure"], "audit")

    described = pd.DataFrame([UNEDITED, *settings]).astype(
        {"heads_per_group": "Int64", "parallel": float, "perpendicular": float}
    )
    tables = {"edits": _perplexities(edited, text[UNEDITED.edit], described, seed)} if edited else {}
    tables["scores"] = _described(scores_table(sums["scores"], "edit", seed), described)
    if "contrasts" in sums:
        found = estimate(sums["contrasts"], seed=seed).drop(columns="metric")
        found = found.rename(columns={"evaluation": "task", "score": "metric"})
        found = found.loc[:, ["contrast", "edit", "against", "task", "metric", *ENDS, "p", *ABOUT]]
        tables["contrasts"] = last(with_adjusted_p(found), ["p_adjusted"])
    if "parts" in sums:
        tables["parts"] = _parts_table(estimate(sums["parts"], seed=seed), units["parts"])
    if "audit" in sums:
        tables["audit"] = _described(
            estimate(sums["audit"], seed=seed).loc[:, ["edit", "measure", *ENDS, *ABOUT]], described
        )
    return tables, {name: _described(rows, described) if "edit" in rows else rows for name, rows in sums.items()}


def _described(table: pd.DataFrame, settings: pd.DataFrame) -> pd.DataFrame:
    """Puts the columns of each edit's setting first."""
    table = table.merge(settings, "left", "edit")
    return table.loc[:, list(dict.fromkeys([*(["table"] if "table" in table else []), *settings, *table]))]


def _perplexities(edited: Tables, baseline: pd.DataFrame, settings: pd.DataFrame, seed: int) -> pd.DataFrame:
    table = pd.DataFrame(summarise_perplexity(rows, baseline, seed=seed) for rows in edited.values())
    unedited = summarise_perplexity(baseline, baseline, seed=seed)
    table = table.assign(**{f"unedited_{name}": unedited[name] for name in ("perplexity", "word_perplexity")})
    return last(_described(table.assign(edit=list(edited)), settings), ["edit", *ABOUT])


def _contrasts(scores: Scores, settings: Mapping[str, Setting]) -> Iterator[pd.DataFrame]:
    kind, task, versions = scores
    score = next(iter(KINDS[kind].metrics))
    for first, second in itertools.permutations(versions, 2):
        if asks := _question(settings[first], settings[second]):
            about = {"contrast": asks, "edit": first, "against": second, "evaluation": task}
            yield metric_sums(kind, score, versions[first], versions[second], table="contrasts", **about)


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
    """The sums in all layers together, where `layer` is empty, and then in each."""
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
