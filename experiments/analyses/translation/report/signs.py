"""Where seeds of one task disagree on the sign of a correlation with quality."""

import numpy as np
import pandas as pd

from ....reports.kit import Block, Details, Finding, Section, Table, number
from . import missing
from .answer import Answer
from .corpus_statistics import KEYS
from .study import SERIES
from .verdicts import WEAK, name

_TITLE = "Disagreements in sign"
_LABEL = "Do seeds agree in sign?"


def sign_disagreements(runs: pd.DataFrame, score: str) -> Answer:
    levels = runs.loc[runs["transform"] == "levels"].dropna(subset="estimate")
    comparable = len(levels.loc[levels.duplicated([*SERIES, "task"])].drop_duplicates(SERIES))
    if not comparable:
        return Answer.left_out(_TITLE, missing.seeds("two runs of one task"))
    everything = _opposed(runs)
    found = everything.loc[everything["transform"] == "levels"].drop(columns=["decoding", "transform"])
    tables = {"sign_disagreements": everything}
    if found.empty:
        sentence = f"Seeds of one task agree on the sign of ρ with {score} in each of {comparable} series."
        return Answer(Section(_TITLE, [Finding(sentence)]), [sentence], _LABEL, tables)

    top = found.iloc[0].to_dict()
    some, marked = (len(rows.drop_duplicates(SERIES)) for rows in (found, found.loc[found["marked"]]))
    sentence = (
        f"Seeds of one task disagree on the sign of ρ with {score} in {some} of {comparable} series, in "
        f"{marked or 'none'} of them beyond ±{WEAK} on both sides; of these runs, the starkest is "
        f"{top['scheme']} {name(top)} in {top['task']}, from {number(top['lowest'])} to {number(top['highest'])}."
    )
    titles = {"lowest": "lowest ρ", "highest": "highest ρ", "n_runs": "seeds", "marked": f"beyond ±{WEAK}"}
    table = Table(found.rename(columns=titles), "Levels. All transforms are in sign_disagreements.csv.")
    blocks: list[Block] = [
        Finding(sentence),
        "For these series, a study of one seed could have reported either direction. This describes the runs "
        "at hand and is not a test: a series unrelated to quality disagrees by chance, the more often the "
        "more seeds there are.",
        Details("The series that disagree, starkest first", [table]),
    ]
    return Answer(Section(_TITLE, blocks), [sentence], _LABEL, tables)


def _opposed(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each series and task with runs on both sides of zero. It is marked if neither is weak."""
    spans = runs.groupby([*KEYS, "task"])["estimate"].agg(lowest="min", highest="max", n_runs="count")
    spans = spans.reset_index().query("lowest < 0 < highest")
    margin = np.minimum(-spans["lowest"], spans["highest"])
    return spans.assign(marked=margin >= WEAK).iloc[np.argsort(-np.asarray(margin), kind="stable")]
