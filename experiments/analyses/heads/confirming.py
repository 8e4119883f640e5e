"""Chooses the strongest gradient estimates, and sets each beside the effect of really patching it."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from geomjax.models import TransformerConfig
from geomjax.patching import Parts

from ...estimates.estimate import estimate, make_sums
from ...estimates.frames import long_table
from ...estimates.ranks import RANK, halves_of
from ...inference.patching import every_part, labels_of, strongest

_METRICS = ("gradient", "patch")


class Strongest:
    """The strongest heads, or neurons: over all P prompts for one model's table, and in each half for sums over runs.

    `read` gives the estimates of all N of them, some prompts at a time.
    """

    def __init__(
        self,
        config: TransformerConfig,
        which: str,
        read: Callable[[], Iterable[Float[np.ndarray, "B N"]]],
        prompts: int,
        count: int,
    ) -> None:
        self._config, self._which, self._half_P = config, which, halves_of(prompts)
        total_2N, first = np.zeros(()), 0
        for some_BN in read():
            total_2N = total_2N + (self._half_P[first : first + len(some_BN)] == np.c_[[0, 1]]) @ some_BN.astype(float)
            first += len(some_BN)
        self.means = total_2N.sum(0) / prompts
        self._overall_K = strongest(self.means, count)
        # A prompt measures those that the other half chose, in the direction that it found. A lone one has no other.
        choosing_2N = total_2N[::-1] if prompts > 1 else total_2N
        self._chosen_2K = np.stack([strongest(total_N, count) for total_N in choosing_2N])
        self._signs_2K = np.sign(np.take_along_axis(choosing_2N, self._chosen_2K, 1))
        self._wanted_W = np.union1d(self._overall_K, self._chosen_2K)
        self._estimates_PW = np.concatenate([some_BN[:, self._wanted_W] for some_BN in read()])

    @property
    def parts(self) -> Parts:
        """The W that are to be patched."""
        return every_part(self._config, self._which)[self._wanted_W]

    def table(self, patched: Float[np.ndarray, "P W"]) -> pd.DataFrame:
        """A row for each of the strongest, with both means and their intervals."""
        columns_K = np.searchsorted(self._wanted_W, self._overall_K)
        table = labels_of(self._config, self.parts[columns_K], self._which)
        for metric, values_PW in zip(_METRICS, (self._estimates_PW, patched), strict=True):
            found = estimate(self._sums(values_PW[:, columns_K], metric), by_label=True)
            table[[metric, f"{metric}_low", f"{metric}_high"]] = found[["estimate", "low", "high"]].to_numpy()
        return table.assign(part=self._which, **{RANK: range(1, len(table) + 1)})

    def sums(self, patched: Float[np.ndarray, "P W"]) -> list[pd.DataFrame]:
        """By rank, since the strongest are others in every run."""
        columns_PK, signs_PK = (
            np.searchsorted(self._wanted_W, self._chosen_2K)[self._half_P],
            self._signs_2K[self._half_P],
        )
        return [
            self._sums(signs_PK * np.take_along_axis(values_PW, columns_PK, 1), metric)
            for metric, values_PW in zip(_METRICS, (self._estimates_PW, patched), strict=True)
        ]

    def _sums(self, values_PK: np.ndarray, metric: str) -> pd.DataFrame:
        axes = [{"unit": range(len(values_PK))}, {RANK: range(1, values_PK.shape[1] + 1)}]
        rows = long_table(axes, total=values_PK.astype(float)).to_pandas().astype({RANK: "Int64"}).assign(weight=1.0)
        return make_sums(rows, "prompts", metric=metric, is_change=True, table="confirmed", part=self._which)


def joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The heads' rows, then the neurons'."""
    table = pd.concat(tables, ignore_index=True).astype({"head": "Int64", "neuron": "Int64"})
    labels = ["part", RANK, "attention", "layer", "head", "neuron"]
    return table.loc[:, [*labels, *(name for name in table if name not in labels)]]
