"""Measurements on windows of text: the parts of the unedited model's updates, and the audit of each edit.

Both are stored as sums and counts over each window's tokens, which is all that means and intervals need.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from geomjax.directional.audit import audit, read_unedited
from geomjax.directional.edits import BRANCH_OF_SITE, VALUE_SITES
from geomjax.directional.measuring import SITES, measure_parts
from geomjax.models import Batch, Tokens, Transformer

from ....checkpoints.bundle import Checkpoint
from ...estimates.frames import long_table
from ...inference.loop import Inference, computing
from ..evaluate.windows import Window, window_batches
from .grid import Setting

_read_unedited = jax.jit(read_unedited, static_argnames="model")
_audit = jax.jit(audit, static_argnames=("model", "kind"))


def measure_windows(
    checkpoint: Checkpoint, windows: Sequence[Window], heads_per_group: int, batch_size: int | None
) -> pd.DataFrame:
    """Sums of the parts: window, document, layer, measure, total, count, site, heads_per_group and vectors' width."""
    inference, stack, tables = Inference(checkpoint), checkpoint.model.config.stack(), []
    for some, tokens in window_batches(windows, batch_size):
        found = inference.run(_measure_parts, tokens, static=(heads_per_group,))
        found = jax.tree.map(lambda x_BLT: x_BLT.swapaxes(0, 1), found)
        for site in (site for site in SITES if site in found):
            group = heads_per_group if site in VALUE_SITES else 0
            about = {"site": site, "heads_per_group": group, "width": group * stack.head_width or stack.width}
            tables.append(_sums(found[site], some).assign(**about))
    return pd.concat(tables, ignore_index=True)


def audit_windows(
    checkpoint: Checkpoint, windows: Sequence[Window], settings: Sequence[Setting], seed: int, batch_size: int | None
) -> dict[Setting, pd.DataFrame]:
    """For each edit, the columns window, document, layer, measure, total and count, in the layers that it edits."""
    model, params, depth = checkpoint.model, checkpoint.params, checkpoint.model.config.stack().layers
    tables: dict[Setting, list[pd.DataFrame]] = {setting: [] for setting in settings}
    with computing(checkpoint):
        for some, tokens in window_batches(windows, batch_size):
            unedited = _read_unedited(model, params, tokens)
            for setting in settings:
                edited = setting.intervention(depth, seed)
                kind = BRANCH_OF_SITE.get(setting.site, "self_attention")
                sums = _sums(_audit(model, params, tokens, unedited, edited, kind), some)
                tables[setting].append(sums.loc[sums["layer"].isin(setting.blocks(depth))])
    return {setting: pd.concat(parts, ignore_index=True) for setting, parts in tables.items()}


def _measure_parts(model: Transformer, heads_per_group: int, params: Any, tokens: Tokens) -> Any:
    found = measure_parts(model, params, Batch(tokens), heads_per_group=heads_per_group)
    return jax.tree.map(lambda x_LBT: x_LBT.swapaxes(0, 1), found)


def _sums(measures: Mapping[str, Float[Array, "L B T"]], windows: Sequence[Window]) -> pd.DataFrame:
    values_MLBT = np.array(list(measures.values()), float)[:, :, : len(windows)]
    about = {"window": [window.number for window in windows], "document": [window.document for window in windows]}
    axes = [{"measure": list(measures)}, {"layer": range(1, values_MLBT.shape[1] + 1)}, about]
    rows = long_table(axes, total=np.nansum(values_MLBT, -1), count=np.sum(~np.isnan(values_MLBT), -1))
    return rows.select([*about, "layer", "measure", "total", "count"]).to_pandas()
