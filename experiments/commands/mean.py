"""Average a column, with an interval over runs, tasks, checkpoints or sentences.

    geomjax mean --table=study/quality.csv --where=step=2000 --value=bleu --run=run --by=task
    geomjax mean --table=losses.csv --value=loss --weight=length --run=seed --sentence=sentence
    geomjax mean --table=hans.csv --value=accuracy --run=seed --task=subcase --bounds=0,1

Prints CSV, a row per --by group. next_low and next_high hold what one new seed would give, and n_failed
counts the runs that failed. Curves are taken at the last step that the runs share, which a column names.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "value"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "run", "along", "task", "sentence")
    flags.DEFINE_string("weight", None, "A column that weights the rows of a run.", flag_values)
    flags.DEFINE_bool(
        "over_steps", False, "Average each run over its checkpoints, instead of taking the last.", flag_values
    )
    _tables.define_bounds(flag_values)
    _tables.define_match(flag_values)
    _tables.define_interval(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("mean_interval", flag_values, skip=["over_steps"], at_last_step=not flag_values.over_steps)
