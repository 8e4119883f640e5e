"""Runs the mathematics of `geomjax.compression` on a checkpoint and windows of text."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.compression.errors import MEASURES, SITES, block_errors
from geomjax.compression.methods import Method
from geomjax.compression.weights import compress_weights
from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ..devices import device_memory
from ..evaluating.likelihood import as_trained
from ..evaluating.perplexity import Window, window_batches

POSITIONS = ("all", "last")

_block_errors = jax.jit(block_errors, static_argnums=0)


def check_memory(dense: Checkpoint, calibration: Sequence[Window]) -> None:
    """The dense and the compressed weights are held together, with one layer's stream of every calibration token."""
    weights = jax.tree.leaves(dense.params)
    stream = sum(len(window.ids) for window in calibration) * dense.model.config.stack().width * weights[0].itemsize
    if (needed := 2 * sum(weight.nbytes for weight in weights) + stream) > device_memory():
        raise InputError(
            f"two copies of the weights and the calibration tokens need {needed / 2**30:.1f} GiB, but the device has "
            f"{device_memory() / 2**30:.1f} GiB. Use a smaller model, or fewer calibration windows."
        )


def simulate(dense: Checkpoint, method: Method, calibration: Sequence[Window], batch_size: int | None) -> Checkpoint:
    layers = dense.model.config.stack().layers
    with (
        jax.default_matmul_precision("highest"),
        tqdm(total=layers, desc=method.name, unit=" blocks", delay=3, mininterval=1, leave=False) as progress,
    ):
        batches = [tokens for _, tokens in window_batches(calibration, batch_size)] if calibration else []
        params = compress_weights(
            dense.model, dense.params, method, batches, intervention=as_trained(dense), after_block=progress.update
        )
    return dataclasses.replace(dense, params=params)


def window_errors(
    dense: Checkpoint, compressed: Checkpoint, windows: Sequence[Window], batch_size: int | None
) -> pd.DataFrame:
    """A row for each window, layer, site and choice of positions: the tokens counted, and their mean measures."""
    weights, means, counts = jax.device_put((dense.params, compressed.params)), [], []
    for _, tokens in window_batches(windows, batch_size):
        with jax.default_matmul_precision("highest"):
            errors = np.asarray(_block_errors(dense.model, *weights, tokens, as_trained(dense)), float)
        for errors_LSTM, length in zip(np.moveaxis(errors, 2, 0), tokens.mask.sum(-1), strict=True):
            for chosen in [errors_LSTM[:, :, :length], errors_LSTM[:, :, length - 1 : length]] if length else []:
                counts.append((~np.isnan(chosen[..., 0])).sum(-1))
                with np.errstate(invalid="ignore"):
                    means.append(np.nansum(chosen, 2) / counts[-1][..., None])

    layers = range(1, dense.model.config.stack().layers + 1)
    axes = {"window": [window.number for window in windows], "positions": POSITIONS, "layer": layers, "site": SITES}
    table = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    table.insert(1, "document", np.repeat([window.document for window in windows], len(table) // len(windows)))
    table["tokens"] = np.ravel(counts)
    table[list(MEASURES)] = np.reshape(means, (-1, len(MEASURES)))
    return table
