"""The studies of a sweep, and which of them are finished."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from etils import epath

from geomjax.errors import InputError

from ....checkpoints.paths import file_name, matching
from ....checkpoints.storage import DamagedFileError, read_json, save_json
from ...store.checksums import list_files
from ...store.manifest import write_manifest


@dataclasses.dataclass(frozen=True)
class Point:
    """One study."""

    sweep: str  # The sweep's folder.
    values: Mapping[str, str]
    shared: Sequence[str]  # The flags of every study.
    command: str = "study"
    inputs: Sequence[str] = ()  # The hashes of its corpora, and of any scheme of the user's.

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values.items())

    @property
    def folder(self) -> epath.Path:
        return epath.Path(self.sweep) / ",".join(f"{name}={file_name(value)}" for name, value in self.values.items())

    @property
    def flags(self) -> list[str]:
        return [*self.shared, *(f"--{name}={value}" for name, value in self.values.items())]

    @property
    def arguments(self) -> list[str]:
        return [self.command, f"--out={self.folder}", *self.flags]

    def is_finished(self) -> bool:
        """With these very flags and corpora: given others, the study itself decides whether to extend or refuse."""
        try:
            return self.recall("finished") == [*self.flags, *self.inputs] and (self.folder / "report.html").exists()
        except DamagedFileError:  # The study is asked again, and does only what it lacks.
            return False

    def mark_finished(self) -> None:
        self.remember("finished", [*self.flags, *self.inputs])

    def remember(self, fact: str, value: object) -> None:
        save_json(value, self._note(fact))

    def recall(self, fact: str) -> object:
        return read_json(self._note(fact)) if self._note(fact).exists() else None

    def _note(self, fact: str) -> epath.Path:
        return epath.Path(self.sweep) / "jobs" / f"{self.folder.name}.{fact}.json"


def list_jobs(sweep: epath.Path, flags: Mapping[str, object]) -> None:
    """Writes the manifest of jobs/, with the notes and Slurm's logs that it holds by now."""
    if files := matching(jobs := sweep / "jobs", "*.finished.json", "*.job.json", "logs/*"):
        write_manifest(jobs, flags=flags, inputs={}, command="sweep")
        list_files(jobs, files)


def expand(sweep: str, grid: Sequence[str], shared: Sequence[str], command: str = "study") -> list[Point]:
    """Every combination, with the last flag changing fastest."""
    axes: dict[str, list[str]] = {}
    for text in grid:
        name, _, listing = text.partition("=")
        name, values = name.strip().lstrip("-"), [value.strip() for value in listing.split(",")]
        if not name or not all(values):
            raise InputError(f"--grid={text} is not FLAG=VALUE[,VALUE...]. For example: --grid=dropout=0,0.1,0.3.")
        if name in ("out", "task", "command"):
            raise InputError(f"--{name} cannot be in the grid. Every study has all the tasks, and a folder in --out.")
        if name in axes or len(set(values)) < len(values):
            raise InputError(f"the grid repeats --{name}, or one of its values. List each once.")
        axes[name] = values
    every = itertools.product(*axes.values())
    return [Point(sweep, dict(zip(axes, values, strict=True)), shared, command) for values in every]
