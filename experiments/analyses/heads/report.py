"""The page of one model's heads."""

from typing import Any

import pandas as pd

from ...reports.heat_maps import map_of_heads
from ...reports.kit import (
    YES,
    Answer,
    Figure,
    Page,
    Points,
    Section,
    Table,
    allowing_for_pick,
    count,
    interval,
    interval_of,
    join,
    verdict,
)
from .options import PATHS

_LISTED, _ANSWERS = 10, 5
_COUNTING = "Layers count from 1, and heads from 0."
_METHODS = {
    "direct": ("Direct effect", "What each head's own output adds to the score. Later layers' use of it is left out."),
    "zero": ("Zero ablation", "The change in the score when a head's output is 0 at every position."),
    "mean": (
        "Mean ablation",
        "The change in the score when a head always gives its mean over the prompts' tokens. First tokens have a mean "
        "of their own, and so have an encoder's end tokens.",
    ),
    "patch": ("Patching", "The change in the score when a head gives its output on the other text, at every position."),
    "gradient": (
        "Gradient estimate",
        "A first-order estimate of patching: the change in a head's output, times the score's gradient there.",
    ),
} | {
    method: (
        f"Path to {site.replace('_', '-')}",
        f"The change in the score when only the receivers' {site.replace('_', '-')} see a head's output on the other "
        "text. On the way, other heads are held fixed, and feed-forward layers respond.",
    )
    for method, site in PATHS.items()
}


def make_page(options: Any, first_tokens: list[str], tables: dict[str, pd.DataFrame]) -> Page:
    """`first_tokens` are the labels of the first prompt's answer, and of any rival."""
    (whole,) = tables["score"].to_dict("records")
    baseline = "its rival's" if len(first_tokens) > 1 else "the mean logit"
    said = verdict(whole["low"], whole["high"], side="above", units="prompts")
    text = (
        f"The score is the answer's logit, less {baseline}. In the first prompt, the answer is the token "
        f"{' against '.join(map(repr, first_tokens))}. A head that helps the answer has a positive direct effect, and "
        "the score falls when it is ablated or patched."
    )
    sections = [Section("The score", [text])]
    meaning = f"is the score: the answer's logit less {baseline}"
    answers = [Answer("Does the model favour the answer?", said, interval_of(whole), meaning, section=sections[0])]
    pictures, methods = [], [f"A prompt's score is the answer's logit, less {baseline}. {_COUNTING}"]
    for method, rows in tables["heads"].groupby("method", sort=False):
        title, meaning = _METHODS[str(method)]
        meaning += f" The receivers are {join(options.receivers)}." if method in PATHS else ""
        largest = rows.sort_values("estimate", key=lambda x: -abs(x), kind="stable").head(_LISTED).to_dict("records")
        caption = "The largest, with 95% intervals over prompts, each for that head alone. All are in heads.csv."
        shown = pd.DataFrame([{"head": _name(row), _scale(str(method)): interval_of(row)} for row in largest])
        maps = {kind: _map(str(method), str(kind), own) for kind, own in rows.groupby("attention", sort=False)}
        sections.append(Section(title, [meaning, *maps.values(), Table(shown, caption)]))
        pictures.append(maps[largest[0]["attention"]])
        answers.append(strongest(str(method), rows, sections[-1]))
        methods.append(f"{title}: {meaning[0].lower()}{meaning[1:]}")
    answers, prompts = answers[:_ANSWERS], int(whole["n_units"])
    if "confirmed" in tables:
        sections.append(_confirmed(tables["confirmed"]))
        answers.append(_strongest_neuron(tables["confirmed"], len(tables["neurons"]), prompts, sections[-1]))
    subtitle = f"{count(prompts, 'prompt')}. {_COUNTING} Brackets are 95% intervals over prompts."
    about = {"answers": answers, "picture": pictures[0], "sections": sections, "methods": methods}
    return Page(f"The heads of {options.short_name}", subtitle=subtitle, **about)


def strongest(method: str, rows: pd.DataFrame, section: Section) -> Answer:
    """Names the head with the largest effect, if that outlasts the pick, and the next if it may be as large."""
    first, *rest = rows.sort_values("estimate", key=lambda x: -abs(x), kind="stable").to_dict("records")
    picked = allowing_for_pick(first, len(rows))
    said = verdict(picked["low"], picked["high"], units="prompts")
    meaning = f"{_scale(method)}, allowing for the pick among {count(len(rows), 'head')}"
    if said == YES:
        least = min(abs(first["low"]), abs(first["high"]))
        rivals = [_name(row).lower() for row in rest if max(abs(row["low"]), abs(row["high"])) >= least]
        said = _name(first)
        meaning += f"; {rivals[0]} may be as strong" if rivals else ""
    else:
        meaning = f"{_name(first).lower()}: {meaning}"
    question = f"{_METHODS[method][0]}: which head is strongest?"
    return Answer(question, said, interval_of(picked), meaning, section=section)


def _strongest_neuron(confirmed: pd.DataFrame, among: int, prompts: int, section: Section) -> Answer:
    best = confirmed.query("part == 'neurons'").to_dict("records")[0]
    patched = {"estimate": best["patch"], "low": best["patch_low"], "high": best["patch_high"], "n_units": prompts}
    picked = allowing_for_pick(patched, among)
    said = verdict(picked["low"], picked["high"], units="prompts")
    meaning = f"change when really patched, allowing for the pick among {count(among, 'neuron')}"
    said, meaning = (_name(best), meaning) if said == YES else (said, f"{_name(best).lower()}: {meaning}")
    return Answer("Which neuron has the strongest estimate?", said, interval_of(picked), meaning, section=section)


def _confirmed(table: pd.DataFrame) -> Section:
    text = (
        "A gradient can be far off, so the strongest were patched for real. They were chosen on these same prompts, "
        "which flatters them where prompts are few. Every neuron's estimate is in neurons.csv."
    )
    names: Any = {"xlabel": "gradient estimate", "ylabel": "change when really patched"}
    panels = [
        Points(rows, "gradient", value="patch", has_intervals=True, has_diagonal=True, title=str(part), **names)
        for part, rows in table.groupby("part", sort=False)
    ]
    shown = pd.DataFrame(
        [
            {"part": _name(row), "gradient estimate": _ends(row, "gradient"), "really patched": _ends(row, "patch")}
            for row in table.to_dict("records")
        ]
    )
    figure = Figure("confirmed", "The strongest estimates against real patching. On the line they agree.", panels)
    caption = "The change in the score, with 95% intervals over prompts, as in confirmed.csv."
    return Section("Estimates against real patching", [text, figure, Table(shown, caption)])


def _ends(row: Any, name: str) -> str:
    return interval(row[name], row[f"{name}_low"], row[f"{name}_high"])


def _name(row: Any) -> str:
    if row.get("part") == "neurons":
        return f"Layer {row['layer']}, neuron {row['neuron']}"
    return f"Layer {row['layer']}, {'cross-attention ' * (row['attention'] == 'cross_attention')}head {row['head']}"


def _scale(method: str) -> str:
    return "contribution to the score" if method == "direct" else "change in the score"


def _map(method: str, kind: str, rows: pd.DataFrame) -> Figure:
    caption = f"Each head of {kind.replace('_', '-')}, by {_METHODS[method][0].lower()}: the mean over prompts."
    return map_of_heads(f"heads-{method}-{kind}", caption, rows, _scale(method))
