"""The page of one model's ablations."""

from typing import Any

import pandas as pd

from ...reports.heat_maps import map_of_heads
from ...reports.kit import (
    NO,
    YES,
    Answer,
    Figure,
    Intervals,
    Names,
    Page,
    Section,
    Table,
    allowing_for_pick,
    count,
    interval_of,
    join,
    number,
    overall,
    verdict,
)

_METRICS = {"bleu": "BLEU", "chrf": "chrF++"}
_DRAWN, _EXAMPLES = 12, 8
_MARGIN = 0.5  # The least fall in either score that matters.
_IS_MISSED = "Does BLEU fall when one head is removed?"


def make_page(
    options: Any, tables: dict[str, pd.DataFrame], *, signatures: dict[str, str], cut: dict[str, int], dropped: int
) -> Page:
    changes, scores = tables["changes"], tables["scores"].set_index("metric")
    names = ["together"] * len(changes) if options.together else changes[["attention", "layer", "head"]].values
    changes = changes.assign(ablated=[one if options.together else ".".join(map(str, one)) for one in names])
    order = changes.query("metric == 'bleu'").sort_values("estimate", kind="stable")["ablated"].tolist()
    worst = changes.loc[changes["ablated"] == order[0]].set_index("metric")

    how = "zero" if options.method == "zero" else "its mean over the pairs' tokens, first and end tokens apart"
    method = (
        f"A head's output is set to {how}, at every position, during beam search. Intervals are over sentences, "
        "by the jackknife, paired with the unedited model's. Each holds for its ablation alone."
    )
    shown = changes.assign(shown=[interval_of(row) for row in changes.to_dict("records")])
    listed = shown.pivot(index="ablated", columns="metric", values="shown").loc[order].rename(columns=_METRICS)
    table = Table(listed.reset_index(), "The change in each score, with 95% intervals, as in changes.csv.")
    maps = _maps(changes.query("metric == 'bleu'")) if len(order) > _DRAWN else []
    section = Section("Changes", [method, *maps, table, f"sacreBLEU's signatures: {join(signatures.values())}."])
    examples = _examples(tables["translations.parquet"], order[0])

    sentences, unedited = count(int(scores.at["bleu", "n_units"]), "sentence"), scores.loc["bleu"]
    said = f"{number(unedited['estimate'], 1)} BLEU"
    answers = [Answer("How well does it translate unedited?", said, interval_of(unedited, 1))]
    if len(order) > 1:
        answers += missed_heads(changes.query("metric == 'bleu'"), section)
    for metric, row in worst.iterrows() if len(order) == 1 else ():
        said = verdict(row["low"], row["high"], side="below", margin=_MARGIN, units="sentences")
        question = f"Does {_METRICS[str(metric)]} fall without {join(options.heads, most=3)}?"
        answers.append(Answer(question, said, interval_of(row), "points, against the unedited model", section=section))

    drawn = changes.query("metric == 'bleu'").set_index("ablated").loc[order[:_DRAWN]].reset_index()
    panel = Intervals(drawn, Names("ablated"), rules={0: ""}, xlabel="change in BLEU")
    cautions = [f"{count(dropped, 'pair')} with an empty side left out."] if dropped else []
    if cut:
        counts = join((f"{many:,} under {name}" for name, many in cut.items()), most=3)
        cautions.append(f"Some translations never ended, and were cut: {counts}.")
    return Page(
        f"Translation by {options.short_name}, with heads removed",
        subtitle=f"{sentences}. Heads are named KIND.LAYER.HEAD, with layers from 1 and heads from 0.",
        answers=answers,
        picture=Figure("changes", "The largest falls in BLEU, with 95% intervals over sentences.", [panel]),
        cautions=cautions,
        sections=[section, examples],
        methods=[method],
    )


def missed_heads(changes: pd.DataFrame, section: Section) -> list[Answer]:
    """Whether BLEU falls without any of several heads, and without which most. Both allow for their number."""
    rows = changes.sort_values("estimate", kind="stable").to_dict("records")
    picked = [allowing_for_pick(row, len(rows)) for row in rows]
    # A no needs every head, and so no widening. A head that changes no translation has no interval, and no part in it.
    said = [
        verdict(row["low"], wide["high"], side="below", margin=_MARGIN, units="sentences")
        if row["estimate"] or pd.notna(row["low"])
        else NO
        for row, wide in zip(rows, picked, strict=True)
    ]
    first, allowing = rows[0], f"allowing for the pick among {count(len(rows), 'head')}"
    if said[0] != YES:
        meaning = f"the lowest change, without {first['ablated']}, {allowing}"
        return [Answer(_IS_MISSED, overall(said), interval_of(picked[0]), meaning, section=section)]
    rivals = [row["ablated"] for row in rows[1:] if row["low"] <= first["high"]]
    meaning = f"change in BLEU, {allowing}" + (f"; {rivals[0]} may be missed as much" if rivals else "")
    return [
        Answer(_IS_MISSED, overall(said), meaning=f"each of {len(rows)} in turn", section=section),
        Answer("Which head is missed most?", first["ablated"], interval_of(picked[0]), meaning, section=section),
    ]


def _maps(changes: pd.DataFrame) -> list[Figure]:
    return [
        map_of_heads(f"changes-{kind}", f"The change in BLEU without each head of {kind}.", rows, "change in BLEU")
        for kind, rows in changes.groupby("attention", sort=False)
    ]


def _examples(translations: pd.DataFrame, name: str) -> Section:
    before, after = (translations.loc[translations["ablated"] == one].set_index("sentence") for one in ("none", name))
    both = before.loc[:, ["source", "reference"]].assign(unedited=before["translation"], ablated=after["translation"])
    changed = both.loc[both["unedited"] != both["ablated"]]
    text = f"The ablation {name} changes {len(changed):,} of {count(len(both), 'translation')}."
    table = Table(changed.head(_EXAMPLES), "The first translations that change. All are in translations.parquet.")
    return Section("Translations", [text, table] if len(changed) else [text])
