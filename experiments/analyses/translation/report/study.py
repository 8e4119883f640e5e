"""Reads and checks the tables of a study folder."""

import dataclasses
import difflib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ..... import stats
from .....checkpoints.paths import locate
from .....stats.checks import numeric_column
from ....estimates.frames import groups_of
from ....estimates.geometry import SERIES, flatten_rounding
from ....estimates.numbering import varies_initialisation
from ....estimates.ranks import is_term_of_part
from ....reports.kit import join
from ....store.diverged import RUN_LABELS, labels_of, with_empty_rows
from ....store.files import read_any_table
from ....store.kinds import LANGUAGE_MODEL
from ....store.manifest import read_manifest

SCORES = {"bleu": "BLEU", "chrf": "chrF++", "comet": "COMET", "loss": "held-out loss"}  # By preference.
_LABELS = ["task", "run", "decoding", "scheme", "term", "indicator"]
_CLAIMS = ["p", "p_adjusted", "p_family", "excess_p", "excess_p_adjusted", "next_low", "next_high"]
_EXTENSIONS = ["csv", "csv.gz", "tsv", "tsv.gz", "parquet"]


@dataclasses.dataclass(frozen=True)
class Study:
    """A study's tables. An absent one is empty, and has its usual columns.

    Attributes:
        folder: Where they were read.
        geometry: task, run, step, decoding, the SERIES columns and value, which is never missing.
        quality: task, run, step and the scores.
        training: task, run, step and the training loss.
        manifest: As saved.
        scores: The columns of `quality` that hold scores.
        score: The one that indicators are compared with, if there is any.
        grouping: What the column `task` holds: "task", or "variant" in a study that compares variants.
        failed: The labels of the diverged runs, which have no rows in the tables above from there on.
        drop_failed: Whether to give p-values and next-seed intervals although runs diverged.
        omits_heads: Whether `geometry` lacks the terms of single heads or experts, whose numbers differ between runs.
    """

    folder: epath.Path
    geometry: pd.DataFrame
    quality: pd.DataFrame
    training: pd.DataFrame
    manifest: dict[str, Any]
    scores: list[str]
    score: str | None
    failed: pd.DataFrame
    drop_failed: bool
    grouping: str = "task"
    omits_heads: bool = False

    @property
    def is_measured(self) -> bool:
        return bool(len(self.geometry) or len(self.quality))

    @property
    def has_one_tokenizer(self) -> bool:
        """Whether means over tokens, as losses and indicators are, can be compared between runs."""
        return len(set(self.manifest.get("tokenizers", {}).values())) < 2

    @property
    def decoding(self) -> str:
        """The decoding that the page shows: beam if it was measured, as quality is that of its output."""
        measured = sorted(self.geometry["decoding"].unique())
        return "beam" if "beam" in measured or not measured else measured[0]

    @property
    def decodings(self) -> list[str]:
        """All that were measured, beginning with the one shown."""
        return list(dict.fromkeys([self.decoding, *sorted(self.geometry["decoding"].unique())]))

    @property
    def shown(self) -> pd.DataFrame:
        return self.geometry.loc[self.geometry["decoding"] == self.decoding]

    @property
    def tasks(self) -> dict[str, str]:
        """The task of each run."""
        runs = pd.concat([table[["task", "run"]].drop_duplicates() for table in (self.quality, self.geometry)])
        return dict(sorted(zip(runs["run"], runs["task"], strict=True), key=lambda pair: pair[::-1]))

    @property
    def diverged(self) -> dict[str, int]:
        diverged = self.manifest.get("diverged") or {}
        return {run: step for run, step in diverged.items() if run in set(self.failed["run"])}

    def with_failed(self, table: pd.DataFrame) -> pd.DataFrame:
        """A table of runs and steps, with the empty rows by which `stats` knows the diverged runs."""
        return with_empty_rows(table, self.failed.filter(list(table)), self.diverged)

    @property
    def bars_claims(self) -> bool:
        """Whether there may be no p-value and no next-seed interval, since runs diverged."""
        return bool(len(self.failed)) and not self.drop_failed

    def counting_failed(self, results: pd.DataFrame) -> pd.DataFrame:
        """Results from `stats` over runs that were cut short or left out where they diverged."""
        barred = results.columns.intersection(_CLAIMS) if self.bars_claims else ()
        return results.assign(n_failed=len(self.failed), **dict.fromkeys(barred, np.nan))


def has(table: pd.DataFrame, column: str) -> bool:
    """Whether any cell of the column is filled."""
    return bool(table.loc[:, column].notna().any())


def score_name(score: str) -> str:
    return SCORES.get(score, score)


def read_study(
    folder: str | os.PathLike[str], score: str | None, variant: str | None = None, *, drop_failed: bool = False
) -> Study:
    folder = locate(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --study the folder that holds geometry.csv.")
    manifest = _read_manifest(folder)
    geometry = _read(folder, "geometry", ["run", "step", "decoding", *SERIES], ["value"])
    quality = _read(folder, "quality", ["run", "step"], [])
    training = _read(folder, "training", ["run", "step"], ["loss"])
    diverged = manifest.get("diverged") or {}
    labelled = [table.filter(RUN_LABELS) for table in (quality, training, geometry) if len(table)]
    failed = labels_of(diverged, pd.concat(labelled or [quality]), folder)
    quality, training = (_before_divergence(table, diverged) for table in (quality, training))
    if variant is not None:
        known = list(dict.fromkeys(quality.get("variant", ())))  # pyright: ignore[reportArgumentType]
        if variant not in known:
            raise InputError(f"{folder} has measured no variant {variant!r}. It has: {join(known, most=20) or 'none'}.")
        runs = list(quality.loc[quality["variant"] == variant, "run"])
        failed = failed.loc[failed["variant"] == variant]
        geometry, quality, training = (table.loc[table["run"].isin(runs)] for table in (geometry, quality, training))
    if geometry.empty and quality.empty and training.empty:
        raise InputError(
            f"{folder} has no rows of geometry.csv or quality.csv. Measure its checkpoints first, with geomjax measure."
        )
    _check_runs(geometry, quality, folder)
    scores = _find_scores(quality, folder)
    geometry = _without_empty_terms(geometry.dropna(subset="value"))
    geometry["value"] = flatten_rounding(geometry, ["run", "decoding", *SERIES])
    study = Study(
        folder, geometry, quality, training, manifest, scores, _choose(score, scores, quality), failed, drop_failed
    )
    study = _without_unshared_heads(study)
    has_variants = manifest.get("kind") == LANGUAGE_MODEL or manifest.get("flags", {}).get("condition")
    return _by_variant(study) if has_variants and len(quality) else study


def _before_divergence(table: pd.DataFrame, diverged: dict[str, int]) -> pd.DataFrame:
    return table.loc[~(table["step"] >= table["run"].map(diverged.get).astype(float))]


def _by_variant(study: Study) -> Study:
    """Where a study has several variants or conditions, they group its runs, within any tasks."""
    quality = study.quality
    require_columns(list(quality), ["variant", "seed"], study.folder / "quality.csv")
    runs = pd.concat([quality.filter(RUN_LABELS), study.failed])
    if len(set(runs["variant"])) < 2:
        return study
    variants = dict(zip(runs["run"], groups_of(runs), strict=True))
    geometry, quality, failed = (
        table.assign(task=table["run"].map(variants.get)) for table in (study.geometry, study.quality, study.failed)
    )
    return dataclasses.replace(study, geometry=geometry, quality=quality, failed=failed, grouping="variant")


def _without_unshared_heads(study: Study) -> Study:
    """The report compares series of one name, and a head's name means nothing in a run with another start."""
    geometry = study.geometry
    starts = geometry.loc[:, "run" if varies_initialisation(study.manifest) else "task"].nunique()
    heads = list(filter(is_term_of_part, geometry["term"].unique()))
    if starts < 2 or not heads:
        return study
    return dataclasses.replace(study, geometry=geometry.loc[~geometry["term"].isin(heads)], omits_heads=True)


def _without_empty_terms(geometry: pd.DataFrame) -> pd.DataFrame:
    """Drops terms that are zero throughout, as most are at layer 0: their distance is only ‖e‖, repeated."""
    sizes = geometry["value"].where(geometry["indicator"] == "norm_ratio")
    largest = sizes.groupby([geometry[name] for name in ("scheme", "layer", "term")]).transform("max")
    return geometry.loc[largest != 0]


def _read_manifest(folder: epath.Path) -> dict[str, Any]:
    manifest, path = read_manifest(folder) or {}, folder / "manifest.json"
    diverged = manifest.get("diverged") or {}
    if not isinstance(diverged, dict) or not all(isinstance(step, int) for step in diverged.values()):
        raise InputError(f"in {path}, diverged must give a step for each run, not {diverged!r}. Restore the file.")
    return manifest


def _read(folder: epath.Path, name: str, keys: list[str], values: list[str]) -> pd.DataFrame:
    """The table of that name, with one row for each combination of its keys."""
    paths = [path for extension in _EXTENSIONS if (path := folder / f"{name}.{extension}").exists()]
    if len(paths) > 1:
        raise InputError(f"{folder} has both {join(path.name for path in paths)}. Keep only one of them there.")
    if not paths:
        return pd.DataFrame(columns=["task", *keys, *values])
    path = paths[0]
    table = read_any_table(path, text=_LABELS)
    require_columns(list(table.columns), [*keys, *values], path)
    if "task" not in table:
        table["task"] = "all"
    for column in ["task", *keys]:
        if table.loc[:, column].isna().any():
            raise InputError(f"{path} has empty cells in its column {column!r}. Fill them, or drop those rows.")
    for column in ["task", *keys, *values]:
        table[column] = table[column].astype(str) if column in _LABELS else _finite(table, column, path)
    table = table.drop_duplicates() if table.duplicated(keys).any() else table
    if (repeated := table.duplicated(keys)).any():
        _refuse_repeats(table, keys, table.loc[repeated].iloc[0], path)
    return table


def require_columns(found: Sequence[str], needed: Sequence[str], path: epath.Path) -> None:
    if missing := [column for column in needed if column not in found]:
        raise InputError(f"{path} lacks {join(map(repr, missing))}. Its columns are {join(found, most=20)}.")


def _finite(table: pd.DataFrame, column: str, path: epath.Path) -> pd.Series:
    """The column as numbers, with infinities left empty. Whole numbers keep their type."""
    if table[column].dtype.kind in "iu":
        return table.loc[:, column]
    try:
        return pd.Series(numeric_column(table, column), table.index).replace([np.inf, -np.inf], np.nan)
    except stats.TableError as error:
        raise InputError(f"{path}: {error}") from error


def _refuse_repeats(table: pd.DataFrame, keys: list[str], row: pd.Series, path: epath.Path) -> None:
    rows = table.loc[(table[keys] == row[keys]).all(axis=1)]
    differing = [column for column in table if rows[column].nunique(dropna=False) > 1]
    where = ", ".join(f"{key} {row[key]}" for key in keys)
    raise InputError(
        f"{path} has {len(rows)} rows for {where}, which differ in {join(differing)}. "
        "Keep one, or give each run a name of its own."
    )


def _check_runs(geometry: pd.DataFrame, quality: pd.DataFrame, folder: epath.Path) -> None:
    runs = pd.concat([table[["run", "task"]].drop_duplicates() for table in (geometry, quality)]).drop_duplicates()
    for run, tasks in runs.groupby("run")["task"]:
        if len(tasks) > 1:
            raise InputError(
                f"in {folder}, run {run!r} belongs to the tasks {join(tasks)}. "
                "Give each run one task, the same in both tables."
            )
    if len(geometry) and len(quality) and not set(geometry["run"]) & set(quality["run"]):
        raise InputError(
            f"in {folder}, the geometry has runs such as {geometry['run'].iloc[0]!r} and the quality table "
            f"{quality['run'].iloc[0]!r}, and none is in both. Name the runs alike."
        )


def _find_scores(quality: pd.DataFrame, folder: epath.Path) -> list[str]:
    """Every further column of numbers. One with a well-known name must be numbers."""
    scores = []
    for column in [*(name for name in SCORES if name in quality), *(n for n in quality if n not in SCORES)]:
        is_other = column in ("task", "run", "seed", "step") or str(column).startswith("Unnamed")
        if column in SCORES or (not is_other and pd.api.types.is_numeric_dtype(quality[column])):
            quality[column] = _finite(quality, column, folder / "quality.csv").astype(float)
            if has(quality, column):
                scores.append(column)
    return scores


def _choose(score: str | None, scores: list[str], quality: pd.DataFrame) -> str | None:
    if score is None:  # A very short study may have a BLEU of 0 throughout.
        moving = [name for name in scores if min(quality.groupby("run")[name].nunique()) > 1]
        return next(iter(moving or scores), None)
    if score not in scores:
        near = difflib.get_close_matches(score.lower(), scores, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Its scores are: {join(scores) or 'none'}."
        raise InputError(f"--quality={score} is not a score of this study's quality.csv. {hint}")
    return score
