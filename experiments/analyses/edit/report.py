"""The page: what each edit does to perplexity and the other tasks, how large it is, and the parts themselves."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from geomjax.directional.audit import AUDIT_MEASURES
from geomjax.directional.measuring import MEASURES

from .... import stats
from ...estimates.differences import ADJUSTMENT
from ...estimates.frames import ENDS, where
from ...reports.kit import (
    NO,
    YES,
    Answer,
    Block,
    Details,
    Figure,
    Note,
    Page,
    Section,
    Table,
    allowing_for_pick,
    any_above,
    count,
    covers,
    facts,
    interval,
    interval_of,
    interval_table,
    join,
    number,
    overall,
    percent,
    too_few,
)
from ..evaluate.options import EvaluateOptions
from ..evaluate.perplexity import independent_units
from ..evaluate.tasks import ALL_CHOICE, TEXT
from . import figures
from .grid import UNEDITED

Tables = Mapping[str, pd.DataFrame]

_MOST_DRAWN = 80
_FEW_UNITS = 10
_MOST_AT_A_GLANCE = 14
_MOST_TASKS = 2  # On the first screen.
_COSTLY = 1.01  # A smaller rise in perplexity is of no interest.
_CONTRASTS = {
    "part": ("Perpendicular against parallel", "Does scaling the perpendicular part cost more than the parallel?"),
    "site": ("Exclude-self against other sites", "Does the exclude-self edit cost more than the same elsewhere?"),
    "control": ("Edits against their controls", "Does an edit cost more than a random change as long?"),
}


def make_page(options: EvaluateOptions, tables: Tables, units: Tables) -> Page:
    scores = tables["scores"]
    answers, sections = [], [Section("Scores", [_unedited(scores, units)])]
    if "edits" in tables:
        sections.append(Section("Perplexity", list(_perplexity_blocks(tables["edits"]))))
        answers += _costs(tables["edits"], _count_units(units["text"]), sections[-1])
    if "contrasts" in tables:
        sections.append(Section("One edit against another", list(_contrast_blocks(tables["contrasts"]))))
        answers += _contrast_answers(tables["contrasts"], sections[-1])
    if set(scores["task"]) != {TEXT}:
        sections.append(Section("Questions and retrieval", list(_accuracy_blocks(scores))))
        answers += _accuracy_changes(scores, sections[-1])
    if not answers:
        answers += _levels(scores, sections[0])
    if "audit" in tables:
        sections.append(_audit(tables["audit"], units["audit"]))
    if "parts" in tables:
        sections.append(_parts(tables["parts"]))
        answers.append(_parallel_share(tables["parts"], _count_units(units["parts"]), sections[-1]))
    name = options.short_name
    title = f"Directional edits of {name}" if "edits" in tables else f"Scores of {name}"
    subtitle, cautions = _about(scores, units)
    methods = [f"Bootstrapped {covers(scores)}."]
    if "edits" in tables:
        methods.append("Changes are paired with the unedited model, and not adjusted for their number.")
    if "contrasts" in tables:
        methods.append(f"Differences between edits also have p-values with {ADJUSTMENT}.")
    return Page(
        title,
        subtitle=subtitle,
        answers=answers,
        picture=_picture(tables, units),
        cautions=cautions,
        sections=sections,
        methods=methods,
    )


def _picture(tables: Tables, units: Tables) -> Figure | None:
    if "edits" in tables and len(finite := tables["edits"].loc[np.isfinite(tables["edits"]["perplexity_ratio"])]):
        removals = pd.concat(_removals(finite).values()) if len(finite) > _MOST_AT_A_GLANCE else finite
        shown = (removals if len(removals) else finite).head(_MOST_AT_A_GLANCE)
        caption = (
            "Perplexity under each edit, over the unedited model's. In brackets are the shares that it keeps of the "
            "parallel and the perpendicular part."
        )
        caption += f" These are {len(shown)} of {len(finite)} edits." if len(shown) < len(finite) else ""
        return figures.perplexity("perplexity", caption, shown)
    if len(accuracy := tables["scores"].query("metric == 'accuracy'").dropna(subset="estimate")):
        return figures.accuracy(_pooled(accuracy).head(_MOST_AT_A_GLANCE))
    return figures.windows(_unedited_rows(units["text"])) if "text" in units else None


def _about(scores: pd.DataFrame, units: Tables) -> tuple[str, list[str]]:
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
    return subtitle, cautions


def _unedited_rows(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.loc[rows["edit"] == UNEDITED.edit]


def _count_units(rows: pd.DataFrame) -> int:
    return len(set(independent_units(rows)))


def _level(row: Mapping[str, Any]) -> str:
    if row["metric"] != "loss":
        return _points(row)
    with np.errstate(all="ignore"):
        return _ratio(*np.exp([row["estimate"], row["low"], row["high"]]))


def _unedited(scores: pd.DataFrame, units: Tables) -> Table:
    known = {}
    for row in _unedited_rows(scores).to_dict("records"):
        if row["metric"] == "loss":
            nll, words = _unedited_rows(units["text"])[["nll", "words"]].to_numpy().sum(0)
            with np.errstate(all="ignore"):
                known |= {"perplexity per token": _level(row), "perplexity per word": _ratio(np.exp(nll / words))}
        elif row["metric"] == "accuracy":
            known[f"accuracy on {row['task']}, in percent of {row['units']}"] = _level(row)
    return facts({"score [95%]": known}, "The unedited model's scores.")


def _levels(scores: pd.DataFrame, section: Section) -> Iterator[Answer]:
    rows = _pooled(_unedited_rows(scores))
    for row in rows.loc[rows["metric"] == "loss"].to_dict("records"):
        said = f"Perplexity of {_level(row).split()[0]}"
        yield Answer("How well does it predict the text?", said, _level(row), "per token", section=section)
    for row in rows.loc[rows["metric"] == "accuracy"].head(2 * _MOST_TASKS).to_dict("records"):
        question, meaning = f"How often is it right on {row['task']}?", f"percent of {row['units']}"
        yield Answer(question, percent(row["estimate"]), _level(row), meaning, section=section)


def _removals(edits: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By part, the edits that remove it and keep the other."""
    real = edits.loc[~edits["control"]]
    return {
        part: real.loc[(real[part] == 0) & (real[other] == 1)]
        for part, other in (("parallel", "perpendicular"), ("perpendicular", "parallel"))
    }


def _costs(edits: pd.DataFrame, n_units: int, section: Section) -> Iterator[Answer]:
    groups = {f"removing the {part} part": rows for part, rows in _removals(edits).items() if len(rows)}
    real = edits.loc[~edits["control"] & ((edits["parallel"] != 1) | (edits["perpendicular"] != 1))]
    for what, rows in (groups or {"an edit": real}).items():
        if len(known := rows.dropna(subset="perplexity_ratio")):
            ratios = rows[["perplexity_ratio", "perplexity_ratio_low", "perplexity_ratio_high"]].to_numpy(float)
            logs = [dict(zip(ENDS, row, strict=True), n_units=n_units) for row in np.log(ratios)]
            said = any_above(logs, [math.log(_COSTLY)] * len(logs), "windows")
            least = int(np.nanargmin(ratios[:, 0]))
            picked = allowing_for_pick(logs[least], len(known))
            with np.errstate(over="ignore"):
                size = f"× {_ratio(*np.exp([picked[end] for end in ENDS]))}"
            meaning = f"under {rows['edit'].iloc[least]}" + ", the least, allowing for the pick" * (len(known) > 1)
            yield Answer(f"Does {what} raise perplexity by over 1%?", said, size, meaning, section=section)


def _perplexity_blocks(edits: pd.DataFrame) -> Iterator[Block]:
    yield (
        "Each edit is named by its site, and the shares that it keeps of the parallel and the perpendicular part: "
        "(0, 1) removes the parallel part. Intervals are paired, since every edit is scored on the same windows."
    )
    finite = edits.loc[np.isfinite(edits["perplexity_ratio"])]
    if _MOST_AT_A_GLANCE < len(finite) <= _MOST_DRAWN:
        caption = "Perplexity per token, over the unedited model's. A hollow point is a control in random directions."
        yield figures.perplexity("perplexity-of-every-edit", caption, finite)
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
    yield Table(pd.DataFrame(rows), "Each edit's perplexity, with paired 95% intervals, as in edits.csv.")


def _contrast_answers(contrasts: pd.DataFrame, section: Section) -> Iterator[Answer]:
    for name, (_, question) in _CONTRASTS.items():
        rows = contrasts.loc[(contrasts["contrast"] == name) & (contrasts["task"] == TEXT)].dropna(subset="low")
        if len(rows):
            is_more = (rows["p_adjusted"] < 0.05) & (rows["estimate"] > 0)
            said = np.select([is_more, rows["high"] < math.log(_COSTLY)], [YES, NO], too_few("windows")).tolist()
            middle = rows.sort_values("estimate").iloc[(len(rows) - 1) // 2]
            meaning = "nats a token more" + ", in the median comparison" * (len(rows) > 1)
            yield Answer(question, overall(said), interval_of(middle, 3), meaning, section=section)


def _accuracy_changes(scores: pd.DataFrame, section: Section) -> Iterator[Answer]:
    edited = scores.loc[
        (scores["metric"] == "accuracy") & (scores["edit"] != UNEDITED.edit) & ~scores["control"].eq(True)
    ]
    if len(edited := _pooled(edited).dropna(subset="change")):
        tested = stats.adjust_p_values(edited, p="change_p", method="holm")
        is_lower = (tested["p_adjusted"] < 0.05) & (tested["change"] < 0)
        said = np.select([is_lower, tested["change_low"] > -0.01], [YES, NO], too_few("questions")).tolist()
        worst = edited.loc[edited["change"].idxmin()]
        size = interval(*(100 * worst[f"change{end}"] for end in ("", "_low", "_high")), digits=0)
        meaning = f"points at the worst, under {worst['edit']} on {worst['task']}"
        yield Answer("Does an edit lower accuracy?", overall(said), size, meaning, section=section)


def _contrast_blocks(contrasts: pd.DataFrame) -> Iterator[Block]:
    yield (
        "Paired differences, the first edit less the second: on the text in nats a token, where more is worse, and "
        "elsewhere in points of accuracy. Intervals are not widened for the number of comparisons; in contrasts.csv, "
        f"p_adjusted has {ADJUSTMENT}."
    )
    caption = "The first less the second, in nats a token on the text, and elsewhere in points. From contrasts.csv."
    counts = {
        _CONTRASTS[str(name)][0]: {
            "comparisons": len(rows),
            "higher": sum(rows["low"] > 0),
            "lower": sum(rows["high"] < 0),
            "left open": len(rows) - sum((rows["low"] > 0) | (rows["high"] < 0)),
        }
        for name, rows in contrasts.loc[contrasts["task"] == TEXT].groupby("contrast", sort=False)
    }
    if counts:
        yield facts(counts, "How often the first edit's perplexity is higher or lower, by each interval alone.")
    for name, rows in contrasts.groupby("contrast", sort=False):
        table = interval_table(_pooled(rows), ["edit", "against"], "task", _difference)
        yield Details(_CONTRASTS[str(name)][0], [Table(table, caption)])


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
    return Section(
        "The size of each edit",
        [
            text,
            Table(table.rename(columns=_spaced), "How far each edit moves the update, in percent, as in audit.csv."),
        ],
    )


def _parts(parts: pd.DataFrame) -> Section:
    means = parts.loc[parts["layer"].isna()]
    table = interval_table(means.assign(site=means.apply(_site, axis=1)), ["site"], "measure", 3)
    caption = (
        "Each update y against its reference r in the unedited model, as a mean over tokens. The parallel part is α r. "
        "Value space is shown for the smallest groups of heads that were measured."
    )
    figure = figures.parts(caption, parts)
    table = table[["site", *MEASURES]].rename(columns=_spaced)
    table["parallel energy of a random direction"] = where(means, measure="parallel_energy")["isotropic"].to_numpy()
    listed = Table(table, "The parts of each site's update, as means over all layers, from parts.csv.", digits=3)
    return Section("The parts of each update", [figure, listed])


def _parallel_share(parts: pd.DataFrame, n_units: int, section: Section) -> Answer:
    rows = parts.loc[parts["layer"].isna() & (parts["measure"] == "parallel_energy")].drop_duplicates("site")
    rows = rows.assign(n_units=n_units).to_dict("records")
    said = any_above(rows, [row["isotropic"] for row in rows], "windows")
    meaning = f"percent of the energy at {_site(rows[0])}, against {number(100 * rows[0]['isotropic'], 1)}"
    return Answer(
        "Are updates more parallel than a random direction?", said, _points(rows[0]), meaning, section=section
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
