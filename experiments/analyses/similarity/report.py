"""The page of `geomjax similarity`: the answer, and then a section for each kind of evidence."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ...estimates.frames import where
from ...reports import run_map
from ...reports.kit import (
    Details,
    Finding,
    Page,
    Section,
    Table,
    count,
    interval_of,
    interval_table,
    join,
    number,
    p_value,
    percent,
    span,
)
from . import figures
from .activations import EMBEDDING, PROBED_ROWS
from .tables import BETWEEN, at_last_step

Part = tuple[Finding, Section]


@dataclasses.dataclass(frozen=True, kw_only=True)
class About:
    """What was compared, and on what."""

    lines: int
    texts: int
    rows: int
    by_word: bool
    untrained: int
    depths: Sequence[int]
    failed: Sequence[str]


def make_page(about: About, tables: Mapping[str, pd.DataFrame]) -> Page:
    parts = []
    if "similarity" in tables:
        means = tables["similarity"].dropna(subset="estimate")
        of_seeds = means.loc[means["condition"] != BETWEEN]
        means = of_seeds if len(of_seeds) else means
        parts += [_spaces(means), *_terms(means), *_predictions(means)]
    if "tasks" in tables:
        parts.append(_tasks(tables["tasks"]))
    if "map" in tables:
        parts.append(run_map.map_section(tables["map"], about="the CKA of the last layer"))
    if "universal" in tables:
        parts.append(_units(tables["universal"]))
    if "history" in tables:
        parts.append(_history(tables["history"]))
    findings, sections = [finding for finding, _ in parts], [section for _, section in parts]
    if about.failed:
        text = f"{join(about.failed)} failed. Every score from there on is of the survivors."
        findings.insert(1, Finding(text, label="Failed runs"))
    methods = _methods(about) + ([run_map.METHOD] if "map" in tables else [])
    sample = f"{count(about.rows, 'word' if about.by_word else 'token')} of {count(about.texts, 'text')}"
    sections.append(Section("Method", _methods(about)))
    return Page("How alike are the runs?", subtitle=sample, findings=findings, sections=sections, methods=methods)


def _last_layer(table: pd.DataFrame, measure: str) -> Any:
    return where(table, layer=table["layer"].max(), term=EMBEDDING, measure=measure)


def _by_condition(table: pd.DataFrame) -> list[tuple[str, Any]]:
    """Each condition's rows, after the words that open its sentence."""
    groups = list(table.groupby("condition", sort=False))
    return [(f"{name}: " if len(groups) > 1 else "", rows) for name, rows in groups]


def _beside_floor(row: Any) -> str:
    return f"{interval_of(row)}, against {number(row['floor'])} untrained"


def _with_verdict(score: str, row: Any) -> str:
    """The floor is an estimate too, so a difference is claimed only where the two intervals do not overlap."""
    if pd.isna(row["low"]):
        return f"{score} Note: {row['note']}."
    if pd.isna(row["floor_low"]):
        return score
    if row["low"] > row["floor_high"] or row["high"] < row["floor_low"]:
        side = "more" if row["estimate"] > row["floor"] else "less"
        return f"The {row['n_runs']} runs are {side} alike than untrained models. {score}"
    floor = span(row["floor_low"], row["floor_high"])
    return f"The {row['n_runs']} runs are not shown to differ from the floor, which may be in {floor}. {score}"


def _spaces(means: pd.DataFrame) -> Part:
    last, lines = at_last_step(means), []
    for opening, rows in _by_condition(last):
        for row in _last_layer(rows, "cka").to_dict("records"):
            score = f"The last layer's CKA is {_beside_floor(row)}."
            in_context = _last_layer(rows, "cka_in_context").to_dict("records")
            score += "".join(f" In context it is {_beside_floor(one)}." for one in in_context)
            lines.append(opening + _with_verdict(score, row))
    blocks: list[Any] = [figures.by_layer(where(last, term=EMBEDDING))]
    if means.loc[:, "step"].nunique() > 1:
        blocks.append(figures.by_step(where(means, term=EMBEDDING, layer=means["layer"].max())))
    section = Section("Spaces", blocks)
    return Finding("\n".join(lines) or "The last layer does not vary.", label="Spaces", section=section), section


def _terms(means: pd.DataFrame) -> list[Part]:
    last = where(at_last_step(means), measure="cka")
    terms = where(last, layer=last["layer"].max()).dropna(subset="floor")
    lines = []
    for opening, rows in _by_condition(terms.loc[terms["term"] != EMBEDDING]):
        ranked = rows.assign(gain=rows["estimate"] - rows["floor"]).sort_values("gain").to_dict("records")
        lines.append(
            f"{opening}In the last layer, CKA stands highest against its floor for {ranked[-1]['term']} "
            f"({_beside_floor(ranked[-1])}), and lowest for {ranked[0]['term']} ({_beside_floor(ranked[0])})."
        )
    index = [*(["condition"] if last["condition"].nunique() > 1 else []), "layer", "term"]
    every = at_last_step(means)
    every = every.loc[every["measure"].isin(figures.OF_SPACES)]
    table = interval_table(every, index, "measure", lambda row: f"{interval_of(row)} ({number(row['floor'])})")
    caption = "Means over pairs, with 95% intervals over seeds, and floors in brackets. All are in similarity.csv."
    section = Section("Terms", [figures.by_term(last), Details("Every measure", [Table(table, caption)])])
    return [(Finding("\n".join(lines), label="Terms", section=section), section)] if lines else []


def _predictions(means: pd.DataFrame) -> list[Part]:
    last = at_last_step(means)
    last = last.loc[last["measure"].isin(["agreement", "divergence"])]
    lines = [
        f"{opening}Two runs predict the same token in {interval_of(row, 0, times=100)} places of 100, "
        f"against {number(100 * row['floor'], 0)} untrained."
        for opening, rows in _by_condition(last)
        for row in where(rows, measure="agreement").to_dict("records")
    ]
    caption = "Divergence is Jensen–Shannon's, in bits. Untrained models may diverge less, by being unsure of all."
    table = Table(last.loc[:, ["condition", "measure", "estimate", "low", "high", "floor"]], caption, digits=3)
    section = Section("Predictions", [table])
    return [(Finding("\n".join(lines), label="Predictions", section=section), section)] if lines else []


def _tasks(tests: pd.DataFrame) -> Part:
    last = at_last_step(tests)
    last = where(last, layer=last["layer"].max(), measure="cka")
    text = "The last layer does not vary."
    for row in where(last, term=EMBEDDING).to_dict("records"):
        verdict = "Seeds are closer" if row["p"] < 0.05 else "Seeds are not shown to be closer"
        test = join(filter(None, ["" if pd.isna(row["p"]) else p_value(row["p"]), row["note"]]))
        text = (
            f"{verdict} to each other than to the runs of other conditions. The last layer's CKA is "
            f"{number(row['within'])} within a condition and {number(row['across'])} across ({test})."
        )
    columns = ["term", "within", "across", "estimate", "low", "high", "p", "p_adjusted"]
    caption = "CKA in the last layer. Labels are permuted over runs, and p_adjusted allows for every row of tasks.csv."
    section = Section("Seeds against tasks", [Table(last.loc[:, columns], caption, digits=3)])
    return Finding(text, label="Seeds against tasks", section=section), section


def _units(universal: pd.DataFrame) -> Part:
    last, lines = at_last_step(universal), []
    for opening, rows in _by_condition(last):
        shares = rows.groupby("kind", sort=False)["universal"].mean()
        said = join(f"{percent(share)} of {kind}s" for kind, share in shares.items())
        others = "the other run" if rows["n_runs"].max() == 2 else "most other runs"
        lines.append(f"{opening}{said} have a match that beats the floor in {others}.")
    keys = ["condition", "kind", "attention", "layer"]
    by_layer = last.fillna({"attention": ""}).groupby(keys, sort=False, as_index=False)
    table = by_layer.agg(universal=("universal", "mean"), score=("score", "mean"), floor=("floor", "mean"))
    caption = (
        "The share of units that are universal in these runs, the mean correlation of matches on the texts that did "
        "not choose them, and the floor: the 99th percentile for untrained models. universal.csv has each unit."
    )
    section = Section("Heads and neurons", [Table(table, caption)])
    return Finding("\n".join(lines), label="Universal units", section=section), section


def _history(history: pd.DataFrame) -> Part:
    rows = _last_layer(history, "cka")
    latest = rows.loc[rows["step"] == rows.groupby("run")["step"].transform("max")]
    earliest = rows.loc[rows["step"] == rows.groupby("run")["step"].transform("min")]
    text = "Against its own last checkpoint, a run's last layer has a mean CKA of "
    text += f"{number(earliest['value'].mean())} at the first step compared"
    text += f", and {number(latest['value'].mean())} at the last but one." if len(rows) > len(latest) else "."
    section = Section("A run and its own past", [figures.history(rows)])
    return Finding(text, label="Over training", section=section), section


def _methods(about: About) -> list[str]:
    row = "word, as the mean of its tokens, since the tokenizers differ" if about.by_word else "token"
    methods = [
        f"Every model read the same {count(about.texts, 'text')}, drawn from {count(about.lines, 'line')}. There is a "
        f"row for each {row}, leaving out each text's first.",
        "CKA is linear and debiased. In context, it is taken after subtracting each type's mean. Procrustes is the "
        "nuclear norm of the product of the centred, normalised rows. Neighbours is the share that two runs have in "
        f"common of a row's 10 nearest of other types, by cosine, among at most {PROBED_ROWS} rows.",
        f"A score's floor is its mean over the pairs of {about.untrained} untrained models of the same shapes.",
        "95% intervals are over new seeds, by the jackknife over runs, and hold the texts fixed.",
    ]
    if len(about.depths) > 1:
        methods.append(
            f"The models have {join(about.depths)} layers. Layers are numbered as in the shallowest, and are compared "
            "at the same share of each model's depth."
        )
    return methods
