"""Question 2: does an indicator follow the quality of single sentences?"""

import functools

import pandas as pd

from ... import stats
from ..frames import where
from ..reporting import Block, Details, Finding, Note, Section, Table, count, number, percent
from . import figures, verdicts
from .answer import Answer
from .corpus_statistics import other_seeds
from .sentence_table import Sentences, read_sentences
from .study import SERIES, Study, has, score_name

_TITLE = "Sentence-level quality"
_LABEL = "Does an indicator follow the quality of single sentences?"
_RESAMPLES = 300  # The default interval needs only their standard deviation, which these give within 4%.
_DESIGNS = {
    ("sentences", "none"): "across sentences",
    ("sentences", "length"): "across sentences, length partialled out",
    ("checkpoints", "none"): "across checkpoints",
    ("checkpoints", "length"): "across checkpoints, length partialled out",
}


class _Correlator:
    """Correlates one series at a time, so that the long table is never in memory."""

    def __init__(self, sentences: Sentences, tasks: dict[str, str]) -> None:
        rows = sentences.rows
        lent = rows.loc[:, ["run", "step", "sentence", "score"]].rename(
            columns={"run": "other", "score": "other_score"}
        )
        rows = rows.merge(other_seeds(tasks, most=1), "left", "run").merge(lent, "left", ["other", "step", "sentence"])
        last_step = rows["step"].where(rows["score"].notna()).groupby(rows["run"]).transform("max")
        self._is_last = rows["step"] == last_step
        self._rows = rows.drop(columns="other").astype({"task": "category", "run": "category"})
        self._values = sentences.values

    def __call__(self, labels: verdicts.Row, confidence: float = 0.95, y: str = "score") -> verdicts.Row:
        table = self._rows.assign(value=self._values[tuple(labels[name] for name in SERIES)])
        is_along = labels["across"] == "checkpoints"
        result = stats.correlate(
            table if is_along else table.loc[self._is_last],
            x="value",
            y=y,
            run="run",
            task="task",
            sentence="sentence",
            along="step" if is_along else None,
            partial="length" if labels["partial"] == "length" else None,
            confidence=confidence,
            resamples=_RESAMPLES,
        )
        return {**labels, **result.iloc[0].to_dict()}

    def commonest_last_score(self) -> tuple[float, float]:
        """The score that most sentences have at the last checkpoints, and their share."""
        shares = self._rows.loc[self._is_last, "score"].value_counts(normalize=True)
        return shares.index[0], shares.iloc[0]

    def everything(self) -> pd.DataFrame:
        results = []
        varies = self._values.max() > self._values.min()
        for series in self._values.columns[varies] if varies.any() else self._values.columns:
            for across, partial in _DESIGNS:
                labels = {"across": across, "partial": partial, **dict(zip(SERIES, series, strict=True))}
                result = self(labels)
                has_control = (across, partial) == ("checkpoints", "none") and pd.notna(result["estimate"])
                control = self(labels, y="other_score")["estimate"] if has_control else float("nan")
                results.append({**result, "other_seed": control})
        return stats.adjust_p_values(pd.DataFrame(results), by=["across", "partial", "scheme"])


def sentence_quality(study: Study, asked: str | None) -> Answer:
    sentences = None if study.geometry.empty else read_sentences(study, asked)
    if sentences is None or not has(sentences.rows, "score"):
        return Answer.left_out(_TITLE, "the study has no scored sentences in sentences/", _LABEL)
    correlator = _Correlator(sentences, study.tasks)
    results = correlator.everything()
    results["note"] = results["note"].str.replace("score is", f"{sentences.score} is")
    results["note"] = results["note"].str.replace("value is", "the indicator is")
    results.insert(0, "decoding", study.decoding)
    results.insert(0, "quality", sentences.score)
    score = score_name(sentences.score)

    headlines, blocks = [], list[Block]()
    for scheme, table in verdicts.schemes(results):
        family = functools.partial(_family, table)
        across, along = (
            _verdict(family(design, "none"), family(design, "length"), what, correlator)
            for design, what in [
                ("sentences", f"{score} across sentences"),
                ("checkpoints", f"a sentence's {score} across checkpoints"),
            ]
        )
        headlines.append(f"Under {scheme}, {across}.")
        blocks.append(
            Finding(f"{headlines[-1]}\n{along[0].upper()}{along[1:]}{_control(family('checkpoints', 'none'))}.")
        )
    commonest, share = correlator.commonest_last_score()
    if share > 0.5:
        headlines.append(
            f"At the last checkpoint {percent(share)} of sentences tie at a {score} of {commonest:g}, "
            "which leaves little to correlate across them."
        )
        blocks.append(Note(headlines[-1]))
    if asked and asked != sentences.score:
        blocks.append(Note(f"Sentences have no {score_name(asked)}, so this section uses {score}."))
    if has(results, "estimate"):
        blocks += _evidence(results, score, len(set(sentences.rows["sentence"])))
    return Answer(Section(_TITLE, blocks), headlines, _LABEL, {"sentence_correlations": results})


def _family(table: pd.DataFrame, across: str, partial: str) -> pd.DataFrame:
    return where(table, across=across, partial=partial)


def _verdict(plain: pd.DataFrame, partial: pd.DataFrame, what: str, correlator: _Correlator) -> str:
    clear = int(verdicts.is_clear(partial).sum())
    does = {0: "none is shown to", 1: "1 does"}.get(clear, f"{clear} do")
    is_news = has(partial, "p") and (clear or any(verdicts.is_clear(plain)))
    return verdicts.follows(plain, what, correlator) + (f"; with length partialled out, {does}" if is_news else "")


def _control(family: pd.DataFrame) -> str:
    both = family.dropna(subset=["estimate", "other_seed"])
    if both.empty:
        return ""
    own, other = (number(verdicts.median_size(both, column)) for column in ("estimate", "other_seed"))
    return f". There the median size of ρ is {own}, and {other} with another seed's score for the same sentence"


def _evidence(results: pd.DataFrame, score: str, n_sentences: int) -> list[Block]:
    results = results.assign(starred=verdicts.is_clear(results))
    panels = {title: _family(results, *design) for design, title in _DESIGNS.items()}
    panels = {title: table for title, table in panels.items() if has(table, "estimate")}
    last = {title.replace(", ", ",\n"): verdicts.last_layer(table) for title, table in panels.items()}
    columns = {"p_adjusted": "adjusted p", "n_runs": "runs"}
    caption = f"ρ with a sentence's {score}, pooled over runs. A star marks an adjusted p below 0.05."
    intervals = figures.intervals(
        "sentence-intervals",
        f"The last layer's correlations with a sentence's {score}.",
        last,
        marks={"other_seed": f"another seed's {score}"},
        label="ρ",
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
                [Table(verdicts.listing(table, columns), "All of them are in sentence_correlations.csv.")],
            )
            for title, table in panels.items()
        ),
    ]
