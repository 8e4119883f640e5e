"""The one store: a command's folder, with its lock, its manifest, its saved work and the list of its files.

Work that can be resumed is *kept* in the folder as it is done. *Results* gather in a hidden folder, and take the
place of the earlier ones only once they are whole. Under --overwrite the kept work gathers there too, so a failure
loses nothing. Nothing else in geomjax deletes a result, and this deletes only what the manifest lists. A result
that the user has edited is copied aside first.
"""

import contextlib
import dataclasses
import glob
import gzip
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from ...checkpoints.paths import PathLike, is_url, locate, matching
from ...checkpoints.storage import DamagedFileError, save_bytes, save_json
from .checksums import changed_files, checksums_of
from .edited_files import spare_edits
from .files import files_in, inside, read_any_table, read_parquet, save_parquet, save_table
from .folders import figure_files, locking, own_manifest, refuse_mixing, refuse_overwriting
from .manifest import read_manifest, read_manifest_file

_LOG = logging.getLogger(__name__)

Manifest = dict[str, Any]
MANIFEST, PAGE = "manifest.json", "report.html"
_STAGING = ".unfinished"


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a command writes, as patterns. They guard others' folders, and read those whose manifest has no list.

    Attributes:
        command: Its name in the manifest.
        results: The files that each finished call replaces.
        kept: The files that let it resume.
        witness: A table and a column that tell whether results that record no weights came from these.
    """

    command: str
    results: Sequence[str] = ()
    kept: Sequence[str] = ()
    witness: tuple[str, str] | None = None


@contextlib.contextmanager
def open_store(out: PathLike, layout: Layout, *, lock: bool = True) -> Iterator["Store"]:
    """Refuses a folder that holds another command's results. One inside a locked folder needs no lock of its own."""
    folder = locate(out)
    tops = [pattern if pattern.startswith("figures/") else pattern.split("/")[0] for pattern in layout.results]
    writes = [*tops, *(pattern.split("/")[0] for pattern in layout.kept)]
    own_manifest(folder, layout.command, writes)  # So that not even a lock is left among other results.
    with locking(folder) if lock else contextlib.nullcontext():
        store = Store(folder, layout, writes)
        try:
            yield store
        finally:
            store.close()


class Store:
    """Call `begin`, then keep work and write results, then `finish`."""

    def __init__(self, folder: epath.Path, layout: Layout, writes: Sequence[str]) -> None:
        self.folder, self._layout, self._staging = folder, layout, folder / _STAGING
        own_manifest(folder, layout.command, writes)
        if (self._staging / MANIFEST).exists():  # Stopped while its results were being moved into place.
            self._publish()
        (folder / ".unfinished-decomposition").rmtree(missing_ok=True)  # What format 1 left of a stopped decompose.
        earlier = read_manifest(folder) or {}
        self._files, self._kept = self._listed(earlier)
        holds_any = self._staging.exists() or any((folder / name).exists() for name in [*self._files, *self._kept])
        self.earlier: Manifest = earlier if holds_any else {}
        self.manifest: Manifest = {}
        self._is_replacing = self._is_recorded = False
        self._saved: dict[str, str] = {}  # The checksums of the results that the saved progress counts on.

    def is_finished(self, identity: str) -> bool:
        """Whether the folder holds the whole results of this very call."""
        is_whole = self.earlier.get("finished") and all((self.folder / name).exists() for name in self._files)
        if not is_whole or self.earlier.get("identity") != identity:
            return False
        for name in changed_files(self.folder, self.earlier.get("checksums", {})):
            _warn_of_damage(self.folder / name)
            return False
        return True

    def begin(
        self, asked: Manifest, reconcile: Callable[[Manifest, Manifest], Manifest], *, overwrite: bool = False
    ) -> None:
        """Settles what the folder is to hold. Results of other weights are refused, unless they may be overwritten.

        `asked` is this call's manifest, with its `identity`: a digest of all that decides its results.
        `reconcile(earlier, asked)` refuses what cannot be mixed, and returns the manifest of both together.
        """
        self._is_replacing = overwrite and bool(self.earlier)
        if self.earlier and not overwrite:
            if self.earlier.get("weights") not in (None, asked.get("weights")):
                refuse_mixing(self.folder, [_other_weights(self.earlier)])
            asked = reconcile(self.earlier, asked)
            if self._kept:
                self._check_code(asked)
        self.manifest = asked | {"command": self._layout.command}
        call = json.dumps({"identity": asked["identity"], "is_replacing": self._is_replacing}).encode()
        if not (self._staging / "call.json").exists() or (self._staging / "call.json").read_bytes() != call:
            self._staging.rmtree(missing_ok=True)
            save_bytes(call, self._staging / "call.json")

    @property
    def work(self) -> epath.Path:
        """Where kept files are."""
        return self._staging / "kept" if self._is_replacing else self.folder

    @property
    def results(self) -> epath.Path:
        """Where results are written. What is there outlasts a stop, if `save_progress` was called."""
        return self._staging / "results"

    def keeping(self, name: str) -> epath.Path:
        """Lists a file as kept, and returns the path to write it at."""
        if not self._is_replacing and not (self._is_recorded and name in self._kept):
            self._kept = list(dict.fromkeys([*self._kept, name]))
            self._record()
        return self.work / name

    def read(self, name: str) -> pd.DataFrame | None:
        """A kept table, if it is there. A damaged one is refused: ask `has` first if this call can make it again."""
        try:
            return read_parquet(self.work / name) if (self.work / name).exists() else None
        except DamagedFileError as error:
            hint = "Restore it from a copy, or pass --overwrite to start afresh."
            raise DamagedFileError(error.path, error.cause, hint) from error

    def has(self, name: str) -> bool:
        """Whether a kept table is there and whole."""
        try:
            return self.read(name) is not None
        except DamagedFileError:
            _warn_of_damage(self.work / name)
            return False

    def keep(self, name: str, table: pd.DataFrame) -> None:
        save_parquet(table, self.keeping(name))

    def cached(self, name: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """A kept table, which is computed unless an earlier call did."""
        if not self.has(name):
            self.keep(name, compute())
        return read_parquet(self.work / name)

    def carry_over(self, names: Iterable[str]) -> None:
        """Under --overwrite, keeps these of the earlier files, which the caller knows to be still right."""
        for name in names:
            if (self.folder / name).exists() and not (self.work / name).exists():
                save_bytes((self.folder / name).read_bytes(), self.work / name)

    def progress(self) -> bytes | None:
        """What this same call last gave to `save_progress`, before it was stopped."""
        path = self._staging / "progress"
        if not path.exists():
            return None
        try:
            listing, _, state = gzip.decompress(path.read_bytes()).partition(b"\n")
            saved = json.loads(listing)
            damaged = [self.results / name for name in changed_files(self.results, saved)]
        except (gzip.BadGzipFile, EOFError, zlib.error, ValueError):
            saved, state, damaged = {}, None, [path]
        if damaged:
            _warn_of_damage(damaged[0])
            path.unlink()
            self.results.rmtree(missing_ok=True)
            return None
        self._saved = saved
        return state

    def save_progress(self, state: bytes) -> None:
        """The results that are written by now must not change afterwards."""
        if not self.earlier:
            self._record()
        self._saved |= checksums_of(self.results, (name for name in files_in(self.results) if name not in self._saved))
        content = json.dumps(self._saved).encode() + b"\n" + state
        save_bytes(gzip.compress(content, compresslevel=0), self._staging / "progress")  # For gzip's checksum.

    def save_tables(self, tables: Mapping[str, pd.DataFrame]) -> None:
        """As results: NAME.csv, or Parquet where the name says so."""
        for name, table in tables.items():
            if name.endswith(".parquet"):
                save_parquet(table, self.results / name)
            else:
                save_table(table, self.results / f"{name}.csv")

    def finish(self, **facts: Any) -> None:
        """Moves the results into place. `facts` are added to the manifest."""
        self._check_witness()
        files = files_in(self.results)
        kept = files_in(self.work) if self._is_replacing else self._kept
        if "files" in self.earlier or not self.earlier:
            ours = set(self._with_nested([*self._files, *self._kept]))
            arriving = [*files, *kept] if self._is_replacing else files
            taken = [name for name in arriving if name not in ours and (self.folder / name).exists()]
            refuse_overwriting(self.folder, map(glob.escape, taken))
        if read_manifest(self.folder) is None:
            self._record()
        checksums = checksums_of(self.results, files)
        remove_files(self.results, spare_edits(self.folder, self._replaced(), checksums))
        listing = {"finished": True, "files": files, "kept": kept, "checksums": checksums}
        save_json(self.manifest | facts | listing, self._staging / MANIFEST)
        self._publish()

    def close(self) -> None:
        """Removes the hidden folder, unless it holds work to resume."""
        if not any((self._staging / name).exists() for name in (MANIFEST, "progress", "kept")):
            self._staging.rmtree(missing_ok=True)

    def _record(self) -> None:
        listing = {"finished": False, "files": self._files, "kept": self._kept}
        listing["checksums"] = self.earlier.get("checksums", {})
        save_json(self.manifest | listing, self.folder / MANIFEST)
        self._is_recorded = True

    def _check_code(self, asked: Manifest) -> None:
        """Refuses the kept work of other code. Where a user's code cannot be compared, the work is done again."""
        if self.earlier.get("analysis_version") != asked.get("analysis_version"):
            refuse_mixing(self.folder, [f"another version of geomjax computed {self._layout.command} otherwise"])
        before, now = self.earlier.get("code") or {}, asked.get("code") or {}
        if now and before.get("python") != now["python"]:
            _LOG.info(f"{self.folder} does not show whether your code has changed, so its work is done again.")
            self._is_replacing = True
        elif before != now:
            refuse_mixing(self.folder, [f"the code of {self._layout.command}, or a value that it reads, has changed"])

    def _replaced(self) -> dict[str, str | None]:
        """The earlier results that `finish` replaces or removes, with their checksums."""
        found = {name: self.earlier.get("checksums", {}).get(name) for name in self._files}
        for name in self._kept if self._is_replacing else ():
            if name.endswith(f"/{MANIFEST}") and (inner := read_manifest((self.folder / name).parent)):
                found |= {name.removesuffix(MANIFEST) + file: one for file, one in inner.get("checksums", {}).items()}
        return found

    def _check_witness(self) -> None:
        """Results that record no weights are these weights' if they come out the same."""
        if self._is_replacing or not self.earlier or "weights" in self.earlier or self._layout.witness is None:
            return
        name, column = self._layout.witness
        if (self.folder / name).exists():
            before, now = (read_any_table(folder / name)[column] for folder in (self.folder, self.results))
            if len(before) != len(now) or not np.allclose(before, now, rtol=1e-3, atol=1e-4, equal_nan=True):
                refuse_mixing(self.folder, [f"its {name} differs, so it may have had other weights"])

    def _publish(self) -> None:
        """Safe to repeat after a stop. The page goes first and comes last, so a folder that has one is whole."""
        new = read_manifest_file(self._staging / MANIFEST)
        files, kept = self._listed(read_manifest(self.folder) or {})
        staying = set(self._with_nested(new["kept"]) if not (self._staging / "kept").exists() else new["kept"])
        staying.update(new["files"])
        if (self.results / PAGE).exists():
            remove_files(self.folder, [PAGE])
        remove_files(self.folder, [name for name in self._with_nested([*files, *kept]) if name not in staying])
        for origin in (self._staging / "kept", self.results):
            names = files_in(origin)
            for name in [name for name in names if name != PAGE] + [name for name in names if name == PAGE]:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (origin / name).replace(self.folder / name)
        (self._staging / MANIFEST).replace(self.folder / MANIFEST)
        self._staging.rmtree(missing_ok=True)

    def _listed(self, manifest: Manifest) -> tuple[list[str], list[str]]:
        """The results and the kept files of a manifest. Where it has no list, its page names its figures."""
        if "files" in manifest or not manifest:
            return inside(manifest.get("files", [])), inside(manifest.get("kept", []))
        tables = [pattern for pattern in (PAGE, *self._layout.results) if not pattern.startswith("figures/")]
        files, kept = (_matching_names(self.folder, patterns) for patterns in (tables, self._layout.kept))
        return [*files, *figures_of(self.folder / PAGE)], kept

    def _with_nested(self, names: Sequence[str]) -> list[str]:
        """A listed manifest stands for its own folder's files too, which come before it."""
        nested = []
        for name in names:
            if name.endswith(f"/{MANIFEST}") and (inner := read_manifest((self.folder / name).parent)):
                own = inside([*inner.get("files", []), *inner.get("kept", [])])
                nested += [name.removesuffix(MANIFEST) + file for file in own]
        return list(dict.fromkeys([*nested, *names]))


def scratch_in(folder: epath.Path) -> epath.Path:
    """A place for files that go when the folder's store closes. Hosts that did not open it may use it too."""
    return folder / _STAGING / "scratch"


def figures_of(page: epath.Path) -> list[str]:
    """The files of the figures that a page names as its own."""
    html = page.read_bytes().decode(errors="replace") if page.exists() else ""
    return figure_files(*re.findall(r'<span class="file">figures/([\w-]+)\.pdf<', html))


def remove_files(folder: epath.Path, names: Iterable[str]) -> None:
    """Removes exactly these files, never a pattern; and the folders that they leave empty."""
    for name in names:
        path = folder / name
        path.unlink(missing_ok=True)
        while not is_url(folder) and (path := path.parent) != folder and path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _warn_of_damage(path: epath.Path) -> None:
    _LOG.warning(f"{path} is damaged, and is made again.")


def _other_weights(manifest: Manifest) -> str:
    model = manifest["flags"]["model"]
    return f"{model if isinstance(model, str) else ' and '.join(model)} had other weights"


def _matching_names(folder: epath.Path, patterns: Iterable[str]) -> list[str]:
    return [str(path.relative_to(folder)) for path in matching(folder, *patterns)]
