"""The page of `geomjax relations`, from its tables."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from ...estimates.frames import where
from ...reports.kit import (
    Details,
    Finding,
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
)
from . import figures
from .options import RelationsOptions
from .tables import over_relations

Tables = Mapping[str, Any]
Told = tuple[Finding, Section]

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
        "hold 95% intervals: over trials and facts for one relation, and over relations for a mean of several.",
        findings=[*(finding for finding, _ in told), *_gaps(tables)],
        sections=sections,
        methods=[
            f"Operators follow Hernandez et al. (2024), with {count(options.trials, 'trial')} asked of each relation.",
            *([_SELECTIONS[options.selection]] if "relations" in tables else []),
            "95% intervals are over trials and facts for one relation, and over relations for a mean of several.",
        ],
    )


def _metric(tables: Tables, metric: str) -> Told:
    scores = where(tables["relations"], metric=metric)
    lre = where(scores, method="lre")
    overall = (where(tables["means"], metric=metric) if len(lre) > 1 else scores).set_index("method")
    baselines = [name for name in overall.index if name == "lre_embedding" or not name.startswith("lre")]
    best = overall.loc[[name for name in baselines if name != "oracle"], "estimate"].idxmax()
    summary = {
        "method": overall.index,
        metric: list(map(interval_of, overall.to_dict("records"))),
        "strict": scores.groupby("method")["strict"].mean()[overall.index].to_numpy(),
        "what it is": overall.index.map(_METHODS[metric]),
    }
    wide = interval_table(scores, ["relation"], "method").merge(lre[["relation", "n_trials", "n_facts"]])
    caption = "The operator and the baselines, with their intervals."
    section = Section(
        metric.capitalize(),
        [
            f"{metric.capitalize()} is {_MEANINGS[metric]}. A token matches if it begins the object, which one letter "
            "can do. The strict share asks for the object's own first token.",
            figures.methods(metric, caption, scores, baselines),
            Table(pd.DataFrame(summary), "Each relation counts equally." if len(lre) > 1 else ""),
            Details("Every relation", [Table(wide, "No interval is given where every outcome is the same.")]),
        ],
    )
    scope = f"on average over {count(len(lre), 'relation')}" if len(lre) > 1 else f"on {lre['relation'].item()}"
    text = f"The operator scores {interval_of(overall.loc['lre'])} {scope}, "
    text += f"or {number(lre['strict'].mean())} if only the object's own first token counts. "
    text += f"The best baseline, {best}, scores {interval_of(overall.loc[best])}."
    if "oracle" in baselines:
        text += f" Putting in the other subject's own state (oracle) scores {interval_of(overall.loc['oracle'])}."
    if metric == "causality" and len(bare := where(tables["settings"], metric=metric, layer=0)):
        text += (
            f" For {join(bare['relation'].unique())}, some or all edits are made at layer 0, the bare token embedding, "
            "and lre_fixed_beta is read there too."
        )
    return Finding(text, label=f"{metric.capitalize()}.", section=section), section


def _correlations(tables: Tables) -> Iterator[Told]:
    every = tables["correlations"].dropna(subset="estimate")
    rows = every[every["beta"].isna()]
    if rows.empty:
        return
    lines = []
    for row in where(rows, coefficient="pearson").itertuples():
        across = f"{interval_of(row._asdict())} across {count(row.n_relations, 'relation')}"
        if row.n_relations < 8:
            across += ", too few for an interval"
        if isinstance(row.other_model, str):
            lines.append(f"The {row.x} correlates with that in {row.other_model} at {across}.")
        else:
            lines.append(f"The {row.x} correlates with causality at {across}.")
    columns = ["estimate", "low", "high", "p"]
    shown = rows[["x", "y", "other_model", "coefficient", *columns, "n_relations"]].dropna(axis=1, how="all")
    by_beta = Table(every.dropna(subset="beta")[["beta", *columns]], "Pearson's, at the layer chosen for causality.")
    section = Section(
        "Across relations",
        [
            figures.agreement("Both are measured at the layer chosen for causality.", tables["relations"]),
            Table(shown.fillna({"other_model": ""}), "Fewer than eight relations give a p-value, but no interval."),
            Details("The correlation at each beta", [by_beta]),
        ],
    )
    yield Finding("\n".join(lines), label="Correlations (Pearson).", section=section), section


def _distraction(tables: Tables, options: RelationsOptions) -> Iterator[Told]:
    if "distraction" not in tables:
        return
    every, overall, lines = tables["distraction"].assign(top=lambda t: "recall@" + t["top"].astype(str)), [], []
    for kind, rows in every.groupby("distraction", sort=False):
        relations, facts = rows["relation"].nunique(), where(rows, method="model", top="recall@1")["n_facts"].sum()
        pooled = over_relations(rows, ["distraction", "method", "top"], options.seed) if relations > 1 else rows
        overall.append(pooled)
        first = where(pooled, top="recall@1").set_index("method")
        lines.append(
            f"Under {kind}, recall@1 of the true object is {interval_of(first.loc['model'])} for the model and "
            f"{interval_of(first.loc['lens'])} for the lens ({count(facts, 'fact')} of {count(relations, 'relation')})."
        )
    if where(tables["settings"], metric="causality", layer=0).size:
        lines.append(
            "The lens was read at layer 0 for some facts. That is the bare embedding, which sees no distraction."
        )
    keys = ["distraction", "method"]
    section = Section(
        "Distraction",
        [
            "A prompt states a wrong object twice (repetition), or once with an order to repeat it (instruction). "
            "Only facts that the model has among its first three answers without that are used. The attribute lens "
            f"reads the last mention of the subject, at the layer chosen for causality and with beta {options.beta:g}.",
            Table(interval_table(pd.concat(overall), keys, "top"), "Each relation counts equally."),
            Details("Every relation", [Table(interval_table(every, ["relation", *keys, "n_facts"], "top"))]),
        ],
    )
    yield Finding("\n".join(lines), label="Distraction.", section=section), section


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
            Details("The settings that were chosen", [Table(chosen)]),
            Details("The saved operators", [Table(saved, "From the first trial, with settings chosen on all facts.")]),
        ],
    )


def _variants(variants: Any) -> Iterator[Section]:
    keys, lre = ["relation", "template", "examples"], where(variants, method="lre")
    if lre.duplicated(["relation", "metric"]).any():
        caption = "Each row has its own settings and known facts. Elsewhere, a relation's first row is shown."
        yield Section("Templates and examples", [Table(interval_table(lre, keys, "metric"), caption)])


def _known(screening: Any, options: RelationsOptions) -> Told:
    usable = screening["trials_known"].fillna(0) > 0
    first: Any = pd.concat([screening[usable], screening[~usable]]).drop_duplicates("relation")
    screened, passed = first.dropna(subset="estimate"), first[usable[first.index]]
    cap = f"at most {options.max_screened} test facts" if options.max_screened else "all its test facts"
    blocks: list[Any] = [
        f"A fact is known if the model's first answer matches its object. Each trial asks {cap}, and evaluates at most "
        f"{options.max_facts} of the known ones. Collisions are the share of facts whose object's first token also "
        "matches another object of the relation."
    ]
    if len(screened) > 1:
        blocks.append(figures.known("With intervals over trials and facts.", screened))
    alike = [name for name in ("group", "examples") if screening[name].nunique() == 1]
    shown = screening.drop(columns=[*alike, "low", "high", "generalises_over"], errors="ignore")
    blocks.append(Table(shown.rename(columns={"estimate": "share"})))
    if "bias" in set(first["group"]):
        blocks.append(Note("The bias group records stereotypes, not facts. To know one is to reproduce it."))
    section = Section("Known facts", blocks)
    if len(first) == 1 and len(screened):
        row = screened.iloc[0]
        text = f"The model knows {percent(row['estimate'])} of the test facts. {row['note'].capitalize()}"
    else:
        text = f"The model knows enough facts for a trial in {len(passed)} of {count(len(first), 'relation')}"
        evaluated = int((first["trials_evaluated"] > 0).sum())
        text += f", of which {evaluated} were evaluated." if 0 < evaluated < len(passed) else "."
        if len(small := first.loc[first["estimate"].isna(), "relation"]):
            text += f" Too few facts were given for {join(small)}."
    return Finding(text, label="Known facts.", section=section), section


def _gaps(tables: Tables) -> Iterator[Finding]:
    if "relations" not in tables:
        return
    scores, pairs = tables["relations"], tables["correlations"].dropna(subset="other_model")
    if unedited := sorted(set(scores["relation"]) - set(where(scores, metric="causality")["relation"])):
        yield Finding(f"Too few known facts differ in their objects in {join(unedited)}.", label="No causality.")
    for row in pairs[pairs["estimate"].isna()].drop_duplicates(["other_model", "x"]).itertuples():
        yield Finding(f"For the {row.x} in {row.other_model}, {row.note}.", label="No correlation.")
