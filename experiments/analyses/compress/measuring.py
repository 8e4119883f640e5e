"""Runs the mathematics of `geomjax.compression` on a checkpoint and windows of text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from tqdm import tqdm

from geomjax.compression.errors import MEASURES, SITES, block_errors
from geomjax.compression.methods import Method
from geomjax.compression.weights import compress_weights
from geomjax.mapping import replicate
from geomjax.models import Tokens, Transformer

from ....checkpoints.bundle import Checkpoint
from ...inference.loop import Inference, computing
from ...inference.memory_budget import Memory
from ..evaluate.windows import Window, window_batches

POSITIONS = ("all", "last")


def check_memory(dense: Checkpoint, calibration: Sequence[Window]) -> None:
    """Refuses a model if a compressed copy, and one layer's stream of every calibration token, do not fit beside it."""
    weights = jax.tree.leaves(dense.params)
    stream = sum(len(window.ids) for window in calibration) * dense.model.config.stack().width * weights[0].itemsize
    needed = sum(weight.nbytes for weight in weights) + stream
    hints = ["use a smaller model", "lower --calibration_windows"]
    Memory().require(needed, "a second copy of the weights, with the calibration tokens,", hints)


def simulate(dense: Checkpoint, method: Method, calibration: Sequence[Window], batch_size: int | None) -> Checkpoint:
    layers = dense.model.config.stack().layers
    with (
        computing(dense),
        tqdm(total=layers, desc=method.name, unit=" blocks", delay=3, mininterval=1, leave=False) as progress,
    ):
        batches = [tokens for _, tokens in window_batches(calibration, batch_size)] if calibration else []
        params = compress_weights(dense.model, dense.params, method, batches, after_block=progress.update)
    return dataclasses.replace(dense, params=params)


def window_errors(
    dense: Checkpoint, compressed: Checkpoint, windows: Sequence[Window], batch_size: int | None
) -> pd.DataFrame:
    """A row for each window, layer, site and choice of positions: the tokens counted, and their mean measures."""
    inference, shared, means, counts = Inference(dense), (replicate(compressed.params),), [], []
    for _, tokens in window_batches(windows, batch_size):
        errors = inference.run(_block_errors, tokens, shared=shared).astype(float)
        for errors_LSTM, length in zip(errors, tokens.mask.sum(-1), strict=True):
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


def _block_errors(model: Transformer, dense: Any, compressed: Any, tokens: Tokens) -> Any:
    return jnp.moveaxis(block_errors(model, dense, compressed, tokens), 2, 0)
