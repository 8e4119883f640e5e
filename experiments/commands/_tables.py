"""What the statistics commands share: their flags, reading the table, and printing the result as CSV."""

import io
import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from geomjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_LOG = logging.getLogger(__name__)

_COLUMNS = {
    "value": "The column of numbers.",
    "run": "The column that names the run, or its seed.",
    "along": "The column that orders a run's checkpoints, such as step.",
    "task": "The column that names each run's task.",
    "sentence": "The column that names the sentence, to generalise to new sentences.",
    "condition": "The column that names the conditions to compare.",
}
_INPUT = ("table", "join", "where", "decimal")


def define_table(flag_values: flags.FlagValues, *columns: str) -> None:
    """Defines the flags that read a table, --by, and a flag for each of the named kinds of column."""
    flags.DEFINE_string("table", None, "A CSV, TSV or Parquet file, or a folder of Parquet files.", flag_values)
    flags.DEFINE_string("join", None, "A second table, matched on the columns that both have.", flag_values)
    flags.DEFINE_multi_string(
        "where", [], "COLUMN=VALUE[,VALUE...]: keep only these rows. May be repeated.", flag_values
    )
    flags.DEFINE_enum(
        "decimal", None, [".", ","], "The decimal mark, for a table that leaves it in doubt.", flag_values
    )
    for name in columns:
        flags.DEFINE_string(name, None, _COLUMNS[name], flag_values)
    flags.DEFINE_list("by", [], "Columns whose every combination is treated on its own.", flag_values)


def define_confidence(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_float("confidence", 0.95, "The level of the intervals.", flag_values=flag_values)


def define_runs(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "runs",
        None,
        ["separate", "shared"],
        "separate where each task trains its own runs, as is assumed; shared where one model is scored on every task.",
        flag_values,
    )


def define_bounds(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_list("bounds", None, "LEAST,GREATEST: the range of a bounded score, such as 0,1.", flag_values)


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
    define_confidence(flag_values)
    define_sampling(flag_values, 2_000)


def print_result(function: str, flag_values: flags.FlagValues, *, skip: Sequence[str] = ()) -> None:
    """Calls a function of geomjax.stats on the table, with each other flag as the argument of its name."""
    from ... import stats
    from ...stats.writing import csv_text

    result = getattr(stats, function)(read(flag_values), **arguments(flag_values, skip=skip))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Whatever the locale, so that read_table can read it back.
    sys.stdout.write(csv_text(result))


def arguments(flag_values: flags.FlagValues, *, skip: Sequence[str] = ()) -> dict[str, Any]:
    """Each flag that is not about reading the table, as the argument of its name."""
    given: dict[str, Any] = flag_values.flag_values_dict()
    found = {name: value for name, value in given.items() if name not in (*_INPUT, *skip) and value != ""}
    return found | {"bounds": _bounds(found["bounds"])} if found.get("bounds") is not None else found


def _bounds(typed: Sequence[str]) -> tuple[float, float]:
    try:
        least, greatest = map(float, typed)
    except ValueError:
        raise InputError(f"--bounds={','.join(typed)} is not two numbers. Write it like --bounds=0,1.") from None
    return least, greatest


def read(flag_values: flags.FlagValues) -> "pd.DataFrame":
    from ...stats import read_table

    table = read_table(flag_values.table, decimal=flag_values.decimal)
    tables = [table, read_table(flag_values.join, decimal=flag_values.decimal)] if flag_values.join else [table]
    for condition in flag_values.where:
        name = condition.partition("=")[0]
        holders = [position for position, one in enumerate(tables) if name in one.columns]
        for position in holders or [0]:
            tables[position] = _select(tables[position], condition)
    return _join(tables[0], tables[1], flag_values.join) if flag_values.join else tables[0]


def _select(table: "pd.DataFrame", condition: str) -> "pd.DataFrame":
    from ...stats import checks

    name, equals, values = condition.partition("=")
    if not equals:
        raise InputError(f"--where={condition} has no value. Write it like --where=decoding=beam.")
    cells = checks.column(table, name)
    labels = cells.dropna().unique().tolist()
    wanted = [checks.label_named(value, labels, name) for value in values.split(",")]
    return table.loc[cells.isin(wanted)]


def _join(table: "pd.DataFrame", other: "pd.DataFrame", path: str) -> "pd.DataFrame":
    import pandas as pd

    keys = [name for name in table.columns if name in other.columns]
    if not keys:
        raise InputError(f"{path} shares no column with --table, so their rows cannot be matched.")
    on = ", ".join(map(str, keys))
    other = other.dropna(subset=keys).drop_duplicates()
    if other.duplicated(keys).any():
        raise InputError(f"{path} has several rows for one {on}. Swap --table and --join, or add --where.")
    try:
        joined = pd.merge(table, other, on=keys, how="left", indicator="_matched")
    except ValueError as error:
        raise InputError(f"{path} cannot be matched with --table on {on}: {error}") from None
    unmatched = int((joined.pop("_matched") == "left_only").sum())
    if unmatched == len(joined):
        raise InputError(f"no row of {path} matches --table on {on}. Rename any column that is not a label.")
    _LOG.info("Matched the tables on %s. %d of %d rows have no partner.", on, unmatched, len(joined))
    return joined
