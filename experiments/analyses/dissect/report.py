"""The page of `geomjax dissect`."""

import math
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from ...estimates.differences import ADJUSTMENT
from ...estimates.frames import ENDS
from ...reports.kit import (
    NO,
    YES,
    Answer,
    Block,
    Details,
    Figure,
    Note,
    Page,
    Section,
    Table,
    allowing_for_pick,
    any_above,
    count,
    interval_of,
    interval_table,
    join,
    too_few,
    verdict,
)
from ...reports.leading import exactness, leader
from . import figures
from .measuring import too_few_tokens

Tables = Mapping[str, pd.DataFrame]
Facts = Mapping[str, Mapping[str, Any]]

_LINEAR = 0.9  # An r² above this is called linear.
_SMALL = 0.01  # A smaller mean cosine, or difference between models, is of no interest.
_MOST_ANSWERS = 6
_DIFFERENCES = {"importance": "importance", "linearity": "held-out r²", "anisotropy": "mean cosine"}


class _Part(NamedTuple):
    section: Section
    answers: list[Answer]
    picture: Figure | None = None


def make_page(tables: Tables, facts: Facts) -> Page:
    """`facts` and the tables' `model` column go by the models' labels, the baseline's first."""
    names, (baseline, *later) = _short_names(list(facts)), facts
    parts = [_comparison(_of(tables["differences"], model), names[model], names[baseline]) for model in later]
    cautions = [
        f"{names[model]} and {names[baseline]} cut the text into different tokens, so more than weights differ."
        for model in later
        if facts[model]["token_ids"] != facts[baseline]["token_ids"]
    ]
    each = {
        model: _one_model(
            {name: _of(table, model) for name, table in tables.items()}, about, names[model] * bool(later)
        )
        for model, about in facts.items()
    }
    first, error = facts[baseline], max(about["max_reconstruction_error"] for about in facts.values())
    parts = parts or each[baseline]
    answers, sections = [answer for part in parts for answer in part.answers], [part.section for part in parts]
    if len(answers) > _MOST_ANSWERS:
        answers = [part.answers[0] for part in parts][:_MOST_ANSWERS]
    if later:
        sections += [Section(names[model], [part.section for part in own]) for model, own in each.items()]
    subtitle = (
        f"{count(first['sentences'], 'sentence')}, {count(first['tokens'], 'token')}. Brackets and bands are 95% "
        "intervals over new sentences, and say nothing of another training run."
    )
    size = f"{count(first['sentences'], 'sentence')} ({count(first['tokens'], 'token')})"
    methods = [f"We measured {size}; 95% intervals are bootstrapped over sentences."]
    if later:
        methods.append(f"Differences between models are paired by sentence, with {ADJUSTMENT}.")
    title = f"A dissection of {join(names.values())}"
    return Page(
        title,
        subtitle=subtitle,
        answers=[*answers, exactness(error)],
        picture=parts[0].picture,
        cautions=cautions,
        sections=sections,
        methods=methods,
    )


def _one_model(tables: Tables, facts: Mapping[str, Any], suffix: str) -> list[_Part]:
    return [
        _importance(tables["importance"], suffix),
        _linearity(tables["linearity"], tables["rank"], facts, suffix),
        _anisotropy(tables["anisotropy"], suffix),
    ]


def _importance(table: pd.DataFrame, suffix: str) -> _Part:
    caption = "Each term's share of the embedding: its mean importance, z·e / ‖e‖², over all tokens. The four sum to 1."
    figure = figures.by_term(f"importance {suffix}", caption, {"": table}, "importance")
    section = Section("Importance", [figure, _by_layer(table, "Each term's importance")])
    question, last = "Which term makes up most of the last layer?", _last_layer(table).reset_index()
    return _Part(
        section, [leader(question, last, "term", f"its importance at layer {table['layer'].max()}", section)], figure
    )


def _linearity(table: pd.DataFrame, rank: pd.DataFrame, facts: Mapping[str, Any], suffix: str) -> _Part:
    caption = (
        "First panel: the r² of a linear map from each feed-forward layer's standardised inputs to its standardised "
        "outputs, fitted to four fifths of the sentences. Second panel: the directions that all tokens' bias terms "
        "span."
    )
    listed = rank.merge(table.loc[:, ["layer", "fitted", *ENDS]].rename(columns={"estimate": "held out"}), how="left")
    shortfall = too_few_tokens(facts)
    blocks: list[Block] = [
        figures.linearity_and_rank(f"linearity and rank {suffix}", caption, table, rank),
        *([Note(f"Linearity was not measured: {shortfall}")] if shortfall else []),
        Table(
            listed, "The rank of the bias term, and the r² of a linear map with its 95% interval, by layer.", digits=3
        ),
    ]
    section, question = (
        Section("Linearity and rank", blocks),
        f"Is any feed-forward layer nearly linear (r² over {_LINEAR})?",
    )
    if shortfall:
        linear = Answer(question, too_few("tokens"), section=section)
    else:
        rows = table.dropna(subset="estimate").sort_values("estimate").to_dict("records")
        said = any_above(rows, [_LINEAR] * len(rows), "sentences")
        meaning = f"the highest held-out r², at layer {rows[-1]['layer']}, allowing for the pick"
        picked = allowing_for_pick(rows[-1], len(rows), (-math.inf, 1))
        linear = Answer(question, said, interval_of(picked), meaning, section=section)
    last = rank.iloc[-1]
    meaning = f"in the last layer; 99% of its squared length lies in {last['rank_99']}"
    said = f"{last['rank']} of {facts['width']}"
    return _Part(
        section, [linear, Answer("How many dimensions does the bias span?", said, meaning=meaning, section=section)]
    )


def _anisotropy(table: pd.DataFrame, suffix: str) -> _Part:
    caption = (
        "The mean cosine between the tokens of two random sentences, special tokens aside. Near 1, all point one way."
    )
    figure = figures.by_term(f"anisotropy {suffix}", caption, _alone_and_removed(table), "mean cosine")
    section = Section("Anisotropy", [figure, _by_layer(table, "The mean cosine of unrelated tokens")])
    whole = _last_layer(table).loc["embedding"]
    said = verdict(whole["low"], whole["high"], null=_SMALL, side="above", units="sentences")
    meaning = f"their mean cosine at layer {table['layer'].max()}"
    return _Part(
        section, [Answer("Do unrelated tokens lean one way?", said, interval_of(whole, 3), meaning, section=section)]
    )


def _comparison(table: pd.DataFrame, name: str, baseline: str) -> _Part:
    parts = {str(measure): rows.drop(columns="measure") for measure, rows in table.groupby("measure")}
    parts = {measure: parts[measure] for measure in _DIFFERENCES if measure in parts}
    drawn = [
        figures.by_term(
            f"difference in {measure} {name}",
            f"The {measure} of {name}, less that of {baseline}, with 95% intervals that are paired by sentence.",
            _alone_and_removed(rows) if measure == "anisotropy" else {"": rows},
            f"difference in {_DIFFERENCES[measure]}",
        )
        for measure, rows in parts.items()
    ]
    listed = [
        Details(f"Differences in {measure}", [_by_layer(rows, f"The difference in {measure}")])
        for measure, rows in parts.items()
    ]
    section = Section(f"{name} against {baseline}", [*drawn, *listed])

    def answer(measure: str, rows: pd.DataFrame) -> Answer:
        is_clear: Any = (rows["p_adjusted"] < 0.05) & (rows["estimate"].abs() > _SMALL)
        is_small = (rows.loc[:, ["low", "high"]].abs() <= _SMALL).to_numpy().all()
        candidates = rows.loc[is_clear] if is_clear.any() else rows
        top = candidates.loc[candidates["estimate"].abs().fillna(-1).idxmax()]
        said = YES if is_clear.any() else f"{NO}, by under {_SMALL}" if is_small else too_few("sentences")
        meaning = f"the largest difference: {top['term']}, layer {top['layer']}, allowing for the pick"
        size = interval_of(allowing_for_pick(top, len(rows)), 3)
        return Answer(f"Does {name} differ from {baseline} in {measure}?", said, size, meaning, section=section)

    return _Part(section, [answer(measure, rows) for measure, rows in parts.items()], drawn[0])


def _alone_and_removed(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    removed, whole = table["term"].str.startswith("without_"), table["term"] == "embedding"
    return {"Each term alone": table.loc[~removed], "The embedding without each term": table.loc[removed | whole]}


def _by_layer(table: pd.DataFrame, quantity: str) -> Table:
    rows = interval_table(table, ["layer"], "term", 3)[["layer", *_last_layer(table).index]]
    return Table(rows, f"{quantity} by layer, with 95% intervals over sentences.")


def _of(table: pd.DataFrame, model: str) -> pd.DataFrame:
    return table.loc[table["model"] == model].drop(columns="model")


def _last_layer(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[table["layer"] == table["layer"].max()].set_index("term")


def _short_names(labels: list[str]) -> dict[str, str]:
    """Without their owners or folders, where that leaves them distinct."""
    short = [pathlib.PurePath(label).name or label for label in labels]
    return dict(zip(labels, short if len(set(short)) == len(short) else labels, strict=True))
