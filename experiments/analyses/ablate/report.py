"""The page of one model's ablations."""

from typing import Any

import pandas as pd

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
    count,
    interval_of,
    join,
    number,
    verdict,
)

_METRICS = {"bleu": "BLEU", "chrf": "chrF++"}
_DRAWN, _EXAMPLES = 12, 8
_MARGIN = 0.5  # The least fall in either score that matters.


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
        "by the jackknife, paired with the unedited model's. Each holds alone."
    )
    shown = changes.assign(shown=[interval_of(row) for row in changes.to_dict("records")])
    listed = shown.pivot(index="ablated", columns="metric", values="shown").loc[order].rename(columns=_METRICS)
    table = Table(listed.reset_index(), "The change in each score, with 95% intervals, as in changes.csv.")
    section = Section("Changes", [method, table, f"sacreBLEU's signatures: {join(signatures.values())}."])
    examples = _examples(tables["translations.parquet"], order[0])

    sentences, unedited = count(int(scores.at["bleu", "n_units"]), "sentence"), scores.loc["bleu"]
    said = f"{number(unedited['estimate'], 1)} BLEU"
    answers = [Answer("How well does it translate unedited?", said, interval_of(unedited), f"on {sentences}")]
    if len(order) > 1:
        row = worst.loc["bleu"]
        said = verdict(row["low"], row["high"], side="below", units="sentences")
        meaning = f"change in BLEU without {order[0]}: the lowest of {len(order)}, so chance adds to it"
        said = {YES: order[0], NO: "None is missed"}.get(said, said)
        answers.append(Answer("Which head is missed most?", said, interval_of(row), meaning, section=section))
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
        "Translation without a head",
        subtitle=options.short_name,
        answers=answers,
        picture=Figure("changes", "The largest falls in BLEU, with 95% intervals over sentences.", [panel]),
        cautions=cautions,
        sections=[section, examples],
        methods=[method],
    )


def _examples(translations: pd.DataFrame, name: str) -> Section:
    before, after = (translations.loc[translations["ablated"] == one].set_index("sentence") for one in ("none", name))
    both = before.loc[:, ["source", "reference"]].assign(unedited=before["translation"], ablated=after["translation"])
    changed = both.loc[both["unedited"] != both["ablated"]]
    text = f"The ablation {name} changes {len(changed):,} of {count(len(both), 'translation')}."
    table = Table(changed.head(_EXAMPLES), "The first of them. All are in translations.parquet.")
    return Section("Translations", [text, table] if len(changed) else [text])
