"""Compares a checkpoint's corpus-level indicators with a reference table."""

import jax
import numpy as np
import pandas as pd

from geomjax.decomposition import decompose
from geomjax.experiments.inference.batching import decoder_input
from geomjax.models import Batch, Tokens


def make_batch(checkpoint, targets, sources, shape):
    """A sentence a row, with no packing."""
    tokens = Tokens.pad([decoder_input(checkpoint, target) for target in targets], shape)
    return Batch(tokens, sources and Tokens.pad(sources, shape))


def assert_table_agrees(checkpoint, table_path, scheme, targets, sources=None):
    """Within 1e-4, which is relative for `distance`. Returns the largest error."""
    targets = checkpoint.tokenizer.encode(targets)
    sources = sources and checkpoint.tokenizer.encode(sources, source=True)
    batch = make_batch(checkpoint, targets, sources, (len(targets), max(map(len, targets + (sources or [])))))
    split = jax.jit(decompose, static_argnums=(0, 3))(checkpoint.model, checkpoint.params, batch, scheme)

    def mean(row):
        values = np.asarray(split.values[row.indicator])[row.layer, split.names.index(row.term)]
        return pd.Series(values[batch.tokens.mask], dtype=float).mean()

    table = pd.read_csv(table_path)
    assert len(table) == len(split.names) * len(split.values) * len(split.error)
    found = table.apply(mean, axis=1)
    assert found.isna().equals(table.value.isna())
    scale = table.value.where((table.indicator == "distance") & (table.value > 0), 1)
    error = ((found - table.value).abs() / scale).max()
    assert error < 1e-4
    return error
