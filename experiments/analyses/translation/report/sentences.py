"""Question 3: does an indicator follow the quality of single sentences?"""

import functools
import math
from typing import Any

import numpy as np
import pandas as pd

from ..... import stats
from .....stats.arrays import batches
from .....stats.checks import FEWEST_RESAMPLES
from ....estimates.frames import where
from ....reports.kit import Block, Details, Note, Section, Table, count, percent
from ....reports.kit.parallel import in_parallel
from . import figures, missing, own_run, verdicts
from .corpus_statistics import other_seeds
from .part import Part
from .sentence_table import Sentences, read_sentences
from .study import SERIES, Study, has, score_name

_TITLE = "Sentence-level quality"
_QUESTION = "Does an indicator follow the quality of single sentences?"
_OWN_QUESTION = "Does one follow its own run's quality on single sentences?"
_RESAMPLES = 300  # The default interval needs only their standard deviation, which these give within 4%.
_ROWS_AT_ONCE = 100_000
_DESIGNS = {
    ("sentences", "none"): "across sentences",
    ("sentences", "length"): "across sentences, length partialled out",
    ("checkpoints", "none"): "across checkpoints",
    ("checkpoints", "length"): "across checkpoints, length partialled out",
}
_OWN_RUN = (
    "Some sentences are hard for every seed, so an indicator can rank sentences as another seed's scores do, and say "
    "nothing of its own run. The own-run test removes each sentence's mean rank over the seeds of the task, at the "
    "last checkpoint, and asks whether a seed that ranks a sentence unusually high in score does so in the indicator."
)


class _Correlator:
    """Correlates a few series at a time, so that the whole long table is never in memory."""

    def __init__(self, sentences: Sentences, tasks: dict[str, str]) -> None:
        rows = sentences.rows
        lent = rows.loc[:, ["run", "step", "sentence", "score"]].rename(
            columns={"run": "other", "score": "other_score"}
        )
        rows = rows.merge(other_seeds(tasks, most=1), "left", "run").merge(lent, "left", ["other", "step", "sentence"])
        self._is_last = sentences.is_last
        self._rows = rows.drop(columns="other").astype({"task": "category", "run": "category"})
        self._values = sentences.values

    def __call__(self, labels: verdicts.Row, confidence: float = 0.95) -> verdicts.Row:
        values = self._values.loc[:, [tuple(labels[name] for name in SERIES)]]
        table = _long(self._rows, self._is_last, values, labels["across"])
        return _correlate(table, labels["across"], labels["partial"], confidence=confidence).iloc[0].to_dict()

    def commonest_last_score(self) -> tuple[float, float]:
        """The score that most sentences have at the last checkpoints, and their share."""
        shares = self._rows.loc[self._is_last, "score"].value_counts(normalize=True)
        return shares.index[0], shares.iloc[0]

    def everything(self) -> pd.DataFrame:
        varies = self._values.max() > self._values.min()
        chosen = self._values.loc[:, varies] if varies.any() else self._values
        of_series = functools.partial(_under_each_design, self._rows, self._is_last)
        pieces = [(chosen.iloc[:, some],) for some in batches(chosen.shape[1], len(chosen), _ROWS_AT_ONCE)]
        results = pd.concat(in_parallel(of_series, pieces), ignore_index=True)
        return stats.adjust_p_values(results, by=["across", "partial", "scheme"])


def _under_each_design(rows: pd.DataFrame, is_last: pd.Series, values: pd.DataFrame) -> pd.DataFrame:
    """A row for each series and design."""
    results = []
    for across, partial in _DESIGNS:
        table = _long(rows, is_last, values, across)
        result = _correlate(table, across, partial).assign(other_seed=math.nan)
        if (across, partial) != ("checkpoints", "length") and has(result, "estimate"):
            control = _correlate(table, across, partial, y="other_score", resamples=FEWEST_RESAMPLES)
            result["other_seed"] = control["estimate"].where(result["estimate"].notna())
        labels = values.columns.to_frame(index=False).assign(across=across, partial=partial)
        results.append(labels.loc[:, ["across", "partial", *SERIES]].join(result.drop(columns="series")))
    return pd.concat(results).sort_index(kind="stable")


def _long(rows: pd.DataFrame, is_last: pd.Series, values: pd.DataFrame, across: str) -> pd.DataFrame:
    """The rows that a design reads, once for each series, which are numbered in `series`."""
    kept = np.flatnonzero(is_last | (across == "checkpoints"))
    series = np.repeat(np.arange(values.shape[1]), len(kept))
    table = rows.iloc[np.tile(kept, values.shape[1])].reset_index(drop=True)
    return table.assign(series=series, value=values.to_numpy()[kept].ravel("F"))


def _correlate(
    table: pd.DataFrame, across: str, partial: str, y: str = "score", resamples: int = _RESAMPLES, **options: Any
) -> pd.DataFrame:
    return stats.correlate(
        table,
        x="value",
        y=y,
        run="run",
        task="task",
        by="series",
        sentence="sentence",
        along="step" if across == "checkpoints" else None,
        partial="length" if partial == "length" else None,
        resamples=resamples,
        **options,
    )


def sentence_quality(study: Study, asked: str | None) -> Part:
    sentences = None if study.geometry.empty else read_sentences(study, asked, study.decoding)
    if sentences is None or not has(sentences.rows, "score"):
        return Part.left_out(
            _TITLE, missing.geometry(study) if study.geometry.empty else missing.sentences(study), _QUESTION
        )
    correlator = _Correlator(sentences, study.tasks)
    results = study.counting_failed(correlator.everything())
    results["note"] = verdicts.reworded(results["note"], sentences.score)
    results.insert(0, "decoding", study.decoding)
    results.insert(0, "quality", sentences.score)
    score = score_name(sentences.score)

    links = _own_run(study, sentences, asked)
    families = {across: _verdicts(results, across, score, correlator, study) for across in ("sentences", "checkpoints")}
    blocks: list[Block] = []
    cautions = []
    commonest, share = correlator.commonest_last_score()
    if share > 0.5:
        cautions.append(
            f"At the last checkpoint {percent(share)} of sentences tie at a {score} of {commonest:g}, "
            "which leaves little to correlate across them."
        )
    if asked and asked != sentences.score:
        blocks.append(Note(f"Sentences have no {score_name(asked)}, so this section uses {score}."))
    tables = {"sentence_correlations": results}
    if links:
        evidence = [links.summary(), _OWN_RUN, *links.evidence("own_run_sentences")]
        blocks.append(Section("A run's own sentences", evidence))
        tables |= links.tables("own_run_sentences")
    captions = {"sentences": f"{score} across sentences", "checkpoints": f"a sentence's {score} across checkpoints"}
    summaries = [verdicts.table_of(families[key], f"Whether series follow {what}.") for key, what in captions.items()]
    evidence = _evidence(results, score, len(set(sentences.rows["sentence"]))) if has(results, "estimate") else []
    section = Section(_TITLE, [*blocks, Section("Correlations", [*summaries, *evidence])])
    if links and has(links.series, "estimate"):
        answer = links.answer(_OWN_QUESTION, section)
    else:
        meaning = "the strongest ρ, allowing for the pick"
        answer = verdicts.answer_of(_QUESTION, families["sentences"].values(), meaning, section)
    return Part(section, [answer], tables, cautions=cautions)


def _own_run(study: Study, sentences: Sentences, asked: str | None) -> own_run.OwnRun | None:
    """On each run's ranking of the sentences at its last checkpoint. None if every run diverged."""
    others = {name: read_sentences(study, asked, name, sentences.last_files) for name in study.decodings[1:]}
    tables, scores = {}, pd.DataFrame()
    for decoding, found in ({study.decoding: sentences} | others).items():
        if found is None or not any(kept := found.is_last & ~found.rows["run"].isin(list(study.diverged))):
            continue
        place = found.rows.loc[kept, ["task", "run", "sentence"]]
        ranks = found.values.loc[kept].groupby(place["run"]).rank(pct=True)
        every = ranks.columns.to_frame(index=False).merge(place, "cross")
        tables[decoding] = every.assign(value=ranks.to_numpy().ravel("F"))
        if found is sentences:
            ranked = found.rows.loc[kept].groupby("run")[["score", "control"]].rank(pct=True)
            scores = place.assign(**{found.control: ranked["control"]}).assign(**{found.score: ranked["score"]})
    if scores.empty:
        return None
    return own_run.run_test(study, tables, scores, sentences.score, sentences.control, point="sentence")


def _family(table: pd.DataFrame, across: str, partial: str) -> pd.DataFrame:
    return where(table, across=across, partial=partial)


def _verdicts(
    results: pd.DataFrame, across: str, score: str, correlator: _Correlator, study: Study
) -> dict[str, verdicts.Verdict]:
    """By scheme."""
    found, among = {}, len(_family(results, across, "none").dropna(subset="low"))
    for scheme, table in verdicts.schemes(results):
        plain, partial = (_family(table, across, name) for name in ("none", "length"))
        verdict = verdicts.follows(plain, correlator, among, is_barred=study.bars_claims)
        still = int(verdicts.is_clear(partial).sum()) if has(partial, "p") else ""
        verdict = verdict._replace(facts={**verdict.facts, "that follow it, length partialled out": still})
        found[scheme] = verdicts.with_control(verdict, plain, score)
    return found


def _evidence(results: pd.DataFrame, score: str, n_sentences: int) -> list[Block]:
    results = results.assign(starred=verdicts.is_clear(results))
    panels = {title: _family(results, *design) for design, title in _DESIGNS.items()}
    panels = {title: table for title, table in panels.items() if has(table, "estimate")}
    last = {title.replace(", ", ",\n"): verdicts.last_layer(table) for title, table in panels.items()}
    columns = {"p_adjusted": "adjusted p", "other_seed": "against another seed", "n_runs": "runs"}
    caption = f"ρ with a sentence's {score}, pooled over runs. A star marks an adjusted p below 0.05."
    intervals = figures.intervals(
        "sentence-intervals",
        f"The last layer's correlations with a sentence's {score}.",
        last,
        "ρ",
        controls={"other_seed": f"another seed's {score}"},
    )
    return [
        "Across sentences asks whether, at each run's last checkpoint, an indicator ranks "
        f"{count(n_sentences, 'sentence')} as their score does. Across checkpoints follows one sentence "
        "through training, and then averages over sentences; it leaves out any whose score never changes, "
        "and it shares the trend of training, as corpus-level correlations do. Length can move both an "
        "indicator and a score, so each is also given with length partialled out. " + verdicts.generalises(results),
        *figures.overviews("sentence-overview", caption, panels, scale=f"ρ with {score}"),
        Details("The last layer, with intervals", [intervals]),
        *(
            Details(
                f"Every series: {title}",
                [
                    Table(
                        verdicts.listing(table, columns),
                        f"Each series' ρ with {score} {title}, as in sentence_correlations.csv.",
                    )
                ],
            )
            for title, table in panels.items()
        ),
    ]
