"""Split a column's variance into the shares due to task and to seed.

    geomjax variance --table=study/quality.csv --where=step=2000 --value=bleu --task=task --run=run

Takes one row per run. Prints CSV, a row per --by group. The estimate is the task's share.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "value", "task"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "task", "run")
    _tables.define_confidence(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("variance_components", flag_values)
