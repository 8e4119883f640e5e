"""The means that a mean ablation puts at a site. L counts layers, H heads, N places, and X the site's width."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from geomjax.errors import InputError
from geomjax.interventions import INSIDE, PLACES, SITES, Replace, ReplaceByMean, places_in

from ...checkpoints.bundle import Checkpoint
from .activations import read_texts
from .averaging import mean
from .terms.texts import texts_of
from .tokens import has_end_token

_OUTLIER = 10  # Times the median length of a layer's values.


class _Text(NamedTuple):
    values: Float[np.ndarray, "L H T X"]
    places: Int[np.ndarray, " T"]
    is_chosen: Bool[np.ndarray, " T"]


def mean_ablation(checkpoint: Checkpoint, text: Any, target: Any, zero: Replace) -> ReplaceByMean:
    """As `zero`, but with these texts' means. The chosen positions decide only the mean of the ordinary tokens."""
    if zero.site.endswith("weights"):
        raise InputError("attention's weights have no mean over texts. Ablate the heads' outputs, at the site heads.")
    texts, targets = texts_of("text", text), None if target is None else texts_of("target", target)
    if not texts:
        raise InputError("mean_of is empty. Give the texts to take the mean over.")
    has_end = has_end_token(checkpoint, "encoder" if SITES[zero.site].is_of_source else zero.stack)

    def read() -> Iterator[_Text]:
        for values in read_texts(checkpoint, texts, targets, zero.site, zero.stack, None):
            length = values.shape[-2]
            zero.check_text(length, length)
            chosen = range(length) if zero.positions is None else zero.positions % length
            places_T = places_in(length, has_end)
            yield _Text(values.reshape(*zero.chosen.shape, length, -1), places_T, np.isin(range(length), chosen))

    # A head that is mostly silent has long outputs just where it matters, so heads have no outliers.
    limit_L = np.full(len(zero.chosen), np.inf) if SITES[zero.site].has_heads else _limits(read())
    total_LHNX, count_LN = np.zeros(()), np.zeros(())
    for one in read():
        counted_LNT = _groups(one, limit_L)
        total_LHNX = total_LHNX + counted_LNT[:, None] @ one.values.astype(np.float64)
        count_LN = count_LN + counted_LNT.sum(-1)
    means_LHNX = mean(total_LHNX, count_LN[:, None, :, None]).astype(checkpoint.dtype)
    by_place, outliers_LHX = means_LHNX[:, :, :-1], means_LHNX[:, :, -1]
    only_outliers_L = count_LN[:, INSIDE] == 0
    by_place[only_outliers_L, :, INSIDE] = outliers_LHX[only_outliers_L]
    limit_L = np.where(count_LN[:, -1] > 0, limit_L, np.inf).astype(checkpoint.dtype)
    return ReplaceByMean(
        zero.site,
        zero.chosen,
        zero.positions,
        by_place,
        zero.channels,
        limit_L,
        outliers_LHX,
        has_end,
        stack=zero.stack,
    )


def _limits(texts: Iterator[_Text]) -> Float[np.ndarray, " L"]:
    """For each layer, the length beyond which a value is an outlier."""
    lengths_LT = np.concatenate([_lengths(one)[:, one.places == INSIDE] for one in texts], 1)
    return _OUTLIER * np.median(lengths_LT, 1) if lengths_LT.size else np.full(len(lengths_LT), np.inf)


def _groups(text: _Text, limit: Float[np.ndarray, " L"]) -> Bool[np.ndarray, "L N+1 T"]:
    """The tokens that count towards the mean of each place, and then towards that of the outliers."""
    is_inside_T = text.places == INSIDE
    is_outlier_LT = is_inside_T & (_lengths(text) > limit[:, None])
    counts_LT = ~is_outlier_LT & (text.is_chosen | ~is_inside_T)
    return np.stack([*(counts_LT & (text.places == place) for place in PLACES), is_outlier_LT], 1)


def _lengths(text: _Text) -> Float[np.ndarray, "L T"]:
    return np.linalg.norm(text.values[:, 0], axis=-1)
