"""The terms of single sentences, saved as they come."""

import shutil

import numpy as np
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.paths import is_url
from ....checkpoints.storage import atomic_write
from .result import Result


def check_disk(out: epath.Path, needed: int) -> None:
    if not is_url(out) and needed > (free := shutil.disk_usage(out).free):
        raise InputError(
            f"the vectors would take {needed / 2**30:.3g} GB, but {out} has {free / 2**30:.3g} GB free. "
            "Leave out --vectors, or give fewer sentences."
        )


def save_vectors(folder: epath.Path, number: int, result: Result) -> None:
    assert result.vectors is not None
    assert result.embeddings is not None
    with atomic_write(folder / f"sentence-{number:06d}.npz") as file:
        np.savez(
            file,
            vectors=result.vectors,
            embeddings=result.embeddings,
            terms=np.array(result.terms, str),
            tokens=np.array(result.tokens, str),
            source_tokens=np.array(result.source_tokens, str),
        )
