"""The `checkpoints` folder of a study, from which any run at any step loads alone.

checkpoints/model.json          the model's config, how it translates if it does, and what else it needs
checkpoints/vocabularies/       target.spm, and source-TASK.spm for each task of translation
checkpoints/group-N/runs.json   the runs that were trained together, in the order of the run axis
checkpoints/group-N/STEP/       their Orbax checkpoint
"""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from geomjax.beam_search import Search
from geomjax.directional.suppression import split_off_edit, with_gate
from geomjax.errors import InputError
from geomjax.models import Transformer, TransformerConfig

from . import orbax_store
from .bundle import Checkpoint, Tokenizer
from .paths import file_name, locate, matching
from .running_text import RunningText
from .storage import DamagedFileError, check_format, read_json, save_json, sha256, with_checksum
from .vocabulary import Vocabulary, VocabularyPair
from .words import Words

FORMAT_VERSION = 1


class Run(NamedTuple):
    task: str
    seed: int
    variant: str | None = None  # What a language model suppresses. Its study has one task.
    condition: tuple[tuple[str, float], ...] = ()  # Names and values, where those differ among a study's runs.

    @property
    def name(self) -> str:
        return f"{'+'.join([self.variant or self.task, *self._settings])}-s{self.seed}"

    @property
    def label(self) -> str | None:
        """What tells apart the runs of one task and seed. Tables have it in the column `variant`."""
        return "+".join(filter(None, [self.variant, *self._settings])) or None

    @property
    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value not in (None, ())}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Run":
        return cls(**stored)._replace(condition=tuple(map(tuple, stored.get("condition", ()))))

    @property
    def _settings(self) -> list[str]:
        return [f"{name}={value:.12g}".replace("e+", "e") for name, value in self.condition]


class Description(NamedTuple):
    """The content of model.json."""

    config: TransformerConfig
    search: Search | None = None
    mask_id: int | None = None
    words: Sequence[str] | None = None  # Of a user's own task, which has no SentencePiece vocabulary.
    extra: Sequence[str] | None = None  # The names of its parameters beside the model's.

    @property
    def stored(self) -> dict[str, Any]:
        further = {name: value for name, value in self._asdict().items() if value is not None}
        fields = {"config": dataclasses.asdict(self.config), "search": self.search and dataclasses.asdict(self.search)}
        return {"format_version": FORMAT_VERSION, **further, **fields}


class Record(NamedTuple):
    """How training went. It is saved beside the weights, so that the log cannot disagree with the checkpoints."""

    loss: Any  # The mean training loss since the checkpoint before.
    diverged_at: Any  # 0 for a run that has not.


@dataclasses.dataclass(frozen=True)
class Group:
    folder: epath.Path
    runs: tuple[Run, ...]

    @property
    def variant(self) -> str | None:
        """The variant that all its runs share."""
        return self.runs[0].variant

    def steps(self) -> list[int]:
        return orbax_store.saved_steps(self.folder)

    def record(self, step: int) -> Record:
        return orbax_store.read(self.folder, step, "weights", {"record": Record(0, 0)}, self.all_runs)["record"]

    def finite_runs(self, step: int) -> list[Run]:
        """The runs that had not diverged by that checkpoint."""
        return [run for run, broke_at in zip(self.runs, self.record(step).diverged_at, strict=True) if not broke_at]

    @property
    def all_runs(self) -> slice:
        """Selects its runs from the stored run axis, which may be padded to fit the devices that wrote it."""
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
            groups.append(Group(listing.parent, _read_runs(listing)))
        # A group's list is written before its first checkpoint, so it is looked for again once one is seen.
        if orbax_store.saved_steps(listing.parent) and not listing.exists():
            raise InputError(f"{listing} is missing, so the runs beside it have no names. Restore it from a copy.")
        return groups

    def runs(self) -> list[Run]:
        """Lists the runs as tables do. Conditions stay in the order given, so the first is the baseline."""
        runs = [run for group in self.groups() for run in group.runs]
        conditions = list(dict.fromkeys(run.condition for run in runs))
        return sorted(runs, key=lambda run: (run.task, run.variant or "", conditions.index(run.condition), run.seed))

    def load(self, group: Group, run: Run, step: int) -> Checkpoint:
        about, variant = self.description, run.variant or "none"
        like = _shapes(about.config, variant) | ({"extra": dict.fromkeys(about.extra, 0)} if about.extra else {})
        weights = orbax_store.read(group.folder, step, "weights", like, group.runs.index(run))
        params, _ = split_off_edit(weights, variant, about.config.stack())
        return Checkpoint(
            model=Transformer(about.config),
            params=params,
            tokenizer=self._tokenizer(run.task),
            search=about.search,
            mask_id=about.mask_id,
        )

    def vocabulary(self, task: str | None) -> Vocabulary:
        path = self.vocabulary_file(task)
        if not (serialised := path.read_bytes()):
            raise DamagedFileError(path, "it is empty")
        if self._stored.get("vocabularies", {}).get(path.name) not in (None, hashlib.sha256(serialised).hexdigest()):
            raise DamagedFileError(path, "it does not match its checksum")
        try:
            return Vocabulary(serialised)
        except RuntimeError as error:
            raise DamagedFileError(path, "SentencePiece cannot read it") from error

    def save_description(self, description: Description) -> None:
        """Writes model.json. Call it after the vocabularies are saved, since it holds their checksums."""
        vocabularies = {path.name: sha256(path) for path in matching(self.folder, "vocabularies/*.spm")}
        save_json(with_checksum(description.stored | {"vocabularies": vocabularies}), self.model_file)

    @functools.cached_property
    def description(self) -> Description:
        stored = self._stored
        further = {name: stored[name] for name in Description._field_defaults if name in stored}
        try:
            search = stored["search"]
            search = search and Search(**search | {"banned_ids": tuple(search["banned_ids"])})
            return Description(**further | {"config": TransformerConfig.from_dict(stored["config"]), "search": search})
        except (KeyError, TypeError, AttributeError) as error:
            raise DamagedFileError(self.model_file, f"it does not describe a model ({error!r})") from error

    @functools.cached_property
    def _stored(self) -> dict[str, Any]:
        stored = read_json(self.model_file)
        check_format(self.model_file, stored, FORMAT_VERSION)
        return stored

    def _tokenizer(self, task: str) -> Tokenizer:
        if self.description.words is not None:
            return Words(tuple(self.description.words))
        if self.description.search is None:
            return RunningText(self.vocabulary(None))
        return VocabularyPair(self.vocabulary(task), self.vocabulary(None))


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


def _read_runs(path: epath.Path) -> tuple[Run, ...]:
    try:
        runs = tuple(map(Run.restored, read_json(path)))
    except (TypeError, AttributeError) as error:
        raise DamagedFileError(path, "it is not a list of runs") from error
    if not runs or len(set(runs)) < len(runs):
        raise DamagedFileError(path, "it lists no run, or one twice")
    return runs


@functools.cache
def _shapes(config: TransformerConfig, variant: str) -> Any:
    def initial(key: jax.Array) -> Any:
        return with_gate(Transformer(config).initial_params(key), variant, config.stack())

    return jax.eval_shape(initial, jax.random.key(0))
