"""One way to name a model, and one function that finds models: on the Hub, in a folder, a study or a table."""

import dataclasses
import logging
import os
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from geomjax.errors import InputError
from geomjax.mapping import shard_all
from geomjax.models.layers import LORA_FACTORS
from geomjax.models.trained_under import TRAINED_UNDER
from geomjax.precision import computing_in

from .bundle import Checkpoint
from .huggingface.loading import load_pretrained
from .marian.files import checkpoints_in, is_marian_file, step_of
from .marian.loading import load_marian
from .model_table import LANGUAGE_OPTIONS, read_model_table
from .paths import PathLike
from .study import Group, Run, StudyCheckpoints, load_run

_LOG = logging.getLogger(__name__)

ALL, LAST, FINAL = "all", "last", "final"
PRETRAINED = "pretrained"  # The task of models that are only named.
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq"}

Source = PathLike | Sequence[PathLike]
Runs = str | Sequence[str] | None
Steps = str | int | Sequence[int] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelReference:
    """One run at one step, and where its weights are."""

    task: str
    run: str
    seed: int | None = None
    step: int = 0
    variant: str | None = None
    location: str  # A Hub name, a model's folder, one of Marian's files, or the folder of a study.
    revision: str | None = None
    in_study: bool = False
    source_language: str | None = None  # Of a multilingual model.
    target_language: str | None = None
    shared_weights: bool = False  # It is meant to have another's weights, as at a shared start.
    start: str | None = None  # A table's name for the weights that it was trained from.

    def __str__(self) -> str:
        return f"{self.run} at step {self.step}"

    @property
    def labels(self) -> dict[str, Any]:
        variant = {"variant": self.variant} if self.variant else {}
        return {"task": self.task, "run": self.run, "seed": self.seed, "step": self.step, **variant}

    @property
    def languages(self) -> dict[str, str]:
        """The language options that are given, by name."""
        return {name: getattr(self, name) for name in LANGUAGE_OPTIONS if getattr(self, name)}

    def load(self, dtype: DTypeLike = "float32", *, shard: bool = False) -> Checkpoint:
        """Reads the weights and the tokenizer. With weights in bfloat16, the model still computes in float32."""
        with computing_in(dtype):
            checkpoint = self._read(dtype, shard)
        if np.dtype(dtype) != jnp.bfloat16:
            return checkpoint
        return dataclasses.replace(checkpoint, model=checkpoint.model.clone(widens=True))

    def _read(self, dtype: DTypeLike, shard: bool) -> Checkpoint:
        if not self.in_study and not is_marian_file(self.location):
            return load_pretrained(self.location, revision=self.revision, dtype=dtype, shard=shard, **self.languages)
        if self.languages:
            raise InputError(f"{self.run} has no tokens for languages. Leave out source_language and target_language.")
        if self.in_study:
            # Rounding W + A B to bfloat16 would lose most of a small adapter, so there it stays apart and wide.
            checkpoint = load_run(self.location, self.run, self.step, merge=np.dtype(dtype) != jnp.bfloat16)
            weights = {name: part for name, part in checkpoint.params.items() if name != TRAINED_UNDER}
            params = checkpoint.params | jax.tree.map_with_path(
                lambda path, x: jnp.asarray(x, None if path[-1].key in LORA_FACTORS else dtype), weights
            )
        elif self.revision:
            raise InputError(f"{self.location} is a file, and has no revision. Leave the revision out.")
        else:
            checkpoint = load_marian(self.location, dtype)
            params = checkpoint.params
        return dataclasses.replace(checkpoint, params=shard_all(params) if shard else params)


class Found(NamedTuple):
    models: list[ModelReference]
    diverged: dict[str, int]  # The runs that lack a step that was asked for, and the step at which each diverged.
    is_set: bool  # Whether a set was asked for, however many it holds.
    failed: Sequence[ModelReference] = ()  # The checkpoints that were asked for, and that divergence took.
    is_final: bool = False  # Whether each run was asked for at its own last step, whatever the others' are.

    def in_languages(self, source: str | None, target: str | None) -> "Found":
        """The same models, set to translate between these languages where any is given."""
        given = {name: value for name, value in zip(LANGUAGE_OPTIONS, (source, target), strict=True) if value}
        for model in self.models:
            if model.languages | given != given | model.languages:
                raise InputError(f"the table gives {model.run} other languages. Give them in one place only.")
        return self._replace(models=[dataclasses.replace(model, **given) for model in self.models])


def find_models(source: Source, *, revision: str | None = None, runs: Runs = None, steps: Steps = None) -> Found:
    """Resolves what a user typed, without loading any weights.

    Args:
        source: A Hub name, a model's folder, a file or folder of Marian's, or a list of those; a study's folder;
            or a table of models.
        revision: A branch, tag or commit on the Hub.
        runs: "all", a run's name, or several, as a list or with commas. A study needs it; otherwise it is all.
        steps: "last" (the default) is the last that all the runs have, and "final" is each run's own last. Or "all",
            a step, or several.
    """
    diverged: dict[str, int] = {}
    groups: list[Group] = []
    is_named = False
    if not isinstance(source, str | os.PathLike):
        known = _named(source, revision)
    elif StudyCheckpoints(source).model_file.exists() or is_model_table(source):
        if revision is not None:
            raise InputError("a revision is for Hugging Face models. For a study, give the run and the step.")
        if is_model_table(source):
            known = models_in_table(source)
        else:
            known, diverged = models_in_study(source)
            groups = StudyCheckpoints(source).groups()
            if runs is None:
                names = ", ".join(dict.fromkeys([*(one.run for one in known), *diverged])) or "none yet"
                raise InputError(f"{source} is a study. Say which run, or all: {names}.")
    elif runs not in (None, ALL) or (steps not in (None, ALL, LAST, FINAL) and not _is_marian(source)):
        raise InputError(f"{source} holds no trained runs. For a Hugging Face model, give a revision.")
    else:
        known, is_named = _named([source], revision), True

    names = list(dict.fromkeys([*(one.run for one in known), *diverged]))
    chosen_runs, chosen_steps = _runs(runs, names, source), _steps(steps)
    is_one_run = (is_named and runs is None) or (isinstance(runs, str) and runs in names)
    is_set = not is_one_run or chosen_steps == ALL or (isinstance(chosen_steps, list) and len(chosen_steps) > 1)
    is_final = chosen_steps == FINAL
    if chosen_steps == LAST:
        chosen_steps = _last_in_common([one for one in known if one.run in chosen_runs and one.run not in diverged])
    # A group whose runs have all diverged stops early, so the others say which steps it would have had.
    study_steps = sorted({step for group in groups for step in group.steps()})
    study_runs = {run.name: run for group in groups for run in group.runs}
    models, failed = [], []
    for run in chosen_runs:
        saved = {one.step: one for one in known if one.run == run}
        if isinstance(chosen_steps, list):
            wanted = chosen_steps
        else:
            wanted = sorted([*saved, *(step for step in study_steps if run in diverged and step >= diverged[run])])
            wanted = wanted if chosen_steps == ALL else wanted[-1:]
        for step in wanted:
            if step in saved:
                models.append(saved[step])
            elif run in diverged and step >= diverged[run]:
                failed.append(model_of_run(str(source), study_runs[run], step))
            else:
                raise InputError(f"{run} has no checkpoint at {step}. Saved: {', '.join(map(str, saved))}.")
    lacking = {model.run: diverged[model.run] for model in failed}
    if not models:
        for run, step in lacking.items():
            raise InputError(f"{run} diverged at step {step}. Choose an earlier step, or another run.")
        raise InputError(f"{source} has no checkpoints yet. Train it first.")
    return Found(models, lacking, is_set, failed, is_final)


def is_model_table(source: PathLike) -> bool:
    path = pathlib.Path(os.path.expanduser(source))
    return bool(_TABLE_SUFFIXES.intersection(suffix.lower() for suffix in path.suffixes[-2:])) and not path.is_dir()


def models_in_table(path: PathLike, named_before: Iterable[tuple[str, str]] = ()) -> list[ModelReference]:
    """`named_before` holds the (task, run) pairs whose names are settled, and so get no task put before them."""
    return [ModelReference(**row._asdict()) for row in read_model_table(os.fspath(path), set(named_before))]


def models_in_study(study: PathLike) -> tuple[list[ModelReference], dict[str, int]]:
    """Every saved checkpoint from before any divergence, and the step at which each diverged run did."""
    stored = StudyCheckpoints(study)
    saved, diverged = {}, {}
    for group in stored.groups():
        steps = group.steps()
        if not steps:
            continue
        for run, broke_at in zip(group.runs, group.record(steps[-1]).diverged_at.tolist(), strict=True):
            if broke_at:
                diverged[run.name] = broke_at
            saved[run] = [step for step in steps if not broke_at or step < broke_at]
    return [model_of_run(study, run, step) for run in stored.runs() for step in saved.get(run, ())], diverged


def model_of_run(study: PathLike, run: Run, step: int) -> ModelReference:
    where = {"location": os.fspath(study), "in_study": True}
    return ModelReference(task=run.task, run=run.name, seed=run.seed, step=step, variant=run.label, **where)


def _named(names: Iterable[PathLike], revision: str | None) -> list[ModelReference]:
    names = list(names)
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError("give a study's folder, a table of models, or a list of Hub names or folders.")
    locations = [os.fspath(name) for name in names]
    if len(set(locations)) < len(locations):
        raise InputError(f"{max(locations, key=locations.count)} is given twice, and would count as two runs.")
    models = []
    for name in locations:
        files = checkpoints_in(name) or {step_of(name): name}
        first = ModelReference(task=PRETRAINED, run=name, location=name, revision=revision)
        models += [dataclasses.replace(first, step=step, location=str(file)) for step, file in files.items()]
    return models


def _is_marian(source: PathLike) -> bool:
    return is_marian_file(source) or bool(checkpoints_in(source))


def _last_in_common(models: list[ModelReference]) -> list[int] | str:
    """The step that "last" stands for. Runs at different steps are unlike, and are compared only if that is asked."""
    steps: dict[str, set[int]] = {}
    for model in models:
        steps.setdefault(model.run, set()).add(model.step)
    lasts = sorted({max(saved) for saved in steps.values()})
    if len(lasts) < 2:
        return lasts or FINAL
    if not (shared := set.intersection(*steps.values()) - {0}):
        raise InputError(different_steps(lasts))
    _LOG.info(f"All runs are taken at step {max(shared)}, the last that they share. --step=final takes each one's own.")
    return [max(shared)]


def different_steps(lasts: Sequence[int]) -> str:
    return (
        f"the runs end at different steps, from {min(lasts):,} to {max(lasts):,}, and share no trained one. To compare "
        'each at its own last step, give --step=final, or in load_runs steps="final".'
    )


def _runs(asked: Runs, names: list[str], source: Source) -> list[str]:
    if isinstance(asked, str) and asked in names:  # A name may hold a comma.
        return [asked]
    if asked is None or asked == ALL:
        return names
    chosen = [name.strip() for name in asked.split(",")] if isinstance(asked, str) else list(asked)
    for name in chosen or [""]:
        if name not in names:
            raise InputError(f"{source} has no run {name!r}. Its runs are {', '.join(names)}.")
    return [name for name in names if name in chosen]


def _steps(asked: Steps) -> Any:
    """ALL, LAST, FINAL, or a list of steps."""
    if asked is None or (isinstance(asked, str) and asked in (ALL, LAST, FINAL)):
        return asked or LAST
    items = asked.split(",") if isinstance(asked, str) else np.atleast_1d(asked).tolist()
    if not items or not all(str(item).strip().isdecimal() for item in items):
        raise InputError(f"the step {asked} is not a whole number. Give last, final, all, or steps such as 100,200.")
    return sorted({int(item) for item in items})
