"""Correlations and intervals that name what they generalise over. NumPy, SciPy and pandas only."""

from .adjustment import adjust_p_values
from .correlation import correlate, correlate_runs
from .errors import TableError
from .pooling import pool_correlations

__all__ = ["TableError", "adjust_p_values", "correlate", "correlate_runs", "pool_correlations"]
