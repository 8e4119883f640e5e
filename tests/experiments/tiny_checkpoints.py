"""Tiny random models that read a character a token, and their terms for one unpadded sentence."""

import functools

import jax
import numpy as np
import pytest

from geomjax.beam_search import Search
from geomjax.checkpoints import Checkpoint
from geomjax.decomposition import decompose
from geomjax.models import Batch, HeadConfig, StackConfig, Tokens, Transformer, TransformerConfig

END, START, UNKNOWN = 0, 1, 2
PIECES = ["</s>", "<s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz $<>.\tкот猫"]


@pytest.fixture(scope="module", autouse=True)
def quick_compiling():
    """Import this into a test module. Models so small take far longer to optimise than to run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


class Characters:
    def encode(self, texts, *, source=False):
        return [[PIECES.index(c) if c in PIECES else UNKNOWN for c in text] + [END] for text in texts]

    def pieces(self, ids, *, source=False):
        return [PIECES[number].upper() if source else PIECES[number] for number in ids]

    def decode(self, ids):
        return "".join(PIECES[number] for number in ids if number > UNKNOWN)


@functools.cache
def tiny(*stacks, layers=1):
    sizes = {"width": 8, "heads": 2, "head_width": 4, "feed_forward_width": 12, "max_positions": 60}
    stack = StackConfig(vocabulary_size=len(PIECES), layers=layers, absolute_positions="learned", **sizes)
    model = Transformer(TransformerConfig(head=HeadConfig(bias=True), **dict.fromkeys(stacks, stack)))
    generator, shapes = np.random.default_rng(0), jax.eval_shape(model.initial_params, jax.random.key(0))
    return Checkpoint(
        model=model,
        params=jax.tree.map(lambda x: generator.normal(0, 0.5, x.shape).astype(np.float32), shapes),
        tokenizer=Characters(),
        search=Search(start_id=START, end_id=END, max_length=12, beam_size=2) if len(stacks) == 2 else None,
    )


def unpadded(checkpoint, scheme, text, source=None):
    """The core's decomposition of one sentence, and the model's logits."""
    (ids,) = checkpoint.tokenizer.encode([text])
    sources = source and Tokens.pad(checkpoint.tokenizer.encode([source], source=True))
    batch = Batch(Tokens.pad([[START, *ids[:-1]] if source else ids]), sources)
    return jax.device_get(_run(checkpoint.model, scheme, checkpoint.params, batch))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(model, scheme, params, batch):
    return decompose(model, params, batch, scheme), model.apply(params, batch).logits[0]
