"""Adjust a table's p-values for the number of tests.

    geomjax adjust --table=tests.csv --p=p_value

Prints the table as CSV, with a column p_adjusted. Each --by group is one family of tests.
"""

from absl import flags

from . import _tables

REQUIRED = ["table"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _tables.define_table(flag_values)
    flags.DEFINE_string("p", "p", "The column of p-values.", flag_values)
    flags.DEFINE_enum(
        "method", "bh", ["bh", "by", "holm"], "Benjamini-Hochberg, Benjamini-Yekutieli or Holm.", flag_values
    )


def run(flag_values: flags.FlagValues) -> None:
    _tables.print_result("adjust_p_values", flag_values)
