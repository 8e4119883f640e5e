"""Say how many seeds an interval or a test needs, from a pilot study.

    geomjax seeds --table=pilot.csv --value=bleu --run=seed --width=1
    geomjax seeds --table=pilot.csv --value=bleu --run=seed --condition=model --difference=0.5

Takes one row per run, or their last shared step.
Prints CSV, a row per --by group. Seeds are counted for each task and condition.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "value"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "run", "task", "condition")
    _tables.define_baseline(flag_values)
    flags.DEFINE_float("width", None, "The whole width wanted of the interval.", flag_values=flag_values)
    flags.DEFINE_float(
        "difference", None, "Or the smallest difference of conditions to detect.", flag_values=flag_values
    )
    flags.DEFINE_float("power", 0.8, "The chance wanted of detecting that difference.", flag_values=flag_values)
    _tables.define_runs(flag_values)
    _tables.define_drop_failed(flag_values)
    _tables.define_confidence(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("seeds_needed", flag_values, at_last_step=True)
