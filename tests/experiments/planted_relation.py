"""A model built by hand to know one relation, so that every method's score is known beforehand.

Words are one-hot. Block 1 does nothing. Block 2 averages each token with the one before, and maps subject i to
object i. So "of s3 is" is followed by o3, except for the last subjects, which the model does not know.
"""

import functools
import re

import jax
import numpy as np

from geomjax.checkpoints import Checkpoint
from geomjax.models import HeadConfig, StackConfig, Transformer, TransformerConfig

KNOWN, FACTS = 14, [(f"s{n:02}", f"o{n:02}") for n in range(16)]
WORDS = ["<|endoftext|>", "?", "of", "is", "so", "\n", ".", "$", "<", *sorted(word for fact in FACTS for word in fact)]
TEMPLATE = "of {} is"


class Words:
    def encode(self, texts, *, source=False):
        return [[self._id(text[start:end]) for start, end in self.spans(text)] for text in texts]

    def spans(self, text):
        return [found.span() for found in re.finditer(r"<\|endoftext\|>|\w+|[^\w ]", text)]

    def pieces(self, ids, *, source=False):
        return [WORDS[number] for number in ids]

    def decode(self, ids):
        return "".join(f" {WORDS[number]}" for number in ids if number)

    def _id(self, word):
        return WORDS.index(word if word in WORDS else "?")


@functools.cache
def planted():
    return linked(WORDS, Words(), dict.fromkeys(FACTS[:KNOWN], 1), window=2)


def linked(words, tokenizer, links, window):
    """Each word among the last `window` adds the weight of its link to another word's logit."""
    width = len(words)
    sizes = {"width": width, "heads": 1, "head_width": width, "feed_forward_width": 2, "layers": 2}
    norms = {"norm": "rms", "norm_placement": "before", "final_norm": True}
    stack = StackConfig(vocabulary_size=width, max_positions=100, window=window, windowed_layers=(2,), **sizes, **norms)
    model = Transformer(TransformerConfig(decoder=stack, head=HeadConfig()))
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0))
    params = jax.tree.map_with_path(lambda path, x: np.full(x.shape, path[-1].key == "gain", np.float32), shapes)
    decoder = params["params"]["decoder"]
    decoder["token_embedding"][:] = decoder["blocks"]["self_attention"]["output"]["kernel"][1] = np.eye(width)
    for (word, other), weight in links.items():
        decoder["blocks"]["self_attention"]["value"]["kernel"][1, words.index(word), words.index(other)] = weight
    return Checkpoint(model=model, params=params, tokenizer=tokenizer)
