"""Question 4: are trajectories closer between seeds of one task than between tasks?"""

import functools

import numpy as np
import pandas as pd

from ... import stats
from ..reporting import (
    GREY,
    INK,
    Block,
    Details,
    Figure,
    Finding,
    Note,
    Section,
    Table,
    color_map,
    count,
    legend,
    number,
    p_value,
    percent,
)
from . import figures, verdicts
from .answer import Answer
from .matching import at_matched_quality
from .study import SERIES, Study, flatten_rounding, score_name

_TITLE = "Seeds against tasks"
_LABEL = "Are seeds of one task closer than different tasks?"
_FAMILY = ["matched_on", "scheme"]


def seeds_against_tasks(study: Study) -> Answer:
    if study.geometry.empty:
        return Answer.left_out(_TITLE, "the study has no geometry.csv", _LABEL)
    table = study.shown.loc[~study.shown["run"].isin(list(study.diverged))]
    seeds = table.groupby("task")["run"].nunique()
    if len(seeds) < 2 or seeds.max() < 2:
        sentence = "Too few runs to tell: this needs two tasks, and two seeds of one of them."
        return Answer(Section(_TITLE, [Note(sentence)]), [sentence], _LABEL)

    last_step = table.groupby("run")["step"].max().min()
    last_step = table.loc[table["step"] <= last_step].groupby("step")["run"].nunique().iloc[::-1].idxmax()
    views = {"step": (table, "step", table.loc[table["step"] == last_step])}
    titles = {"step": ("by step", f"at step {last_step:,.0f}")}
    matched = at_matched_quality(table, study.quality, study.score) if study.score else pd.DataFrame()
    if len(matched):
        best = matched.loc[matched["level"] == matched["level"].max()]
        views["quality"] = (matched, "level", best)
        score, first, last = (
            score_name(str(study.score)),
            *(number(rows["score"].iloc[0]) for rows in (matched, best)),
        )
        titles["quality"] = (f"at matched {score}, {first} to {last}", f"where {score} first reaches {last}")

    roles = {"value": "value", "run": "run", "task": "task", "by": SERIES}
    distances = _stack(
        {on: stats.compare_trajectories(rows, along=along, **roles) for on, (rows, along, _) in views.items()}
    )
    shares = _stack(
        {
            on: stats.variance_components(end.assign(value=flatten_rounding(end, SERIES)), **roles)
            for on, (_, _, end) in views.items()
        }
    )
    sentences = [
        _verdict(scheme, family, shares.loc[shares["scheme"] == scheme], titles["step"][1])
        for scheme, family in verdicts.schemes(distances)
    ]
    blocks: list[Block] = [Finding(sentence) for sentence in sentences]
    if not len(matched):
        blocks.append(
            Note(
                "The comparison at matched quality is left out: it needs a range of quality that every run passes through, over at least three checkpoints."
            )
        )
    blocks += _distance_evidence(distances, {on: title for on, (title, _) in titles.items()})
    blocks += _share_evidence(shares, {on: title for on, (_, title) in titles.items()})
    tables = {"seeds_against_tasks": distances, "variance_shares": shares}
    for result in tables.values():
        result.insert(0, "decoding", study.decoding)
    return Answer(Section(_TITLE, blocks), sentences, _LABEL, tables)


def _stack(results: dict[str, pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(results, names=["matched_on"]).reset_index(0).reset_index(drop=True)
    return stats.adjust_p_values(table, by=_FAMILY)


def _on(table: pd.DataFrame, matched_on: str) -> pd.DataFrame:
    return table.loc[table["matched_on"] == matched_on]


def _verdict(scheme: str, distances: pd.DataFrame, shares: pd.DataFrame, when: str) -> str:
    tested, matched = (_on(distances, on).dropna(subset="p") for on in ("step", "quality"))
    if tested.empty:
        clause = f"no trajectories can be compared ({verdicts.usual_note(distances)})"
    else:
        series = count(len(tested), "series", "series")
        clear, closer = int(verdicts.is_clear(tested).sum()), int((tested["estimate"] > 0).sum())
        floor = float(tested["p_min"].min())
        if clear:
            clause = f"seeds are closer in {clear} of {series}"
        elif floor >= verdicts.LEVEL:
            clause = (
                f"there are too few runs to tell: seeds look closer in {closer} of {series}, but these runs allow "
                f"nothing below {p_value(floor)}"
            )
        elif floor * len(tested) >= verdicts.LEVEL:  # A lone series could not have stood out.
            clause = f"there are too few runs to tell: seeds look closer in {closer} of {series}, none beyond chance"
        else:
            clause = f"seeds are not shown to be closer in any of {series}"
        if len(matched) and (clear or verdicts.is_clear(matched).any()):
            still = int(verdicts.is_clear(matched).sum())
            clause += f", {'and' if clear and still else 'but'} at matched quality {f'they are closer in {still}' if still else 'none is beyond chance'}"

    defined = _on(shares, "step").dropna(subset="estimate").sort_values("estimate")
    if defined.empty:
        return f"Under {scheme}, {clause}."
    middle = defined.iloc[(len(defined) - 1) // 2].to_dict()
    return f"Under {scheme}, {clause}; {when}, the task accounts for {_share(middle)} of the median series' variance."


def _share(result: verdicts.Row) -> str:
    bounds = "" if pd.isna(result["low"]) else f" [{percent(result['low'])}, {percent(result['high'])}]"
    return percent(result["estimate"]) + bounds


def _panels(table: pd.DataFrame, titles: dict[str, str]) -> dict[str, pd.DataFrame]:
    table = table.assign(starred=verdicts.is_clear(table))
    return {title: _on(table, on) for on, title in titles.items() if _on(table, on)["estimate"].notna().any()}


def _distance_evidence(distances: pd.DataFrame, titles: dict[str, str]) -> list[Block]:
    panels = {title: rows.dropna(subset="estimate") for title, rows in _panels(distances, titles).items()}
    if not panels:
        return []
    summary = [
        {
            "compared": title,
            "scheme": scheme,
            "layers": layers,
            "series": len(rows),
            "seeds look closer": int((rows["estimate"] > 0).sum()),
            "p ≤ 0.05": int((rows["p"] <= verdicts.LEVEL + 1e-12).sum()),
            "adjusted p < 0.05": int(rows["starred"].sum()),
            "smallest possible p": rows["p_min"].min(),
        }
        for title, table in panels.items()
        for scheme, family in verdicts.schemes(table)
        for layers, rows in [("all", family), ("last", verdicts.last_layer(family))]
    ]
    caption = "Each point is one series. Above the diagonal, seeds of one task are closer to each other than to other tasks."
    return [
        "Each series is standardised, and every two runs get their dynamic-time-warping distance. The test "
        "permutes task labels over runs, and so speaks of new seeds of these tasks. A task that learns more slowly differs "
        "for that reason alone, so runs are also compared at matched quality: each is read where it first "
        "reaches the same scores.",
        Figure(
            "seeds-against-tasks",
            caption,
            functools.partial(_draw_distances, panels=panels),
            height=3.8,
            width=0.8 + 3.8 * len(panels),
        ),
        Table(pd.DataFrame(summary), "Every series is in seeds_against_tasks.csv.", digits=4),
    ]


def _draw_distances(canvas: figures.Canvas, panels: dict[str, pd.DataFrame]) -> None:
    colors = color_map(figures.ordered(pd.concat(panels.values())["scheme"]))
    dots = {"marker": "o", "linestyle": "", "markeredgewidth": 0.8}
    for axes, (title, table) in zip(
        canvas.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        for scheme, rows in verdicts.schemes(table):
            faces = np.where(rows["starred"], colors[scheme], "none").tolist()
            axes.scatter(
                rows["within"],
                rows["across"],
                18,
                facecolors=faces,
                edgecolors=colors[scheme],
                linewidths=0.8,
                clip_on=False,
            )
        limits = (0, 1.05 * table[["within", "across"]].to_numpy().max() or 1)
        axes.set(
            title=title,
            xlabel="mean distance within tasks",
            ylabel="mean distance across tasks",
            xlim=limits,
            ylim=limits,
        )
    hollow = {scheme: {"color": color, "markerfacecolor": "none", **dots} for scheme, color in colors.items()}
    legend(canvas, hollow | {"filled: adjusted p < 0.05": {"color": INK, **dots}})


def _share_evidence(shares: pd.DataFrame, titles: dict[str, str]) -> list[Block]:
    panels = _panels(shares, titles)
    if not panels:
        return []
    caption = (
        "The share of an indicator's variance between runs that is due to the task; the rest is due to the seed. "
        "A star marks tasks that differ, at an adjusted p below 0.05."
    )
    blocks: list[Block] = [
        "Distances compare shapes. Variance shares compare values, by a one-way random-effects model. Their "
        f"intervals generalise over new tasks, and rest on {count(int(shares['n_units'].max()), 'task')}.",
        figures.overview("variance-shares", caption, panels, scale="share due to the task", signed=False),
    ]
    for title, table in panels.items():
        listing = Table(
            verdicts.listing(table, {"p_adjusted": "adjusted p"}), "All of them are in variance_shares.csv."
        )
        blocks.append(Details(f"Every share, with its interval: {title}", [listing]))
    return [Section("Variance shares", blocks)]
