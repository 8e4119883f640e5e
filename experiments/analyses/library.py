"""The Python interface to sets of runs: `load_runs`, `Runs.measure`, `Runs.measure_pairs` and `analyse`."""

import dataclasses
import functools
import importlib
import logging
import numbers
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jax.typing import DTypeLike
from tqdm import tqdm

from geomjax.errors import InputError
from geomjax.precision import dtype_of

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.paths import PathLike, locate
from ...checkpoints.references import ALL, Found, ModelReference, Source, Steps, find_models
from ...checkpoints.twins import refuse_twins
from ...stats.checks import STARTS_DIFFER
from ..conditions import condition_of
from ..estimates.frames import labelled
from ..inference.model import Model, float_type
from ..inference.stacking import stacked_weights
from ..options import LargeModelOptions, from_keywords
from ..store.diverged import with_diverged
from ..store.files import read_own_table
from ..store.kinds import BARRIERS
from ..store.manifest import read_manifest
from .base import Analysis
from .driver import run_analysis
from .numbering import numbering_of
from .over_pairs import ONE_RUN, pairs_of, step_of

_LOG = logging.getLogger(__name__)
# Each command's module of this package, and its class there.
_ANALYSES = {
    "decompose": ("decompose", "Decompose"),
    "attribute": ("attribute", "Attribute"),
    "heads": ("heads", "Heads"),
    "ablate": ("ablate", "Ablate"),
    "similarity": ("similarity", "Similarity"),
    "dissect": ("dissect", "Dissect"),
    "probe": ("probe", "Probe"),
    "relations": ("relations", "Relations"),
    "lens": ("lens", "Lenses"),
    "evaluate": ("edit", "Evaluate"),
    "edit": ("edit", "Edit"),
    "compress": ("compress", "Compress"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Runs:
    """A set of runs at some of their steps. It holds no weights."""

    _found: Found
    _dtype: np.dtype

    @property
    def table(self) -> pd.DataFrame:
        """A row for each checkpoint: task, run, seed, step; with conditions, also variant and a column for each."""
        return pd.DataFrame(map(_labels, self._found.models)).astype({"seed": "Int64"})

    @property
    def diverged(self) -> dict[str, int]:
        """The runs that lack a checkpoint which was asked for, and the step at which each diverged."""
        return dict(self._found.diverged)

    @property
    def log(self) -> pd.DataFrame:
        """A study's training.csv: each run's mean loss and logged scalars since the checkpoint before, at every one."""
        first = self._found.models[0]
        if not first.in_study:
            raise InputError("only runs that geomjax trained have a log.")
        table = read_own_table(path := locate(first.location) / "training.csv")
        table = with_diverged(table, path) if self.diverged else table
        table = table.loc[table["run"].isin([*(model.run for model in self._found.models), *self.diverged])]
        evaluated = tuple(f"{name}_" for name in self._manifest.get("evaluate") or ())
        means = [name for name in table.select_dtypes(float) if not name.startswith((*evaluated, "learning_rate"))]
        if "variant" in table:
            conditions = pd.DataFrame(map(condition_of, table["variant"]), index=table.index)
            table = table.join(conditions.rename(columns={name: f"{name}_condition" for name in table}))
        table = table.reset_index(drop=True)
        table.attrs["means_over_steps"] = means  # So that `variance_report` does not pass one for a final score.
        return self._annotated(table)

    @property
    def barriers(self) -> pd.DataFrame:
        """Of forks, barriers.csv: how far the loss rises between two of one parent, at the study's last step."""
        first, names = self._found.models[0], [*(model.run for model in self._found.models), *self.diverged]
        if not first.in_study or not (path := locate(first.location) / BARRIERS).exists():
            raise InputError("only a finished study with two forks of a parent has barriers.")
        table = read_own_table(path)
        return table.loc[table["first"].isin(names) & table["second"].isin(names)].reset_index(drop=True)

    def stacked(self, step: int | None = None) -> Any:
        """Every run's weights at one step, on a leading axis for `jax.vmap`, in the order of `table`.

        `step` may be left out if each run has one checkpoint. Runs that had diverged by then are refused: name the
        others in `load_runs`. So are runs that differ in architecture, or in the edit that they were trained under.
        """
        return stacked_weights(self._found, step, self._dtype)

    def measure(self, function: Callable[[Model], Any]) -> pd.DataFrame:
        """Calls `function(model)` on every checkpoint, and gathers what it returns as one tidy table.

        `model` is what `geomjax.load` returns. One is held at a time, and models of one shape share their compiled
        programs. A number becomes the column `value`, a dict a column for each key, and a DataFrame its rows.
        The table leads with the columns of `table`. A run that has diverged gets rows of NaN from there on, which
        `geomjax.stats` counts as a failure. Two models of a table or a list that have the same weights are refused.
        So is pooling the table by head, neuron or expert, unless the runs share a start: an `Analysis` ranks them.
        """
        refuse_twins(self._found.models)
        results = {}
        for model in tqdm(self._found.models, unit="model", delay=3, mininterval=1):
            rows = results[model] = _as_rows(function(Model.of(model.load(self._dtype))), model)
            if taken := [name for name in _labels(model) if name in rows]:
                raise InputError(f"the table has a column {taken[0]!r} of its own. Give your result another name.")
        if self._found.failed:
            results |= dict.fromkeys(self._found.failed, _without_values(list(results.values())))
        order = {run: place for place, run in enumerate(dict.fromkeys(model.run for model in results))}
        models = sorted(results, key=lambda model: order[model.run])
        pieces = [labelled(results[model], _labels(model)) for model in models]
        table = pd.concat(pieces, ignore_index=True).astype({"seed": "Int64"})
        table.attrs[STARTS_DIFFER] = not numbering_of(self._found).keeps_numbers
        return self._annotated(table)

    def measure_pairs(
        self, function: Callable[[Any, Any], Any], *, prepare: Callable[[Model], Any] | None = None
    ) -> pd.DataFrame:
        """Calls `function(first, second)` on every two runs at each step, and gathers the table for `pair_interval`.

        `function` is given two models, and returns what that of `measure` does. With `prepare`, it is given what
        `prepare(model)` returned for each, such as its vectors on a text, so that each model runs once and not once a
        pair. The table leads with first, second, step, first_task and second_task; with conditions, also
        first_variant and second_variant. The pairs of a run that has diverged get NaN.

        `stats.pair_interval(table, value="value", by="step")` then gives the interval over seeds.
        """
        refuse_twins(self._found.models)
        pairs, loadable = pairs_of(self._found), set(self._found.models)
        if not any(loadable.issuperset(pair) for pair in pairs):
            raise InputError(f"{ONE_RUN}. Load at least two runs that have a step in common.")

        # What was prepared is kept for all the pairs of a step. Whole models are kept only two at a time.
        @functools.lru_cache(maxsize=len({model.run for model in loadable}) if prepare else 2)
        def loaded(reference: ModelReference) -> Any:
            model = Model.of(reference.load(self._dtype))
            return prepare(model) if prepare else model

        results = {
            pair: _as_rows(function(*map(loaded, pair)), " and ".join(map(str, pair)))
            for pair in tqdm(pairs, unit="pair", delay=3, mininterval=1)
            if loadable.issuperset(pair)
        }
        failed, pieces = _without_values(list(results.values())), []
        for first, second in pairs:
            labels = {"first": first.run, "second": second.run, "step": step_of(first, second)}
            for name in ("task", "variant") if first.variant else ("task",):
                labels |= {f"first_{name}": getattr(first, name), f"second_{name}": getattr(second, name)}
            rows = results.get((first, second), failed)
            if taken := [name for name in labels if name in rows]:
                raise InputError(f"the table has a column {taken[0]!r} of its own. Give your result another name.")
            pieces.append(labelled(rows, labels))
        return self._annotated(pd.concat(pieces, ignore_index=True).astype({"step": "Int64"}))

    @property
    def _manifest(self) -> dict[str, Any]:
        """That of their study. Empty for models that were trained elsewhere."""
        first = self._found.models[0]
        return (read_manifest(first.location) or {}) if first.in_study else {}

    def _annotated(self, table: pd.DataFrame) -> pd.DataFrame:
        """Attaches what `variance_report` says of the runs, and cannot find in their rows."""
        known = {"diverged": self.diverged, "drawn": self._manifest.get("start", {}).get("drawn")}
        table.attrs.update({name: value for name, value in known.items() if value})
        return table

    def __len__(self) -> int:
        return len(self._found.models)

    def __repr__(self) -> str:
        table = self.table
        return f"<Runs: {table['task'].nunique()} tasks, {table['run'].nunique()} runs, {len(table)} checkpoints>"


def load_runs(
    source: Source,
    *,
    runs: str | list[str] | None = ALL,
    steps: Steps = ALL,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
) -> Runs:
    """Finds a set of runs, without loading any weights.

    Args:
        source: A study's folder, a table of models (task, run, step, model), or a list of Hub names or folders.
        runs: The names of some of them; by default all.
        steps: "all"; "last", the last that all the runs have; "final", each run's own last; a step, or a list of
            steps. A run has none from where it diverged.
        revision: For Hub names: a branch, tag or commit.
        dtype: As in `geomjax.load`.
    """
    found = find_models(
        source, revision=revision, runs=ALL if runs is None else runs, steps=ALL if steps is None else steps
    )
    for run, step in found.diverged.items():
        _LOG.warning(f"{run} diverged at step {step}, and counts as failed from there on.")
    return Runs(found._replace(is_set=True), float_type(dtype))


def analyse(
    analysis: str | type[Analysis], model: Any, *, out: PathLike | None = None, **options: Any
) -> dict[str, pd.DataFrame]:
    """Runs an analysis as its command does, and returns its tables by the names of their files.

    Args:
        analysis: A command's name, such as "edit", or an `Analysis` of your own.
        model: What `--model` takes, what `load_runs` or `load` returns, or a list of Hub names.
        out: The folder to write, and to resume in. By default nothing is kept.
        **options: The command's other flags, such as `input="text.txt"`, `run="all"` or `parallel=[0, 0.5]`.

    Returns:
        For one model, the analysis's own tables. For a set: by_run, variance, and any of paired and outliers.
    """
    kind = analysis_named(analysis) if isinstance(analysis, str) else analysis
    models: Found | Checkpoint | None = None
    if isinstance(model, Runs | Checkpoint):
        if chosen := [name for name in ("run", "step", "revision") if name in options]:
            raise InputError(f"{chosen[0]} chooses among the models of a name. Choose when you load them.")
        if isinstance(model, Runs):
            models, dtype = model._found, model._dtype
        else:
            models = model if issubclass(kind.Options, LargeModelOptions) else Model.of(model).widened()
            dtype = dtype_of(models.params)
        if hasattr(kind.Options, "dtype"):
            if options.setdefault("dtype", dtype.name) != dtype.name:
                raise InputError(f"the model was loaded in {dtype}. Choose the dtype when you load it.")
        elif isinstance(model, Runs) and dtype != np.float32:
            raise InputError(f"{kind.name} reads a set of runs in float32. Load them without a dtype.")
        model = "the runs given" if isinstance(model, Runs) else "the model given"
    elif not isinstance(model, str | os.PathLike):
        chosen = {"runs": options.get("run"), "steps": options.get("step"), "revision": options.get("revision")}
        models, model = find_models(model, **chosen), "the models given"
    with tempfile.TemporaryDirectory() as scratch:
        flags = from_keywords(kind.Options, {"model": model, "out": out or scratch, **options})
        tables = run_analysis(kind, flags, models)
    return {name.removesuffix(".parquet"): table for name, table in tables.items() if "/" not in name}


def analysis_named(name: str) -> type[Analysis]:
    if name not in _ANALYSES:
        raise InputError(f"there is no analysis {name!r}. Choose from {', '.join(_ANALYSES)}.")
    package, kind = _ANALYSES[name]
    return getattr(importlib.import_module(f"{__package__}.{package}.analysis"), kind)


def _labels(model: ModelReference) -> dict[str, Any]:
    return model.labels | condition_of(model.variant)


def _as_rows(result: Any, model: ModelReference | str) -> pd.DataFrame:
    if isinstance(result, pd.DataFrame):
        is_labelled = any(name is not None for name in result.index.names) or result.index.dtype.kind not in "iu"
        return result.reset_index(drop=not is_labelled)
    cells = dict(result) if isinstance(result, Mapping | pd.Series) else {"value": result}
    for name, cell in cells.items():
        if cell is None or np.ndim(cell) != 0 or (cells.keys() == {"value"} and not _is_number(cell)):
            raise InputError(
                f"for {model}, the function gave a {type(cell).__name__} as {name!r}. Return a number, a dict of "
                "numbers, or a DataFrame."
            )
    return pd.DataFrame([{name: np.asarray(cell).item() for name, cell in cells.items()}])


def _without_values(results: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The rows of a failed run: NaN, but for the keys, such as a layer."""
    first = results[0]

    def is_key(name: str) -> bool:
        """Text; or numbers that tell rows apart, are the same for every model, and are not the last column."""
        if first[name].dtype.kind not in "biuf":
            return True
        is_shared = all(name in rows and rows[name].equals(first[name]) for rows in results)
        return len(first) > 1 and is_shared and name != first.columns[-1] and (len(results) > 1 or is_whole(name))

    def is_whole(name: str) -> bool:
        return first[name].dtype.kind in "iu"

    keys = [name for name in first.columns if is_key(name)]
    return (first.loc[:, keys].drop_duplicates() if keys else pd.DataFrame(index=[0])).reindex(columns=first.columns)


def _is_number(cell: Any) -> bool:
    return isinstance(np.asarray(cell).item(), numbers.Real)
