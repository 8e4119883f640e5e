"""The pages of `geomjax attribute`: of one model, and of a set of runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from ...estimates.frames import groups_of, where
from ...inference.terms.explanation import Explanation, lines_of, matrix_rows, scale_of
from ...reports.heat_maps import answer_figure
from ...reports.kit import (
    RUNS_FAILED,
    Answer,
    Block,
    Curves,
    Figure,
    Page,
    Section,
    Shaded,
    Table,
    count,
    interval_of,
    verdict,
)
from .agreement import RANKS, TOP
from .faithfulness import GRADIENT, OURS, RANDOM

Tables = Mapping[str, pd.DataFrame]
_LEAST_LEAD = 0.02  # In probability: a smaller lead would not matter.
_LEAST_AGREEMENT = 0.1
_MOST_TASKS = 3  # On the first screen.
_MASKING = (
    "The 10%, 20%, ... 90% of the input's tokens that each order ranks highest are masked, but never special tokens or "
    "a chat template's own. AOPC is the mean fall in the answer's probability, which for several tokens is their mean "
    "probability."
)
_LEAD = "more probability is lost when its top tokens are masked (AOPC)"
_SHARE = (
    "For each token of an answer, the source's share is Σ|source| / (Σ|source| + Σ|prefix|) over the contributions of "
    "single tokens. The source is the given text, and the prefix is the answer so far. A sentence has their mean."
)
_PICTURE = (
    "Tokens are masked in each order, the most important first. A faithful order lowers the answer's probability most. "
    "Bands are 95% intervals."
)
_SHADING = "Red raises the logit of what stands on the left, and blue lowers it. Each line has a scale of its own."
_AGREEMENT = (
    "In each sentence of three words or more, each run ranks the words by the size of their contribution to its whole "
    "answer. Two runs get their mean Spearman correlation, and how often they put the same word first. The 95% "
    "intervals are over new seeds on these sentences, by the jackknife over runs."
)


class About(NamedTuple):
    examples: list[Explanation]
    has_mask: bool
    has_softmax: bool
    cautions: list[str]


def make_page(options: Any, about: About, tables: Tables) -> Page:
    answers, sections, picture = [], [], None
    what = "Each logit, less the mean logit," if about.has_softmax else "Each logit"
    methods = [f"{what} is split among the input's tokens under the {options.rule} rule."]
    if "aopc" in tables:
        how = "A masked token becomes the mask token." if about.has_mask else "A masked token's embedding is set to 0."
        how += "" if about.has_softmax else " A score's probability is its sigmoid."
        picture, section = _faithfulness(tables, f"{_MASKING} {how}")
        answers += _leads(tables["lead"], section, "sentences")
        sections.append(section)
        methods.append(f"{_MASKING} {how} 95% intervals are bootstrapped over sentences.")
    if "source_share" in tables:
        lowest = tables["sentences"].nsmallest(10, "source_share").drop(columns="sentence")
        caption = "The answers that lean least on their source. All are in sentences.csv."
        sections.append(Section("Source and prefix", [_SHARE, Table(lowest, caption)]))
        answers.append(_share(tables["source_share"].iloc[0], sections[-1]))
        methods.append(_SHARE)
    blocks: list[Block] = []
    for number, one in enumerate(about.examples, 1):
        blocks.append(Shaded(lines_of(one)))
        if len(one.predicted) > 1:
            caption = f"{one.text} → {one.answer}"
            blocks.append(answer_figure(f"example-{number}", caption, matrix_rows(one), scale_of(one)))
    text = f"{_SHADING} Each word's contribution to each whole answer is in words.parquet."
    sections += [Section("Examples", [text, *blocks])] if blocks else []
    picture = picture or next((block for block in blocks if isinstance(block, Figure)), None)
    subtitle = f"Its answers to {count(len(tables['sentences']), 'sentence')}, each split among the words that it read."
    about_page = {"cautions": about.cautions, "sections": sections, "methods": methods}
    return Page(
        f"Attribution in {options.short_name}", subtitle=subtitle, answers=answers, picture=picture, **about_page
    )


def page_over_runs(tables: Tables, page: Page) -> Page:
    """The usual page over runs, behind this analysis's own answers. Those are of each task's last step."""
    variance, answers, sections, picture = _at_last_step(tables["variance"]), [], [], None
    of_table = {str(name): rows.dropna(axis=1, how="all") for name, rows in variance.groupby("table")}
    of_table = {
        name: rows.reindex(columns=rows.columns.union(["low", "high"], sort=False)) for name, rows in of_table.items()
    }
    if "agreement" in tables:
        rows = _at_last_step(tables["agreement"])
        shown = rows.filter(
            ["task", "variant", "step", "measure", "estimate", "low", "high", "chance", "n_runs", "n_failed"]
        )
        sections.append(Section("Do seeds agree?", [_AGREEMENT, Table(shown, "Each pair's values are in pairs.csv.")]))
        for suffix, row in _by_task(where(rows, measure=RANKS)):
            said = _is_positive(row, _LEAST_AGREEMENT, "runs")
            question, meaning = (
                f"Do seeds rank words alike, beyond chance{suffix}?",
                "rank correlation within a sentence",
            )
            answers.append(Answer(question, said, interval_of(row), meaning, section=sections[-1]))
        if len(top := where(rows, measure=TOP)) == 1:
            row = top.iloc[0]
            meaning = f"of sentences, where chance gives {row['chance']:.2f}"
            question = "How often do two seeds put the same word first?"
            answers.append(Answer(question, f"{row['estimate']:.0%}", interval_of(row), meaning, section=sections[-1]))
    if "aopc" in of_table:
        picture, section = _faithfulness(of_table, f"{_MASKING} Intervals are over new seeds and sentences.")
        answers += _leads(of_table["lead"], section, "runs")
        sections.append(section)
    if (shares := of_table.get("source_share")) is not None:
        listed = Table(shares.filter(["task", "variant", "estimate", "low", "high"]), "Over new seeds and sentences.")
        sections.append(Section("Source and prefix", [_SHARE, listed]))
        answers += [_share(shares.iloc[0], sections[-1])] if len(shares) == 1 else []
    methods = [*[_MASKING] * ("aopc" in of_table), *[_AGREEMENT] * ("agreement" in tables), *page.methods]
    own = {"answers": answers[:6] or page.answers, "picture": picture or page.picture, "methods": methods}
    return dataclasses.replace(page, sections=[*sections, *page.sections], **own)


def _faithfulness(tables: Tables, text: str) -> tuple[Figure, Section]:
    masking = tables["masking"]
    tasks = groups_of(masking) if "task" in masking else pd.Series("", masking.index)
    labels: Any = {"xlabel": "tokens masked, %", "ylabel": "fall in the answer's probability"}
    panels = [
        Curves(rows, "percent", series="order", title=str(task) if tasks.nunique() > 1 else "", **labels)
        for task, rows in masking.groupby(tasks, sort=False)
    ]
    figure = Figure("masking", _PICTURE, panels[:2])
    columns = ["task", "variant", "order", "estimate", "low", "high"]
    areas = Table(tables["aopc"].filter(columns), "The AOPC of each order.", digits=3)
    leads = Table(tables["lead"].filter(columns), f"The lead of {OURS} over each other order, by sentence.", digits=3)
    return figure, Section("Faithfulness", [text, figure, areas, leads])


def _leads(leads: pd.DataFrame, section: Section, units: str) -> list[Answer]:
    answers = []
    for order, name in ((GRADIENT, GRADIENT), (RANDOM, "a random order")):
        for suffix, row in _by_task(where(leads, order=order)):
            said = _is_positive(row, _LEAST_LEAD, units)
            question = f"Is attribution more faithful than {name}{suffix}?"
            answers.append(Answer(question, said, interval_of(row), _LEAD, section=section))
    return answers


def _is_positive(row: Any, margin: float, units: str) -> str:
    if row.get("n_failed"):
        return RUNS_FAILED
    return verdict(row["low"], row["high"], side="above", margin=margin, units=units)


def _share(row: Any, section: Section) -> Answer:
    question = "How much of an answer comes from its source?"
    return Answer(
        question, f"{row['estimate']:.0%}", interval_of(row), "its share, against the prefix's", section=section
    )


def _by_task(rows: pd.DataFrame) -> list[tuple[str, Any]]:
    """The first few rows, each with the end of a question that names its task, if there are several."""
    suffixes = [f", in {task}" for task in groups_of(rows)] if len(rows) > 1 else [""] * len(rows)
    return list(zip(suffixes, rows.to_dict("records"), strict=True))[:_MOST_TASKS]


def _at_last_step(table: pd.DataFrame) -> pd.DataFrame:
    if "step" not in table:
        return table
    return table.loc[table["step"].isna() | (table["step"] == table["step"].groupby(groups_of(table)).transform("max"))]
