"""Question 4: do forced and beam decoding give the same series?"""

import numpy as np
import pandas as pd

from ..... import stats
from ....estimates.frames import where
from ....reports.kit import (
    CANNOT_TELL,
    NO,
    RUNS_FAILED,
    TOO_FEW,
    YES,
    Answer,
    Block,
    Curves,
    Details,
    Figure,
    Section,
    Table,
    number,
    palette,
    percent,
    too_few,
)
from . import figures, missing, verdicts
from .part import Part
from .study import SERIES, Study, has

_TITLE = "Forced against beam"
_QUESTION = "Do forced and beam decoding give the same series?"
_CLOSE = 0.9  # Two series with a correlation above this are said to move alike.
_KEYS = ["transform", *SERIES]


def forced_against_beam(study: Study) -> Part:
    sides = [
        study.geometry.loc[study.geometry["decoding"] == name].drop(columns="decoding").rename(columns={"value": name})
        for name in ("forced", "beam")
    ]
    keys = ["task", "run", "step", *SERIES]
    table = sides[0].loc[:, [*keys, "forced"]].merge(sides[1].loc[:, [*keys, "beam"]], on=keys)
    if table.empty:
        return Part.left_out(_TITLE, missing.both_decodings(study), _QUESTION)

    runs = pd.concat([_per_run(table, transform) for transform in ("levels", "successive")], ignore_index=True)
    runs = runs.merge(_gaps(table), on=[*SERIES, "run"])
    pooled = study.counting_failed(verdicts.pool(runs, _KEYS)).drop(columns=["p", "p_adjusted"])  # Zero is no question.
    pooled = pooled.merge(runs.groupby(_KEYS)["gap"].median().reset_index(), on=_KEYS)
    tables = {"decodings": pooled, "decodings_by_run": runs}
    levels, level_runs = (rows.loc[rows["transform"] == "levels"] for rows in (pooled, runs))
    families = {
        scheme: _verdict(study, family, where(level_runs, scheme=scheme)) for scheme, family in verdicts.schemes(levels)
    }
    blocks: list[Block] = [verdicts.table_of(families, "Whether the two decodings' series move alike, by scheme.")]
    if has(levels, "estimate"):
        blocks += _evidence(study, table, pooled, runs)
    section = Section(_TITLE, blocks)
    # They give the same series only if they do under every scheme, so the weakest answers.
    scheme, weakest = max(families.items(), key=lambda pair: _weakness(pair[1]))
    meaning = f"the mean ρ between them, under {scheme}" if weakest.number else str(weakest.facts["note"])
    return Part(section, [Answer(_QUESTION, weakest.said, weakest.number, meaning, section=section)], tables)


def _weakness(verdict: verdicts.Verdict) -> tuple[bool, bool, float]:
    return not verdict.said.startswith(YES), verdict.said != YES, verdict.size


def _per_run(table: pd.DataFrame, transform: str) -> pd.DataFrame:
    runs = stats.correlate_runs(
        table, x="forced", y="beam", run="run", along="step", task="task", by=SERIES, transform=transform
    )
    runs.insert(0, "transform", transform)
    return runs


def _gaps(table: pd.DataFrame) -> pd.DataFrame:
    """Mean |forced − beam| as a share of the beam series' range: a correlation is blind to an offset."""
    series = table.assign(gap=abs(table["forced"] - table["beam"])).groupby([*SERIES, "run"])
    spans = series.agg(gap=("gap", "mean"), low=("beam", "min"), high=("beam", "max")).reset_index()
    span = spans["high"] - spans["low"]
    return spans.loc[:, [*SERIES, "run"]].assign(gap=spans["gap"] / span.where(span > 0))


def _verdict(study: Study, family: pd.DataFrame, runs: pd.DataFrame) -> verdicts.Verdict:
    """Its size is how far the mean ρ falls short of 1."""
    defined = family.dropna(subset="estimate")
    if defined.empty:
        return verdicts.Verdict(CANNOT_TELL, {"note": verdicts.usual_note(runs)})

    # One average for each run, so that the verdict picks no series.
    runs = runs.dropna(subset="estimate")
    z = stats.fisher_z(runs["estimate"].to_numpy(), runs["n_points"].to_numpy())
    means = runs.assign(z=z).pivot_table("z", ["scheme", "task", "run"], aggfunc="mean").reset_index()
    (mean,) = study.counting_failed(verdicts.pool_z(means, ["scheme"])).to_dict("records")
    if study.bars_claims:
        said = RUNS_FAILED
    elif mean["low"] > _CLOSE:
        said = YES if all(defined["low"] > _CLOSE) else f"{YES}, on average"
    elif len(means) > 1 and all(runs["estimate"] > 1 - 1e-9):
        said = f"{YES}, in every run"
    elif np.tanh(stats.fisher_z(np.ones(len(runs)), runs["n_points"].to_numpy()).mean()) <= _CLOSE:
        said = too_few("checkpoints")  # Even ρ = 1 is capped below that.
    elif mean["high"] < _CLOSE:
        said = f"{NO}, only in part" if mean["low"] > 0 else NO
    else:
        said = TOO_FEW
    weakest = verdicts.largest(defined, -defined["estimate"])
    known = {
        "series": len(defined),
        "mean ρ [95%]": verdicts.with_interval(mean),
        "next seed": verdicts.next_seed(mean),
        "over": verdicts.over(mean),
        "median gap, of a series' range": percent(np.median(runs["gap"])),
        "the weakest": verdicts.name(weakest),
        "its ρ [95%]": verdicts.with_interval(weakest),
        "allowing for the pick": verdicts.picked(weakest, len(defined), verdicts.repool(runs, _KEYS)),
    }
    return verdicts.Verdict(said, known, verdicts.with_interval(mean), 1 - mean["estimate"])


def _evidence(study: Study, table: pd.DataFrame, pooled: pd.DataFrame, runs: pd.DataFrame) -> list[Block]:
    panels = dict(list(pooled.dropna(subset="estimate").groupby("transform")))
    levels = panels["levels"]

    single = runs.loc[runs["transform"] == "levels"].dropna(subset="estimate")
    last = verdicts.last_layer(single)["estimate"].to_numpy()
    listing = verdicts.listing(levels.assign(gap=levels["gap"].map(percent)), {"gap": "gap"})
    return [
        "Under forced decoding the decoder reads the reference, and under beam decoding its own hypothesis. "
        f"Spearman's ρ between the two is taken along each run's checkpoints, and above {_CLOSE} they are "
        "said to move alike. As ρ ignores an offset, the gap gives their mean absolute difference too. Among "
        f"the last layer's {len(last)} series of single runs, the median ρ is {number(np.median(last), 3)} "
        f"and the lowest {number(min(last), 3)}. {verdicts.generalises(levels)}",
        *figures.overviews(
            "decodings-overview",
            "ρ between forced and beam decoding, pooled over runs. Successive changes are the sterner test, "
            "as they leave out a steady drift.",
            {str(name): rows for name, rows in panels.items()},
            scale="ρ, forced with beam",
        ),
        _examples(table, levels, study.tasks),
        Details(
            "Every series: levels", [Table(listing, "Each series' ρ between the two decodings, as in decodings.csv.")]
        ),
    ]


def _examples(table: pd.DataFrame, levels: pd.DataFrame, tasks: dict[str, str]) -> Figure:
    panels = []
    for scheme, family in verdicts.schemes(levels):
        ranked = family.sort_values("estimate").to_dict("records")
        for kind, series in [("median", ranked[len(ranked) // 2]), ("weakest", ranked[0])]:
            rows = verdicts.rows_of(table, series, SERIES)
            rows = rows.loc[rows["run"] == rows.groupby("task")["run"].transform("min")]
            rows = rows.melt(["task", "run", "step"], ["beam", "forced"], "decoding")
            rows["forced"] = rows["decoding"] == "forced"
            title = f"{scheme}, {kind}\n{verdicts.name(series)}"
            panels.append(
                Curves(
                    rows,
                    "step",
                    series="task",
                    run="run",
                    hollow="forced",
                    title=title,
                    xlabel="step",
                    ylabel=series["indicator"],
                )
            )
    caption = "The series of median and of weakest agreement, for one seed of each task. Solid lines are beam decoding."
    return Figure("decodings-examples", caption, panels, looks=palette(tasks.values()))
