"""Sums by rank within a layer, in place of the numbers of heads, neurons and experts, which are accidents of a seed.

A *part* is one head, neuron or expert. A *family* is the parts that have all their other keys in common, and so are
ranked together. Ranks are chosen on one half of the units and measured on the other: the highest of twelve noisy
values is high in every seed, even where no head does anything.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.errors import InputError

from ...stats.checks import PARTS
from .estimate import TRAITS, added_within, keys_of
from .frames import group_numbers, stacked

RANK = "rank"
SUM = "sum"  # Ends the metric of a layer's sum.
_TERM = re.compile(r"((?:self_attention|cross_attention|feed_forward)\.\d+)\.(\d+)")
_FAMILY, _MEMBER, _PART = "family number", "member number", "part number"


class Ranked(NamedTuple):
    sums: list[pd.DataFrame]
    holders: pd.DataFrame  # The keys of each rank, and the part that held it in either half: `head`, `head_swapped`.


def parts_in(sums: pd.DataFrame) -> list[str]:
    """Those of `PARTS` that the sums have as keys, or name within their terms."""
    return _part_keys(_terms_apart(sums))


def by_rank(together: Sequence[pd.DataFrame]) -> Ranked:
    """Each run's sums by rank, from 1 for the highest, with each layer's sum.

    The runs are ranked together, so that a rank is the same part in all. Give several only if they share a start.
    Parts that tie share their ranks equally, so that their numbers decide nothing.
    """
    if any(RANK in sums for sums in together):
        return _beside_own_ranks(together)
    rows, names = _in_families(stacked(dict(enumerate(together)), _MEMBER))
    numbered = rows.dropna(subset=_PART)
    cells = added_within(numbered, [_FAMILY, _MEMBER, _PART, "unit"])
    cells["half"] = _halves(cells)
    order = _order(cells)

    tie = [_FAMILY, "half", "tie"]
    ranked = added_within(cells.merge(order), [*tie, _MEMBER, "unit"]).merge(order.loc[:, [*tie, RANK, "tied"]])
    ranked = ranked.assign(total=ranked["total"] / ranked["tied"], weight=ranked["weight"] / ranked["tied"])
    # A part that is not a number has no rank, and so neither have the others.
    is_broken = ranked[_FAMILY].isin(cells.loc[~np.isfinite(cells["total"]), _FAMILY])
    ranked["total"] = ranked["total"].mask(is_broken)

    labels = _labels(numbered, names)
    ranked = ranked.loc[:, [_FAMILY, _MEMBER, RANK, "unit", "total", "weight"]].merge(labels)
    found = pd.concat([rows.loc[rows[_PART].isna()], ranked, _layer_sums(numbered, names)], ignore_index=True)
    found = found.astype({RANK: "Int64"}).sort_values([_FAMILY, RANK], kind="stable")
    columns = [RANK if name in names else name for name in rows if name not in (_FAMILY, _MEMBER, _PART)]
    sums = [found.loc[found[_MEMBER] == member, list(dict.fromkeys(columns))] for member in range(len(together))]

    numbers = numbered.drop_duplicates(_PART).set_index(_PART).loc[:, names].astype("Int64")
    first, second = (order.loc[order["half"] == half].join(numbers, on=_PART) for half in (0, 1))
    holders = first.merge(second, on=[_FAMILY, RANK], suffixes=("", "_swapped"))
    holders = holders.loc[:, [_FAMILY, RANK, *names, *(f"{name}_swapped" for name in names)]]
    return Ranked(sums, labels.merge(holders).drop(columns=[_FAMILY, *TRAITS]))


def _beside_own_ranks(together: Sequence[pd.DataFrame]) -> Ranked:
    """Rows that an analysis has ranked itself, and that so name no part, stay as they are."""
    own = [sums.loc[sums[RANK].notna()] for sums in together]
    if any(map(parts_in, own)):
        raise InputError(f"tables over runs have a column {RANK!r} of their own. Give that key another name.")
    ranked, holders = by_rank([sums.loc[sums[RANK].isna()].drop(columns=RANK) for sums in together])
    both = zip(ranked, own, strict=True)
    return Ranked([pd.concat([sums, rows.loc[:, list(sums)]], ignore_index=True) for sums, rows in both], holders)


def halves_of(units: int) -> np.ndarray:
    """The half, 0 or 1, of each of so many units, for an analysis that ranks parts itself."""
    return _halves(pd.DataFrame({_FAMILY: 0, "unit": range(units), "weight": 1}))


def with_layer_sums(sums: pd.DataFrame) -> pd.DataFrame:
    """The sums by number as they are, and then each layer's sum."""
    rows, names = _in_families(sums.assign(**{_MEMBER: 0}))
    found = pd.concat([sums, _layer_sums(rows.dropna(subset=_PART), names)], ignore_index=True)
    return found.loc[:, list(sums)].astype(dict.fromkeys(_part_keys(sums), "Int64"))


def without_parts(sums: pd.DataFrame) -> pd.DataFrame:
    """The rows that are not of a single part."""
    rows = _terms_apart(sums)
    return sums.loc[rows.loc[:, _part_keys(rows)].isna().all(axis=1)]


def is_term_of_part(term: str) -> bool:
    """Whether a term is that of one head or expert, as self_attention.3.0 is."""
    return _TERM.fullmatch(term) is not None


def _part_keys(sums: pd.DataFrame) -> list[str]:
    return [
        name for name in PARTS if name in sums and sums[name].dtype.kind in "iuf" and sums.loc[:, name].notna().any()
    ]


def _terms_apart(sums: pd.DataFrame) -> pd.DataFrame:
    """The term self_attention.3.0 becomes self_attention.3 and head 0. Of feed_forward, that is an expert."""
    terms = sums["term"].unique() if "term" in sums else ()
    matches = {term: match for term in terms if (match := _TERM.fullmatch(str(term)))}
    if not matches:
        return sums
    whole: Any = sums["term"]
    sums = sums.assign(term=whole.map({term: match[1] for term, match in matches.items()}).fillna(whole))
    for name, is_expert in (("head", False), ("expert", True)):
        numbers = {term: int(match[2]) for term, match in matches.items() if term.startswith("feed") == is_expert}
        if numbers and name not in sums:
            sums.insert(list(sums).index("term") + 1, name, math.nan)
        if numbers:
            sums[name] = whole.map(numbers).fillna(sums[name])
    return sums


def _in_families(sums: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The rows with the numbers of their family and of any part, and the keys that name the parts."""
    rows = _terms_apart(sums)
    names = _part_keys(rows)
    shared = [name for name in keys_of(rows) if name not in (*names, _MEMBER)]
    is_given = rows.loc[:, names].notna()
    family = group_numbers(rows.assign(**dict(is_given.items())), [*shared, *names])
    part = np.where(is_given.any(axis=1), group_numbers(rows, names), math.nan)
    return rows.assign(**{_FAMILY: family, _PART: part}), names


def _labels(numbered: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Each family's keys and traits."""
    return numbered.drop_duplicates(_FAMILY).drop(columns=[*names, _MEMBER, _PART, "unit", "total", "weight"])


def _halves(cells: pd.DataFrame) -> np.ndarray:
    """Deals each family's units into halves 0 and 1, alike in every run.

    Neighbours stay together, since a prompt is often followed by its mirror image: a head that leads on one trails on
    the other, and would seem to reverse. The pairs are shuffled by a hash, in case a file has a longer pattern.
    """
    units = cells.loc[cells["weight"] > 0, [_FAMILY, "unit"]].drop_duplicates().sort_values("unit")
    place, count = units.groupby(_FAMILY).cumcount(), units.groupby(_FAMILY)["unit"].transform("size")
    pair = (place // 2).where(count >= 4, place)
    hashes = pd.util.hash_array(pair.to_numpy())  # pyright: ignore[reportAttributeAccessIssue]
    shuffled = pd.Series(hashes, units.index)
    units["half"] = shuffled.groupby(units[_FAMILY]).rank("dense").astype(int).sub(1) % 2
    return cells.merge(units, "left")["half"].fillna(0).to_numpy(int)


def _order(cells: pd.DataFrame) -> pd.DataFrame:
    """Each part's rank in the half that measures it, with the first rank of its `tie`, and how many are `tied`."""
    is_unsplit = cells.groupby(_FAMILY)["half"].transform("max") == 0  # One unit has to choose for itself.
    choosing = pd.concat([cells.assign(half=1 - cells["half"]), cells.loc[is_unsplit]])
    order = cells.loc[:, [_FAMILY, _PART]].drop_duplicates().merge(pd.DataFrame({"half": [0, 1]}), "cross")
    order = order.merge(added_within(choosing, [_FAMILY, _PART, "half"]), "left")
    values = (order["total"] / order["weight"].where(order["weight"] > 0)).groupby([order[_FAMILY], order["half"]])
    order[RANK] = values.rank("first", ascending=False, na_option="bottom").astype(int)
    order["tie"] = values.rank("min", ascending=False, na_option="bottom")
    order["tied"] = order.groupby([_FAMILY, "half", "tie"])[RANK].transform("size")
    return order.drop(columns=["total", "weight"])


def _layer_sums(numbered: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """The sum of each family's ratios, as one ratio of sums. Where parts have equal weights, their totals are added.

    Where they have not, as with experts, the value is still exact, and each unit's influence is right to first order.
    """
    family, part = [_FAMILY, _MEMBER], [_FAMILY, _MEMBER, _PART]
    cells = added_within(numbered, [*part, "unit"])
    wholes = added_within(cells, part).rename(columns={"total": "value", "weight": "whole"})
    wholes["value"] = (wholes["value"] / wholes["whole"]).where(wholes["whole"] > 0, 0)
    cells = cells.merge(wholes)
    influence = ((cells["total"] - cells["value"] * cells["weight"]) / cells["whole"]).where(cells["whole"] > 0, 0)
    units = added_within(cells.assign(total=influence), [*family, "unit"])
    layers = added_within(wholes.rename(columns={"value": "total", "whole": "weight"}), family)
    units = units.merge(layers.rename(columns={"total": "value", "weight": "whole"}))
    units["total"] = units["value"] * units["weight"] + units["whole"] * units["total"]
    labels = _labels(numbered, names).assign(least=-math.inf, most=math.inf)
    labels["metric"] = [SUM if name in ("estimate", "value") else f"{name}_{SUM}" for name in labels["metric"]]
    return units.drop(columns=["value", "whole"]).merge(labels)
