"""What the statistics commands share: their flags, reading the table, and printing the result as CSV."""

import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from geomjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = {
    "value": "The column of numbers.",
    "run": "The column that names the run, or its seed.",
    "along": "The column that orders a run's checkpoints, such as step.",
    "task": "The column that names each run's task.",
    "sentence": "The column that names the sentence, to generalise to new sentences.",
    "condition": "The column that names the conditions to compare.",
}
_INPUT = ("table", "join", "where", "decimal", "encoding", "summary_rows", "repeats", "lookalikes", "run_columns")


def define_table(flag_values: flags.FlagValues, *columns: str) -> None:
    """Defines the flags that read a table, --by, and a flag for each of the named kinds of column."""
    flags.DEFINE_string(
        "table",
        None,
        "CSV, TSV, JSON, JSON Lines, Parquet or a trainer's log. Several files (a,b, or a pattern such as "
        "'runs/*/metrics.csv') are runs; 'results/{method}/{task}.csv' takes columns from the path.",
        flag_values,
    )
    flags.DEFINE_string("join", None, "A second table, matched on the columns that both have.", flag_values)
    flags.DEFINE_multi_string(
        "where", [], "COLUMN=VALUE[,VALUE...]: keep only these rows. May be repeated.", flag_values
    )
    define_spelling(flag_values)
    flags.DEFINE_enum(
        "summary_rows", None, ["drop", "keep"], "For rows that may be means or totals of the others.", flag_values
    )
    flags.DEFINE_enum(
        "repeats", None, ["first", "last", "mean", "keep"], "For a step that a run logged more than once.", flag_values
    )
    flags.DEFINE_enum(
        "lookalikes", None, ["same", "different"], "For labels that differ only in case, spacing or zeros.", flag_values
    )
    if "value" in columns and "run" in columns:
        flags.DEFINE_list(
            "run_columns",
            [],
            "Columns that each hold one run's --value: names, or a pattern such as 'seed*'.",
            flag_values,
        )
    for name in columns:
        flags.DEFINE_string(name, None, _COLUMNS[name], flag_values)
    flags.DEFINE_list("by", [], "Columns whose every combination is treated on its own.", flag_values)


def define_spelling(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "decimal", None, [".", ","], "The decimal mark, for a table that leaves it in doubt.", flag_values
    )
    flags.DEFINE_string("encoding", None, "The table's encoding, such as cp1252. Default: UTF-8.", flag_values)


def define_confidence(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_float("confidence", 0.95, "The level of the intervals.", flag_values=flag_values)


def define_runs(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "runs",
        None,
        ["separate", "shared", "rows"],
        "separate where each task trains its own runs; shared where one model is scored on every task. The default "
        "holds for both. Without --run, rows says that every row is independent.",
        flag_values,
    )


def define_drop_failed(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "drop_failed",
        False,
        "Give p-values and next-seed intervals although runs failed: of the survivors.",
        flag_values,
    )


def define_match(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "match", True, "Compare on the tasks and steps that all share. --nomatch takes each as it is.", flag_values
    )


def define_bounds(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "bounds",
        None,
        "LEAST,GREATEST: the range of a bounded score, such as 0,1. Our own scores need none.",
        flag_values,
    )


def define_pair(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("x", None, "The first column to correlate.", flag_values)
    flags.DEFINE_string("y", None, "The second column to correlate.", flag_values)


def define_baseline(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "baseline",
        None,
        "The condition that others are set against. Default: the first, sorted.",
        flag_values,
    )


def define_sampling(flag_values: flags.FlagValues, resamples: int) -> None:
    flags.DEFINE_integer("resamples", resamples, "Draws, where there is no exact answer.", flag_values=flag_values)
    flags.DEFINE_integer("seed", 0, "The seed of those draws.", flag_values=flag_values)


def define_interval(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "tasks", "fixed", ["fixed", "sampled"], "Generalise to these very tasks, or to new ones.", flag_values
    )
    flags.DEFINE_enum(
        "interval", "t", ["t", "percentile", "bca"], "Percentile and BCa need 30 units or more.", flag_values
    )
    define_runs(flag_values)
    define_drop_failed(flag_values)
    define_confidence(flag_values)
    define_sampling(flag_values, 2_000)


def print_result(
    function: str, flag_values: flags.FlagValues, *, skip: Sequence[str] = (), at_last_step: bool = False
) -> None:
    """Calls a function of geomjax.stats on the table, with each other flag as the argument of its name.

    With `at_last_step`, a table of curves is first cut to the last step that its runs share, which the result names.
    """
    from ... import stats
    from ...stats.writing import csv_text
    from ..reports import last_step

    table, given = read(flag_values, skip=skip)
    table, step = last_step.at_last_step(table, given) if at_last_step else (table, {})
    if step:
        given.pop("along", None)
    result = getattr(stats, function)(table, **given).assign(**step)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Whatever the locale, so that read_table can read it back.
    sys.stdout.write(csv_text(result))


def read(flag_values: flags.FlagValues, *, skip: Sequence[str] = ()) -> tuple["pd.DataFrame", dict[str, Any]]:
    """The table; and each flag that is not about reading it, as the argument of its name."""
    from ..data.results import read_results

    given: dict[str, Any] = flag_values.flag_values_dict()
    table, run = read_results(given)
    if "run" in given:
        given["run"] = run
    found = {name: value for name, value in given.items() if name not in (*_INPUT, *skip) and value != ""}
    return table, found | {"bounds": _bounds(found["bounds"])} if found.get("bounds") is not None else found


def _bounds(typed: Sequence[str]) -> tuple[float, float]:
    try:
        least, greatest = map(float, typed)
    except ValueError:
        raise InputError(f"--bounds={','.join(typed)} is not two numbers. Write it like --bounds=0,1.") from None
    return least, greatest
