"""Released weights against transformers, and against the reference tables."""

import jax
import numpy as np
import pytest
import transformers

from geomjax.beam_search import beam_search
from geomjax.checkpoints import load_pretrained
from geomjax.models import Tokens
from tests.golden_tables import assert_table_agrees
from tests.parity.comparing import batch_of, generated, geomjax_outputs, largest_error, transformers_outputs

BERT, GPT2, T5 = "google-bert/bert-base-uncased", "openai-community/gpt2", "google-t5/t5-small"
MODELS = {
    BERT: transformers.AutoModelForMaskedLM,
    "FacebookAI/roberta-base": transformers.AutoModelForMaskedLM,
    "distilbert/distilbert-base-uncased": transformers.AutoModelForMaskedLM,
    GPT2: transformers.AutoModelForCausalLM,
    "EleutherAI/pythia-70m": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M": transformers.AutoModelForCausalLM,
    T5: transformers.AutoModelForSeq2SeqLM,
    "google/flan-t5-small": transformers.AutoModelForSeq2SeqLM,
}
SENTENCES = [
    "The house is wonderful.",
    "Although it had rained all day, she walked to the old library and read until they locked the doors.",
    "How many languages do you speak?",
]


def relative_error(name, kind, dtype):
    checkpoint = load_pretrained(name, dtype=dtype)
    config, encode = checkpoint.model.config, checkpoint.tokenizer.encode
    sources = encode(SENTENCES[::-1], source=True) if config.is_encoder_decoder else None
    batch = batch_of(encode(SENTENCES), sources)
    reference = kind.from_pretrained(name, dtype=dtype, attn_implementation="eager")
    theirs = transformers_outputs(reference, config, batch)
    return largest_error(geomjax_outputs(checkpoint, batch), theirs, relative=True)


@pytest.mark.parametrize("name", MODELS)
def test_hidden_states_and_logits(downloaded, name, record_property):
    # Pythia's attention scores are so large that float32 rounding alone comes to about 1e-4.
    dtype = "float64" if "pythia" in name else "float32"
    with jax.enable_x64(dtype == "float64"):
        error = relative_error(downloaded(name), MODELS[name], dtype)
    record_property("error", float(error))
    assert error < 1e-4


@pytest.mark.parametrize(
    ("name", "table"), [(BERT, "bert-sublayer"), (GPT2, "gpt2-sublayer"), (GPT2, "gpt2-tokenwise")]
)
def test_indicators_agree_with_an_independent_implementation(shared, downloaded, name, table, record_property):
    sentences = (shared / "golden/sentences.txt").read_text("utf-8").splitlines()
    checkpoint, scheme = load_pretrained(downloaded(name)), table.split("-")[1]
    record_property("error", float(assert_table_agrees(checkpoint, shared / f"golden/{table}.csv", scheme, sentences)))


def test_t5_translates_english_to_german(downloaded):
    checkpoint = load_pretrained(downloaded(T5))
    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    source = Tokens.pad(checkpoint.tokenizer.encode(prompts, source=True))
    best = beam_search(checkpoint.model, checkpoint.params, source, checkpoint.search)
    ours = [checkpoint.tokenizer.decode(ids[:n]) for ids, n in zip(best.ids.tolist(), best.lengths, strict=True)]

    theirs, scores = generated(MODELS[T5].from_pretrained(T5), source, num_beams=4, max_new_tokens=256)
    assert ours == transformers.AutoTokenizer.from_pretrained(T5).batch_decode(theirs, skip_special_tokens=True)
    assert ours[0] == "Das Haus ist wunderbar."
    np.testing.assert_allclose(best.scores, scores, atol=1e-4)
