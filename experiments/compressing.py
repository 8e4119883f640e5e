"""Compress a model or load a compressed copy, and split the error of each block."""

import logging
import os
from collections.abc import Sequence

import pandas as pd

from geomjax.compression.methods import GROUP_SIZE, RoundToNearest, method_named
from geomjax.errors import InputError
from geomjax.precision import dtype_of

from .analyses.compress.calibration import draw_calibration
from .analyses.compress.copies import open_copy
from .analyses.compress.measuring import simulate, window_errors
from .analyses.compress.options import CompressOptions
from .analyses.compress.tables import layer_errors
from .analyses.evaluate.windows import cut_windows, window_length
from .inference.language_model import check_language_model
from .inference.model import Model, ModelLike
from .options import from_keywords

__all__ = ["compress", "load_compressed", "split_errors"]

_LOG = logging.getLogger(__name__)


def compress(
    checkpoint: ModelLike,
    method: str,
    *,
    calibration: str | Sequence[str] | None = None,
    calibration_windows: int = CompressOptions.calibration_windows,
    window: int | None = None,
    group_size: int = GROUP_SIZE,
    seed: int = 0,
) -> Model:
    """A decoder-only model whose blocks' linear maps are pruned or rounded. The weights stay floating-point.

    Args:
        checkpoint: The dense model, which is left as it is.
        method: "wanda50" (percent pruned), "wanda2:4" (kept of each group), "rtn4", "awq4" or "awq4_clip" (bits).
        calibration: The text itself, or a list of texts, for Wanda and AWQ. Keep it apart from what you evaluate on.
        calibration_windows: The most windows to draw from it.
        window: Tokens a window; by default 1024, or all the model's positions.
        group_size: How many consecutive inputs are rounded on one grid.
        seed: Of the draw.
    """
    dense = Model.of(checkpoint).widened()
    check_language_model(dense)
    from_keywords(CompressOptions, {"calibration_windows": calibration_windows, "window": window, "seed": seed})
    chosen, windows = method_named(method, group_size), []
    if calibration is not None and not isinstance(chosen, RoundToNearest):
        text, length = "\n".join(_texts("calibration", calibration)), window_length(dense, window)
        drawn = draw_calibration(dense, text, apart_from=[], length=length, count=calibration_windows, seed=seed)
        windows = drawn.windows
        if len(windows) < calibration_windows:
            _LOG.warning("The calibration text gives only %d of the %d windows.", len(windows), calibration_windows)
    return Model.of(simulate(dense, chosen, windows, None))


def load_compressed(name_or_folder: str | os.PathLike[str], dense: ModelLike) -> Model:
    """A compressed copy of `dense` in Hugging Face's layout, with floating-point weights. It needs no tokenizer."""
    dense = Model.of(dense).widened()
    check_language_model(dense)
    return Model.of(open_copy(name_or_folder, dense).load(dense))


def split_errors(
    dense: ModelLike, compressed: ModelLike, text: str | Sequence[str], *, window: int | None = None, seed: int = 0
) -> pd.DataFrame:
    """Splits e = y_compressed − y_dense against y_dense, with each block reading the dense model's input.

    Returns a row for each site (attention, mlp, block), layer (from 1) and measure, with its mean over the tokens
    of `text` as estimate, low and high. The measures are parallel, perpendicular and total, each over ‖y_dense‖;
    alpha; and isotropic_parallel and isotropic_perpendicular, for a random error of the same total. Intervals are
    over the texts of a list, or over the windows of one text.
    """
    from_keywords(CompressOptions, {"window": window, "seed": seed})
    dense, compressed = Model.of(dense).widened(), Model.of(compressed).widened()
    if compressed.model.config.decoder != dense.model.config.decoder:
        raise InputError("the two models differ in architecture. Give a compressed copy of the dense one.")
    if dtype_of(dense.params) != dtype_of(compressed.params):
        raise InputError("the two models' weights differ in type. Load both with the same dtype.")
    windows = cut_windows(dense, _texts("text", text), length=window)
    return layer_errors(window_errors(dense, compressed, windows, None), dense.model.config.stack().width, seed)


def _texts(name: str, given: str | Sequence[str]) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(one, str) for one in texts) or (len(texts) == 1 and os.path.isfile(str(texts[0]))):
        raise InputError(f"{name} must be a string or a list of strings, and not a path. For a file, read it first.")
    return list(map(str, texts))
