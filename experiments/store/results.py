"""The store: a command's folder, with its lock, its units of work, its results, and the manifest that lists them all.

Whatever a call makes gathers in a hidden folder, and moves into place only once all is whole, so a failure loses
nothing. Nothing else in geomjax deletes a result, and this deletes only what the manifest lists. A result that the
user has edited is copied aside first.
"""

import contextlib
import glob
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
from etils import epath

from ...checkpoints.paths import PathLike, files_in, inside, is_url, locate
from ...checkpoints.storage import DamagedFileError, read_json, save_bytes, save_json, sha256
from .checksums import changed_files, checksums_of
from .edited_files import spare_edits
from .files import save_parquet, save_table
from .folders import locking, own_manifest, refuse_overwriting
from .manifest import read_manifest, read_manifest_file
from .units import UNITS, Measured, Saved, Unit, UnitStore, key_base, warn_of_damage

Manifest = dict[str, Any]
MANIFEST, PAGE = "manifest.json", "report.html"
_STAGING = ".unfinished"


@contextlib.contextmanager
def open_store(out: PathLike, command: str, *, lock: bool = True, manifest: str = MANIFEST) -> Iterator["Store"]:
    """Refuses a folder that holds another command's results. One inside a locked folder needs no lock of its own.

    With another name for its `manifest`, a store shares the folder, as a study's report does with the study.
    """
    folder = locate(out)
    if manifest == MANIFEST:
        own_manifest(folder, command)  # Before the lock, so that none is left among other results.
    with locking(folder) if lock else contextlib.nullcontext():
        store = Store(folder, command, manifest)
        try:
            yield store
        finally:
            store.close()


class Store:
    """Call `begin`, then save units and write results, then `finish`.

    Attributes:
        folder: Where the results end up.
        results: Where they are written.
        earlier: The manifest of what the folder holds. Empty if it holds nothing.
        manifest: That of this call.
    """

    def __init__(self, folder: epath.Path, command: str, manifest: str = MANIFEST) -> None:
        self.folder, self._command, self._manifest_file = folder, command, folder / manifest
        self._staging = folder / (_STAGING if manifest == MANIFEST else f"{manifest}{_STAGING}")
        self.results, self._new_work = self._staging / "results", self._staging / "work"
        self._moves = self._staging / "moves.json"
        if manifest == MANIFEST:
            own_manifest(folder, command)
        if self._moves.exists():  # Stopped while its files were being moved into place.
            self._publish()
        earlier = read_manifest_file(self._manifest_file) if self._manifest_file.exists() else {}
        holds_any = self._staging.exists() or any((folder / name).exists() for name in _listed(folder, earlier))
        self.earlier: Manifest = earlier if holds_any else {}
        self.manifest: Manifest = {}
        self._is_replacing = False

    @property
    def has_paper(self) -> bool:
        """Whether an earlier report left files for a paper. A new one must write them too, or they would be stale."""
        return any(
            name.startswith("paper/") and (self.folder / name).exists() for name in self.earlier.get("files", ())
        )

    def is_finished(self, identity: str) -> bool:
        """Whether the folder holds the whole results of this very call."""
        if not self.earlier.get("finished") or self.earlier.get("identity") != identity:
            return False
        changed = changed_files(self.folder, self.earlier["checksums"])
        if changed:
            warn_of_damage(self.folder / changed[0])
        return not changed

    def begin(self, manifest: Manifest, *, overwrite: bool = False) -> None:
        """Starts a call, or takes up one that was stopped. Under `overwrite`, no earlier work is used or left."""
        self._is_replacing = overwrite and bool(self.earlier)
        folders = [] if self._is_replacing else list(self.earlier.get("folders", ()))
        self.manifest = manifest | {"command": self._command, "folders": folders}
        # A stopped call's work is of use to any that the manifest admits; but under --overwrite, only to itself.
        call, call_file = (
            f"replacing {manifest['identity']}" if self._is_replacing else "adding",
            self._staging / "call",
        )
        if not (self.earlier and call_file.exists() and call_file.read_bytes() == call.encode()):
            self._staging.rmtree(missing_ok=True)
            save_bytes(call.encode(), call_file)
        self.results.rmtree(missing_ok=True)
        self._old_units, self._new_units = (
            UnitStore(folder, base=key_base(manifest)) for folder in (self.folder, self._new_work)
        )

    def find(self, unit: Unit) -> Saved | None:
        """The unit, if this call or an earlier one has saved it under this key."""
        if (saved := self._new_units.find(unit)) is not None:
            return saved
        self._new_units.record_file(unit.name).unlink(missing_ok=True)  # Or it would replace the right one.
        return self._old_units.find(unit) if self.earlier and not self._is_replacing else None

    def read(self, name: str) -> Saved:
        """A unit of an earlier call, which this one cannot make again."""
        try:
            return self._old_units.read(name)
        except DamagedFileError as error:
            hint = "Repeat the call that measured it, or pass --overwrite to start afresh."
            raise DamagedFileError(error.path, error.cause, hint) from error

    def save(self, unit: Unit, measured: Measured) -> Saved:
        """Saves a unit as `UnitStore.save` does, in the hidden folder."""
        saved = self._new_units.save(unit, measured)
        if not self.earlier:
            self._save_unfinished()
        return saved

    def nested(self, name: str) -> epath.Path:
        """The path for a store inside this one."""
        return (self._new_work if self._is_replacing else self.folder) / name

    def list_nested(self, name: str) -> None:
        """Lists a nested store in the manifest. Call it before that is written, so that a stop leaves none unowned."""
        if name not in self.manifest["folders"]:
            self.manifest["folders"].append(name)
            if not self._is_replacing:
                self._save_unfinished()

    def save_tables(self, tables: Mapping[str, pd.DataFrame]) -> None:
        """Writes each as a result: NAME.csv, or Parquet where the name says so."""
        for name, table in tables.items():
            if name.endswith(".parquet"):
                save_parquet(table, self.results / name)
            else:
                save_table(table, self.results / f"{name}.csv")

    def finish(self, **facts: Any) -> None:
        """Moves the new units and results into place. `facts` are added to the manifest."""
        results, units = checksums_of(self.results, files_in(self.results)), self._new_units.checksums()
        work = units | _listed(self._new_work, {"checksums": {}, "folders": self.manifest["folders"]})
        arriving, ours = work | results, _listed(self.folder, self.earlier)
        others = [name for name in arriving if name not in ours and (self.folder / name).exists()]
        taken = [
            name for name in others if (self.folder / name).is_dir() or sha256(self.folder / name) != arriving[name]
        ]
        refuse_overwriting(self.folder, map(glob.escape, taken))

        # Earlier units stay, unless they were measured again. Then all their files go, as the new ones may be fewer.
        listed = self.earlier.get("checksums", {})
        old_units = {} if self._is_replacing else self._old_units.checksums(without=arriving)
        staying = {name: listed[name] for name in old_units if name in listed and name not in arriving}
        leaving = ours if self._is_replacing else {name: listed[name] for name in inside(listed) if name not in staying}
        editable = {name: one for name, one in leaving.items() if not {UNITS, MANIFEST} & set(name.split("/"))}
        remove_files(self.results, spare_edits(self.folder, editable, arriving))
        listing = {"finished": True, "files": list(results), "checksums": staying | units | results}
        if not self._manifest_file.exists():  # So that the folder is known as ours, if the moves are stopped.
            self._save_unfinished()
        removed = [name for name in leaving if name not in arriving]
        save_json({"removed": removed, "work": list(work), "manifest": self.manifest | facts | listing}, self._moves)
        self._publish()

    def close(self) -> None:
        """Removes the hidden folder, unless it holds work to resume."""
        if not self._moves.exists() and not (self.earlier and files_in(self._new_work)):
            self._staging.rmtree(missing_ok=True)

    def _save_unfinished(self) -> None:
        """Writes the manifest of a call that has begun, which goes on listing the earlier files."""
        files, checksums = self.earlier.get("files", []), self.earlier.get("checksums", {})
        self.earlier = self.manifest | {"finished": False, "files": files, "checksums": checksums}
        save_json(self.earlier, self._manifest_file)

    def _publish(self) -> None:
        """Makes the moves, and is safe to repeat. The page goes first and comes last, so a folder with one is whole."""
        moves = read_json(self._moves)
        results = sorted(files_in(self.results), key=lambda name: name == PAGE)
        remove_files(self.folder, [PAGE] * (PAGE in results) + inside(moves["removed"]))
        for origin, names in ((self._new_work, inside(moves["work"])), (self.results, results)):
            for name in names:
                if (origin / name).exists():
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (origin / name).replace(self.folder / name)
        save_json(moves["manifest"], self._manifest_file)
        self._moves.unlink()
        self._staging.rmtree(missing_ok=True)


def scratch_in(folder: epath.Path) -> epath.Path:
    """A place for files that go when the folder's store closes. Hosts that did not open it may use it too."""
    return folder / _STAGING / "scratch"


def remove_files(folder: epath.Path, names: Iterable[str]) -> None:
    """Removes exactly these files, never a pattern; and the folders that they leave empty."""
    for name in names:
        path = folder / name
        path.unlink(missing_ok=True)
        while not is_url(folder) and (path := path.parent) != folder and path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _listed(folder: epath.Path, manifest: Manifest) -> dict[str, str]:
    """Every file that a manifest lists, with its checksum; and those of its nested folders, with their manifests."""
    found = dict(manifest["checksums"]) if manifest else {}
    for nested in inside(manifest.get("folders", ())):
        if inner := read_manifest(folder / nested):
            files = _listed(folder / nested, inner) | checksums_of(folder / nested, [MANIFEST])
            found |= {f"{nested}/{name}": checksum for name, checksum in files.items()}
    return {name: found[name] for name in inside(found)}
