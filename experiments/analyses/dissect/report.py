"""The page of `geomjax dissect`."""

import pathlib
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ...estimates.differences import ADJUSTMENT
from ...estimates.frames import ENDS
from ...reports.kit import (
    Block,
    Details,
    Finding,
    Note,
    Page,
    Section,
    Table,
    count,
    interval_of,
    interval_table,
    join,
    number,
)
from . import figures
from .encoder import TERMS
from .measuring import too_few_tokens

Tables = Mapping[str, pd.DataFrame]
Facts = Mapping[str, Mapping[str, Any]]


def make_page(tables: Tables, facts: Facts) -> Page:
    """`facts` and the tables' `model` column go by the models' labels, the baseline's first."""
    names, findings, sections = _short_names(list(facts)), [], []
    baseline, *later = facts
    for model in later:
        section, finding = _comparison(_of(tables["differences"], model), names[model], names[baseline])
        sections.append(section)
        findings.append(finding)
        if facts[model]["token_ids"] != facts[baseline]["token_ids"]:
            text = (
                f"{names[model]} and {names[baseline]} cut the text into different tokens, so more than weights differ."
            )
            findings.append(Finding(text, label="Caution."))
    for model, about in facts.items():
        suffix = names[model] if later else ""
        parts = _one_model({name: _of(table, model) for name, table in tables.items()}, about, suffix)
        subsections, answers = [section for section, _ in parts], [finding for _, finding in parts]
        if later:
            sections.append(Section(names[model], [*answers, *subsections]))
        else:
            sections, findings = subsections, answers
    first, error = facts[baseline], max(about["max_reconstruction_error"] for about in facts.values())
    exactness = f"The terms' sum misses the model's own embedding by at most {error:.1e} of its length."
    subtitle = (
        f"{count(first['sentences'], 'sentence')}, {count(first['tokens'], 'token')}. Brackets and bands are 95% "
        "intervals over new sentences, for these weights: they say nothing of another training run."
    )
    findings.append(Finding(exactness, label="Exactness."))
    size = f"{count(first['sentences'], 'sentence')} ({count(first['tokens'], 'token')})"
    methods = [f"We measured {size}; 95% intervals are bootstrapped over sentences."]
    if later:
        methods.append(f"Differences between models are paired by sentence, with {ADJUSTMENT}.")
    title = f"A dissection of {join(names.values())}"
    return Page(title, subtitle=subtitle, findings=findings, sections=sections, methods=methods)


def _one_model(tables: Tables, facts: Mapping[str, Any], suffix: str) -> list[tuple[Section, Finding]]:
    return [
        _importance(tables["importance"], suffix),
        _linearity(tables["linearity"], tables["rank"], facts, suffix),
        _anisotropy(tables["anisotropy"], suffix),
    ]


def _importance(table: pd.DataFrame, suffix: str) -> tuple[Section, Finding]:
    caption = "Each term's mean importance, z·e / ‖e‖², over all tokens. The four sum to 1."
    figure = figures.by_term(f"importance {suffix}", caption, {"": table}, "importance")
    section = Section("Importance", [figure, _every_layer(table)])
    last = _last_layer(table).sort_values("estimate", ascending=False)
    shares = "; ".join(f"{term} {interval_of(row, 3)}" for term, row in last.iterrows())
    return section, Finding(f"At layer {table['layer'].max()}: {shares}.", label="Importance.", section=section)


def _linearity(
    table: pd.DataFrame, rank: pd.DataFrame, facts: Mapping[str, Any], suffix: str
) -> tuple[Section, Finding]:
    caption = (
        "First panel: the r² of a linear map from each feed-forward layer's standardised inputs to its standardised "
        "outputs, fitted to four fifths of the sentences. Second panel: the directions that all tokens' bias terms "
        "span."
    )
    blocks: list[Block] = [figures.linearity_and_rank(f"linearity and rank {suffix}", caption, table, rank)]
    if shortfall := too_few_tokens(facts):
        linearity = f"Linearity was not measured: {shortfall}"
        blocks.append(Note(linearity))
    else:
        least, most = table.loc[table["estimate"].idxmin()], table.loc[table["estimate"].idxmax()]
        linearity = (
            f"Held-out r² runs from {interval_of(least)} at layer {least['layer']} to {interval_of(most)} at layer "
            f"{most['layer']}."
        )
    last = rank.iloc[-1]
    text = (
        f"{linearity} The last layer's bias term spans {last['rank']} of {facts['width']} dimensions, and "
        f"99% of its squared length lies in {last['rank_99']}."
    )
    listed = rank.merge(table.loc[:, ["layer", "fitted", *ENDS]].rename(columns={"estimate": "held out"}), how="left")
    section = Section("Linearity and rank", [*blocks, Details("Every layer", [Table(listed, digits=3)])])
    return section, Finding(text, label="Linearity and rank.", section=section)


def _anisotropy(table: pd.DataFrame, suffix: str) -> tuple[Section, Finding]:
    caption = (
        "The mean cosine between the tokens of two random sentences, special tokens aside. Near 1, all point one way."
    )
    figure = figures.by_term(f"anisotropy {suffix}", caption, _alone_and_removed(table), "mean cosine")
    section = Section("Anisotropy", [figure, _every_layer(table)])
    last = _last_layer(table)
    removed = "; ".join(
        f"{name} {interval_of(row, 3)}" for name, row in last.iterrows() if str(name).startswith("without")
    )
    text = (
        f"At layer {table['layer'].max()}, unrelated tokens' embeddings have a mean cosine of "
        f"{interval_of(last.loc['embedding'], 3)}; {removed.replace('without_', 'without ')}."
    )
    return section, Finding(text, label="Anisotropy.", section=section)


def _comparison(table: pd.DataFrame, name: str, baseline: str) -> tuple[Section, Finding]:
    parts = {str(measure): rows.drop(columns="measure") for measure, rows in table.groupby("measure")}
    importance, anisotropy, linearity = parts["importance"], parts["anisotropy"], parts.get("linearity")
    held_out = {} if linearity is None else {"Held-out r²": linearity}
    blocks: list[Block] = []
    for measure, panels, quantity in (
        (
            "importance and linearity" if held_out else "importance",
            {"Importance": importance, **held_out},
            "difference",
        ),
        ("anisotropy", _alone_and_removed(anisotropy), "difference in mean cosine"),
    ):
        caption = f"The {measure} of {name}, less that of {baseline}, paired by sentence."
        blocks.append(figures.by_term(f"difference in {measure} {name}", caption, panels, quantity))
    blocks += [_every_layer(rows, f"Differences in {measure}") for measure, rows in parts.items()]
    section = Section(f"{name} against {baseline}", blocks)

    last, largest = _last_layer(importance), importance.loc[importance["estimate"].abs().idxmax()]
    lines = [
        f"At layer {table['layer'].max()}, importance differs by: "
        + "; ".join(f"{term} {interval_of(last.loc[term], 3)}" for term in TERMS)
        + ".",
        f"The largest difference at any layer is {number(largest['estimate'], 3)}, for {largest['term']} at layer "
        f"{largest['layer']}.",
        f"The last layer's anisotropy differs by {interval_of(_last_layer(anisotropy).loc['embedding'], 3)}"
        + ("." if linearity is None else f", and its held-out r² by {interval_of(linearity.iloc[-1], 3)}."),
    ]
    return section, Finding("\n".join(lines), label=f"{name} less {baseline}.", section=section)


def _alone_and_removed(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    removed, whole = table["term"].str.startswith("without_"), table["term"] == "embedding"
    return {"Each term alone": table.loc[~removed], "The embedding without each term": table.loc[removed | whole]}


def _every_layer(table: pd.DataFrame, summary: str = "Every layer") -> Details:
    return Details(summary, [Table(interval_table(table, ["layer"], "term", 3)[["layer", *_last_layer(table).index]])])


def _of(table: pd.DataFrame, model: str) -> pd.DataFrame:
    return table.loc[table["model"] == model].drop(columns="model")


def _last_layer(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[table["layer"] == table["layer"].max()].set_index("term")


def _short_names(labels: list[str]) -> dict[str, str]:
    """Without their owners or folders, where that leaves them distinct."""
    short = [pathlib.PurePath(label).name or label for label in labels]
    return dict(zip(labels, short if len(set(short)) == len(short) else labels, strict=True))
