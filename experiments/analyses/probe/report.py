"""The page of `geomjax probe`."""

import pandas as pd

from ...estimates.differences import ADJUSTMENT
from ...reports.kit import Block, Details, Finding, Note, Page, Section, Table, count, covers, interval_of, join
from ..dissect import figures
from ..dissect.encoder import TERMS
from .tables import WHOLE
from .tasks import Probes

_TASKS = {"words": "Masked words", "senses": "Word senses", "labels": "Token labels"}
_PROBES = {"head": "The model's own head", "learned": "A learned linear probe", "neighbours": "Nearest neighbours"}
_METRICS = {"accuracy": "accuracy", "macro_f1": "macro-F1"}
_FEW_WORDS = 1000


def make_page(probes: Probes, model: str, task: str) -> Page:
    parts = [_one_probe(probes, name) for name in dict.fromkeys(probes.scores["probe"])]
    findings, settings = [finding for _, finding in parts], probes.settings
    train, _, test = probes.data.to_dict("records")
    if test["words_learned"] < _FEW_WORDS:
        text = (
            f"The learned probe has {count(train['words_learned'], 'training word')} for "
            f"{count(train['labels'], 'label')}, and is scored on only {test['words_learned']:,}."
        )
        findings.append(Finding(text, label="Thin data."))
    about: list[Block] = [
        Table(probes.data.rename(columns=lambda name: name.replace("_", " ")), "What each split holds."),
        *map(Note, probes.notes),
        "Probes are tuned on the development sentences alone. The intervals hold the training data and the tuning "
        "fixed, so a small difference may be the search's luck. Where test sentences come from few documents, they "
        "cover new sentences of those documents only.",
        "A probe shows what can be read from a term, not what the model uses. A term that probes well may also carry "
        "social bias more strongly than the whole embedding does: test for that before you build on it.",
    ]
    over = "sentences and seeds" if settings.seeds > 1 else "sentences"
    subtitle = (
        f"Sums of the last layer's terms, scored on words from {count(test['sentences'], 'test sentence')} "
        f"with {count(settings.seeds, 'seed')}. Brackets and whiskers are 95% intervals over {over}."
    )
    sections = [*(section for section, _ in parts), Section("Data and limits", about)]
    methods = [
        f"Probes were tuned on development sentences, and scored on {count(test['sentences'], 'test sentence')}. "
        f"Learned probes were trained with {count(settings.seeds, 'seed')}.",
        *(
            f"For {_PROBES[str(name)].lower()}, bootstrapped {covers(rows)}."
            for name, rows in probes.scores.loc[probes.scores["condition"] == "real"].groupby("probe", sort=False)
        ),
        f"Differences from the whole embedding are paired, with {ADJUSTMENT} for each probe.",
    ]
    title = f"{_TASKS[task]} in the terms of {model}"
    return Page(title, subtitle=subtitle, findings=findings, sections=sections, methods=methods)


def _one_probe(probes: Probes, name: str) -> tuple[Section, Finding]:
    scores, differences, trials = (
        table.loc[table["probe"] == name] for table in (probes.scores, probes.differences, probes.tuning)
    )
    metric = _METRICS[scores["metric"].iloc[0]]
    real, shuffled, majority = (
        scores.loc[scores["condition"] == condition].set_index("subset")
        for condition in ("real", "shuffled", "majority")
    )
    gaps = differences.set_index("subset")
    columns = {metric: real, "less the whole": gaps, "shuffled labels": shuffled}
    listed = pd.DataFrame(
        {title: table.apply(interval_of, axis=1, digits=3) for title, table in columns.items()}, index=real.index
    )
    caption = f"{_PROBES[name]}, on each subset of the terms. The bottom row is the whole embedding."
    blocks: list[Block] = [
        figures.probe_scores(name, caption, scores, differences, metric),
        Details("Every subset", [Table(listed.fillna("–").reset_index())]),
    ]
    if len(trials):
        chosen = trials.loc[trials["chosen"]].drop(columns=["probe", "chosen"]).dropna(axis=1)
        blocks.append(Details("What tuning chose", [Table(chosen, digits=4)]))
    section = Section(_PROBES[name], blocks)

    alone = real.loc[list(TERMS)].sort_values("estimate", ascending=False)
    clear = gaps.loc[gaps["p_adjusted"] < 0.05]
    better = clear.loc[clear["estimate"] > 0].sort_values("estimate", ascending=False)
    verdict = "none clearly beats it"
    if len(better):
        margins = [f"{subset}, by {interval_of(row, 3)}" for subset, row in better.iterrows()]
        verdict = f"it is beaten by {join(margins, 3)}"
    whole, usual, control = (interval_of(row, 3) for row in (real.loc[WHOLE], majority.iloc[0], shuffled.loc[WHOLE]))
    lines = [
        f"The whole embedding's {metric} is {whole}, against {usual} for the majority baseline and {control} with "
        "shuffled labels.",
        f"Alone: {'; '.join(f'{term} {interval_of(row, 3)}' for term, row in alone.iterrows())}.",
        f"Allowing for {len(gaps)} comparisons, the whole clearly beats {count(len(clear) - len(better), 'subset')}, "
        f"and {verdict}.",
    ]
    return section, Finding("\n".join(lines), label=f"{_PROBES[name]}.", section=section)
