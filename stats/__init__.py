"""Correlations and intervals that name what they generalise over. Loads no JAX."""

from .adjustment import adjust_p_values
from .aggregates import interquartile_mean, probability_of_improvement
from .arrival import arrival_times, time_to_reach
from .coefficients import fisher_z
from .comparison import compare
from .correlation import correlate, correlate_runs
from .crossed import crossed_variance
from .errors import TableError
from .general import bootstrap, mean_interval
from .own_run import own_run_test
from .pairs import compare_pairs, pair_interval
from .planning import seeds_needed
from .pooling import pool_correlations
from .reading import read_table
from .run_map import map_curves, map_pairs
from .sums import FromSums
from .trajectories import compare_trajectories, warping_distances
from .variance import variance_components

__all__ = [
    "FromSums",
    "TableError",
    "adjust_p_values",
    "arrival_times",
    "bootstrap",
    "compare",
    "compare_pairs",
    "compare_trajectories",
    "correlate",
    "correlate_runs",
    "crossed_variance",
    "fisher_z",
    "interquartile_mean",
    "map_curves",
    "map_pairs",
    "mean_interval",
    "own_run_test",
    "pair_interval",
    "pool_correlations",
    "probability_of_improvement",
    "read_table",
    "seeds_needed",
    "time_to_reach",
    "variance_components",
    "warping_distances",
]
