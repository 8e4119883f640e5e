"""The difference between conditions."""

import dataclasses
from collections.abc import Hashable, Sequence

import pandas as pd

from . import designs
from .contrasts import Contrast, contrasts
from .groups import Roles
from .intervals import RESAMPLES, Options, infer
from .results import Result, beside, result_table
from .sums import Mean


def compare(
    table: pd.DataFrame,
    *,
    value: str,
    condition: str,
    baseline: Hashable | None = None,
    run: str | None = None,
    task: str | None = None,
    sentence: str | None = None,
    by: str | Sequence[str] | None = None,
    paired: bool | None = None,
    tasks: str = "fixed",
    interval: str = "t",
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """The mean of `value` under each condition, less its mean under the baseline.

    Runs with the same `run` label (and task) under both conditions are a pair, so name the seeds' column as
    `run`. The comparison is paired where they share all their runs, or at least two and half of the smaller
    side; `paired` overrules that. For one task, these are the paired t-test and Welch's test.

    The baseline is the first condition in sorted order, unless given. The other arguments are those of
    `correlate`, and so is the result, which has a row per group and condition, and the further columns
    condition, baseline and paired. A pair counts once in n_runs.

    >>> runs = pd.DataFrame({"seed": [0, 1, 2] * 2, "size": list("aaabbb"), "bleu": [20, 25, 30, 21, 27, 33]})
    >>> compare(runs, value="bleu", condition="size", run="seed")[["estimate", "paired"]].values.tolist()
    [[2.0, True]]
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed)
    roles = Roles(task=task, run=run, sentence=sentence)
    roles.check_tasks(tasks)
    labels, found = contrasts(table, value, condition, baseline, roles, by, paired)
    labels = beside(labels, pd.DataFrame({"paired": [contrast.paired for contrast in found]}))
    return result_table(labels, [_difference(contrast, sentence is not None, options) for contrast in found])


def _difference(contrast: Contrast, has_sentences: bool, options: Options) -> Result:
    group = contrast.group
    if group.n_rows == 0:
        return Result(n_dropped=group.n_dropped, note="the two conditions have no usable rows in common")
    statistic = Mean(group.values[0], None, group.run, group.sentence, contrast.cell_of_run)
    strata = group.task_of_run if options.tasks == "sampled" else contrast.cell_of_run
    if has_sentences:
        design = designs.over_sentences(group.n_sentences, strata, options.tasks)
    else:
        design = designs.over_runs(strata, options.tasks)
    if not contrast.paired and options.tasks == "fixed":
        design = design.of_conditions(several_tasks=bool(group.task.any()))
    result = infer(statistic, design, options).noting(contrast.note)
    return dataclasses.replace(result, n_runs=group.n_runs, n_dropped=group.n_dropped)
