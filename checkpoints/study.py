"""The `checkpoints` folder of a study, from which any run at any step loads alone.

checkpoints/model.json          the model's config, how it translates if it does, and what else it needs
checkpoints/vocabularies/       target.spm, and source-TASK.spm for each task of translation
checkpoints/start/              of a model that the runs started from: its tokenizer, and the frozen weights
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
from geomjax.decoding_rules import Rules
from geomjax.directional.suppression import with_gate
from geomjax.errors import InputError
from geomjax.models import Transformer, TransformerConfig
from geomjax.models.layers import widened_weights
from geomjax.tuning import Division, as_tree

from . import orbax_store
from .bundle import Checkpoint, Tokenizer
from .huggingface.conversion import note_pretrained
from .paths import file_name, files_in, locate, matching
from .running_text import RunningText
from .start import StartRecord, read_frozen, read_tokenizer_fields
from .storage import DamagedFileError, check_format, read_json, save_json, sha256, with_checksum
from .vocabulary import Vocabulary, VocabularyPair
from .words import Words

FORMAT_VERSION = 1


class Run(NamedTuple):
    task: str
    seed: int
    variant: str | None = None  # What a language model suppresses. Its study has one task.
    condition: tuple[tuple[str, float], ...] = ()  # Names and values, where those differ among a study's runs.
    fork: tuple[int, ...] = ()  # Which fork of that seed it is, then which fork of that fork, and so on.
    streams: tuple[tuple[str, int], ...] = ()  # A fork's own seeds, of its data order and its dropout.

    @property
    def name(self) -> str:
        forks = "".join(f"-fork{number}" for number in self.fork)  # By which `geomjax.stats` knows a cluster.
        return f"{'+'.join([self.variant or self.task, *self._settings])}-s{self.seed}{forks}"

    @property
    def label(self) -> str | None:
        """What tells apart the runs of one task and seed. Tables have it in the column `variant`."""
        return "+".join(filter(None, [self.variant, *self._settings])) or None

    @property
    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value not in (None, ())}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Run":
        return cls(**{name: _as_tuples(value) for name, value in stored.items()})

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
    start: StartRecord | None = None  # Of runs that began at a trained model's weights.

    @property
    def stored(self) -> dict[str, Any]:
        further = {name: value for name, value in self._asdict().items() if value is not None}
        fields = {name: dataclasses.asdict(one) for name in ("config", "search", "start") if (one := further.get(name))}
        return {"format_version": FORMAT_VERSION, **further, "search": None, **fields}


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

    @property
    def start_folder(self) -> epath.Path:
        return self.folder / "start"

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

    def files(self) -> list[epath.Path]:
        """Every file that geomjax keeps here."""
        found = matching(self.folder, "model.json", "vocabularies/*.spm", "start/*", "group-*/*.json")
        steps = (group.folder / str(step) for group in self.groups() for step in group.steps())
        return [*found, *(step / name for step in steps for name in files_in(step))]

    def runs(self) -> list[Run]:
        """Lists the runs as tables do. Conditions stay in the order given, so the first is the baseline."""
        runs = [run for group in self.groups() for run in group.runs]
        conditions = list(dict.fromkeys(run.condition for run in runs))
        return sorted(
            runs, key=lambda run: (run.task, run.variant or "", conditions.index(run.condition), run.seed, run.fork)
        )

    def load(self, group: Group, run: Run, step: int, *, merge: bool = True) -> Checkpoint:
        """Without `merge`, adapters stay beside their kernels, and frozen weights in their own type."""
        about, start = self.description, self.description.start
        params = self.whole(run, self.trained(group, run, step), self.frozen)
        if start and start.files:
            fields: dict[str, Any] = read_tokenizer_fields(self.start_folder, start)
        else:
            fields = {"tokenizer": self._tokenizer(run.task)}
        if start:
            params = widened_weights(params) if merge else params
            note_pretrained(about.config)
            fields |= {"tied": start.division.tied, "constants": tuple(start.constants)}
        fields |= {"model": Transformer(about.config), "search": about.search, "mask_id": about.mask_id}
        fields["params"] = params
        return Checkpoint(**fields)

    def trained(self, group: Group, run: Run, step: int) -> Any:
        """The weights that are a run's own, as it saved them."""
        about = self.description
        if about.start:
            like = as_tree(dict.fromkeys(about.start.division.trained, 0))
        else:
            like = _shapes(about.config, run.variant or "none")
        extra = {"extra": dict.fromkeys(about.extra, 0)} if about.extra else {}
        return orbax_store.read(group.folder, step, "weights", like | extra, group.runs.index(run))

    @functools.cached_property
    def frozen(self) -> Any:
        """The weights that all runs share, or None."""
        return read_frozen(self.start_folder) if self.description.start else None

    def whole(self, run: Run, trained: Any, frozen: Any) -> Any:
        """A run's `params`, which carry the edit that it is trained under."""
        start = self.description.start
        division = start.division if start else Division(variant=run.variant or "none")
        return division.whole(self.description.config.stack(), trained, frozen)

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
            if search := _as_tuples(stored["search"]):
                search = Search(**search | {"rules": search.get("rules") and Rules(**search["rules"])})
            if "start" in stored:
                further["start"] = StartRecord.restored(stored["start"])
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


def load_run(study: str | os.PathLike[str], run: str, step: int | None = None, *, merge: bool = True) -> Checkpoint:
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
    return stored.load(group, member, step, merge=merge)


def _read_runs(path: epath.Path) -> tuple[Run, ...]:
    try:
        runs = tuple(map(Run.restored, read_json(path)))
    except (TypeError, AttributeError) as error:
        raise DamagedFileError(path, "it is not a list of runs") from error
    if not runs or len(set(runs)) < len(runs):
        raise DamagedFileError(path, "it lists no run, or one twice")
    return runs


def _as_tuples(value: Any) -> Any:
    """Undoes what JSON does to them."""
    if isinstance(value, dict):
        return {name: _as_tuples(one) for name, one in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


@functools.cache
def _shapes(config: TransformerConfig, variant: str) -> Any:
    def initial(key: jax.Array) -> Any:
        return with_gate(Transformer(config).initial_params(key), variant, config.stack())

    return jax.eval_shape(initial, jax.random.key(0))
