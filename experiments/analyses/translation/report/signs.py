"""Where seeds of one task disagree on the sign of a correlation with quality."""

import numpy as np
import pandas as pd

from ....reports.kit import YES, Answer, Block, Details, Section, Table, count
from . import missing
from .corpus_statistics import KEYS
from .part import Part
from .study import SERIES
from .verdicts import WEAK

_TITLE = "Disagreements in sign"
_QUESTION = "Do these seeds agree on the sign of ρ?"


def sign_disagreements(runs: pd.DataFrame, score: str) -> Part:
    levels = runs.loc[runs["transform"] == "levels"].dropna(subset="estimate")
    comparable = len(levels.loc[levels.duplicated([*SERIES, "task"])].drop_duplicates(SERIES))
    if not comparable:
        return Part.left_out(_TITLE, missing.seeds("two runs of one task"))
    everything = _opposed(runs)
    found = everything.loc[everything["transform"] == "levels"].drop(columns=["decoding", "transform"])
    tables = {"sign_disagreements": everything}
    if found.empty:
        section = Section(_TITLE, [f"Seeds of one task agree on the sign of ρ with {score} in every series."])
        agreeing = f"in each of {count(comparable, 'series', 'series')}"
        return Part(section, [Answer(_QUESTION, YES, meaning=agreeing, section=section)], tables)

    some, marked = (len(rows.drop_duplicates(SERIES)) for rows in (found, found.loc[found["marked"]]))
    titles = {"lowest": "lowest ρ", "highest": "highest ρ", "n_runs": "seeds", "marked": f"beyond ±{WEAK}"}
    caption = f"The lowest and highest ρ with {score} (levels) in a task. sign_disagreements.csv has every transform."
    table = Table(found.rename(columns=titles), caption)
    blocks: list[Block] = [
        "For these series, a study of one seed could have reported either direction. This describes the runs "
        "at hand and is not a test: a series unrelated to quality disagrees by chance, the more often the "
        "more seeds there are.",
        Details("The series that disagree, starkest first", [table]),
    ]
    section, meaning = Section(_TITLE, blocks), f"series have both signs, {marked or 'none'} of them beyond ±{WEAK}"
    return Part(section, [Answer(_QUESTION, "Not always", f"{some} of {comparable}", meaning, section=section)], tables)


def _opposed(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each series and task with runs on both sides of zero. It is marked if neither is weak."""
    spans = runs.groupby([*KEYS, "task"])["estimate"].agg(lowest="min", highest="max", n_runs="count")
    spans = spans.reset_index().query("lowest < 0 < highest")
    margin = np.minimum(-spans["lowest"], spans["highest"])
    return spans.assign(marked=margin >= WEAK).iloc[np.argsort(-np.asarray(margin), kind="stable")]
