"""Correlations whose points are resampled: checkpoints, rows, runs or sentences."""

import dataclasses
from collections.abc import Callable

import numpy as np

from . import designs, few_points, permutation
from .arrays import Floats, Ints
from .coefficients import Coefficient, ResampledCorrelation, fisher_z, from_unit_scores
from .designs import Design, Units
from .errors import TableError
from .groups import Group
from .intervals import Options, Spread, infer, with_t_interval
from .resampling import RunAverage
from .results import Result

_FEWEST_FOR_AN_INTERVAL = 8
_PERFECT = 1 - 1e-12
_ONE_RUN = np.zeros(1, int)


def along_one_run(values: Floats, r: float, coefficient: Coefficient, options: Options) -> Result:
    # Pairs are made of the checkpoints, so it is the memory of the levels that matters to them.
    drawn = dataclasses.replace(coefficient, transform=coefficient.transform.replace("pairs", "levels"))
    design = designs.over_checkpoints(list(drawn.unit_scores(values[:2])))
    return _of_one_series(values, r, coefficient, design, options)


def across_rows(group: Group, coefficient: Coefficient, options: Options, *, are_runs: bool) -> Result:
    """Each row is a point. Where there are tasks, each is centred first."""
    group, note = group.averaged_over_forks(), ""
    if group.model is not None:
        if options.tasks == "sampled":
            raise TableError(
                "a correlation across shared runs averages their tasks, which so cannot be sampled. If each task "
                "trains its own runs, set runs to separate."
            )
        group = group.averaged_over_tasks()
    if group.task.max() > 0:
        alone = np.bincount(group.task)[group.task] == 1
        if alone.all():
            return Result(n_dropped=group.n_dropped + group.n_rows, note="no task has two runs to compare")
        note = f"{alone.sum()} tasks with one run left out" if alone.any() else ""
        group = group.select(~alone)
    n, n_tasks = group.n_rows, int(group.task.max()) + 1
    values = few_points.centred(group.values, group.task)
    (r,), (reason,) = coefficient.of_series(values, _ONE_RUN)

    if options.tasks == "sampled":
        design = designs.over_runs(group.task, "sampled")
        design = dataclasses.replace(design, strata=(), points=Units(n_tasks, group.task) if n_tasks > 1 else None)
    else:
        name = "new seeds, these tasks" if n_tasks > 1 else "new seeds" if are_runs else "new rows"
        design = designs.over_rows(n, fitted=n_tasks, name=name)

    are_few = n < few_points.FEW and options.tasks == "fixed" and options.interval == "t" and abs(r) <= _PERFECT
    if reason:
        result = Result(note=reason)
    elif n < _FEWEST_FOR_AN_INTERVAL:
        why = f"under {_FEWEST_FOR_AN_INTERVAL} {'runs' if are_runs else 'rows'}"
        name = design.generalises_over.replace("new tasks", "new seeds, these tasks")
        p = _permutation_p(values, group.task, r, coefficient, options)
        result = Result(estimate=r, p=p, n_units=n, generalises_over=name)
        result = result.noting(f"{why}: a permutation p-value, and no interval")
    elif are_few and (spread := few_points.spread_of_z(values, group.task, r, coefficient)):
        result = _with_spread(r, spread, design, options)
    else:
        result = _of_one_series(values, r, coefficient, design, options)
    return dataclasses.replace(result.about(group), n_runs=n if are_runs else 1).noting(note)


def across_sentences(group: Group, r: Floats, coefficient: Coefficient, options: Options) -> Result:
    """The sentences of each run are its points, and `r` holds each run's correlation."""
    n_sentences = group.n_sentences
    design = designs.over_group(group, options.tasks, sentences=True)
    if n_sentences < _FEWEST_FOR_AN_INTERVAL:
        design = Design(design.generalises_over, note="too few sentences for an interval")
    if group.n_runs == 1:
        return _of_one_series(group.values, r[0], coefficient, design, options)
    runs = [
        (ResampledCorrelation(group.values[:, rows], coefficient), group.sentence[rows]) for rows in group.run_slices()
    ]
    lengths = np.bincount(group.run)

    def run_z(counts: Floats) -> Floats:
        each = [of(counts if len(present) == n_sentences else counts[:, present]) for of, present in runs]
        return fisher_z(np.stack(each, axis=1), lengths)

    statistic = RunAverage(fisher_z(r, lengths), group.task_of_run, run_z, n_sentences)
    return infer(statistic, design, options).mapped(np.tanh)


def _of_one_series(values: Floats, r: float, coefficient: Coefficient, design: Design, options: Options) -> Result:
    if abs(r) > _PERFECT:
        note = "the correlation is perfect in every resample, so the spread is unknown"
        n_units = design.points.df + 1 if design.points else 1
        return Result(estimate=r, n_units=n_units, generalises_over=design.generalises_over, note=note)
    correlation = ResampledCorrelation(values, coefficient)
    to_z = _uncapped_z(r, values.shape[1])
    statistic = RunAverage(
        to_z(np.array([r])), _ONE_RUN, lambda counts: to_z(correlation(counts))[:, None], correlation.width
    )
    return dataclasses.replace(infer(statistic, design, options).mapped(np.tanh), estimate=r)


def _with_spread(r: float, spread: Spread, design: Design, options: Options) -> Result:
    assert design.points is not None
    on_z = Result(estimate=float(np.arctanh(r)), generalises_over=design.generalises_over)
    result = with_t_interval(on_z, [spread], options, scale=1).mapped(np.tanh)
    return dataclasses.replace(result, estimate=r, n_units=design.points.df + 1)


def _uncapped_z(r: float, n_points: int) -> Callable[[Floats], Floats]:
    """Fisher's z, with the cap moved out where it would touch the estimate or the resamples near it."""
    cap = 1 - min(1 / n_points**2, (1 - abs(r)) / 4)
    return lambda resampled: np.arctanh(np.clip(resampled, -cap, cap))


def _permutation_p(values: Floats, task: Ints, r: float, coefficient: Coefficient, options: Options) -> float:
    x, y, *third = coefficient.unit_scores(values)
    orders, exact = permutation.orders_within(task, options.rng(), options.resamples)
    if not third:
        return permutation.p_value(abs(r), np.abs(y[orders] @ x), exact=exact)
    # Only the part of y that the third variable leaves is exchangeable (Freedman and Lane, 1983).
    left = (y - third[0] * (y @ third[0]))[orders]
    null = from_unit_scores([x, left / np.linalg.norm(left[0]), third[0]])
    return permutation.p_value(abs(r), np.abs(np.nan_to_num(null)), exact=exact)
