"""A lens, drawn and summed up for a page."""

import dataclasses
from collections.abc import Iterator, Sequence

import pandas as pd

from ...inference.lens import token_label
from ...reports.kit import Answer, Figure, HeatMap, Names, Section, drawable, number, shortened

_TOKENS_A_FIGURE = 16
_LAYERS_A_COLUMN = 5  # Of a paper.
_LONGEST_LABEL = 9
_CELLS_AT_A_GLANCE, _MOST_ANSWERS = 6, 4


def answers(tables: Sequence[pd.DataFrame], sections: Sequence[Section], operator_layer: int | None) -> list[Answer]:
    """For the first few prompts: the next token, and what the operator reads at its own layer."""
    found = []
    for place, (table, section) in enumerate(zip(tables, sections, strict=True)):
        best = table.query("top == 1")
        column = best.query("lens == 'logit' and position == position.max()").sort_values("layer")
        last = column.iloc[-1]
        since = column.loc[(column["prediction"] == last["prediction"])[::-1].cummin(), "layer"].min()
        meaning = f"its probability; the logit lens gives it from layer {since} on"
        question = f"What does the model predict after prompt {place}?"
        found.append(
            Answer(question, token_label(last["prediction"]), number(last["probability"]), meaning, section=section)
        )
        read = best.loc[(best["lens"] == "attribute") & (best["layer"] == operator_layer)]
        # An operator gives one and the same object for tokens that are no subject, often very surely.
        shares = read["prediction"].value_counts(normalize=True)
        usual = shares.index[(shares > 0.5) & (shares < 1)]
        for row in read.loc[~read["prediction"].isin(usual)].nlargest(1, "probability").to_dict("records"):
            question = f"What does the operator read most surely in it, at layer {operator_layer}?"
            meaning = f"its probability, at the token “{token_label(row['token'])}”"
            meaning += "".join(f"; apart from {token_label(one)}, which it reads at most tokens" for one in usual)
            found.append(
                Answer(question, token_label(row["prediction"]), number(row["probability"]), meaning, section=section)
            )
    return found[:_MOST_ANSWERS]


def last_tokens(table: pd.DataFrame) -> Figure:
    """The end of one prompt, with layers down, to stand beside the answers."""
    table = _labelled(table)
    rows = table.loc[table["position"] > table["position"].max() - _CELLS_AT_A_GLANCE // len(set(table["lens"]))]
    turned = {"down": Names("layer"), "across": Names("position", "token_label"), "xlabel": "token", "ylabel": "layer"}
    panels = [dataclasses.replace(panel, **turned) for panel in _panels(rows)]
    caption = "The likeliest next token of each state at the end of prompt 0, shaded by its probability."
    return Figure("last-tokens", caption, panels)


def figures(table: pd.DataFrame, name: str) -> Iterator[Figure]:
    """Draws the table of `Lens.to_frame`. Tokens run down and layers across. A long prompt takes several figures."""
    table = _labelled(table)
    stretches = table.groupby(table["position"] // _TOKENS_A_FIGURE)
    for part, (_, rows) in enumerate(stretches, 1):
        stem = f"{name}-part-{part}" if len(stretches) > 1 else name
        first, last = rows["position"].agg(["min", "max"])
        caption = f"The likeliest token of each state, shaded by its probability, at positions {first} to {last}."
        parts = [
            Figure(f"{stem}-layers-{some['layer'].min()}-{some['layer'].max()}", caption, _panels(some))
            for _, some in rows.groupby(rows["layer"] // _LAYERS_A_COLUMN)
        ]
        yield Figure(stem, caption, _panels(rows), parts=parts)


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    table = table.query("top == 1").copy()
    table["token_label"] = table["token"].map(token_label)
    table["prediction_label"] = [shortened(drawable(token_label(text)), _LONGEST_LABEL) for text in table["prediction"]]
    return table


def _panels(table: pd.DataFrame) -> list[HeatMap]:
    return [
        HeatMap(
            rows,
            Names("position", "token_label"),
            Names("layer"),
            value="probability",
            text="prediction_label",
            scale="probability",
            limits=(0, 1),
            title=f"The {lens} lens",
            xlabel="layer",
        )
        for lens, rows in table.groupby("lens", sort=False)
    ]
