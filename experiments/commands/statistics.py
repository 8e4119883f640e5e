"""The statistics commands: their flags, reading the table, and printing the result as CSV."""

import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from geomjax.errors import InputError

from ..options import DROP_FAILED, flag
from .command import Flags

if TYPE_CHECKING:
    import pandas as pd


def _column(help: str) -> Any:
    return flag(None, help, kind=str)


def _choice(help: str, *choices: str) -> Any:
    return flag(None, help, kind=str, choices=choices)


SPELLING: Flags = {
    "decimal": flag(None, "The decimal mark, . or , for a table that leaves it in doubt.", kind=str),
    "encoding": flag(None, "The table's encoding, such as cp1252. Default: UTF-8.", kind=str),
}
_READING: Flags = {
    "table": flag(
        None,
        "CSV, TSV, JSON, JSON Lines, Parquet or a trainer's log. Several files (a,b, or a pattern such as "
        "'runs/*/metrics.csv') are runs; 'results/{method}/{task}.csv' takes columns from the path.",
        kind=str,
    ),
    "join": flag(None, "A second table, matched on the columns that both have.", kind=str),
    "where": flag((), "COLUMN=VALUE[,VALUE...]: keep only these rows. May be repeated.", repeated=True),
    **SPELLING,
    "summary_rows": _choice("For rows that may be means or totals of the others.", "drop", "keep"),
    "repeats": _choice("For a step that a run logged more than once.", "first", "last", "mean", "keep"),
    "lookalikes": _choice("For labels that differ only in case, spacing or zeros.", "same", "different"),
    "run_columns": flag((), "Columns that each hold one run's --value: names, or a pattern such as 'seed*'."),
}
_DRAWS = "Draws, where there is no exact answer."
# Each is the argument of its name to a function of geomjax.stats.
_ARGUMENTS: Flags = {
    "value": _column("The column of numbers."),
    "x": _column("The first column to correlate."),
    "y": _column("The second column to correlate."),
    "run": _column("The column that names the run, or its seed."),
    "first": flag("first", "The column that names the first run of a pair."),
    "second": flag("second", "The column that names the second."),
    "closer": _choice(
        "Which scores mean closer runs: higher for a similarity, lower for a distance.", "higher", "lower"
    ),
    "along": _column("The column that orders a run's checkpoints, such as step."),
    "task": _column("The column that names each run's task."),
    "sentence": _column("The column that names the sentence, to generalise to new sentences."),
    "condition": _column("The column that names the conditions to compare."),
    "partial": _column("A column to partial out, such as sentence length."),
    "weight": _column("A column that weights the rows of a run."),
    "p": flag("p", "The column of p-values."),
    "factors": flag((), "Columns whose levels are random samples; a:b is an interaction."),
    "by": flag((), "Columns whose every combination is treated on its own."),
    "method": flag("spearman", "The coefficient.", choices=("spearman", "pearson")),
    "transform": flag(
        "levels",
        "Correlate the values, the differences of all pairs of checkpoints, or those of neighbours.",
        choices=("levels", "pairs", "successive"),
    ),
    "over_steps": flag(False, "Average each run over its checkpoints, instead of taking the last."),
    "distances": flag(False, "Print the distance of every pair of runs instead."),
    "threshold": flag(None, "Find when each run first reaches this value.", kind=float),
    "direction": _choice("How the threshold is reached. Default: read from the curves.", "rising", "falling"),
    "each_run": flag(False, "Print each run's own time instead."),
    "identical": flag(None, "A run's score with itself. Default: 1 for a similarity, 0 for a distance.", kind=float),
    "level": flag(0.05, "The chance of a false outlier in any group, and that of a false kind."),
    "baseline": flag(None, "The condition that others are set against. Default: the first, sorted.", kind=str),
    "paired": flag(None, "--paired or --nopaired. Default: paired where runs are shared.", kind=bool),
    "margin": flag(None, "Also test whether the difference lies within ± this.", kind=float),
    "width": flag(None, "The whole width wanted of the interval.", kind=float),
    "difference": flag(None, "Or the smallest difference of conditions to detect.", kind=float),
    "power": flag(0.8, "The chance wanted of detecting that difference."),
    "bounds": flag(
        None, "LEAST,GREATEST: the range of a bounded score, such as 0,1. Our own scores need none.", kind=tuple
    ),
    "match": flag(True, "Compare on the tasks and steps that all share. --nomatch takes each as it is."),
    "tasks": flag("fixed", "Generalise to these very tasks, or to new ones.", choices=("fixed", "sampled")),
    "interval": flag("t", "Percentile and BCa need 30 units or more.", choices=("t", "percentile", "bca")),
    "runs": _choice(
        "separate where each task trains its own runs; shared where one model is scored on every task. The default "
        "holds for both. Without --run, rows says that every row is independent. A parent's forks count as one "
        "run, unless this is forks.",
        "separate",
        "shared",
        "rows",
        "forks",
    ),
    "drop_failed": flag(False, DROP_FAILED),
    "confidence": flag(0.95, "The level of the intervals."),
    "resamples": flag(2_000, _DRAWS),
    "seed": flag(0, "The seed of those draws."),
}
INTERVAL = "tasks interval runs drop_failed confidence resamples seed"
PERMUTATIONS = flag(9_999, _DRAWS)
TASKS_OF_PAIRS = flag((), "The two columns with the tasks of the first run and of the second.")
ADJUSTMENT = flag("bh", "Benjamini-Hochberg, Benjamini-Yekutieli or Holm.", choices=("bh", "by", "holm"))


def table_flags(*names: str, **others: Any) -> Flags:
    """The flags that read a table, --by, and the arguments named, with spaces between. `others` add or replace."""
    chosen = {*" ".join(names).split(), "by", *others}
    reading = {name: field for name, field in _READING.items() if name != "run_columns" or {"value", "run"} <= chosen}
    return reading | {name: field for name, field in _ARGUMENTS.items() if name in chosen} | others


def print_mean(flag_values: flags.FlagValues) -> None:
    print_result("mean_interval", flag_values, skip=["over_steps"], at_last_step=not flag_values.over_steps)


def print_trajectories(flag_values: flags.FlagValues) -> None:
    if flag_values.distances:
        print_result("warping_distances", flag_values, skip=["distances", "resamples", "seed", "drop_failed"])
    else:
        print_result("compare_trajectories", flag_values, skip=["distances"])


def print_time(flag_values: flags.FlagValues) -> None:
    if flag_values.each_run:
        print_result("arrival_times", flag_values, skip=["each_run", "confidence"])
    else:
        print_result("time_to_reach", flag_values, skip=["each_run"])


def print_map(flag_values: flags.FlagValues) -> None:
    of_curves, of_pairs = ["run", "along", "run_columns"], ["closer", "first", "second", "identical", "task"]
    function, unused = ("map_pairs", of_curves) if flag_values.closer else ("map_curves", of_pairs)
    for name in unused:
        if flag_values[name].present:
            raise InputError(
                f"--{name} does not apply here. Curves take --run and --along, with any tasks in --by. Pairs take "
                "--closer, --first, --second, --task and --identical."
            )
    print_result(function, flag_values, skip=unused if flag_values.task else [*unused, "task"])


def print_variance(flag_values: flags.FlagValues) -> None:
    if not flag_values.factors:
        print_result("variance_components", flag_values, skip=["factors"], at_last_step=True)
    elif flag_values.task or flag_values.run:
        raise InputError("--factors takes the place of --task and --run. List their columns among the factors.")
    else:
        print_result("crossed_variance", flag_values, skip=["task", "run", "runs", "drop_failed"])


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
    found = {name: value for name, value in given.items() if name not in (*_READING, *skip) and value != ""}
    return table, found | {"bounds": _bounds(found["bounds"])} if found.get("bounds") is not None else found


def _bounds(typed: Sequence[str]) -> tuple[float, float]:
    try:
        least, greatest = map(float, typed)
    except ValueError:
        raise InputError(f"--bounds={','.join(typed)} is not two numbers. Write it like --bounds=0,1.") from None
    return least, greatest
