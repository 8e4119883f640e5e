"""Test whether x follows its own run's y more closely than another seed's.

    geomjax own_run --table=scores.csv --x=cosine --y=bleu --run=seed --along=step
    geomjax own_run --table=study/geometry.csv --join=study/quality.csv --where=decoding=beam \\
        --x=value --y=bleu --run=run --along=step --task=task --by=scheme,layer,term,indicator

Prints CSV, a row per --by group. p_family allows for having tried them all, and detectable is the size of link that
it finds four times in five.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "x", "y", "run", ("along", "sentence")]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "run", "along", "task", "sentence")
    _tables.define_pair(flag_values)
    _tables.define_runs(flag_values)
    _tables.define_drop_failed(flag_values)
    _tables.define_confidence(flag_values)
    _tables.define_sampling(flag_values, 9_999)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("own_run_test", flag_values)
