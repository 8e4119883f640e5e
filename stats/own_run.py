"""When a seed is ahead of its siblings in y, is it ahead in x too?"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from . import checks, permutation
from .arrangements import Arrangements, Draws
from .arrays import Floats, Ints
from .codes import label_codes
from .deviations import Deviations, chance_variance, deviations_by_task
from .errors import TableError
from .groups import Group, split
from .results import NO_ROWS, join_notes, result_table
from .roles import Roles

POWER = 0.8
FEWEST_PERMUTATIONS = 100
_MOST_BLOCKS = 200
_TIE = 1e-9


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Test:
    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    p_family: float = math.nan
    family_low: float = math.nan
    family_high: float = math.nan
    detectable: float = math.nan
    method: str = ""
    n_runs: int = 0
    n_tasks: int = 0
    n_points: int = 0
    n_units: int = 0
    generalises_over: str = ""
    n_dropped: int
    note: str


def own_run_test(
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    run: str,
    along: str | None = None,
    task: str | None = None,
    by: str | Sequence[str] | None = None,
    seed: int = 0,
    sentence: str | None = None,
    runs: str | None = None,
    confidence: float = 0.95,
    resamples: int = 9_999,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """Tests whether x follows its own run's y more closely than another seed's.

    Any two learning curves correlate, so the curve that a task's seeds share is removed from x and from y. The
    deviations that are left are prewhitened (d[t] - d[t - 1] / 2) and divided by their local spread. The estimate,
    a correlation but for that scaling, is the mean over steps and tasks of Σ dx·dy over seeds.

    The test permutes which seed's y goes with which seed's x, within tasks, and is exact whatever the
    autocorrelation. With under 100 permutations it takes whole differences, and flips the signs of blocks of steps.

    Give `sentence` in place of `along` to ask the same of single sentences: the difficulty that all seeds share is
    then removed. The other arguments are those of `correlate`. All `by` groups are one family.

    Returns:
      A row per group: estimate; low and high, the links that the test does not reject; p (two-sided), p_adjusted;
      p_family, which allows for having tried every group (Westfall and Young, 1993); family_low and family_high, an
      interval that allows for that too; detectable, the size of estimate that p_family finds four times in five;
      method; n_tasks, n_points (of the longest task), and the counts and note of `correlate`.

    >>> rng = np.random.default_rng(0)
    >>> curves = pd.DataFrame({"seed": np.repeat(range(5), 40), "step": np.tile(range(40), 5)})
    >>> curves["bleu"] = curves["step"] + rng.normal(size=200)
    >>> curves["cosine"] = curves["bleu"] + rng.normal(size=200)
    >>> own_run_test(curves, x="cosine", y="bleu", run="seed", along="step")["p"].round(3).item()
    0.008
    """
    checks.share("confidence", confidence)
    checks.resamples(resamples)
    checks.whole_number("seed", seed, least=0)
    checks.column(table, run)
    if (along is None) == (sentence is None):
        raise TableError("name either `along`, the order of a run's checkpoints, or `sentence`, but not both.")
    roles = Roles(task=task, run=run, along=along, sentence=sentence, runs=runs, drop_failed=drop_failed)
    labels, groups = split(table, [x, y], roles, by, one_row_each=True)
    stream = label_codes(table, None if any(group.model is not None for group in groups) else task)
    names = _Names(stream, label_codes(table, run))
    prepared = [_prepare(group.averaged_over_forks(), (x, y), names, in_order=along is not None) for group in groups]

    layouts = {series.layout for _, series in prepared if series}
    draws = Draws(seed, resamples, may_list_all=len(layouts) == 1)
    alpha, tests, largest = 1 - confidence, [], np.zeros(1)
    for test, series in prepared:
        if series:
            xy, xx = series.rearranged(draws.of(series.layout))
            test = _with_own_p(test, xy, xx, alpha)
            largest = np.maximum(largest, np.abs(xy) / series.spread)
        tests.append(test)
    for place, (_, series) in enumerate(prepared):
        if series:
            tests[place] = _within_family(tests[place], series.spread, largest, alpha)
    return result_table(labels, tests, [group.failures for group in groups])


@dataclasses.dataclass(frozen=True)
class _Names:
    """For each row of the table: the stream of its task (see `Arrangements`), and the label of its run."""

    stream: Ints
    label: Ints


@dataclasses.dataclass(frozen=True)
class _Series:
    """One group. Each task has Σ dx·dy and Σ dx·dx: [2, runs, runs] for every pairing, or [2, blocks]."""

    layout: Arrangements
    products: list[Floats]
    spread: float

    def rearranged(self, arrangements: list[Ints]) -> Floats:
        """[2, arrangements]: the estimate under each, and what it would be if y were x."""
        pairs = zip(self.products, arrangements, strict=True)
        if self.layout.flips:
            return np.mean([products @ signs.T for products, signs in pairs], axis=0)
        return np.mean([products[:, np.arange(orders.shape[1]), orders].sum(-1) for products, orders in pairs], axis=0)


def _prepare(group: Group, columns: tuple[str, str], names: _Names, *, in_order: bool) -> tuple[_Test, _Series | None]:
    n_rows = group.n_rows + group.n_dropped
    if group.n_rows == 0:
        return _Test(n_dropped=n_rows, note=NO_ROWS), None
    tasks, note = deviations_by_task(group if in_order else dataclasses.replace(group, along=group.sentence), columns)
    note = join_notes(*group.notes, note)

    def layout_of_runs(tasks: Sequence[Deviations]) -> Arrangements:
        streams = tuple(int(names.stream[task.rows[0]]) for task in tasks)
        return Arrangements(streams, tuple(tuple(names.label[task.rows].tolist()) for task in tasks), flips=False)

    flips = layout_of_runs(tasks).count() < FEWEST_PERMUTATIONS
    scaled = [task.whitened(1 if flips else 0.5) if in_order else task.scaled() for task in tasks]
    if tasks and not any(values.size for values in scaled):
        note = join_notes(note, "the runs differ only by a constant")
    tasks = [task for task, values in zip(tasks, scaled, strict=True) if values.size]
    scaled = [values for values in scaled if values.size]
    if not tasks:
        return _Test(n_dropped=n_rows, note=note), None

    layout = layout_of_runs(tasks)
    n_runs = sum(map(len, layout.by_stream().values()))
    if flips:
        products = [_block_products(values, in_order) for values in scaled]
        layout = Arrangements(layout.streams, tuple(tuple(range(one.shape[1])) for one in products), flips=True)
        variance = sum(_variance_of_blocks(values, in_order) for values in scaled)
        over = "these runs" if in_order else "new sentences"
    else:
        products = [np.einsum("it,vjt->vij", values[0], values[::-1]) / values.shape[-1] for values in scaled]
        variance = sum(map(chance_variance, scaled))
        over = "new seeds, these tasks" if len(tasks) > 1 else "new seeds"
    if variance == 0:
        return _Test(n_dropped=n_rows, note=join_notes(note, "x and y never differ between runs at one point")), None
    test = _Test(
        method="sign flips" if flips else "permutation",
        n_runs=n_runs,
        n_tasks=len(tasks),
        n_points=max(task.values.shape[-1] for task in tasks),
        n_units=sum(map(len, layout.by_stream().values())),
        generalises_over=over,
        n_dropped=n_rows - sum(task.values[0].size for task in tasks),
        note=note,
    )
    return test, _Series(layout, products, math.sqrt(variance) / len(tasks))


def _block_starts(n: int, in_order: bool) -> Ints:
    """The starts of blocks of about n^⅓ steps, or of single sentences. Many of either are joined."""
    n_blocks = min(math.ceil(n / round(n ** (1 / 3))) if in_order else n, _MOST_BLOCKS)
    return np.arange(n_blocks) * n // n_blocks


def _block_products(scaled: Floats, in_order: bool) -> Floats:
    """[2, blocks]"""
    n = scaled.shape[-1]
    return np.add.reduceat(np.sum(scaled[0] * scaled[::-1], axis=1) / n, _block_starts(n, in_order), axis=1)


def _variance_of_blocks(scaled: Floats, in_order: bool) -> float:
    """Of the estimate, were each block's runs paired afresh. No flip changes it, and a link inflates it little."""
    (x, y), (_, n_runs, n) = scaled, scaled.shape
    pairings = np.add.reduceat(x[:, None] * y / n, _block_starts(n, in_order), axis=-1)
    return float(np.sum(pairings**2) / (n_runs - 1))


def _with_own_p(test: _Test, xy: Floats, xx: Floats, alpha: float) -> _Test:
    """The interval inverts the test: a link b is kept if y - b·x passes for unrelated to x.

    An arrangement gives at least the observed size for every b between two roots, so the ends are quantiles of those.
    """
    estimate = float(xy[0])
    test = dataclasses.replace(test, estimate=estimate, p=permutation.p_value(abs(estimate), np.abs(xy), exact=True))
    always_ties = xx[0] - np.abs(xx) <= _TIE * xx[0]
    if always_ties.mean() > alpha + _TIE:
        note = f"too few runs to tell: p cannot go below {always_ties.mean():.2g}"
        return dataclasses.replace(test, note=join_notes(test.note, note))
    others = ~always_ties
    roots = xx[0] * np.array([(estimate + sign * xy[others]) / (xx[0] + sign * xx[others]) for sign in (-1, 1)])
    rank = _most_rejected(len(xy), alpha) - int(always_ties.sum())
    low, high = np.sort(roots.min(axis=0))[rank], np.sort(roots.max(axis=0))[-1 - rank]
    if high - low <= _TIE:
        return dataclasses.replace(test, note=join_notes(test.note, "the link is perfect, so the spread is unknown"))
    limit = max(1, abs(estimate))  # The local scaling can carry an estimate just past 1.
    return dataclasses.replace(test, low=float(max(low, -limit)), high=float(min(high, limit)))


def _within_family(test: _Test, spread: float, largest: Floats, alpha: float) -> _Test:
    """`largest` holds, for each arrangement, the greatest size of any group's estimate in units of its spread."""
    p_family = permutation.p_value(abs(test.estimate) / spread, largest, exact=True)
    test = dataclasses.replace(test, p_family=max(p_family, test.p))
    if "too few runs" in test.note:
        return test
    critical = np.sort(largest)[-1 - _most_rejected(len(largest), alpha)]
    limit = max(1, abs(test.estimate))
    ends = np.clip(test.estimate + np.array([-critical, critical]) * spread, -limit, limit)
    return dataclasses.replace(
        test,
        family_low=float(np.minimum(ends[0], test.low)),
        family_high=float(np.maximum(ends[1], test.high)),
        detectable=float((critical + special.ndtri(POWER)) * spread),
    )


def _most_rejected(arrangements: int, alpha: float) -> int:
    """How many arrangements may be as large as the observed one, with p still at most alpha."""
    return math.floor(alpha * arrangements + _TIE)
