"""The terms of single sentences, saved as they come."""

import numpy as np
from etils import epath

from ....checkpoints.storage import atomic_write
from ...inference.terms.result import Result


def save_vectors(result: Result, path: epath.Path) -> None:
    assert result.vectors is not None
    assert result.embeddings is not None
    with atomic_write(path) as file:
        np.savez(
            file,
            vectors=result.vectors,
            embeddings=result.embeddings,
            terms=np.array(result.terms, str),
            tokens=np.array(result.tokens, str),
            source_tokens=np.array(result.source_tokens, str),
        )
