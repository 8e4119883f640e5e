"""Correlate two columns, with an interval over runs, tasks, checkpoints or sentences.

    geomjax correlate --table=scores.csv --x=cosine --y=bleu --run=seed --along=step
    geomjax correlate --table=study/geometry.csv --join=study/quality.csv --where=decoding=beam \\
        --x=value --y=bleu --run=run --along=step --task=task --by=scheme,layer,term,indicator

Prints CSV, a row per --by group. With --run but no --along, each run is one point.
"""

from absl import flags

from . import _tables

REQUIRED = ["table", "x", "y"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values, "run", "along", "task", "sentence")
    _tables.define_pair(flag_values)
    flags.DEFINE_string("partial", None, "A column to partial out, such as sentence length.", flag_values)
    flags.DEFINE_enum("method", "spearman", ["spearman", "pearson"], "The coefficient.", flag_values)
    flags.DEFINE_enum(
        "transform",
        "levels",
        ["levels", "pairs", "successive"],
        "Correlate the values, the differences of all pairs of checkpoints, or those of neighbours.",
        flag_values,
    )
    _tables.define_interval(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("correlate", flag_values)
