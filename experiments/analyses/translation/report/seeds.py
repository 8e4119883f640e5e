"""Question 5: are trajectories closer between seeds of one task than between tasks?"""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ..... import stats
from ....estimates.frames import stacked, where
from ....estimates.geometry import flatten_rounding
from ....reports.kit import (
    Block,
    Details,
    Figure,
    Finding,
    Note,
    Points,
    Section,
    Table,
    count,
    number,
    p_value,
    palette,
    percent,
)
from . import figures, missing, verdicts
from .answer import Answer
from .matching import at_matched_quality
from .study import SERIES, Study, has, score_name

_TITLE = "Seeds against tasks"
_LABEL = "Are seeds of one task closer than different tasks?"
_UNCLEAR = "adjusted p not below 0.05"
_UNMATCHED = (
    "The comparison at matched quality is left out: it needs a range of quality that every run passes "
    "through, over at least three checkpoints."
)


class _View(NamedTuple):
    """Runs lined up by step or by quality: their trajectories, and the last point that all of them reach."""

    trajectories: pd.DataFrame
    along: str
    title: str
    end: pd.DataFrame
    end_title: str


def seeds_against_tasks(study: Study) -> Answer:
    if study.geometry.empty:
        return Answer.left_out(_TITLE, missing.geometry(study), _LABEL)
    if not study.has_one_tokenizer:
        reason = "the runs have different tokenizers, so their means over tokens are not compared"
        return Answer.left_out(_TITLE, reason, _LABEL)
    table = study.shown.loc[lambda rows: ~rows["run"].isin(list(study.diverged))]
    seeds = table.groupby("task")["run"].nunique()
    if len(seeds) < 2 or seeds.max() < 2:
        sentence = (
            "Too few runs to tell: this needs two tasks, and two seeds of one of them, in geometry.csv. geomjax study "
            "trains them, given a --task for each and --seeds."
        )
        return Answer(Section(_TITLE, [Note(sentence)]), [sentence], _LABEL)

    views = dict(_views(study, table))
    roles = {"value": "value", "run": "run", "task": "task", "by": SERIES}
    distances, shares = {}, {}
    for on, view in views.items():
        distances[on] = stats.compare_trajectories(view.trajectories, along=view.along, **roles)
        end = view.end.assign(value=flatten_rounding(view.end, SERIES))
        shares[on] = stats.variance_components(end, **roles)
    distances, shares = (study.counting_failed(_stack(results, study.decoding)) for results in (distances, shares))

    sentences = [
        f"Under {scheme}, {_median_share(shares, scheme, views['step'].end_title)}{_closeness(family)}."
        for scheme, family in verdicts.schemes(distances)
    ]
    blocks: list[Block] = [Finding(sentence) for sentence in sentences]
    blocks += [] if "quality" in views else [Note(_UNMATCHED)]
    blocks += _distance_evidence(_panels(distances, {on: view.title for on, view in views.items()}))
    blocks += _share_evidence(_panels(shares, {on: view.end_title for on, view in views.items()}))
    tables = {"seeds_against_tasks": distances, "variance_shares": shares}
    return Answer(Section(_TITLE, blocks), sentences, _LABEL, tables)


def _views(study: Study, table: pd.DataFrame) -> Iterator[tuple[str, _View]]:
    runs_at = table.groupby("step")["run"].nunique()
    step = runs_at.iloc[::-1].idxmax()  # The last step that the most runs have.
    yield "step", _View(table, "step", "by step", table.loc[table["step"] == step], f"at step {step:,.0f}")

    if study.score and len(matched := at_matched_quality(table, study.quality, study.score)):
        end = matched.loc[matched["level"] == matched["level"].max()]
        score = score_name(study.score)
        first, last = (number(rows["score"].iloc[0]) for rows in (matched, end))
        title = f"at matched {score}, {first} to {last}"
        yield "quality", _View(matched, "level", title, end, f"where {score} first reaches {last}")


def _stack(results: dict[str, pd.DataFrame], decoding: str) -> pd.DataFrame:
    table = stacked(results, "matched_on")
    table.insert(0, "decoding", decoding)
    return stats.adjust_p_values(table, by=["matched_on", "scheme"])


def _closeness(distances: pd.DataFrame) -> str:
    tested, matched = (where(distances, matched_on=on).dropna(subset="p") for on in ("step", "quality"))
    if tested.empty:
        return f"no trajectories can be compared ({verdicts.usual_note(distances)})"
    clear, still = verdicts.is_clear(tested).sum(), verdicts.is_clear(matched).sum()
    floor = min(tested["p_min"])
    series = f"{len(tested)} series"
    too_few = f"there are too few runs to tell: seeds look closer in {sum(tested['estimate'] > 0)} of {series}"
    if clear:
        clause = f"seeds are closer in {clear} of {series}"
    elif floor >= verdicts.LEVEL:
        clause = f"{too_few}, but these runs allow nothing below {p_value(floor)}"
    elif floor * len(tested) >= verdicts.LEVEL:  # A lone series could not have stood out.
        clause = f"{too_few}, none beyond chance"
    else:
        clause = f"seeds are not shown to be closer in any of {series}"
    ratio = number(float((tested["within"] / tested["across"]).median()))
    runs = count(int(max(tested["n_runs"])), "run")
    clause = f"seeds typically lie {ratio} times as far apart as tasks do, and over new seeds ({runs}) {clause}"
    if still:
        return f"{clause}, {'and' if clear else 'but'} at matched quality they are closer in {still}"
    return f"{clause}, but at matched quality none is beyond chance" if clear and len(matched) else clause


def _median_share(shares: pd.DataFrame, scheme: str, when: str) -> str:
    defined = where(shares, scheme=scheme, matched_on="step").dropna(subset="estimate")
    if defined.empty:
        return ""
    middle = defined.sort_values("estimate").iloc[(len(defined) - 1) // 2]
    bounds = "" if pd.isna(middle["low"]) else f" [{percent(middle['low'])}, {percent(middle['high'])}]"
    share = percent(middle["estimate"]) + bounds
    return f"the task accounts for {share} of the median series' variance {when}, over new tasks; "


def _panels(table: pd.DataFrame, titles: dict[str, str]) -> dict[str, pd.DataFrame]:
    table = table.assign(starred=verdicts.is_clear(table))
    panels = {title: where(table, matched_on=on) for on, title in titles.items()}
    return {title: rows for title, rows in panels.items() if has(rows, "estimate")}


def _distance_evidence(panels: dict[str, pd.DataFrame]) -> list[Block]:
    if not panels:
        return []
    panels = {title: rows.dropna(subset="estimate") for title, rows in panels.items()}
    summary = [
        {
            "compared": title,
            "scheme": scheme,
            "layers": layers,
            "series": len(rows),
            "seeds look closer": sum(rows["estimate"] > 0),
            "p ≤ 0.05": sum(rows["p"] <= verdicts.LEVEL),
            "adjusted p < 0.05": sum(rows["starred"]),
            "smallest possible p": rows["p_min"].min(),
        }
        for title, table in panels.items()
        for scheme, family in verdicts.schemes(table)
        for layers, rows in [("all", family), ("last", verdicts.last_layer(family))]
    ]
    return [
        "Each series is standardised, and every two runs get their dynamic-time-warping distance. The test "
        "permutes task labels over runs, and so speaks of new seeds of these tasks. A task that learns more "
        "slowly differs for that reason alone, so runs are also compared at matched quality: each is read "
        "where it first reaches the same scores.",
        _distance_figure(panels),
        Table(pd.DataFrame(summary), "Every series is in seeds_against_tasks.csv.", digits=4),
    ]


def _distance_figure(tables: dict[str, pd.DataFrame]) -> Figure:
    panels = []
    for title, table in tables.items():
        limits = (0, 1.05 * (table[["within", "across"]].to_numpy().max() or 1))
        panel = Points(
            table.assign(**{_UNCLEAR: ~table["starred"]}),
            "within",
            value="across",
            series="scheme",
            hollow=_UNCLEAR,
            has_diagonal=True,
            title=title,
            xlabel="mean distance within tasks",
            ylabel="mean distance across tasks",
            settings={"xlim": limits, "ylim": limits},
        )
        panels.append(panel)
    caption = "Each point is one series. Above the diagonal, seeds of one task are closer than different tasks."
    looks = palette(figures.ordered(pd.concat(tables.values())["scheme"]))
    return Figure("seeds-against-tasks", caption, panels, looks=looks)


def _share_evidence(panels: dict[str, pd.DataFrame]) -> list[Block]:
    if not panels:
        return []
    n_tasks = max(pd.concat(panels.values())["n_units"])
    caption = (
        "The share of an indicator's variance between runs that is due to the task; the rest is due to the "
        "seed. A star marks tasks that differ, at an adjusted p below 0.05."
    )
    blocks: list[Block] = [
        "Distances compare shapes. Variance shares compare values, by a one-way random-effects model. Their "
        f"intervals generalise over new tasks, and rest on {n_tasks} tasks.",
        *figures.overviews("variance-shares", caption, panels, scale="share due to the task", signed=False),
    ]
    for title, table in panels.items():
        rows = verdicts.listing(table, {"p_adjusted": "adjusted p"})
        listing = Table(rows, "All of them are in variance_shares.csv.")
        blocks.append(Details(f"Every share, with its interval: {title}", [listing]))
    return [Section("Variance shares", blocks)]
