"""Moved to `..studying.guards`. This goes once nothing imports it."""

from ..studying.guards import holding, refuse_changes

__all__ = ["holding", "refuse_changes"]
