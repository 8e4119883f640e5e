"""Give the interquartile mean of all runs on all tasks, with an interval.

    geomjax iqm --table=atari.csv --value=score --run=seed --task=game --by=algorithm

Takes one row per run and task, or their last shared step.
Prints CSV, a row per --by group.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "value"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "run", "task")
    _tables.define_bounds(flag_values)
    _tables.define_match(flag_values)
    _tables.define_interval(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("interquartile_mean", flag_values, at_last_step=True)
