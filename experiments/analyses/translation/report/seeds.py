"""Question 5: are trajectories closer between seeds of one task than between tasks?"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ..... import stats
from ....estimates.frames import stacked, where
from ....estimates.geometry import flatten_rounding
from ....reports.kit import (
    CANNOT_TELL,
    RUNS_FAILED,
    TOO_FEW,
    YES,
    Answer,
    Block,
    Details,
    Figure,
    Note,
    Points,
    Section,
    Table,
    count,
    number,
    p_cell,
    palette,
    percent,
)
from . import figures, missing, verdicts
from .matching import at_matched_quality
from .part import Part
from .study import SERIES, Study, has, score_name

_TITLE = "Seeds against tasks"
_QUESTION = "Are seeds of one task closer than different tasks?"
_UNCLEAR = "not shown to be closer"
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


def seeds_against_tasks(study: Study) -> Part:
    if study.geometry.empty:
        return Part.left_out(_TITLE, missing.geometry(study), _QUESTION)
    if not study.has_one_tokenizer:
        reason = "the runs have different tokenizers, so their means over tokens are not compared"
        return Part.left_out(_TITLE, reason, _QUESTION)
    table = study.shown.loc[lambda rows: ~rows["run"].isin(list(study.diverged))]
    seeds = table.groupby("task")["run"].nunique()
    if len(seeds) < 2 or seeds.max() < 2:
        need = (
            "Too few runs to tell: this needs two tasks, and two seeds of one of them, in geometry.csv. geomjax study "
            "trains them, given a --task for each and --seeds."
        )
        section = Section(_TITLE, [Note(need)])
        return Part(
            section, [Answer(_QUESTION, TOO_FEW, meaning="this needs two tasks and two seeds", section=section)]
        )

    views = dict(_views(study, table))
    roles = {"value": "value", "run": "run", "task": "task", "by": SERIES}
    distances, shares = {}, {}
    for on, view in views.items():
        distances[on] = stats.compare_trajectories(view.trajectories, along=view.along, **roles)
        end = view.end.assign(value=flatten_rounding(view.end, SERIES))
        shares[on] = stats.variance_components(end, **roles)
    distances, shares = (study.counting_failed(_stack(results, study.decoding)) for results in (distances, shares))

    families = {
        scheme: _closeness(family, where(shares, scheme=scheme, matched_on="step"), is_barred=study.bars_claims)
        for scheme, family in verdicts.schemes(distances)
    }
    caption = f"Whether seeds are closer than tasks, by scheme. Shares of variance are {views['step'].end_title}."
    blocks: list[Block] = [verdicts.table_of(families, caption)]
    blocks += [] if "quality" in views else [Note(_UNMATCHED)]
    blocks += _distance_evidence(_panels(distances, {on: view.title for on, view in views.items()}))
    blocks += _share_evidence(_panels(shares, {on: view.end_title for on, view in views.items()}))
    tables = {"seeds_against_tasks": distances, "variance_shares": shares}
    section, meaning = Section(_TITLE, blocks), "the task's share of variance, in the median series"
    by_step, matched = (verdicts.is_clear(where(distances, matched_on=on)).sum() for on in ("step", "quality"))
    meaning += f". At matched quality: {matched} series" if "quality" in views and (by_step or matched) else ""
    answer = verdicts.answer_of(_QUESTION, families.values(), meaning, section)
    share = _median_share(where(shares, matched_on="step"))
    return Part(section, [dataclasses.replace(answer, number=share, meaning=meaning) if share else answer], tables)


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


def _closeness(distances: pd.DataFrame, shares: pd.DataFrame, *, is_barred: bool) -> verdicts.Verdict:
    """The test gives no interval, and so can never rule a difference out."""
    compared, matched = (where(distances, matched_on=on).dropna(subset="estimate") for on in ("step", "quality"))
    if compared.empty:
        return verdicts.Verdict(CANNOT_TELL, {"note": verdicts.usual_note(distances)})
    clear, still = (int(verdicts.is_clear(rows).sum()) for rows in (compared, matched))
    known = {
        "series": len(compared),
        "in which seeds look closer": sum(compared["estimate"] > 0),
        "in which they are shown to be": clear if has(compared, "p") else "",
        "and at matched quality": still if has(matched, "p") else "",
        "smallest possible p": p_cell(compared["p_min"].min()),
        "median distance of seeds ÷ that of tasks": number(float((compared["within"] / compared["across"]).median())),
        "over": f"new seeds ({count(int(max(compared['n_runs'])), 'run')})",
        "the task's share of the median series' variance": _median_share(shares),
    }
    said = RUNS_FAILED if is_barred else YES if clear else TOO_FEW
    return verdicts.Verdict(said, known, found=clear, tried=len(compared))


def _median_share(shares: pd.DataFrame) -> str:
    defined = shares.dropna(subset="estimate")
    if defined.empty:
        return ""
    middle = defined.sort_values("estimate").iloc[(len(defined) - 1) // 2]
    bounds = "" if pd.isna(middle["low"]) else f" [{percent(middle['low'])}, {percent(middle['high'])}]"
    return percent(middle["estimate"]) + bounds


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
            "p ≤ 0.05": sum(rows["p"] <= verdicts.LEVEL) if has(rows, "p") else None,
            "adjusted p < 0.05": sum(rows["starred"]) if has(rows, "p") else None,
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
        Table(
            pd.DataFrame(summary, dtype=object),
            "How many series have closer seeds. seeds_against_tasks.csv has each.",
            digits=4,
        ),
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
        listing = Table(rows, f"The task's share of each series' variance {title}, as in variance_shares.csv.")
        blocks.append(Details(f"Every share, with its interval: {title}", [listing]))
    return [Section("Variance shares", blocks)]
