"""Compare conditions with a baseline, paired by seed where they share seeds.

    geomjax compare --table=results.csv --value=bleu --condition=model --baseline=base --run=seed
    geomjax compare --table=results.csv --value=bleu --condition=model --run=seed --margin=0.5

Prints CSV, a row per --by group and condition. The estimate is the condition's mean less the baseline's.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "value", "condition"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "condition", "run", "task", "sentence")
    _tables.define_baseline(flag_values)
    flags.DEFINE_bool("paired", None, "--paired or --nopaired. Default: paired where runs are shared.", flag_values)
    flags.DEFINE_float("margin", None, "Also test whether the difference lies within ± this.", flag_values=flag_values)
    _tables.define_bounds(flag_values)
    _tables.define_interval(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("compare", flag_values, at_last_step=True)
