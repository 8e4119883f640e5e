"""Split a column's variance between task and seed, or among crossed factors.

    geomjax variance --table=study/quality.csv --where=step=2000 --value=bleu --task=task --run=run
    geomjax variance --table=results.csv --value=bleu --factors=initialisation,order

Prints CSV. With --task it takes one row per run, and the estimate is the task's share, for each --by group.
With --factors there is a row for each factor and for the residual, and the estimate is its variance.
"""

from absl import flags

from geomjax.errors import InputError

from . import _tables

REQUIRED = ["table", "value", ("task", "factors")]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "value", "task", "run")
    flags.DEFINE_list("factors", [], "Columns whose levels are random samples; a:b is an interaction.", flag_values)
    _tables.define_runs(flag_values)
    _tables.define_drop_failed(flag_values)
    _tables.define_confidence(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    if not flag_values.factors:
        _tables.print_result("variance_components", flag_values, skip=["factors"], at_last_step=True)
    elif flag_values.task or flag_values.run:
        raise InputError("--factors takes the place of --task and --run. List their columns among the factors.")
    else:
        _tables.print_result("crossed_variance", flag_values, skip=["task", "run", "runs", "drop_failed"])
