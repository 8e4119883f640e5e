"""Each step's windows of running text. B is the rows and T the tokens of a window."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from geomjax.models import Batch, Tokens
from geomjax.recipe import Examples

from ....checkpoints.study import Run
from ....checkpoints.vocabulary import END_ID
from ..feeds import ArrayFeed
from .settings import LanguageModelOptions

_CHOSEN, _HIDDEN, _REPLACED = 0.15, 0.8, 0.1  # BERT's: a share of the tokens, and two shares of those.


def window_count(tokens: int, context: int) -> int:
    """Windows lie end to end, and each needs one more token to predict. A shorter rest goes unused."""
    return (tokens - 1) // context


def windows(
    ids: Int[np.ndarray, " tokens"],
    settings: LanguageModelOptions,
    masking: tuple[int, int] | None,
    runs: Sequence[Run],
    row_multiple: int = 1,
) -> ArrayFeed:
    """`masking` holds a masked model's mask token and its number of pieces. Rows beyond the batch size are padding."""
    spans = np.lib.stride_tricks.sliding_window_view(ids, settings.context + 1)[:: settings.context]
    examples = _next_tokens if masking is None else functools.partial(_masked_tokens, *masking)

    def finish(spans_BT: Array, key: Array) -> Examples:
        padding = [(0, -len(spans_BT) % row_multiple), (0, 0)]
        return jax.tree.map(lambda array: jnp.pad(array, padding), examples(spans_BT, key))

    return ArrayFeed({runs[0].task: spans}, runs, settings, settings.batch_size, finish)


def _next_tokens(spans: Int[Array, "B T+1"], _: Array) -> Examples:
    return Examples(Batch.from_ids(spans[:, :-1]), spans[:, 1:])


def _masked_tokens(mask_id: int, pieces: int, spans: Int[Array, "B T+1"], key: Array) -> Examples:
    """Each line is a sequence of its own, opened by the line break as BERT's are by [CLS].

    The first token of a window is made one, so the rest of a line that began in the window before is whole too.
    """
    ids_BT = spans[:, :-1].at[:, 0].set(END_ID)
    opens_BT, place_T = ids_BT == END_ID, jnp.arange(ids_BT.shape[1])
    positions_BT = place_T - jax.lax.cummax(jnp.where(opens_BT, place_T, 0), 1)

    chance_key, fate_key, other_key = jax.random.split(key, 3)
    chosen_BT = ~opens_BT & (jax.random.uniform(chance_key, ids_BT.shape) < _CHOSEN)
    fate_BT = jax.random.uniform(fate_key, ids_BT.shape)
    other_BT = jax.random.randint(other_key, ids_BT.shape, mask_id + 1, pieces)  # The special tokens come first.
    shown_BT = jnp.select([fate_BT < _HIDDEN, fate_BT < _HIDDEN + _REPLACED], [mask_id, other_BT], ids_BT)
    tokens = Tokens(jnp.where(chosen_BT, shown_BT, ids_BT), positions_BT, opens_BT.cumsum(-1))
    return Examples(Batch(tokens), ids_BT, chosen_BT)
