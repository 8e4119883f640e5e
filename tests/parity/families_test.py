"""Every family, with random weights, against transformers."""

import functools
import json
import os

import jax
import numpy as np
import pytest
import torch

from geomjax import schemes
from geomjax.checkpoints import load_pretrained
from geomjax.decomposition import decompose
from geomjax.errors import InputError
from tests.parity.comparing import batch_of, geomjax_outputs, largest_error, stacks_of, transformers_outputs
from tests.parity.tiny_models import FAMILIES, VARIANTS, VOCABULARY, build, save, settings_of

EVERY_MODEL = [*FAMILIES, *VARIANTS]
# Compiling every scheme is slow, so float64 is for one family of each kind of block.
SUMMED = [(name, np.float32) for name in FAMILIES]
SUMMED += [(name, np.float64) for name in ("marian", "t5-gated", "bert", "gpt-neox", "gemma3", "qwen3-moe")]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def both(name):
        reference = build(name)
        return reference, load_pretrained(save(reference, tmp_path_factory.mktemp(name)))

    return both


def random_batch(config, side="right"):
    """Rows longer than the windows and than T5's farthest bucket, and a row of one token."""
    draw = functools.partial(np.random.default_rng(0).integers, 3, VOCABULARY)
    targets, sources = [list(draw(n)) for n in (12, 7, 1)], [list(draw(n)) for n in (5, 13, 2)]
    batch = batch_of(targets, sources if config.is_encoder_decoder else None, side)
    if config.stack().token_types > 1:
        batch = batch._replace(tokens=batch.tokens._replace(types=batch.tokens.positions // 6))
    return batch


def error_against(reference, checkpoint, side="right"):
    config = checkpoint.model.config
    ours = geomjax_outputs(checkpoint, random_batch(config, side))
    # In transformers, Marian, BART and mBART take no positions, so padding on the left would shift their sentences.
    their_side = "right" if reference.config.model_type in ("marian", "bart", "mbart") else side
    return largest_error(ours, transformers_outputs(reference, config, random_batch(config, their_side)))


def assert_same_weights(checkpoint, other):
    assert checkpoint.model == other.model
    jax.tree.map(np.testing.assert_array_equal, checkpoint.params, other.params)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_hidden_states_and_logits(tiny, name, side, record_property):
    reference, checkpoint = tiny(name)
    assert (checkpoint.model.config.head is None) == (name == "t5-encoder")
    error = error_against(reference, checkpoint, side)
    record_property("error", float(error))
    assert error < 1e-4


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_config_of_transformers_4_gives_the_same_model(tiny, name, tmp_path):
    reference, checkpoint = tiny(name)
    (save(reference, tmp_path) / "config.json").write_text(json.dumps(settings_of(name)))
    assert_same_weights(load_pretrained(tmp_path), checkpoint)


@pytest.mark.parametrize(("name", "dtype"), SUMMED)
def test_every_scheme_sums(tiny, name, dtype, record_property):
    (_, checkpoint), bound = tiny(name), 1e-12 if dtype == np.float64 else 1e-5
    model, batch = checkpoint.model, random_batch(checkpoint.model.config, "left")

    def error(params, batch, stack, scheme):
        split = decompose(model, params, batch, scheme, reduce=lambda z, e: None, stack=stack)
        # Where terms pass through the branches they can cancel, and the bound is on their total length.
        return (split.error_over_terms if scheme.startswith("token") else split.error).max()

    def errors(params, batch):
        names = [name for name in schemes._BY_NAME if name != "experts" or model.config.stack().experts]
        return {(stack, one): error(params, batch, stack, one) for stack in stacks_of(model.config) for one in names}

    with jax.enable_x64(dtype == np.float64):
        params = jax.tree.map(lambda x: x.astype(dtype), checkpoint.params)
        found = jax.jit(errors, compiler_options={"xla_backend_optimization_level": 0})(params, batch)
    found = {key: float(x) for key, x in jax.device_get(found).items()}
    record_property("error", float(max(found.values())))
    assert {key: x for key, x in found.items() if not x < bound} == {}
    assert any(found.values()), "no rounding at all suggests that nothing was measured"


@pytest.mark.parametrize(
    ("name", "architecture", "has_head"),
    [
        ("bert", "BertModel", False),
        ("bert", "BertForPreTraining", True),
        ("bert", "BertForQuestionAnswering", False),
        ("gpt2", "GPT2Model", True),  # Its head is its embedding.
        ("gptj", "GPTJModel", False),
        ("gpt-neox", "GPTNeoXModel", False),
        ("llama", "LlamaModel", False),
        ("bart", "BartModel", True),
        ("bart", "BartForSequenceClassification", False),
        ("marian", "MarianModel", True),
        ("t5", "T5ForSequenceClassification", False),
    ],
)
def test_base_models_and_task_heads(name, architecture, has_head, tmp_path):
    reference = build(name, architecture)
    checkpoint = load_pretrained(save(reference, tmp_path))
    config = checkpoint.model.config
    assert (config.head is not None) == has_head
    batch = random_batch(config)
    ours = geomjax_outputs(checkpoint, batch)
    ours.pop("logits", None)
    assert largest_error(ours, transformers_outputs(reference.base_model, config, batch)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_in_shards_and_in_a_pickle(dtype, tmp_path):
    reference = build("gemma3").to(dtype)
    save(reference, tmp_path, max_shard_size="8KB")
    shards, state = list(tmp_path.glob("model*.safetensors*")), reference.state_dict()
    assert len(shards) > 3
    checkpoint = load_pretrained(tmp_path)
    widened = build("gemma3")  # Built anew, since `to` rounded the rotary frequencies as well.
    widened.load_state_dict(state)
    assert error_against(widened, checkpoint) < 1e-4

    for shard in shards:
        shard.unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_same_weights(load_pretrained(tmp_path), checkpoint)


def test_a_pickle_in_the_layout_of_opus_mt(tiny, tmp_path):
    """The format from before PyTorch 1.6, with every tied copy and the sinusoids stored."""
    reference, checkpoint = tiny("marian")
    (save(reference, tmp_path) / "model.safetensors").unlink()
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_same_weights(load_pretrained(tmp_path), checkpoint)


def test_a_pickle_that_holds_code_is_not_run(tiny, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (save(tiny("gpt2")[0], tmp_path) / "model.safetensors").unlink()
    torch.save({"wte.weight": MakesFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds more than weights"):
        load_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
