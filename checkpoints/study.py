"""The `checkpoints` folder of a study, from which any run at any step loads alone.

checkpoints/model.json          the model's config, and how it translates, if it does
checkpoints/vocabularies/       target.spm, and source-TASK.spm for each task of translation
checkpoints/group-N/runs.json   the runs that were trained together, in the order of the run axis
checkpoints/group-N/STEP/       their Orbax checkpoint
"""

import dataclasses
import functools
import os
from typing import Any, NamedTuple

import jax
from etils import epath

from geomjax.beam_search import Search
from geomjax.directional.suppression import split_off_edit, with_gate
from geomjax.errors import InputError
from geomjax.models import Transformer, TransformerConfig

from . import orbax_store
from .bundle import Checkpoint
from .paths import file_name, locate
from .running_text import RunningText
from .storage import check_format, read_json
from .vocabulary import Vocabulary, VocabularyPair

FORMAT_VERSION = 1


class Run(NamedTuple):
    task: str
    seed: int
    variant: str | None = None  # What a language model suppresses. Its study has one task.

    @property
    def name(self) -> str:
        return f"{self.variant or self.task}-s{self.seed}"

    @property
    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Record(NamedTuple):
    """Saved beside the weights, so that a study's training log cannot disagree with its checkpoints."""

    loss: Any  # The mean training loss since the checkpoint before.
    diverged_at: Any  # 0 for a run that has not.


@dataclasses.dataclass(frozen=True)
class Group:
    folder: epath.Path
    runs: tuple[Run, ...]

    @property
    def variant(self) -> str | None:
        """Its runs all have the same."""
        return self.runs[0].variant

    def steps(self) -> list[int]:
        return orbax_store.saved_steps(self.folder)

    def record(self, step: int) -> Record:
        return orbax_store.read(self.folder, step, "weights", {"record": Record(0, 0)}, self.all_runs)["record"]

    def params(self, step: int, model: Transformer, runs: int | slice) -> Any:
        """The model's weights, with any gate beside them."""
        return orbax_store.read(self.folder, step, "weights", _shapes(model.config, self.variant or "none"), runs)

    @property
    def all_runs(self) -> slice:
        """The stored run axis may be longer, padded to fit the devices that wrote it."""
        return slice(len(self.runs))


class StudyCheckpoints:
    def __init__(self, study: str | os.PathLike[str]) -> None:
        self.folder = locate(study) / "checkpoints"

    @property
    def model_file(self) -> epath.Path:
        return self.folder / "model.json"

    def vocabulary_file(self, task: str | None) -> epath.Path:
        """A task's source vocabulary, or with None the target vocabulary."""
        name = "target" if task is None else f"source-{file_name(task)}"
        return self.folder / "vocabularies" / f"{name}.spm"

    def group_folder(self, number: int) -> epath.Path:
        return self.folder / f"group-{number}"

    def groups(self) -> list[Group]:
        groups: list[Group] = []
        while (listing := self.group_folder(len(groups)) / "runs.json").exists():
            runs = read_json(listing)
            groups.append(Group(listing.parent, tuple(Run(**run) for run in runs)))
        return groups

    def load(self, group: Group, run: Run, step: int) -> Checkpoint:
        model, search = self._description
        target = self.vocabulary(None)
        tokenizer = RunningText(target) if search is None else VocabularyPair(self.vocabulary(run.task), target)
        weights = group.params(step, model, group.runs.index(run))
        params, edit = split_off_edit(weights, run.variant or "none", model.config.stack())
        return Checkpoint(model=model, params=params, tokenizer=tokenizer, search=search, intervention=edit)

    def vocabulary(self, task: str | None) -> Vocabulary:
        return Vocabulary(self.vocabulary_file(task).read_bytes())

    @functools.cached_property
    def _description(self) -> tuple[Transformer, Search | None]:
        stored = read_json(self.model_file)
        check_format(self.model_file, stored, FORMAT_VERSION)
        search = stored["search"] and Search(**stored["search"] | {"banned_ids": tuple(stored["search"]["banned_ids"])})
        return Transformer(TransformerConfig.from_dict(stored["config"])), search


def describe(config: TransformerConfig, search: Search | None) -> dict[str, Any]:
    """The content of model.json."""
    fields = {"config": dataclasses.asdict(config), "search": search and dataclasses.asdict(search)}
    return {"format_version": FORMAT_VERSION, **fields}


def load_run(study: str | os.PathLike[str], run: str, step: int | None = None) -> Checkpoint:
    """One run of a study, named as in its tables (`rus-eng-s0`), at a saved step: by default the last."""
    stored = StudyCheckpoints(study)
    known = {member.name: (group, member) for group in stored.groups() for member in group.runs}
    if not known:
        raise InputError(f"{study} holds no trained runs. Give the folder that geomjax study wrote.")
    if run not in known:
        raise InputError(f"{study} has no run {run!r}. Its runs are {', '.join(known)}.")
    group, member = known[run]
    steps = group.steps()
    if not steps or step not in (None, *steps):
        saved = ", ".join(map(str, steps)) or "none yet"
        raise InputError(f"{run} has no checkpoint at {'any step' if step is None else step}. Saved: {saved}.")
    step = steps[-1] if step is None else step
    if diverged_at := group.record(step).diverged_at[group.runs.index(member)]:
        raise InputError(f"{run} diverged at step {diverged_at}. Choose an earlier step, or another run.")
    return stored.load(group, member, step)


@functools.cache
def _shapes(config: TransformerConfig, variant: str) -> Any:
    def initial(key: jax.Array) -> Any:
        return with_gate(Transformer(config).initial_params(key), variant, config.stack())

    return jax.eval_shape(initial, jax.random.key(0))
