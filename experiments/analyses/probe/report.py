"""The page of `geomjax probe`."""

import dataclasses

import pandas as pd

from ...estimates.differences import ADJUSTMENT
from ...estimates.frames import groups_of, where
from ...reports.kit import (
    NO,
    YES,
    Answer,
    Block,
    Details,
    Note,
    Page,
    Section,
    Table,
    count,
    covers,
    interval_of,
    number,
    overall,
    p_cell,
    too_few,
    verdict,
)
from ...reports.leading import gap, leader
from ...reports.over_runs import MOST_ANSWERS
from ...reports.spread import at_most
from ..dissect import figures
from ..dissect.encoder import TERMS
from .tables import WHOLE
from .tasks import Probes

_TASKS = {"words": "Masked words", "senses": "Word senses", "labels": "Token labels"}
_PROBES = {"head": "The model's own head", "learned": "A learned linear probe", "neighbours": "Nearest neighbours"}
_METRICS = {"accuracy": "accuracy", "macro_f1": "macro-F1"}
_FEW_WORDS = 1000
_SMALL = 0.01  # A smaller gain in score is of no interest.


def make_page(probes: Probes, model: str, task: str) -> Page:
    parts = [_one_probe(probes, name) for name in dict.fromkeys(probes.scores["probe"])]
    cautions, settings = [], probes.settings
    train, _, test = probes.data.to_dict("records")
    if test["words_learned"] < _FEW_WORDS:
        cautions.append(
            f"The learned probe has {count(train['words_learned'], 'training word')} for "
            f"{count(train['labels'], 'label')}, and is scored on only {test['words_learned']:,}."
        )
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
    first = probes.scores.loc[probes.scores["probe"] == probes.scores["probe"].iloc[0]]
    metric = _METRICS[first["metric"].iloc[0]]
    caption = f"{_PROBES[first['probe'].iloc[0]]}: its {metric} on the whole embedding, and on each term alone."
    return Page(
        title,
        subtitle=subtitle,
        answers=[answer for _, answers in parts for answer in answers],
        picture=figures.terms_alone(caption, first, metric),
        cautions=cautions,
        sections=sections,
        methods=methods,
    )


def page_over_runs(variance: pd.DataFrame, page: Page) -> Page:
    """First says whether each probe reads anything, since differences between subsets mean nothing otherwise."""
    rows = where(variance, table="scores", subset=WHOLE).dropna(subset="estimate")
    answers = []
    for name, of_probe in rows.groupby("probe", sort=False):
        of_groups = (own.drop_duplicates("labels", keep="last") for _, own in of_probe.groupby(groups_of(of_probe)))
        scores = [own.set_index("labels").to_dict("index") for own in of_groups]
        pairs = [(own["real"], own["shuffled"]) for own in scores if {"real", "shuffled"} <= own.keys()]
        if pairs:
            said = overall([verdict(*gap(*pair), side="above", margin=_SMALL) for pair in pairs])
            real, shuffled = min(pairs, key=lambda pair: pair[0]["estimate"] - pair[1]["estimate"])
            meaning = f"its {_METRICS[real['score']]}, against {number(shuffled['estimate'], 3)} with shuffled labels"
            question = f"Can {_PROBES[str(name)].lower()} read the embedding?"
            answers.append(Answer(question, said, interval_of(real, 3), meaning, section=page.sections[-1]))
    return dataclasses.replace(page, answers=at_most([*answers, *page.answers], MOST_ANSWERS))


def _one_probe(probes: Probes, name: str) -> tuple[Section, list[Answer]]:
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
    listed["adjusted p"], usual = gaps["p_adjusted"].map(p_cell), interval_of(majority.iloc[0], 3)
    caption = f"{_PROBES[name]}, on each subset of the terms. The bottom row is the whole embedding."
    blocks: list[Block] = [
        figures.probe_scores(name, caption, scores, differences, metric),
        Table(listed.fillna("–").reset_index(), f"Each subset's {metric}. The majority baseline has {usual}."),
    ]
    if len(trials):
        chosen = trials.loc[trials["chosen"]].drop(columns=["probe", "chosen"]).dropna(axis=1)
        blocks.append(
            Details(
                "What tuning chose",
                [Table(chosen, "The settings that did best on the development sentences.", digits=4)],
            )
        )
    section = Section(_PROBES[name], blocks)

    whole, probe = real.loc[WHOLE], _PROBES[name].lower()
    floor = max(majority.iloc[0], shuffled.loc[WHOLE], key=lambda row: row["estimate"])
    said = verdict(*gap(whole, floor), side="above", margin=_SMALL, units="sentences")
    meaning = f"its {metric}, against {number(floor['estimate'], 3)} by the majority or shuffled labels"
    reads = Answer(f"Can {probe} read the embedding?", said, interval_of(whole, 3), meaning, section=section)
    alone = leader(
        "Which term alone does it read best?", real.loc[list(TERMS)].reset_index(), "subset", f"its {metric}", section
    )

    better = gaps.loc[(gaps["p_adjusted"] < 0.05) & (gaps["estimate"] > 0)]
    top = (better if len(better) else gaps).loc[:, "estimate"].idxmax()
    is_ruled_out = (gaps["high"] <= _SMALL).all()
    said = f"{YES}: {len(better)} of {len(gaps)}" if len(better) else NO if is_ruled_out else too_few("sentences")
    meaning = f"{top}, less the whole"
    beats = Answer(
        "Does a subset of the terms beat the whole?", said, interval_of(gaps.loc[top], 3), meaning, section=section
    )
    return section, [reads, alone, beats]
