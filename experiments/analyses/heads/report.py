"""The page of one model's heads."""

from typing import Any

import pandas as pd

from ...reports.heat_maps import heat_map
from ...reports.kit import Finding, Page, Section, Table, count, interval_of, join

_NAMED, _LISTED = 3, 10
_METHODS = {
    "direct": ("Direct effect", "What each head's own output adds to the score. Later layers' use of it is left out."),
    "zero": ("Zero ablation", "The change in the score when a head's output is 0 at every position."),
    "mean": (
        "Mean ablation",
        "The change in the score when a head always gives its mean over the prompts' tokens. First tokens have a mean "
        "of their own, and so have an encoder's end tokens.",
    ),
    "patch": ("Patching", "The change in the score when a head gives its output on the other text, at every position."),
}


def make_page(options: Any, first_tokens: list[str], *, heads: pd.DataFrame, score: pd.DataFrame) -> Page:
    """`first_tokens` are the labels of the first prompt's answer, and of any rival."""
    (whole,) = score.to_dict("records")
    baseline = "that of its rival" if len(first_tokens) > 1 else "the mean logit"
    text = (
        f"The score is the logit of the answer, less {baseline}. Over {count(int(whole['n_units']), 'prompt')} it is "
        f"{interval_of(whole)}. In the first, the answer is the token {' against '.join(map(repr, first_tokens))}."
    )
    findings = [Finding(text)]
    sections = []
    for method, rows in heads.groupby("method", sort=False):
        title, meaning = _METHODS[str(method)]
        largest = rows.sort_values("estimate", key=lambda x: -abs(x), kind="stable").head(_LISTED)
        caption = "The largest, with 95% intervals over prompts, each for that head alone. All are in heads.csv."
        listed = Table(largest.loc[:, ["attention", "layer", "head", "estimate", "low", "high"]], caption)
        maps = [_map(str(method), str(kind), own) for kind, own in rows.groupby("attention", sort=False)]
        sections.append(Section(title, [f"{meaning} Layers count from 1, and heads from 0.", *maps, listed]))
        named = [
            f"{row['attention']}.{row['layer']}.{row['head']} at {interval_of(row)}"
            for row in largest.head(_NAMED).to_dict("records")
        ]
        findings.append(Finding(f"The largest are {join(named)}.", label=title, section=sections[-1]))
    return Page("Heads", subtitle=options.short_name, findings=findings, sections=sections)


def _map(method: str, kind: str, rows: pd.DataFrame) -> Any:
    grid = rows.pivot(index="layer", columns="head", values="estimate")
    return heat_map(
        f"heads-{method}-{kind}",
        f"{_METHODS[method][0]} of each head of {kind.replace('_', '-')}: the mean over prompts.",
        grid.to_numpy(),
        rows=("layer", list(map(str, grid.index))),
        columns=("head", list(map(str, grid.columns))),
        scale="contribution to the score" if method == "direct" else "change in the score",
    )
