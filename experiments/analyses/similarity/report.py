"""The page of `geomjax similarity`: the answer, and then a section for each kind of evidence."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ...estimates.frames import where
from ...reports import run_map
from ...reports.kit import (
    CANNOT_TELL,
    NO,
    RUNS_FAILED,
    TOO_FEW,
    YES,
    Answer,
    Details,
    Figure,
    Page,
    Section,
    Table,
    allowing_for_pick,
    count,
    interval,
    interval_of,
    interval_table,
    join,
    number,
    overall,
    percent,
    verdict,
)
from ...reports.leading import gap
from ...reports.spread import digits_for
from . import figures
from .activations import EMBEDDING, PROBED_ROWS
from .tables import BETWEEN, at_last_step

_SMALL = 0.05  # A smaller lead over the floor is of no interest.
_SHARED = "How many units do the seeds share?"

Part = tuple[Answer, Section]


@dataclasses.dataclass(frozen=True, kw_only=True)
class About:
    """What was compared, and on what."""

    runs: Sequence[str]
    lines: int
    texts: int
    rows: int
    by_word: bool
    untrained: int
    depths: Sequence[int]
    failed: Sequence[str]


def make_page(about: About, tables: Mapping[str, pd.DataFrame]) -> Page:
    parts, picture = [], None
    if "similarity" in tables:
        means = tables["similarity"].dropna(subset="estimate")
        of_seeds = means.loc[means["condition"] != BETWEEN]
        means = of_seeds if len(of_seeds) else means
        parts += [_spaces(means), *_terms(means), *_predictions(means)]
        picture = figures.at_a_glance(where(at_last_step(means), term=EMBEDDING))
    if "tasks" in tables:
        parts.append(_tasks(tables["tasks"]))
    if "map" in tables:
        parts.append(run_map.map_section(tables["map"], about="the last layer's CKA"))
    if "universal" in tables:
        parts.append(_units(tables["universal"]))
    elif "matches" in tables:
        parts.append(_units_of_one_seed())
    if "history" in tables:
        past = figures.history(_last_layer(tables["history"], "cka"))
        parts.append(_history(tables["history"], past))
        picture = picture or past
    answers, sections = [answer for answer, _ in parts], [section for _, section in parts]
    failed = f"{join(about.failed)} failed. Every score from there on is of the survivors."
    methods = _methods(about) + ([run_map.METHOD] if "map" in tables else [])
    who = join(about.runs) if len(about.runs) == 2 else count(len(about.runs), "run")
    sample = f"{who}, on {count(about.rows, 'word' if about.by_word else 'token')} of {count(about.texts, 'text')}."
    sections.append(Section("Method", _methods(about)))
    return Page(
        "How alike are the runs?",
        subtitle=sample,
        answers=answers,
        picture=picture,
        cautions=[failed] if about.failed else [],
        sections=sections,
        methods=methods,
    )


def _last_layer(table: pd.DataFrame, measure: str) -> Any:
    return where(table, layer=table["layer"].max(), term=EMBEDDING, measure=measure)


def _above_floor(row: Any) -> str:
    """The floor is an estimate too, so a difference is claimed only where the two intervals do not overlap."""
    if row["n_failed"] and pd.isna(row["next_low"]):
        return RUNS_FAILED
    if pd.isna(row["low"]):
        return TOO_FEW
    floor = {"estimate": row["floor"], "low": row["floor_low"], "high": row["floor_high"]}
    return verdict(*gap(row, floor), side="above", margin=_SMALL)


def _against_floor(question: str, rows: pd.DataFrame, meaning: str, section: Section) -> Answer:
    """Of all conditions, with the number of the one that is least above its floor."""
    if rows.empty:
        return Answer(question, CANNOT_TELL, meaning="the last layer does not vary", section=section)
    records = rows.assign(gain=rows["estimate"] - rows["floor"]).sort_values("gain").to_dict("records")
    least, said = records[0], overall(list(map(_above_floor, records)))
    meaning += f" under {least['condition']}" * (len(rows) > 1) + f", against {number(least['floor'])} untrained"
    return Answer(question, said, interval_of(least), meaning, section=section)


def _beside_floors(rows: pd.DataFrame, caption: str, *, has_verdicts: bool = True) -> Table:
    listed = pd.DataFrame(
        {
            "condition": row["condition"],
            "measure": row["measure"],
            "above the floor?": _above_floor(row),
            "runs": row["n_runs"],
            "mean [95%]": interval_of(row, 3),
            "floor [95%]": interval(row["floor"], row["floor_low"], row["floor_high"], 3),
            "note": row["note"],
        }
        for row in rows.to_dict("records")
    )
    return Table(listed if has_verdicts else listed.drop(columns="above the floor?", errors="ignore"), caption)


def _spaces(means: pd.DataFrame) -> Part:
    last = where(at_last_step(means), term=EMBEDDING)
    deepest = where(last, layer=last["layer"].max())
    blocks: list[Any] = [
        figures.by_layer(last),
        _beside_floors(
            deepest.loc[deepest["measure"].isin(figures.OF_SPACES)], "The last layer, against untrained models."
        ),
    ]
    if means.loc[:, "step"].nunique() > 1:
        blocks.append(figures.by_step(where(means, term=EMBEDDING, layer=means["layer"].max())))
    section, question = Section("Spaces", blocks), "Are the runs more alike than untrained models?"
    return _against_floor(question, where(deepest, measure="cka"), "the last layer's CKA", section), section


def _terms(means: pd.DataFrame) -> list[Part]:
    last = where(at_last_step(means), measure="cka")
    terms = where(last, layer=last["layer"].max()).dropna(subset="floor")
    terms = terms.loc[terms["term"] != EMBEDDING]
    if terms.empty:
        return []
    index = [*(["condition"] if last["condition"].nunique() > 1 else []), "layer", "term"]
    every = at_last_step(means)
    every = every.loc[every["measure"].isin(figures.OF_SPACES)]
    table = interval_table(every, index, "measure", lambda row: f"{interval_of(row)} ({number(row['floor'])})")
    caption = "Means over pairs, with 95% intervals over seeds, and floors in brackets. All are in similarity.csv."
    section = Section("Terms", [figures.by_term(last), Details("Every measure", [Table(table, caption)])])
    gains = (terms["estimate"] - terms["floor"]).groupby(terms["term"]).mean().sort_values()
    top = where(terms, term=gains.index[-1]).iloc[0].to_dict()
    meaning = f"its CKA under {top['condition']}" if terms["condition"].nunique() > 1 else "its CKA"
    meaning += ", allowing for the pick" * bool(pd.notna(top["low"])) + f", against {number(top['floor'])} untrained"
    top = allowing_for_pick(top, len(gains), (-1, 1))
    said = _above_floor(top)
    if said == YES:
        said = top["term"]
    else:
        meaning = f"{top['term']} leads: {meaning}"
        said = "None" if all(_above_floor(row) == NO for row in terms.to_dict("records")) else said.replace(NO, TOO_FEW)
    question = "Which term stands highest above its floor?"
    return [(Answer(question, said, interval_of(top), meaning, section=section), section)]


def _predictions(means: pd.DataFrame) -> list[Part]:
    last = at_last_step(means)
    last = last.loc[last["measure"].isin(["agreement", "divergence"])]
    if where(last, measure="agreement").empty:
        return []
    caption = (
        "The share of equal predictions, and the Jensen–Shannon divergence in bits. Untrained models may diverge less, "
        "by being unsure of all."
    )
    section = Section("Predictions", [_beside_floors(last, caption, has_verdicts=False)])
    question = "Do they predict the same token more often?"
    return [(_against_floor(question, where(last, measure="agreement"), "the share of places", section), section)]


def _tasks(tests: pd.DataFrame) -> Part:
    last = at_last_step(tests)
    last = where(last, layer=last["layer"].max(), measure="cka")
    columns = ["term", "within", "across", "estimate", "low", "high", "p", "p_adjusted", "note"]
    caption = "CKA in the last layer. Labels are permuted over runs, and p_adjusted allows for every row of tasks.csv."
    section = Section("Seeds against tasks", [Table(last.loc[:, columns], caption, digits=3)])
    question = "Are seeds closer than runs of other conditions?"
    for row in where(last, term=EMBEDDING).to_dict("records"):
        if pd.isna(row["p"]):
            said = RUNS_FAILED if row["n_failed"] else TOO_FEW
        else:
            said = YES if row["p"] < 0.05 else NO if row["high"] < _SMALL else TOO_FEW
        size = interval_of(row, digits_for(row))
        return Answer(question, said, size, "CKA within a condition, less that across", section=section), section
    return Answer(question, CANNOT_TELL, meaning="the last layer does not vary", section=section), section


def _units(universal: pd.DataFrame) -> Part:
    last = at_last_step(universal)
    keys = ["condition", "kind", "attention", "layer"]
    by_layer = last.fillna({"attention": ""}).groupby(keys, sort=False, as_index=False)
    table = by_layer.agg(universal=("universal", "mean"), score=("score", "mean"), floor=("floor", "mean"))
    caption = (
        "The share of units that are universal in these runs, the mean correlation of matches on the texts that did "
        "not choose them, and the floor: the 99th percentile for untrained models. universal.csv has each unit."
    )
    section = Section("Heads and neurons", [figures.universal(table), Table(table, caption)])
    shares = last.groupby("kind", sort=False)["universal"].mean()
    said = ", ".join(f"{percent(share)} of {kind}s" for kind, share in shares.items())
    others = "the other seed" if last["n_runs"].max() == 2 else "most other seeds"
    return Answer(_SHARED, said, meaning=f"have a match that beats the floor in {others}", section=section), section


def _units_of_one_seed() -> Part:
    text = "Forks and conditions of one seed inherit its units, so none is called universal. matches.csv has each pair."
    section = Section("Heads and neurons", [text])
    return Answer(_SHARED, TOO_FEW, meaning="all runs come from one seed", section=section), section


def _history(history: pd.DataFrame, figure: Figure) -> Part:
    rows = _last_layer(history, "cka")
    means = rows.groupby("step", as_index=False)["value"].mean().rename(columns={"value": "mean CKA"})
    section = Section("A run and its own past", [figure, Table(means, "The last layer against its last checkpoint.")])
    step, first = means["step"].iloc[0], means["mean CKA"].iloc[0]
    question = f"How like its final self is a run at step {step:,}?"
    return Answer(question, f"CKA of {number(first)}", section=section), section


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
