"""The page of `geomjax relations`, from its tables."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from ...estimates.frames import where
from ...reports.correlation import is_positive
from ...reports.kit import (
    YES,
    Answer,
    Details,
    Figure,
    Note,
    Page,
    Section,
    Table,
    count,
    interval_of,
    interval_table,
    join,
    number,
    percent,
    too_few,
    verdict,
)
from ...reports.leading import gap
from . import figures
from .options import RelationsOptions
from .tables import over_relations

Tables = Mapping[str, Any]
Told = tuple[list[Answer], Section]

_METHODS = {
    "faithfulness": {
        "lre": "The operator, with the layer and beta that are most faithful.",
        "lre_fixed_beta": "The operator at the layer chosen for causality, with --beta. The paper's headline figure.",
        "lre_zero_shot": "As lre, but the subject is read from a prompt without demonstrations.",
        "lre_embedding": "The operator of layer 0, the token embedding, with its own best beta.",
        "identity": "The subject's state as it is: the logit lens.",
        "translation": "The state plus the examples' mean difference of object and subject.",
        "regression": "An affine map fitted to the examples by gradient descent.",
        "majority": "Always the commonest object among the trial's evaluated facts.",
    },
    "causality": {
        "lre": "The state moved by the operator's low-rank inverse.",
        "oracle": "The state replaced by the target subject's.",
        "object_state": "The state replaced by the target's object state.",
        "unembedding": "The state replaced by the unembedding of the target object's first token, at its own length.",
        "unedited": "No edit: how often the original answer already matches the target.",
    },
}
_MEANINGS = {
    "faithfulness": "the share of known facts whose object the operator predicts from the subject's state alone",
    "causality": "the share of edits to a subject's state that make the model give another subject's object",
}
_QUESTIONS = {
    "faithfulness": "Does a linear map predict the model's answer better than the baselines?",
    "causality": "Do its edits change the answer more often than theirs?",
}
_SMALL = 0.05  # A smaller lead in a share of facts, or a smaller correlation, is of no interest.
_MOST_AT_A_GLANCE = 14
_SELECTIONS = {
    "held_out": "Each half of the facts is reported with the layer, beta and rank that the other half prefers.",
    "paper": "As in the paper, layer, beta and rank were chosen on the facts that are reported, which flatters them.",
}


def page(tables: Tables, options: RelationsOptions) -> Page:
    told = []
    if "relations" in tables:
        told += [_metric(tables, metric) for metric in _METHODS if metric in set(tables["relations"]["metric"])]
        told += [*_correlations(tables), *_distraction(tables, options)]
    told.append(_known(tables["screening"], options))
    sections = [section for _, section in told]
    if "relations" in tables:
        sections[-1:-1] = [_settings(tables, options), *_variants(tables["variants"])]
    return Page(
        f"Linear relations in {options.short_name}",
        subtitle=f"{count(options.trials, 'trial')} a relation, by the method of Hernandez et al. (2024). Brackets "
        "hold 95% intervals: over trials and facts, or for a mean over relations.",
        answers=[answer for answers, _ in told for answer in answers],
        picture=_picture(tables),
        cautions=list(_cautions(tables)),
        sections=sections,
        methods=[
            f"Operators follow Hernandez et al. (2024), with {count(options.trials, 'trial')} asked of each relation.",
            *([_SELECTIONS[options.selection]] if "relations" in tables else []),
            "95% intervals are over trials and facts for one relation, and over relations for a mean of several.",
        ],
    )


def _means(tables: Tables, metric: str) -> Any:
    """Each method's score: its mean over relations, or that of the only one."""
    scores = where(tables["relations"], metric=metric)
    return where(tables["means"], metric=metric) if scores["relation"].nunique() > 1 else scores


def _picture(tables: Tables) -> Figure | None:
    if "relations" in tables:
        metrics = [metric for metric in _METHODS if metric in set(tables["relations"]["metric"])]
        return figures.means(pd.concat(_means(tables, metric) for metric in metrics))
    screened = _first_screened(tables["screening"]).dropna(subset="estimate")
    return (
        figures.known("known-at-a-glance", screened.nlargest(_MOST_AT_A_GLANCE, "estimate"), len(screened))
        if len(screened)
        else None
    )


def _metric(tables: Tables, metric: str) -> Told:
    scores = where(tables["relations"], metric=metric)
    lre = where(scores, method="lre")
    overall = _means(tables, metric).set_index("method")
    baselines = [name for name in overall.index if name == "lre_embedding" or not name.startswith("lre")]
    best = overall.loc[[name for name in baselines if name != "oracle"], "estimate"].idxmax()
    summary = {
        "method": overall.index,
        metric: list(map(interval_of, overall.to_dict("records"))),
        "strict": scores.groupby("method")["strict"].mean()[overall.index].to_numpy(),
        "what it is": overall.index.map(_METHODS[metric]),
    }
    wide = interval_table(scores, ["relation"], "method").merge(lre[["relation", "n_trials", "n_facts"]])
    caption = f"The {metric} of the operator (lre) and of the baselines in each relation, with 95% intervals."
    section = Section(
        metric.capitalize(),
        [
            f"{metric.capitalize()} is {_MEANINGS[metric]}. A token matches if it begins the object, which one letter "
            "can do. The strict share asks for the object's own first token.",
            figures.methods(metric, caption, scores, baselines),
            Table(
                pd.DataFrame(summary), f"Each method's {metric}." + " Each relation counts equally." * (len(lre) > 1)
            ),
            Details(
                "Every relation",
                [Table(wide, f"The {metric} in each relation. No interval is given where every outcome is the same.")],
            ),
        ],
    )
    own, rival = overall.loc["lre"], overall.loc[best]
    said = _beats(own, rival, "relations" if len(lre) > 1 else "facts")
    scope = f"over {count(len(lre), 'relation')}" if len(lre) > 1 else f"on {lre['relation'].item()}"
    meaning = f"its {metric} {scope}, against {number(rival['estimate'])} for {best}"
    return [Answer(_QUESTIONS[metric], said, interval_of(own), meaning, section=section)], section


def _beats(own: Any, rival: Any, units: str) -> str:
    if pd.isna(own["low"]):  # Every outcome was the same, so there is no interval.
        if own["estimate"] > rival[["estimate", "high"]].max():
            return f"{YES}, on these {units}"
        return too_few(units) if own["estimate"] > rival["estimate"] else f"Not on these {units}"
    return verdict(*gap(own, rival), side="above", margin=_SMALL, units=units)


def _correlations(tables: Tables) -> Iterator[Told]:
    every = tables["correlations"].dropna(subset="estimate")
    rows = every[every["beta"].isna()]
    if rows.empty:
        return
    columns = ["estimate", "low", "high", "p"]
    shown = rows[["x", "y", "other_model", "coefficient", *columns, "n_relations"]].dropna(axis=1, how="all")
    by_beta = Table(
        every.dropna(subset="beta")[["beta", *columns]],
        "Pearson's correlation by beta, at the layer chosen for causality.",
    )
    section = Section(
        "Across relations",
        [
            figures.agreement(
                "Each relation's faithfulness against its causality, both at the layer chosen for causality.",
                tables["relations"],
            ),
            Table(
                shown.fillna({"other_model": ""}),
                "Correlations across relations. Fewer than eight give a p-value, but no interval.",
            ),
            Details("The correlation at each beta", [by_beta]),
        ],
    )
    answers = []
    for row in (
        where(rows, coefficient="pearson").loc[lambda some: some["other_model"].isna()].head(1).to_dict("records")
    ):
        said = is_positive(row, _SMALL, "relations")
        meaning = f"Pearson's correlation across {count(row['n_relations'], 'relation')}"
        answers.append(
            Answer("Are the more faithful relations easier to edit?", said, interval_of(row), meaning, section=section)
        )
    yield answers, section


def _distraction(tables: Tables, options: RelationsOptions) -> Iterator[Told]:
    if "distraction" not in tables:
        return
    every, overall, firsts = tables["distraction"].assign(top=lambda t: "recall@" + t["top"].astype(str)), [], {}
    for kind, rows in every.groupby("distraction", sort=False):
        relations, n_facts = rows["relation"].nunique(), where(rows, method="model", top="recall@1")["n_facts"].sum()
        pooled = over_relations(rows, ["distraction", "method", "top"], options.seed) if relations > 1 else rows
        overall.append(pooled.assign(facts=n_facts, relations=relations))
        firsts[kind] = where(pooled, top="recall@1").set_index("method"), "relations" if relations > 1 else "facts"
    keys = ["distraction", "method"]
    caption = "How often the true object is among the first answers. Each relation counts equally."
    section = Section(
        "Distraction",
        [
            "A prompt states a wrong object twice (repetition), or once with an order to repeat it (instruction). "
            "Only facts that the model has among its first three answers without that are used. The attribute lens "
            f"reads the last mention of the subject, at the layer chosen for causality and with beta {options.beta:g}.",
            Table(interval_table(pd.concat(overall), [*keys, "facts", "relations"], "top"), caption),
            Details(
                "Every relation",
                [
                    Table(
                        interval_table(every, ["relation", *keys, "n_facts"], "top"),
                        "The recall of the true object in each relation.",
                    )
                ],
            ),
        ],
    )
    answers = [
        Answer(
            f"Under a misleading {kind}, does the lens know better than the model?",
            _beats(first.loc["lens"], first.loc["model"], units),
            interval_of(first.loc["lens"]),
            f"its recall@1, against {number(first.at['model', 'estimate'])}",
            section=section,
        )
        for kind, (first, units) in firsts.items()
    ]
    yield answers, section


def _settings(tables: Tables, options: RelationsOptions) -> Section:
    caption = "Along layers, beta or rank is chosen at each. Beta and rank vary at the layer chosen for causality."
    curves = tables["curves"]
    if curves["relation"].nunique() > 1:
        caption += " Thin lines are relations, and the thick line is their mean."
    chosen = tables["settings"].drop(columns="group")
    saved = tables["operators"][["relation", "layer", "beta", "rank", "file"]]
    return Section(
        "Layer, beta and rank",
        [
            Note(f"{_SELECTIONS[options.selection]} Intervals take these choices as given."),
            figures.curves(caption, curves),
            Details("The settings that were chosen", [Table(chosen, "The layer, beta and rank of each result.")]),
            Details("The saved operators", [Table(saved, "From the first trial, with settings chosen on all facts.")]),
        ],
    )


def _variants(variants: Any) -> Iterator[Section]:
    keys, lre = ["relation", "template", "examples"], where(variants, method="lre")
    if lre.duplicated(["relation", "metric"]).any():
        caption = "Each row has its own settings and known facts. Elsewhere, a relation's first row is shown."
        yield Section("Templates and examples", [Table(interval_table(lre, keys, "metric"), caption)])


def _first_screened(screening: Any) -> Any:
    """Each relation's first template and number of examples that has a trial, or else its first."""
    usable = screening["trials_known"].fillna(0) > 0
    return pd.concat([screening[usable], screening[~usable]]).drop_duplicates("relation")


def _known(screening: Any, options: RelationsOptions) -> Told:
    first = _first_screened(screening)
    screened, passed = first.dropna(subset="estimate"), first[first["trials_known"].fillna(0) > 0]
    cap = f"at most {options.max_screened} test facts" if options.max_screened else "all its test facts"
    blocks: list[Any] = [
        f"A fact is known if the model's first answer matches its object. Each trial asks {cap}, and evaluates at most "
        f"{options.max_facts} of the known ones. Collisions are the share of facts whose object's first token also "
        "matches another object of the relation."
    ]
    if len(screened) > 1:
        blocks.append(figures.known("known", screened, len(screened)))
    alike = [name for name in ("group", "examples") if screening[name].nunique() == 1]
    shown = screening.drop(columns=[*alike, "low", "high", "generalises_over"], errors="ignore")
    blocks.append(Table(shown.rename(columns={"estimate": "share"}), "The facts that the model knows, by relation."))
    if "bias" in set(first["group"]):
        blocks.append(Note("The bias group records stereotypes, not facts. To know one is to reproduce it."))
    section = Section("Known facts", blocks)
    if len(first) == 1 and len(screened):
        row, question = screened.iloc[0], "How many of the facts does the model know?"
        return [Answer(question, percent(row["estimate"]), interval_of(row), row["note"], section=section)], section
    evaluated = int((first["trials_evaluated"] > 0).sum())
    meaning = f"{evaluated} of them were evaluated" if 0 < evaluated < len(passed) else ""
    question = "In how many relations does the model know enough facts?"
    return [Answer(question, f"{len(passed)} of {len(first)}", meaning=meaning, section=section)], section


def _cautions(tables: Tables) -> Iterator[str]:
    first = _first_screened(tables["screening"])
    if len(small := first.loc[first["estimate"].isna(), "relation"]):
        yield f"Too few facts were given for {join(small)}."
    if "relations" not in tables:
        return
    scores, pairs = tables["relations"], tables["correlations"].dropna(subset="other_model")
    if len(bare := where(tables["settings"], metric="causality", layer=0)):
        text = (
            f"For {join(bare['relation'].unique())}, some or all edits are made at layer 0, the bare token embedding, "
            "and lre_fixed_beta is read there too."
        )
        yield text + " So is the lens, which there sees no distraction." * ("distraction" in tables)
    if unedited := sorted(set(scores["relation"]) - set(where(scores, metric="causality")["relation"])):
        yield f"No causality. Too few known facts differ in their objects in {join(unedited)}."
    for row in pairs[pairs["estimate"].isna()].drop_duplicates(["other_model", "x"]).itertuples():
        yield f"No correlation. For the {row.x} in {row.other_model}, {row.note}."
