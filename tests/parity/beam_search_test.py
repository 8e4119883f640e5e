"""Beam search against `generate`, with the settings that each reads from the same folder."""

import jax
import numpy as np
import pytest
import torch

from geomjax.beam_search import beam_search
from geomjax.checkpoints import load_pretrained
from geomjax.experiments.inference.loop import Inference
from geomjax.experiments.inference.translate import translate
from geomjax.models import Tokens
from tests.parity.comparing import generated
from tests.parity.tiny_models import VOCABULARY, build, save

LONGEST = 12


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("marian", {"num_beams": 1}),
        ("marian", {"num_beams": 4, "bad_words_ids": [[2]]}),
        (
            "marian",
            {"num_beams": 3, "bad_words_ids": [[n] for n in range(2, 30)], "renormalize_logits": True},
        ),
        ("marian-two-vocabularies", {"num_beams": 2, "length_penalty": 0.0}),
        ("marian", {"num_beams": 7, "length_penalty": 2.0}),
        ("bart", {"num_beams": 3, "length_penalty": 0.6, "forced_bos_token_id": 5}),
        ("t5-gated", {"num_beams": 4, "length_penalty": 0.8, "forced_eos_token_id": 1}),
        # As bart-large-cnn has them.
        (
            "bart",
            {"num_beams": 4, "length_penalty": 2.0, "forced_bos_token_id": 5}
            | {"early_stopping": True, "min_length": 4, "no_repeat_ngram_size": 2},
        ),
        ("marian", {"num_beams": 1, "repetition_penalty": 1.5, "min_new_tokens": 2}),
        (
            "marian",
            {"num_beams": 3, "early_stopping": "never", "repetition_penalty": 1.3, "encoder_repetition_penalty": 1.4}
            | {"encoder_no_repeat_ngram_size": 2, "exponential_decay_length_penalty": [3, 1.2]},
        ),
        (
            "marian",
            {"num_beams": 3, "renormalize_logits": True, "begin_suppress_tokens": list(range(3, 20))}
            | {"bad_words_ids": [[7], *([n, n] for n in range(3, 30))], "sequence_bias": [[[9], 3.0], [[9, 8], 6.0]]},
        ),
    ],
)
def test_same_hypotheses_and_scores(name, settings, tmp_path):
    reference = build(name)
    reference.generation_config.update(max_length=LONGEST + 1, **settings)
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 10, 32)
    if "encoder_repetition_penalty" in settings:  # transformers would count padding as a source's tokens.
        lengths[:] = 9
    source = Tokens.pad([generator.integers(3, VOCABULARY, n) for n in lengths])
    make_endings_vary(reference, source)
    checkpoint = load_pretrained(save(reference, tmp_path))

    search = jax.jit(beam_search, static_argnums=(0, 3))
    best = search(checkpoint.model, checkpoint.params, source, checkpoint.search)
    # The cache of transformers fails where T5 has more layers in its decoder than in its encoder.
    hypotheses, scores = generated(reference, source, use_cache=False)
    assert len({len(ids) for ids in hypotheses}) > 1
    assert [ids[:n] for ids, n in zip(best.ids.tolist(), best.lengths, strict=True)] == hypotheses
    if settings["num_beams"] > 1:
        np.testing.assert_allclose(best.scores, scores, atol=1e-4)
    if "encoder_repetition_penalty" in settings:  # The commands queue their sources in another way.
        assert (
            translate(Inference(checkpoint), [ids[mask] for ids, mask in zip(source.ids, source.mask, strict=True)])
            == hypotheses
        )


def make_endings_vary(model, source):
    """A random model hardly reads its source, and seldom ends. Larger weights and a nudge mend that."""
    for name, x in model.named_parameters():
        if x.ndim == 2 and "embed_positions" not in name:
            x *= 2
    end, ids = model.config.eos_token_id, torch.tensor(source.ids).long()
    embedding = model(input_ids=ids, decoder_input_ids=ids, output_hidden_states=True).decoder_hidden_states[-1]
    logits = model.lm_head(embedding) + getattr(model, "final_logits_bias", 0)
    shortfall = torch.quantile(logits.max(-1).values - logits[..., end], 0.1)
    mean = embedding.mean((0, 1))
    model.lm_head.weight[end] += shortfall * mean / mean.dot(mean)
