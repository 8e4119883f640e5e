"""Fine-tuned runs, exported and read by transformers."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch.nn import functional

from geomjax.checkpoints import load_pretrained
from geomjax.checkpoints.classifiers import with_labels
from geomjax.checkpoints.huggingface.export import export_pretrained
from geomjax.experiments import cli
from geomjax.experiments.data.labelled import Example
from geomjax.experiments.training.finetuning.encoding import Encoder
from geomjax.models import Batch
from tests import tiny_finetuning
from tests.parity import tiny_models

IDS = np.array([[5, 7, 9, 4, 8]])


def exported(checkpoint, start, out):
    export_pretrained(checkpoint, {"config.json": (start / "config.json").read_bytes()}, out)
    return loaded(out)


def loaded(folder):
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", [name for name in tiny_models.FAMILIES | tiny_models.VARIANTS if name != "t5-encoder"])
def test_a_language_model_comes_back_as_it_was(name, tmp_path):
    original = tiny_models.build(name)
    start = tiny_models.save(original, tmp_path / "start")
    model = exported(load_pretrained(start), start, tmp_path / "out")
    ids = torch.tensor(IDS)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if original.config.is_encoder_decoder else {})
    np.testing.assert_allclose(model(**inputs).logits, original(**inputs).logits, atol=1e-4)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "gpt2", "gpt-neox", "llama", "qwen3"])
def test_a_new_head_is_exported(name, per_token, tmp_path):
    start = tiny_models.save(tiny_models.build(name), tmp_path / "start")
    ours = with_labels(load_pretrained(start), ["no", "yes", "maybe"], per_token=per_token)
    model = exported(ours, start, tmp_path / "out")
    logits = ours.model.apply(ours.params, Batch.from_ids(IDS)).logits
    assert model.config.id2label == dict(enumerate(ours.labels))
    np.testing.assert_allclose(logits if per_token else logits[:, 0], model(torch.tensor(IDS)).logits, atol=1e-5)


def finetuned(folder, family, ending, *flags):
    """The exported model, its tokenizer, and the study's predictions."""
    tiny_finetuning.write_examples(folder)
    start, study, out = tiny_finetuning.write_model(folder / "start", family), folder / "study", folder / "out"
    files = [f"--model={start}", f"--input={folder}/train.{ending}", f"--test={folder}/dev.{ending}", f"--out={study}"]
    cli.dispatch(["finetune", *files, "--seeds=1", "--steps=8", "--checkpoint_every=8", "--learning_rate=0.02", *flags])
    predictions = pd.read_parquet(study / "predictions.parquet")
    cli.dispatch(["export", f"--study={study}", f"--run={predictions['run'][0]}", f"--out={out}"])
    return loaded(out), transformers.AutoTokenizer.from_pretrained(out), predictions


def test_pairs_under_adapters_get_the_same_predictions(tmp_path):
    model, tokenizer, ours = finetuned(tmp_path, "bert", "pairs.tsv", "--adapter_rank=2", "--adapter_alpha=8")
    test = pd.read_csv(tmp_path / "dev.pairs.tsv", sep="\t")
    logits = model(**tokenizer([*test["premise"]], [*test["hypothesis"]], padding=True, return_tensors="pt")).logits
    labels = torch.tensor(test["label"].map(model.config.label2id).tolist())
    np.testing.assert_allclose(ours["loss"], functional.cross_entropy(logits, labels, reduction="none"), atol=1e-4)
    assert ours["prediction"].tolist() == [model.config.id2label[best] for best in logits.argmax(-1).tolist()]


def test_words_are_read_where_transformers_has_their_first_pieces(tmp_path):
    model, tokenizer, ours = finetuned(tmp_path, "bert", "conll", "--freeze=*embedding*")
    for _, words in ours.groupby("example"):
        inputs = tokenizer(words["form"].tolist(), is_split_into_words=True, return_tensors="pt")
        chances = model(**inputs).logits[0, [inputs.word_ids().index(word) for word in words["word"]]].softmax(-1)
        np.testing.assert_allclose(words["probability"], chances.amax(-1), atol=1e-4)


def test_a_translation_has_the_same_loss(tmp_path):
    model, tokenizer, ours = finetuned(tmp_path, "bart", "parallel.tsv")
    for line, loss in zip((tmp_path / "dev.parallel.tsv").read_text().splitlines(), ours["loss"], strict=True):
        source, target = (tokenizer(text, return_tensors="pt").input_ids for text in line.split("\t"))
        assert model(source, labels=target).loss.item() == pytest.approx(loss, abs=1e-4)


def test_running_text_has_the_same_loss(tmp_path):
    model, tokenizer, ours = finetuned(tmp_path, "gpt2", "txt", "--max_length=16")
    ids = torch.tensor(tokenizer((tmp_path / "dev.txt").read_text()).input_ids[:17])
    loss = functional.cross_entropy(model(ids[None, :-1]).logits[0, 1:], ids[2:])
    assert loss.item() == pytest.approx(ours["loss"][0], abs=1e-4)


def test_a_pair_is_cut_as_transformers_cuts_it(tmp_path):
    start = tiny_finetuning.write_model(tmp_path, "bert")
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(start),
        with_labels(load_pretrained(start), ["a", "b"]),
    )
    pairs = [Example("", "good " * first, "bad " * second, "a") for first in range(1, 14) for second in range(1, 14)]
    for limit in (12, 13):
        for pair, ours in zip(
            pairs, Encoder(model, "sentences", limit, "cut").encode(pairs, "test").encoded, strict=True
        ):
            theirs = tokenizer(pair.text, pair.second, truncation=True, max_length=limit)
            assert (ours.ids.tolist(), ours.types.tolist()) == (theirs.input_ids, theirs.token_type_ids)
