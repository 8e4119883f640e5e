"""The page of a fine-tuning, from its tables alone. Loads no JAX."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.paths import PathLike, locate
from ....stats.failures import RECORD
from ....stats.forks import with_forks_as_seeds
from ...estimates.frames import stacked, where
from ...reports.conditions import with_conditions
from ...reports.kit import (
    NO,
    YES,
    Answer,
    Block,
    Page,
    Section,
    Table,
    count,
    interval_of,
    join,
    number,
    percent,
    save_table,
    shortened,
    span,
    verdict,
    write_page,
    write_paper,
)
from ...reports.kit.publishing import publishing
from ...reports.spread import LEVEL, Spread, digits_for, diverged_sentence, fork_cautions
from ...reports.variance import spread_of
from ...store.files import read_own_table, read_parquet
from ...store.folders import refuse_overwriting
from ...store.kinds import MAIN_SET, SENTENCES, TEXT, TRANSLATIONS, WORDS
from ...store.manifest import read_manifest
from .disagreement import between_two_seeds, contested

_LOG = logging.getLogger(__name__)

_NAMES = {
    "accuracy": "accuracy",
    "loss": "loss",
    "f1": "entity F1",
    "precision": "entity precision",
    "recall": "entity recall",
    "macro_f1": "macro F1",
    "bleu": "BLEU",
    "chrf": "chrF++",
}
_UNITS = {SENTENCES: "examples", WORDS: "words", TEXT: "texts", TRANSLATIONS: "translations"}
_MOST_SHOWN = 25
_CHANCE = (
    "A run has left chance once it is more accurate than the commonest label alone, and Cohen's kappa is above zero "
    "by a one-sided test over sentences, at 5% over all its checkpoints. Runs at chance stay in every mean."
)

_Part = tuple[list[Answer], Section]


def write_report(
    study: PathLike,
    out: PathLike | None = None,
    *,
    quality: str | None = None,
    paper: bool = False,
    drop_failed: bool = False,
) -> epath.Path:
    """Writes report.html, variance.csv, disagreements.csv and figures/. `quality` names the score that leads."""
    study = locate(study)
    folder = study if out is None else locate(out)
    if not (study / "quality.csv").exists():
        raise InputError(f"{study} has no quality.csv yet. Repeat the finetune command that began it.")
    if folder.resolve() != study.resolve():
        refuse_overwriting(folder, ["manifest.json", "jobs", "quality.*"])
    report = _Report(study, read_manifest(study) or {}, quality, drop_failed)
    page, tables = report.page()
    with publishing(folder) as store:
        if paper or store.has_paper:
            write_paper(page, report.manifest, store.results)
        for name, table in tables.items():
            save_table(table, store.results / f"{name}.csv")
        path = folder / write_page(page, store.results).name
    _LOG.info("Wrote %s.", path)
    return path


class _Report:
    """Where there are conditions, the answers at the top are of the first."""

    def __init__(self, study: epath.Path, manifest: Mapping[str, Any], value: str | None, drop_failed: bool) -> None:
        self.study, self.manifest, self._drop_failed = study, manifest, drop_failed
        (self.objective,), self.quality = manifest["data"], read_own_table(study / "quality.csv")
        self.scores = [name for name in _NAMES if name in self.quality]
        usual = "loss" if self.objective == TEXT else "accuracy"
        self.value = value or next((name for name in ("f1", "bleu") if name in self.scores), usual)
        if self.value not in self.scores:
            raise InputError(f"--quality cannot be {self.value!r}. Choose from {', '.join(self.scores)}.")
        self.by = ["variant"] if "variant" in self.quality else []
        self.spread = self._spread(self.quality, self.value, self.by)
        self.step = int(self.spread.last.min())
        self.final = where(self.quality, step=self.step)

    def page(self) -> tuple[Page, dict[str, pd.DataFrame]]:
        tables = {"variance": self._every_score()}
        parts = [self._spread_part(tables["variance"])]
        if "p_chance" in self.quality:
            parts.append(self._chance_part())
        has_fellows = len(self.final) > len(self.spread.names)
        if has_fellows and (self.study / "predictions.parquet").exists():
            part, tables["disagreements"] = self._disagreement_part()
            parts.append(part)
        flags, runs = self.manifest["flags"], count(self.quality.loc[:, "run"].nunique(), "run")
        sections = [*(section for _, section in parts), *self._further_sets(), self._recipe_section()]
        page = Page(
            f"Fine-tuning {epath.Path(flags['model']).name}",
            subtitle=f"{runs} on {count(self.manifest['data'][self.objective]['examples'], 'example')}, scored on "
            f"{self.manifest['test']['examples']:,} others.",
            answers=[answer for answers, _ in parts for answer in answers],
            picture=self.spread.curves_figure()
            if self.quality.loc[:, "step"].nunique() > 1
            else self.spread.seeds_figure(),
            cautions=list(self._cautions()),
            sections=sections,
            methods=[self._recipe(), *self.spread.methods(), *[_CHANCE] * ("p_chance" in self.quality)],
        )
        if self.by:
            final = self.final.assign(**{RECORD: self.final[self.value].isna()})
            options = {"drop_failed": self._drop_failed, "drawn": self.manifest["start"].get("drawn")}
            page, more = with_conditions(page, with_forks_as_seeds(final), self.value, [], "step", **options)
            tables |= more
        return page, tables

    def _spread(self, table: pd.DataFrame, value: str, by: list[str]) -> Spread:
        bounds = None if value == "loss" else (0, 100) if value in ("bleu", "chrf") else (0, 1)
        spread = spread_of(table, value, "run", None, "step", by, bounds, drop_failed=self._drop_failed)
        return dataclasses.replace(spread, quantity=_NAMES[value])

    def _every_score(self) -> pd.DataFrame:
        def intervals(score: str) -> pd.DataFrame:
            spread = self.spread if score == self.value else self._spread(self.quality, score, self.by)
            rows = spread.intervals.assign(series=spread.intervals["series"].map(spread.names.get)).drop(columns="task")
            return rows.rename(columns={"series": "variant"}) if self.by else rows.drop(columns="series")

        return stacked({score: intervals(score) for score in self.scores}, "score")

    def _spread_part(self, intervals: pd.DataFrame) -> _Part:
        before = self.manifest.get("before") or {}
        rows = [
            {"score": _NAMES[row["score"]], **{name: row[name] for name in self.by}}
            | ({"before": number(before[row["score"]], digits_for(row))} if before else {})
            | {"mean [95%]": interval_of(row, digits_for(row))}
            | {"next seed": span(row["next_low"], row["next_high"], digits_for(row))}
            for row in where(intervals, step=self.step).to_dict("records")
        ]
        text = "Intervals are over seeds, on these test examples. Other examples would shift all runs together."
        blocks: list[Block] = [
            text,
            self.spread.seeds_figure(),
            Table(pd.DataFrame(rows), f"At step {self.step:,}. variance.csv has every step."),
        ]
        section = Section("The spread over seeds", blocks)
        row = self.spread.final_intervals.iloc[0]
        values = where(self.spread.final, series=row["series"])["value"]
        digits, name = (
            digits_for(row),
            _NAMES[self.value] + f" under {self.spread.names[row['series']]}" * bool(self.by),
        )
        extremes = (
            f"From {number(values.min(), digits)} to {number(values.max(), digits)}"
            if len(values) > 1
            else count(len(values), "run")
        )
        answers = [
            Answer("How do the runs score?", extremes, interval_of(row, digits), f"mean {name}", section=section)
        ]
        if row[["next_low", "next_high"]].notna().all():
            furthest = max(row["estimate"] - row["next_low"], row["next_high"] - row["estimate"])
            reach = f"Within {number(furthest, digits)} of that"
            ends = span(row["next_low"], row["next_high"], digits)
            answers.append(
                Answer("What would the next seed give?", reach, ends, "95% prediction interval", section=section)
            )
        if before:
            change = row[["estimate", "low", "high"]].astype(float) - before[self.value]
            found = verdict(change["low"], change["high"], side="below" if self.value == "loss" else "above")
            question = "Are they better than the starting model?"
            answers.append(Answer(question, found, interval_of(change, digits), f"change in {name}", section=section))
        return answers, section

    def _chance(self) -> Any:
        """For each run, the first trained checkpoint at which it was above chance, and whether it still is."""
        trained = self.quality.loc[self.quality["step"] > 0]
        above = trained.loc[trained["p_chance"] < LEVEL / max(trained.loc[:, "step"].nunique(), 1)]
        runs = self.final.loc[:, ["run", self.value]].assign(
            left_at=self.final["run"].map(above.groupby("run")["step"].min())
        )
        return runs.assign(is_above=runs["run"].isin(where(above, step=self.step)["run"]))

    def _chance_part(self) -> _Part:
        runs = self._chance()
        never, fallen = runs.loc[runs["left_at"].isna()], runs.loc[runs["left_at"].notna() & ~runs["is_above"]]
        blocks: list[Block] = [_CHANCE]
        if len(never):
            blocks.append(f"Never left chance: {join(never['run'], most=len(never))}.")
        if len(fallen):
            blocks.append(f"Left it, but diverged or fell back: {join(fallen['run'], most=len(fallen))}.")
        if not self.by and 0 < runs["is_above"].sum() < len(runs):
            mean = number(runs.loc[runs["is_above"], self.value].mean(), 3)
            blocks.append(f"The other runs have a mean {_NAMES[self.value]} of {mean}.")
        shown = {
            "run": runs["run"],
            _NAMES[self.value]: runs[self.value],
            "above chance by step": [number(step, 0) for step in runs["left_at"]],
        }
        section = Section(
            "Runs at chance",
            [
                *blocks,
                Table(pd.DataFrame(shown), "Each run's last score. The tests are p_chance in quality.csv.", digits=3),
            ],
        )
        left = f"{len(runs) - len(never)} of {len(runs)}"
        return [
            Answer("Did every run leave chance?", NO if len(never) else YES, left, "runs did", section=section)
        ], section

    def _disagreement_part(self) -> tuple[_Part, pd.DataFrame]:
        predictions, test = (read_parquet(self.study / f"{name}.parquet") for name in ("predictions", "test"))
        predictions, units = where(predictions, step=self.step), _UNITS[self.objective]
        groups = dict(list(predictions.groupby("variant", sort=False))) if self.by else {"": predictions}
        table = stacked({variant: contested(rows, test) for variant, rows in groups.items()}, "variant")
        variant, first = next(iter(groups.items()), ("", predictions))
        shown = where(table, variant=variant).drop(columns=["variant", "example", "word", "where"], errors="ignore")
        total, under = len(first) // max(first.loc[:, "run"].nunique(), 1), f" under {variant}" * bool(variant)
        text = f"At least one run{under} differs from the others on {len(shown):,} of the {total:,} {units}."
        if self.objective == TEXT:
            text = f"These are the texts whose loss{under} varies most between runs."
        shown = shown.head(_MOST_SHOWN).map(lambda cell: shortened(cell, 160) if isinstance(cell, str) else cell)
        listing = Table(
            shown.rename(
                columns=lambda name: name.replace("n_", "runs: ").replace("_", " ").replace("runs: runs", "runs")
            ),
            "The most contested. All are in disagreements.csv.",
        )
        section, answers = Section("Where seeds disagree", [text, listing] if len(shown) else [text]), []
        if "prediction" in first and first.loc[:, "run"].nunique() > 1:
            share = between_two_seeds(first)
            often, meaning = f"On {percent(share['estimate'])} of {units}", f"share of predictions that differ{under}"
            answers.append(
                Answer("How often do two seeds disagree?", often, interval_of(share, 3), meaning, section=section)
            )
        return (answers, section), table if self.by else table.drop(columns="variant")

    def _further_sets(self) -> Iterator[Section]:
        if (self.study / "evaluations.csv").exists():
            tables = {MAIN_SET: self.quality} | {
                name: read_own_table(self.study / "evaluations" / name / "quality.csv")
                for name in self.manifest["evaluations"]
            }
            spread = self._spread(stacked(tables, "set"), self.value, ["set", *self.by])
            caption = f"The last {_NAMES[self.value]} on each set. Every run's is in evaluations.csv."
            yield Section("Further sets", [Table(spread.listing().rows, caption)])

    def _cautions(self) -> Iterator[str]:
        if diverged := self.manifest.get("diverged"):
            yield diverged_sentence(diverged)
        yield from fork_cautions(set(self.quality["run"]))
        n_runs, steps = self.manifest["n_runs"], self.manifest["flags"]["steps"]
        if self.step < steps or len(self.final) < n_runs:
            yield f"Unfinished: these are {len(self.final)} of {n_runs} runs, at step {self.step:,} of {steps:,}."
        if "p_chance" in self.quality and (stuck := (~self._chance().dropna(subset=self.value)["is_above"]).sum()):
            yield f"{count(stuck, 'run')} ended at chance. The intervals include them, and so are rough."
        for fate, said in {"cut": "cut short", "skip": "left out"}.items():
            if long := self.manifest["test"].get(fate):
                yield f"Test examples that were too long, and {said}: {long:,}."

    def _recipe(self) -> str:
        flags = self.manifest["flags"]
        adapters = f", through adapters of rank {flags['adapter_rank']}" * bool(flags["adapter_rank"])
        frozen = f", with {join(flags['freeze'])} frozen" * bool(flags["freeze"])
        conditions = f" Conditions overrule those values: {join(flags['condition'])}." * bool(flags["condition"])
        return (
            f"{flags['model']} was fine-tuned{adapters}{frozen} for {flags['steps']:,} steps of {flags['batch_size']} "
            f"examples, by AdamW with a peak rate of {flags['learning_rate']:g}, {flags['warmup_steps']:,} steps of "
            f"warm-up, {flags['decay']} decay and a dropout of {flags['dropout']:g}.{conditions}"
        )

    def _recipe_section(self) -> Section:
        counts = {
            "training": self.manifest["data"][self.objective],
            MAIN_SET: self.manifest["test"],
            **self.manifest.get("evaluations", {}),
        }
        names = {"in_test": "dropped: also in a test set", "cut": "too long: cut", "skip": "too long: left out"}
        table = pd.DataFrame.from_dict(counts, orient="index").drop(columns="digest").fillna(0).astype(int)
        table = table.rename(columns=lambda name: names.get(name, name.replace("_", " "))).reset_index(names="set")
        sources = {"initialisation": "any new weights", "order": "the order of the data", "dropout": "dropout's masks"}
        varied = f"Seeds may differ in {join(sources[stream] for stream in self.manifest['flags']['vary'])}."
        return Section("Recipe and data", [f"{self._recipe()} {varied}", Table(table, "What each set holds.")])
