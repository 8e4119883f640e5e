"""Test whether trajectories are closer between seeds than between tasks.

    geomjax trajectories --table=study/geometry.csv --where=decoding=beam --value=value \\
        --run=run --along=step --task=task --by=scheme,layer,term,indicator

Prints CSV, a row per --by group. p_min is the smallest p-value that these numbers of runs allow.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "value", "run", "along", ("task", "distances")]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "run", "along", "task")
    flags.DEFINE_bool("distances", False, "Print the distance of every pair of runs instead.", flag_values)
    _tables.define_drop_failed(flag_values)
    _tables.define_sampling(flag_values, 9_999)


def run(flag_values: flags.FlagValues) -> None:
    if flag_values.distances:
        unused = ["distances", "resamples", "seed", "drop_failed"]
        _tables.print_result("warping_distances", flag_values, skip=unused)
    else:
        _tables.print_result("compare_trajectories", flag_values, skip=["distances"])
