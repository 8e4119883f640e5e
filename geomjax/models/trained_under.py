"""Weights that were trained under an edit carry it, so that no call can run them without it.

It lies beside the collection "params", as `params[TRAINED_UNDER]["edit"]`. An edit for one search rides there too.
"""

from collections.abc import Mapping
from typing import Any

from geomjax.models.sites import Intervention, chain

TRAINED_UNDER = "trained_under"
_APPLIED = "applied"


def under(params: Mapping[str, Any], intervention: Intervention) -> dict[str, Any]:
    """Weights that apply this intervention in every pass, for code that has no argument for one, as beam search."""
    return {**params, _APPLIED: {"edit": intervention}}


def carried_edit(params: Mapping[str, Any]) -> Intervention | None:
    """The edit that these weights were trained under, if any."""
    return params[TRAINED_UNDER]["edit"].intervention() if TRAINED_UNDER in params else None


def with_carried_edit(params: Mapping[str, Any], intervention: Intervention | None) -> Intervention | None:
    """The edit that these weights were trained under, and then `intervention`, unless that holds it already."""
    if _APPLIED in params:
        intervention = chain(params[_APPLIED]["edit"], intervention)
    carried = carried_edit(params)
    if carried is None or any(isinstance(step, type(carried)) for step in chain(intervention).steps):
        return intervention
    return chain(carried, intervention)
