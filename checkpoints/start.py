"""What a study keeps, once for all its runs, of the model that they started from: tokenizer and frozen weights."""

import dataclasses
import functools
import io
import pathlib
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from geomjax.tuning import Division, as_tree, by_path

from .bundle import Checkpoint
from .huggingface.files import in_folder
from .huggingface.loading import load_without_weights
from .huggingface.tokenizer.multilingual import Languages
from .marian.loading import read_marian_tokenizer
from .storage import DamagedFileError, atomic_write, sha256

_FROZEN = "frozen.npz"
_NARROW = ":bfloat16"  # NumPy cannot store the type, so it ends the name of an array of its bits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StartRecord:
    """The part of model.json that says so.

    Attributes:
        name: The model's, as it was loaded.
        constants: The paths of weights that no training changes, such as a table of sinusoids.
        widens: Whether frozen weights are narrower than the type that the model computes in.
        files: The SHA-256 of each of its tokenizer's files, unless that is one of geomjax's own.
        sizes: The ids that those may give, on the source's side and the target's.
        languages: Of a multilingual model.
    """

    name: str
    division: Division
    constants: Sequence[str] = ()
    widens: bool = False
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    sizes: Sequence[int] = ()
    languages: Sequence[str] = ()

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "StartRecord":
        return dataclasses.replace(cls(**stored), division=Division(**stored["division"]))


def save_frozen(frozen: Any, folder: epath.Path) -> None:
    arrays: dict[str, Any] = {path: np.asarray(weight) for path, weight in by_path(frozen).items()}
    narrow: Any = {path + _NARROW: x.view(np.uint16) for path, x in arrays.items() if x.dtype == jnp.bfloat16}
    with atomic_write(folder / _FROZEN) as file:
        np.savez(file, **{path: x for path, x in arrays.items() if x.dtype != jnp.bfloat16}, **narrow)


def read_frozen(folder: epath.Path) -> Any:
    """The archive has a checksum for each array."""
    try:
        with np.load(io.BytesIO((folder / _FROZEN).read_bytes())) as stored:
            arrays = {name: stored[name] for name in stored.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedFileError(folder / _FROZEN, error) from error
    return as_tree(
        {
            name.removesuffix(_NARROW): x.view(jnp.bfloat16) if name.endswith(_NARROW) else x
            for name, x in arrays.items()
        }
    )


def read_tokenizer_fields(folder: epath.Path, record: StartRecord) -> dict[str, Any]:
    """The fields of a `Checkpoint` that those files decide."""
    for name, checksum in record.files.items():
        if not (folder / name).exists() or sha256(folder / name) != checksum:
            raise DamagedFileError(folder / name, "it is missing, or does not match its checksum")
    return _tokenizer_fields(folder, tuple(record.files.items()), Languages(*record.languages), tuple(record.sizes))


@functools.lru_cache(maxsize=2)  # Every run and step of a study has the same.
def _tokenizer_fields(
    folder: epath.Path, files: tuple[tuple[str, str], ...], languages: Languages, sizes: tuple[int, ...]
) -> dict[str, Any]:
    names = [name for name, _ in files]
    with tempfile.TemporaryDirectory() as scratch:  # The study may be in a bucket.
        local = pathlib.Path(scratch)
        for name in names:
            (local / name).write_bytes((folder / name).read_bytes())
        if "config.json" in names:
            outline = load_without_weights(in_folder(local), languages)
            fields = {field.name: getattr(outline, field.name) for field in dataclasses.fields(Checkpoint)}
        else:
            fields = {"tokenizer": read_marian_tokenizer(local, sizes)}
    places = {name: functools.partial(folder.joinpath, name) for name in names}
    return fields | {"tokenizer": dataclasses.replace(fields["tokenizer"], files=places)}
