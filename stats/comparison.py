"""The difference between conditions."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from . import checks
from .bounds import Bounds
from .contrasts import NOTHING_IN_COMMON, Contrast, contrasts
from .errors import TableError
from .intervals import RESAMPLES, Options, infer
from .results import Result, beside, result_table
from .roles import Roles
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
    runs: str | None = None,
    bounds: tuple[float, float] | None = None,
    margin: float | None = None,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """The mean of `value` under each condition, less its mean under the baseline.

    Runs with the same `run` label (and task) under both conditions are a pair, so name the seeds' column as
    `run`. The comparison is paired where they share all their runs, or at least two and half of the smaller
    side; `paired` overrules that. For one task, these are the paired t-test and Welch's test.

    The baseline is the first condition in sorted order, unless given. The other arguments are those of
    `correlate`, and so is the result, which has a row per group and condition, and the further columns
    condition, baseline and paired. A pair counts once in n_runs, and n_failed counts the failed runs of both sides.
    `bounds` are those of `value`.

    `margin` is the largest difference that would not matter, and adds a test of equivalence by two one-sided
    tests (Schuirmann, 1987): p_equivalence, and `equivalent`, which is true where the interval at twice the error
    rate (equivalence_low to equivalence_high, 90% by default) lies within ±margin.

    >>> runs = pd.DataFrame({"seed": [0, 1, 2] * 2, "size": list("aaabbb"), "bleu": [20, 25, 30, 21, 27, 33]})
    >>> compare(runs, value="bleu", condition="size", run="seed")[["estimate", "paired"]].values.tolist()
    [[2.0, True]]
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed)
    roles = Roles(task=task, run=run, sentence=sentence, runs=runs, drop_failed=drop_failed)
    roles.check_tasks(tasks)
    limits = Bounds.of_column(bounds, table, value).of_differences()
    if margin is not None:
        checks.positive("margin", margin)
        if confidence <= 0.5:
            raise TableError(f"a test of equivalence needs a confidence above 0.5, not {confidence!r}.")
    labels, found = contrasts(table, value, condition, baseline, roles, by, paired)
    labels = beside(labels, pd.DataFrame({"paired": [contrast.paired for contrast in found]}))
    has_sentences = sentence is not None
    differences = [_difference(contrast, has_sentences, options) for contrast in found]
    results = limits.cut(result_table(labels, differences, [contrast.group.failures for contrast in found]))
    if margin is None:
        return results
    tests = pd.DataFrame([_equivalence(contrast, has_sentences, options, margin) for contrast in found])
    n_failed = results.pop("n_failed")
    return beside(results, tests.astype({"equivalent": "boolean"})).assign(n_failed=n_failed)


def _difference(contrast: Contrast, has_sentences: bool, options: Options) -> Result:
    group = contrast.group
    if group.n_rows == 0:
        return Result(n_dropped=group.n_dropped, note=NOTHING_IN_COMMON)
    statistic = Mean(group.values[0], None, group.run, group.sentence, contrast.cell_of_run)
    result = infer(statistic, contrast.design(options.tasks, sentences=has_sentences), options)
    return result.noting(contrast.note).about(group)


def _equivalence(contrast: Contrast, has_sentences: bool, options: Options, margin: float) -> dict[str, object]:
    alpha = 1 - options.confidence
    one_sided = []
    for null in (-margin, margin):
        against = dataclasses.replace(options, null=null, confidence=1 - 2 * alpha)
        result = _difference(contrast, has_sentences, against)
        is_inside = result.estimate > null if null < 0 else result.estimate < null
        one_sided.append((result.p / 2 if is_inside else 1 - result.p / 2, result))
    p, result = max(one_sided, key=lambda test: test[0])
    if contrast.group.failures.bar_claims:
        p = np.nan
    return {
        "equivalence_low": result.low,
        "equivalence_high": result.high,
        "p_equivalence": p,
        "equivalent": None if np.isnan(p) else p < alpha,
    }
