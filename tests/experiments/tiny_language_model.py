"""A tiny grouped-query language model that reads a character a token, and its log-probabilities, found plainly."""

import dataclasses

import jax
import numpy as np

from geomjax.checkpoints import Checkpoint
from geomjax.models import Batch, HeadConfig, Rotary, Tokens, TransformerConfig
from tests.tiny_models import random_model, stack

START, END, POSITIONS = 1, 2, 256
TEXT = "The cat sat on the mat. A dog ran by.\n\n= Birds =\nThey sing at dawn, and fly south. Some stay all winter."


@dataclasses.dataclass(frozen=True)
class Ascii:
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()

    def encode(self, texts, *, source=False):
        return [[*self.opening, *text.encode("ascii", "replace"), *self.closing] for text in texts]

    def decode(self, ids):
        return "".join(chr(number) for number in ids if number > END)


_STACK = stack(
    vocabulary_size=128,
    layers=2,
    key_value_heads=2,
    max_positions=POSITIONS,
    norm_placement="before",
    final_norm=True,
    rotary=Rotary(frequencies=(1.0, 0.1)),
)
_MODEL, _PARAMS = random_model(TransformerConfig(decoder=_STACK, head=HeadConfig(tied=False)))
CHECKPOINT = Checkpoint(model=_MODEL, params=_PARAMS, tokenizer=Ascii())


@jax.jit
def _log_softmax(tokens, intervention):
    return jax.nn.log_softmax(_MODEL.apply(_PARAMS, Batch(tokens), intervention=intervention).logits[0])


def log_softmax(ids, intervention=None):
    """Of one sequence, alone in its row."""
    return np.asarray(_log_softmax(Tokens.pad([ids], (1, POSITIONS)), intervention), float)[: len(ids)]


def log_probability(ids, start, intervention=None):
    return log_softmax(ids[:-1], intervention)[np.arange(len(ids) - 1), ids[1:]][start - 1 :].sum()
