"""Languages in M2M100, NLLB and mBART: token ids, loss and translations against transformers."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import transformers

import geomjax
from geomjax.beam_search import beam_search
from geomjax.checkpoints.bundle import token_spans
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.inference.batching import decoder_input
from geomjax.models import Tokens
from tests.parity.comparing import QUICKLY, batch_of, generated, logits_of
from tests.parity.tiny_models import build
from tests.parity.tokenizers_test import TEXTS, train_pieces
from tests.stand_ins import skip_drawing

SOURCE, TARGET = "Éloïse a mangé une crème ☃", "The quick fox"
KINDS = {
    "M2M100": ("m2m-100", "fr", "zu"),
    "Nllb": ("m2m-100", "fra_Latn", "zul_Latn"),
    "MBart": ("mbart", "fr_XX", "zh_CN"),
    "MBart50": ("mbart", "fr_XX", "sl_SI"),
}


search = jax.jit(beam_search, static_argnums=(0, 3), compiler_options=QUICKLY)


def write(kind, folder):
    """A model and its tokenizer, which is saved as by default: set to English."""
    folder.mkdir()
    options = {"model_type": "unigram" if kind.startswith("MBart") else "bpe", "normalization_rule_name": "identity"}
    pieces = train_pieces(folder / "sentencepiece.bpe.model", TEXTS[:2], vocab_size=70, **options)
    if kind == "M2M100":
        ordered = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces[3:])]
        (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(ordered)}))
    codes = {"extra_special_tokens": ["eng_Latn", "fra_Latn", "zul_Latn"]} if kind == "Nllb" else {}
    tokenizer = getattr(transformers, f"{kind}Tokenizer").from_pretrained(folder, **codes)
    tokenizer.save_pretrained(folder)
    model = build(KINDS[kind][0], vocab_size=300)
    model.generation_config.update(max_length=7, num_beams=2, forced_eos_token_id=2)
    model.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_ids_loss_and_translations(kind, tmp_path):
    folder, (_, source, target) = tmp_path / "model", KINDS[kind]
    reference, tokenizer = write(kind, folder)
    tokenizer.src_lang, tokenizer.tgt_lang = source, target
    given = tokenizer([SOURCE], text_target=[TARGET], return_tensors="pt")
    model = geomjax.load(folder, source_language=source, target_language=target)
    checkpoint = model.checkpoint
    sources, (ids,) = checkpoint.tokenizer.encode([SOURCE], source=True), checkpoint.tokenizer.encode([TARGET])
    assert sources == given["input_ids"].tolist()
    assert checkpoint.tokenizer.encode(TEXTS[:3], source=True) == tokenizer(TEXTS[:3])["input_ids"]
    assert ids == given["labels"][0, : -1 if kind == "MBart" else None].tolist()
    assert checkpoint.tokenizer.decode(ids) == TARGET
    spelt = "".join(SOURCE[slice(*span)] for span in token_spans(checkpoint.tokenizer, SOURCE, source=True))
    assert spelt.replace(" ", "") == SOURCE.replace(" ", "")

    logits = logits_of(checkpoint, batch_of([decoder_input(checkpoint, ids)], sources))
    np.testing.assert_allclose(logits, reference(**given).logits[:, : len(ids)], rtol=0, atol=1e-4)

    language = tokenizer.get_lang_id(target) if kind == "M2M100" else tokenizer.convert_tokens_to_ids(target)
    told = "decoder_start_token_id" if kind == "MBart" else "forced_bos_token_id"
    (expected,), _ = generated(reference, Tokens.pad(sources), **{told: language})
    best = search(checkpoint.model, checkpoint.params, Tokens.pad(sources), checkpoint.search)
    assert best.ids[0, : best.lengths[0]].tolist() == expected

    if kind != "Nllb":  # As first released: no file lists the languages.
        for file in ("tokenizer.json", "added_tokens.json", "special_tokens_map.json"):
            (folder / file).unlink(missing_ok=True)
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{kind}Tokenizer"}))
        older = geomjax.load(folder, source_language=source, target_language=target).checkpoint.tokenizer
        assert (older.encode([SOURCE], source=True), older.encode([TARGET])) == (sources, [ids])


def test_languages_are_never_guessed_or_mixed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    skip_drawing(monkeypatch)
    _, tokenizer = write("M2M100", tmp_path / "model")
    with pytest.raises(InputError, match="lacks a source language"):
        geomjax.load("model", target_language="fr")
    with pytest.raises(InputError, match=r"no language 'fra_Latn'.*such as fr\."):
        geomjax.load("model", source_language="en", target_language="fra_Latn")

    (tmp_path / "pairs.tsv").write_text(f"{SOURCE}\t{TARGET}\n", "utf-8")
    (tmp_path / "models.csv").write_text("task,run,step,model,source_language,target_language\nt,a,0,model,fr,no\n")
    command = ["decompose", "--input=pairs.tsv", "--out=out", "--heat_maps=0", "--per_token"]
    assert cli.run([*command, "--model=model", "--source_language=fr", "--target_language=zu"]) == 0
    assert "__zu__" in set(pd.read_parquet("out/tokens").token)
    assert cli.run([*command, "--model=models.csv", "--run=a"]) == 2
    assert "the languages were fr to zu, not fr to no" in capsys.readouterr().err
    assert cli.run([*command, "--model=models.csv", "--run=a", "--target_language=zu"]) == 2
    assert "the table gives a other languages" in capsys.readouterr().err

    settings = json.loads((tmp_path / "model/tokenizer_config.json").read_text())
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings | {"src_lang": "de", "tgt_lang": "it"}))
    assert geomjax.load("model").checkpoint.search.first_id == tokenizer.get_lang_id("it")
