"""The page: what each edit does to perplexity and the other tasks, how large it is, and the parts themselves."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from geomjax.directional.audit import AUDIT_MEASURES
from geomjax.directional.measuring import MEASURES

from ...estimates.differences import ADJUSTMENT
from ...reports.kit import (
    Block,
    Details,
    Finding,
    Note,
    Page,
    Section,
    Table,
    count,
    covers,
    interval,
    interval_of,
    interval_table,
    join,
    number,
)
from ..evaluate.options import EvaluateOptions
from ..evaluate.perplexity import independent_units
from ..evaluate.tasks import ALL_CHOICE, TEXT
from . import figures
from .grid import UNEDITED

Tables = Mapping[str, pd.DataFrame]

_MOST_DRAWN = 80
_FEW_UNITS = 10
_CONTRASTS = {
    "part": ("Perpendicular against parallel.", "Scaling the perpendicular part", "scaling the parallel part alike"),
    "site": ("Exclude-self against other sites.", "The exclude-self edit", "the same scales elsewhere"),
    "control": ("Edits against their controls.", "The edit", "a random change as long"),
}


def make_page(options: EvaluateOptions, tables: Tables, units: Tables) -> Page:
    scores = tables["scores"]
    findings, sections = [], []
    if "edits" in tables:
        sections.append(Section("Perplexity", list(_perplexity_blocks(tables["edits"]))))
        findings += _extremes(tables["edits"], sections[-1])
    if "contrasts" in tables:
        sections.append(Section("One edit against another", list(_contrast_blocks(tables["contrasts"]))))
        findings += _contrast_findings(tables["contrasts"], sections[-1])
    if set(scores["task"]) != {TEXT}:
        sections.append(Section("Questions and retrieval", list(_accuracy_blocks(scores))))
    if "audit" in tables:
        sections.append(_audit(tables["audit"], units["audit"]))
    if "parts" in tables:
        sections.append(_parts(tables["parts"]))
        findings.append(_parallel_share(tables["parts"], sections[-1]))
    name = options.short_name
    title = f"Directional edits of {name}" if "edits" in tables else f"Scores of {name}"
    subtitle, cautions = _about(scores, units)
    methods = [f"Bootstrapped {covers(scores)}."]
    if "edits" in tables:
        methods.append("Changes are paired with the unedited model, and not adjusted for their number.")
    if "contrasts" in tables:
        methods.append(f"Differences between edits also have p-values with {ADJUSTMENT}.")
    findings = [*cautions, _unedited(scores, units), *findings]
    return Page(title, subtitle=subtitle, findings=findings, sections=sections, methods=methods)


def _about(scores: pd.DataFrame, units: Tables) -> tuple[str, list[Finding]]:
    subtitle, cautions = "Brackets hold 95% intervals, for this model on new data.", []
    if "text" in units:
        windows = _unedited_rows(units["text"])
        of_windows = independent_units(windows)
        unit, n_units = str(of_windows.name), len(set(of_windows))
        subtitle = f"{count(int(windows['tokens'].to_numpy().sum()), 'token')} in {count(len(windows), 'window')}"
        if unit != "window":
            subtitle += f" of {count(n_units, unit)}"
        subtitle += ". Brackets hold 95% intervals, for this model on new data."
        if n_units < _FEW_UNITS:
            effect = "there are no intervals" if n_units == 1 else "their intervals are wide"
            cautions.append(
                f"Figures of the text rest on {count(n_units, unit)}, so {effect}. Score more, or shorter, windows."
            )
    if len(broken := scores.loc[scores["estimate"].isna(), "edit"].unique()):
        cautions.append(f"The model's outputs were not finite under {join(broken)}, so these have no score.")
    return subtitle, [Finding(text, label="Caution.") for text in cautions]


def _unedited_rows(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.loc[rows["edit"] == UNEDITED.edit]


def _unedited(scores: pd.DataFrame, units: Tables) -> Finding:
    lines = []
    for row in _unedited_rows(scores).to_dict("records"):
        if row["metric"] == "loss":
            nll, words = _unedited_rows(units["text"])[["nll", "words"]].to_numpy().sum(0)
            with np.errstate(all="ignore"):
                per_token, per_word = np.exp([row["estimate"], row["low"], row["high"]]), np.exp(nll / words)
            lines.append(f"Perplexity is {_ratio(*per_token)} per token, and {_ratio(per_word)} per word.")
        elif row["metric"] == "accuracy":
            lines.append(f"Accuracy on {row['task']} is {_points(row)} percent, of {row['units']}.")
    return Finding("\n".join(lines), label="Unedited." if len(set(scores["edit"])) > 1 else "Scores.")


def _extremes(edits: pd.DataFrame, section: Section) -> Iterator[Finding]:
    real = edits.loc[~edits["control"] & ((edits["parallel"] != 1) | (edits["perpendicular"] != 1))]
    removals = {"parallel": (0, 1), "perpendicular": (1, 0)}
    groups = {
        f"Without the {part} part.": real.loc[(real["parallel"] == a) & (real["perpendicular"] == b)]
        for part, (a, b) in removals.items()
    }
    groups = {label: rows for label, rows in groups.items() if len(rows)} or {"Edits.": real}
    for label, rows in groups.items():
        ordered = rows.dropna(subset="perplexity_ratio").sort_values("perplexity_ratio").to_dict("records")
        said = [f"{_with_ends(row, 'perplexity_ratio')} under {row['edit']}" for row in ordered]
        if said:
            span = said[0] if len(said) == 1 else f"between {said[0]}, and {said[-1]}"
            yield Finding(f"Perplexity is multiplied by {span}.", label=label, section=section)


def _perplexity_blocks(edits: pd.DataFrame) -> Iterator[Block]:
    yield (
        "Each edit is named by its site, and the shares that it keeps of the parallel and the perpendicular part: "
        "(0, 1) removes the parallel part. Intervals are paired, since every edit is scored on the same windows."
    )
    finite = edits.loc[np.isfinite(edits["perplexity_ratio"])]
    if 0 < len(finite) <= _MOST_DRAWN:
        caption = "Perplexity per token, over the unedited model's. A hollow point is a control in random directions."
        yield figures.perplexity(caption, finite)
    yield from figures.scales("Perplexity as one part is scaled, and the other is kept.", finite)
    rows = [
        {
            "edit": row["edit"],
            "per token": _ratio(row["perplexity"]),
            "÷ unedited": _with_ends(row, "perplexity_ratio"),
            "per word": _ratio(row["word_perplexity"]),
            "÷ unedited, per word": _with_ends(row, "word_perplexity_ratio"),
        }
        for row in edits.to_dict("records")
    ]
    yield Details("Every edit's perplexity", [Table(pd.DataFrame(rows), "From edits.csv.")])


def _contrast_findings(contrasts: pd.DataFrame, section: Section) -> Iterator[Finding]:
    for name, (label, first, second) in _CONTRASTS.items():
        rows = contrasts.loc[(contrasts["contrast"] == name) & (contrasts["task"] == TEXT)].dropna(subset="low")
        if len(rows):
            more, less = int((rows["low"] > 0).sum()), int((rows["high"] < 0).sum())
            text = (
                f"{first} gives a higher perplexity than {second} in {more} of {count(len(rows), 'comparison')}, "
                f"and a lower one in {less}."
            )
            if unclear := len(rows) - more - less:
                text += f" The interval leaves {unclear} open."
            yield Finding(text, label=label, section=section)


def _contrast_blocks(contrasts: pd.DataFrame) -> Iterator[Block]:
    yield (
        "Paired differences, the first edit less the second: on the text in nats a token, where more is worse, and "
        "elsewhere in points of accuracy. Intervals are not widened for the number of comparisons; in contrasts.csv, "
        f"p_adjusted has {ADJUSTMENT}."
    )
    caption = "The first less the second, in nats a token on the text, and elsewhere in points. From contrasts.csv."
    for name, rows in contrasts.groupby("contrast", sort=False):
        table = interval_table(_pooled(rows), ["edit", "against"], "task", _difference)
        yield Details(_CONTRASTS[str(name)][0].removesuffix("."), [Table(table, caption)])


def _difference(row: Mapping[str, Any]) -> str:
    return interval_of(row) if row["task"] == TEXT else _points(row)


def _pooled(rows: pd.DataFrame) -> pd.DataFrame:
    """Where several files of questions are pooled, only the pool, to keep the table narrow."""
    if ALL_CHOICE not in set(rows["task"]):
        return rows
    return rows.loc[rows["task"].isin([TEXT, ALL_CHOICE]) | rows["task"].str.startswith("retrieval-")]


def _accuracy_blocks(scores: pd.DataFrame) -> Iterator[Block]:
    def said(row: Mapping[str, Any]) -> str:
        change = interval(*(100 * row[f"change{end}"] for end in ("", "_low", "_high")), digits=0)
        return _points(row) if row["edit"] == UNEDITED.edit else f"{number(100 * row['estimate'], 1)}: {change}"

    table = interval_table(scores.loc[scores["metric"] == "accuracy"], ["edit"], "task", said)
    changes = " After a colon, its paired change in points." if len(table) > 1 else ""
    yield Table(table, f"Accuracy in percent.{changes} From scores.csv.")
    yield Note(
        "A question counts as right if its answer has the highest log-probability per character; a retrieval, if the "
        "first number that the model writes is the planted one. Where no unit differs from the others, there is no "
        "spread, and so no interval."
    )


def _audit(audit: pd.DataFrame, sums: pd.DataFrame) -> Section:
    table = interval_table(audit, ["edit"], "measure", _points).reindex(columns=["edit", *AUDIT_MEASURES])
    text = (
        "How far each edit moves the update y that joins the stream, with every block given the unedited model's "
        "input: ‖y′ − y‖/‖y‖, its square, and ‖y′‖/‖y‖. Means over tokens and edited layers, in percent, on "
        f"{count(len(set(sums['window'])), 'window')}."
    )
    return Section("The size of each edit", [text, Table(table.rename(columns=_spaced), "In percent. From audit.csv.")])


def _parts(parts: pd.DataFrame) -> Section:
    overall = parts.loc[parts["layer"].isna()]
    table = interval_table(overall.assign(site=overall.apply(_site, axis=1)), ["site"], "measure", 3)
    caption = (
        "Each update y against its reference r in the unedited model, as a mean over tokens. The parallel part is α r. "
        "Value space is shown for the smallest groups of heads that were measured."
    )
    figure = figures.parts(caption, parts)
    means = Table(table[["site", *MEASURES]].rename(columns=_spaced), "Means over all layers. From parts.csv.")
    return Section("The parts of each update", [figure, means])


def _parallel_share(parts: pd.DataFrame, section: Section) -> Finding:
    rows = parts.loc[parts["layer"].isna() & (parts["measure"] == "parallel_energy")]
    lines = [
        f"{_site(row)}: {_points(row)}, against {number(100 * row['isotropic'], 1)} for a random direction"
        for row in rows.drop_duplicates("site").to_dict("records")
    ]
    return Finding(
        "\n".join(lines), label="The parallel part's share of an update's energy, in percent.", section=section
    )


def _site(row: Mapping[str, Any]) -> str:
    group = row["heads_per_group"]
    return row["site"] + ("" if pd.isna(group) or group == 1 else f", {group} heads a group")


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _points(row: Mapping[str, Any]) -> str:
    return interval_of(row, 1, times=100)


def _with_ends(row: Mapping[str, Any], column: str) -> str:
    return _ratio(row[column], row[f"{column}_low"], row[f"{column}_high"])


def _ratio(estimate: float, low: float = math.nan, high: float = math.nan) -> str:
    """Writes a perplexity or a ratio, which may be of any power of ten."""

    def said(value: float) -> str:
        return f"{value:.1e}" if value >= 1e6 else number(value, 2 if value < 100 else 0)

    return said(estimate) + ("" if math.isnan(low) else f" [{said(low)}, {said(high)}]")
