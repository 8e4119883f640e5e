"""Perplexity of running text, in disjoint windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from geomjax.models.sites import Intervention

from ....checkpoints.bundle import Checkpoint
from ...estimates.estimate import ABOUT, estimate, make_sums
from .likelihood import Continuation, log_likelihoods
from .windows import Window, window_width

_WINDOWS_HELD = 256
_PASSAGES = 20  # On WikiText-2, this many give the interval that its articles do.


def score_windows(
    checkpoint: Checkpoint,
    windows: Sequence[Window],
    *,
    intervention: Intervention | None = None,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row a window: window, document, nll (summed, in nats), tokens (predicted) and words.

    `intervention` comes on top of any that the model was trained with.
    """
    tables, width = [], window_width(windows)
    for first in range(0, len(windows), _WINDOWS_HELD):
        some = windows[first : first + _WINDOWS_HELD]
        continuations = [Continuation(window.ids, window.start) for window in some]
        found, _ = log_likelihoods(
            checkpoint, continuations, intervention=intervention, width=width, batch_size=batch_size
        )
        columns = {
            "window": [window.number for window in some],
            "document": [window.document for window in some],
            "nll": -found,
            "tokens": [len(window.ids) - window.start for window in some],
            "words": [window.words for window in some],
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def independent_units(rows: pd.DataFrame, text: pd.DataFrame | None = None) -> pd.Series:
    """The unit that intervals resample, for each row that names its window and document. The series has its name.

    It is the document, where there are several. Otherwise neighbouring windows share an article, so many windows are
    taken in a few passages (batch means). `text` has all the scored windows, if `rows` has only some.
    """
    text = rows if text is None else text
    if len(set(text["document"])) > 1:
        return rows.loc[:, "document"]
    windows = np.unique(text["window"])
    if len(windows) <= _PASSAGES:
        return rows.loc[:, "window"]
    return pd.Series(np.searchsorted(windows, rows["window"]) * _PASSAGES // len(windows), rows.index, name="passage")


def window_sums(rows: pd.DataFrame, total: Any, weight: Any, **options: Any) -> pd.DataFrame:
    """Sums of rows that name their window and document. `options` are those of `make_sums`."""
    units = independent_units(rows)
    sums = {"unit": units.to_numpy(), "total": np.asarray(total), "weight": np.asarray(weight)}
    return make_sums(sums, f"{units.name}s", **options)


def change_from(baseline: pd.DataFrame, scores: pd.DataFrame, column: str, unit: str) -> np.ndarray:
    """A column less the baseline's. Both must list the same units in the same order."""
    if scores[unit].tolist() != baseline[unit].tolist():
        raise ValueError(f"a paired interval needs the same {unit}s on both sides, in the same order.")
    return scores[column].to_numpy() - baseline[column].to_numpy()


def perplexity_sums(scores: pd.DataFrame, baseline: pd.DataFrame, **keys: Any) -> pd.DataFrame:
    """The sums behind the columns perplexity_ratio, loss_change and perplexity of `summarise_perplexity`."""
    change, tokens = change_from(baseline, scores, "nll", "window"), scores["tokens"]
    sums = [
        window_sums(scores, change, tokens, metric="perplexity_ratio", is_change=True, is_log=True, **keys),
        window_sums(scores, change, tokens, metric="loss_change", is_change=True, **keys),
        window_sums(scores, scores["nll"], tokens, metric="perplexity", is_log=True, **keys),
    ]
    return pd.concat(sums, ignore_index=True)


def summarise_perplexity(scores: pd.DataFrame, baseline: pd.DataFrame, *, seed: int = 0) -> dict[str, Any]:
    """Perplexity per token and per word, and each over the baseline's, with a paired 95% interval.

    The keys are perplexity, perplexity_ratio, perplexity_ratio_low and perplexity_ratio_high; the same four with
    `word_` before them; loss_change (nats a token), with its _low, _high and _p; generalises_over; and note.
    """
    nll, tokens, words = (scores[name].to_numpy() for name in ("nll", "tokens", "words"))
    change = estimate(window_sums(scores, change_from(baseline, scores, "nll", "window"), tokens), seed=seed).iloc[0]
    summary = {}
    # Per word, the same nats are spread over fewer units. Counting these as fixed keeps both intervals one test.
    for name, count in (("perplexity", tokens.sum()), ("word_perplexity", words.sum())):
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            summary[name] = float(np.exp(nll.sum() / count))
            for end, suffix in (("estimate", "_ratio"), ("low", "_ratio_low"), ("high", "_ratio_high")):
                summary[name + suffix] = float(np.exp(change[end] * tokens.sum() / count))
    summary["loss_change"] = change["estimate"]
    summary |= {f"loss_change_{end}": change[end] for end in ("low", "high", "p")}
    return summary | {name: change[name] for name in ABOUT}
