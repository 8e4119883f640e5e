"""Question 1: when a seed is ahead of its siblings in quality, is an indicator ahead too?"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from scipy import special

from ..... import stats
from .....stats.own_run import POWER
from ....estimates.frames import stacked, where
from ....estimates.geometry import flatten_rounding
from ....reports.kit import (
    CANNOT_TELL,
    NO,
    RUNS_FAILED,
    TOO_FEW,
    YES,
    Answer,
    Block,
    Details,
    Section,
    Table,
    count,
    number,
    p_cell,
)
from . import figures, missing, verdicts
from .part import Part
from .study import SERIES, Study, has, score_name
from .verdicts import LEVEL, WEAK, Row, Verdict

_TITLE = "The own-run test"
_QUESTION = "Does an indicator follow its own run's quality better than another seed's?"
_CONTROL = {"scheme": "", "layer": -1, "term": "", "indicator": ""}
_ENOUGH_SEEDS = 5  # The fewest with which a single task has 100 permutations.


@dataclasses.dataclass(frozen=True)
class OwnRun:
    """The own-run test under each decoding, the one that the page shows first.

    Attributes:
        series: A row for each decoding and series.
        controls: A row for each decoding: the positive control, held to the same bar as that decoding's series.
        score: What the series were set against.
        control: The score that stood in for an indicator.
        unit: What the runs were compared at: "checkpoint" or "sentence".
        is_barred: Whether runs diverged, so that there are no p-values.
    """

    series: pd.DataFrame
    controls: pd.DataFrame
    score: str
    control: str
    unit: str
    is_barred: bool

    def tables(self, name: str) -> dict[str, pd.DataFrame]:
        controls = self.controls.assign(control=self.control)
        return {name: self.series.assign(quality=self.score), f"{name}_control": controls.assign(quality=self.score)}

    def by_decoding(self) -> dict[str, Verdict]:
        return {
            f"{control['decoding']} decoding": self._verdict(where(self.series, decoding=control["decoding"]), control)
            for control in self.controls.to_dict("records")
        }

    def summary(self) -> Table:
        caption = (
            f"Whether series follow their own run's {score_name(self.score)}. The positive control is "
            f"{self._control_name()}, tested as one more series."
        )
        return verdicts.table_of(self.by_decoding(), caption)

    def answer(self, question: str, section: Section) -> Answer:
        """Under the decoding that the page shows, with any other that answers otherwise."""
        (_, shown), *others = self.by_decoding().items()
        meaning = "the strongest link, allowing for the pick"
        if shown.said == NO:
            meaning += f"; all lie within ±{WEAK}"
        elif shown.said == TOO_FEW and shown.found:
            meaning += "; but the test misses its positive control"
        meaning += "".join(f". Under {name}: {one.said.lower()}" for name, one in others if one.said != shown.said)
        return verdicts.answer_of(question, [shown], meaning, section)

    def evidence(self, name: str) -> list[Block]:
        """`name` is that of its tables."""
        marked = self.series.assign(starred=is_found(self.series))
        panels = {f"{decoding} decoding": where(marked, decoding=decoding) for decoding in self.controls["decoding"]}
        panels = {title: rows for title, rows in panels.items() if has(rows, "estimate")}
        if not panels:
            return []
        score, stem = score_name(self.score), name.replace("_", "-")
        caption = f"Each series' link to its own run's {score}. A star marks a family p of at most 0.05."
        last = {title: verdicts.last_layer(rows) for title, rows in panels.items()}
        columns = {"p_family": "family p", "detectable": "detectable"}
        return [
            *figures.overviews(f"{stem}-overview", caption, panels, scale=f"link to own {score}"),
            Details(
                "The last layer, with intervals",
                [figures.intervals(f"{stem}-intervals", "The last layer's links.", last, "link", controls={})],
            ),
            *(
                Details(
                    f"Every link: {title}",
                    [
                        Table(
                            verdicts.listing(rows, columns),
                            f"Each series' link to its own run's {score}, as in {name}.csv.",
                        )
                    ],
                )
                for title, rows in panels.items()
            ),
        ]

    def _verdict(self, family: pd.DataFrame, control: Row) -> Verdict:
        tested = family.dropna(subset="estimate" if self.is_barred else "p_family")
        if tested.empty:
            if pd.notna(control["estimate" if self.is_barred else "p_family"]):
                return Verdict(CANNOT_TELL, {"note": verdicts.usual_note(family)})
            return Verdict(TOO_FEW, {"note": verdicts.usual_note(family), **self._needs(family)})

        found = tested.loc[is_found(tested)]
        candidates = found if len(found) else tested
        top = verdicts.largest(candidates, candidates["estimate"].abs())
        if self.is_barred:
            said = RUNS_FAILED
        elif not control["p_family"] <= LEVEL:
            said = TOO_FEW
        else:
            said = YES if len(found) else NO if verdicts.is_weak(tested) else TOO_FEW
        detectable = tested.loc[:, "detectable"].median()
        picked = verdicts.with_interval({**top, "low": top["family_low"], "high": top["family_high"]})
        known = {
            "series": len(tested),
            "that pass": "" if self.is_barred else len(found),
            "the strongest": f"{top['scheme']} {verdicts.name(top)}",
            "its link [95%]": verdicts.with_interval(top),
            "allowing for the pick": picked if pd.notna(top["family_low"]) else "",
            "its family p": p_cell(top["p_family"]),
            "the control's link [95%]": verdicts.with_interval(control),
            "the control's family p": p_cell(control["p_family"]),
            "link found four times in five": number(detectable) if detectable < 1 else "none",
            "over": f"{top['generalises_over']} ({count(top['n_runs'], 'run')}, {count(top['n_points'], self.unit)})",
            **(self._needs(tested) if said == TOO_FEW else {}),
        }
        return Verdict(said, known, picked, abs(top["estimate"]), len(found), len(tested))

    def _control_name(self) -> str:
        if self.control == self.score:
            return f"{score_name(self.score)} against itself, for want of a second score"
        return f"a run's own {score_name(self.control)}"

    def _needs(self, family: pd.DataFrame) -> dict[str, str]:
        """The design that finds a modest link. What can be found falls with the root of Σ (seeds - 1) (points - 1)."""
        n_tasks, n_runs, n_points = (
            max(int(family.loc[:, name].max()), 1) for name in ("n_tasks", "n_runs", "n_points")
        )
        seen = family.loc[:, "detectable"].median()
        target = min(WEAK, seen / 2) if seen <= WEAK else WEAK
        # Independent points would need this many. The study's own figure allows for their memory too.
        needed = ((special.ndtri(1 - LEVEL / 2 / len(family)) + special.ndtri(POWER)) / target) ** 2
        if pd.notna(seen):
            needed = max(needed, (n_runs - n_tasks) * (n_points - 1) * (seen / target) ** 2)
        seeds = max(math.ceil(n_runs / n_tasks), _ENOUGH_SEEDS)
        points = max(math.ceil(needed / (n_tasks * (seeds - 1))) + 1, n_points)
        design = f"{seeds} seeds a task and {count(points, self.unit)}"
        if points > n_points > 2:
            design += f", or {math.ceil(needed / (n_tasks * (n_points - 1))) + 1} seeds and the present {n_points}"
        return {"what it takes": f"about {design}, to find a link of {number(target)}"}


def is_found(results: pd.DataFrame) -> pd.Series:
    """The test is exact, so a p that lands on the level counts."""
    return results.loc[:, "p_family"] <= LEVEL


def control_for(score: str, scores: list[str]) -> str:
    """A second measure of the same translations, which must follow the first if anything does."""
    return next((name for name in ("chrf", "bleu", "comet", *scores) if name in scores and name != score), score)


def run_test(
    study: Study, tables: Mapping[str, pd.DataFrame], scores: pd.DataFrame, score: str, control: str, *, point: str
) -> OwnRun:
    """`tables` has each decoding's task, run, `point`, SERIES and value; `scores` has task, run, `point` and both."""
    place = ["task", "run", point]
    role: dict[str, Any] = {"along": point} if point == "step" else {"sentence": point}
    y = scores.loc[:, place].assign(score=scores[score])
    stand_in = scores.loc[:, place].assign(**_CONTROL, value=scores[control])

    def test(table: pd.DataFrame) -> pd.DataFrame:
        table = table.loc[:, [*place, *SERIES, "value"]].merge(y, "left", place)
        result = stats.own_run_test(table, x="value", y="score", run="run", task="task", by=SERIES, **role)
        return result.assign(note=verdicts.reworded(result["note"], score))

    series = {decoding: test(table) for decoding, table in tables.items()}
    controls = {
        decoding: where(test(pd.concat([table, stand_in])), **_CONTROL).drop(columns=[*SERIES, "p_adjusted"])
        for decoding, table in tables.items()
    }
    unit = "checkpoint" if point == "step" else point
    series, controls = (study.counting_failed(stacked(results, "decoding")) for results in (series, controls))
    return OwnRun(series, controls, score, control, unit, study.bars_claims)


def own_run(study: Study) -> Part:
    if reason := missing.corpus_tables(study):
        return Part.left_out(_TITLE, reason, _QUESTION)
    # A diverged run would cut every other seed of its task short.
    geometry, quality = (
        table.loc[~table["run"].isin(list(study.diverged))] for table in (study.geometry, study.quality)
    )
    if geometry.empty:
        return Part.left_out(_TITLE, missing.seeds("a run that did not diverge"), _QUESTION)
    geometry = geometry.assign(value=flatten_rounding(geometry, ["task", "decoding", *SERIES]))
    score = str(study.score)
    tables = {decoding: where(geometry, decoding=decoding) for decoding in study.decodings}
    tables = {decoding: table for decoding, table in tables.items() if len(table)}
    result = run_test(study, tables, quality, score, control_for(score, study.scores), point="step")
    on_decodings = (
        " Under beam decoding the indicator and the score come from the same translations, so a link may only reflect "
        "what was written. Under forced decoding every seed reads the same references."
    )
    blocks: list[Block] = [
        result.summary(),
        "All seeds of a task rise along much the same curve, which makes almost anything correlate with quality. This "
        "test removes that curve. The link is the correlation between how far a seed is ahead of its siblings in "
        f"{score_name(score)} and how far in the indicator, with slow drifts damped and each stretch of training "
        "weighted alike. Its p comes from pairing each seed's indicator with other seeds' scores, or with under 100 "
        "such pairings, from flipping the signs of blocks of steps. The family p allows for every series of that "
        "decoding, as does the interval that allows for the pick; the others hold one at a time. Noise in the score "
        "shrinks every link, the control's too." + (on_decodings if "beam" in tables else ""),
        *result.evidence("own_run"),
    ]
    section = Section(_TITLE, blocks)
    return Part(section, [result.answer(_QUESTION, section)], result.tables("own_run"))
