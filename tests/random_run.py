"""A checkpoint shaped like one of our translation runs, with random weights."""

import dataclasses

import jax
import numpy as np

from geomjax.beam_search import Search
from geomjax.checkpoints import Checkpoint
from geomjax.checkpoints.vocabulary import END_ID, PAD_ID, Vocabulary, VocabularyPair
from geomjax.models import HeadConfig, StackConfig, Transformer, TransformerConfig

SOURCES = ["кошка спит на окне", "собака бежит домой", "где моя книга", "猫 спит", ">>eng<< где моя книга"]
TARGETS = ["the cat sleeps", "a dog runs home", "where is my book"]


def random_run(seed=0, **changes):
    """The source vocabulary spells rare characters as bytes, and is smaller than its embedding table."""
    many_characters = [chr(0x4E00 + n) for n in range(200)]
    source = Vocabulary.train(SOURCES[:3] * 400 + many_characters, 330, tags=[">>eng<<"])
    target = Vocabulary.train(TARGETS, 60, alphabet="".join(TARGETS))
    decoder = StackConfig(
        vocabulary_size=len(target),
        width=16,
        layers=1,
        heads=2,
        head_width=8,
        feed_forward_width=24,
        max_positions=40,
        embedding_scale=4.0,
        absolute_positions="sinusoidal",
        activation="swish",
    )
    decoder = dataclasses.replace(decoder, **changes)
    encoder = dataclasses.replace(decoder, vocabulary_size=len(source) + 9, layers=2)
    model = Transformer(TransformerConfig(encoder=encoder, decoder=decoder, head=HeadConfig(bias=True)))
    generator = np.random.default_rng(seed)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0))
    return Checkpoint(
        model=model,
        params=jax.tree.map(lambda x: generator.normal(0, 0.5, x.shape).astype(np.float32), shapes),
        tokenizer=VocabularyPair(source, target),
        search=Search(
            start_id=PAD_ID, end_id=END_ID, max_length=10, beam_size=3, banned_ids=(PAD_ID,), early_stopping=True
        ),
    )
