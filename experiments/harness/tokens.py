"""Finds the one token that a user names."""

import numpy as np

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint


def token_id(checkpoint: Checkpoint, token: str | int) -> int:
    tokenizer, size = checkpoint.tokenizer, checkpoint.model.config.stack().vocabulary_size
    if not isinstance(token, str):
        if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < size:
            raise InputError(f"a token is named by its text, or by an id from 0 to {size - 1}, not {token!r}.")
        return int(token)
    ids, added = tokenizer.encode([token, ""])
    for special in added:
        ids.remove(special)
    if len(ids) == 1 and (tokenizer.decode(ids).strip() or token.isspace()):  # An unknown token decodes to nothing.
        return ids[0]
    labels = tokenizer.pieces(range(size))
    if token not in labels:
        raise InputError(f"{token!r} is not one token, but {tokenizer.pieces(ids)}. Choose one, or give an id.")
    return labels.index(token)
