"""Give the probability that a run of each condition beats one of the baseline.

    geomjax improvement --table=atari.csv --value=score --condition=algorithm --baseline=SPR --run=seed --task=game

Takes one row per run and task, or their last shared step.
Prints CSV, a row per --by group and condition. p tests against one half.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "value", "condition"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "condition", "run", "task")
    _tables.define_baseline(flag_values)
    _tables.define_interval(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("probability_of_improvement", flag_values, at_last_step=True)
