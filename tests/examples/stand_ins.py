"""Small files and tiny random models, under the names that the manual's examples use.

A folder wins over a name on the Hub, so the examples run as they are written. Only the tokenizers are real.
"""

import json
import random

import numpy as np
import pandas as pd
import torch
import transformers

from tests.tiny_study import write_corpora

NOUNS = ["cat", "dog", "bird", "fish", "horse", "cow", "goat", "mouse", "fox", "bear", "wolf", "lion"]


def write_models(folder):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_head=16, n_inner=16))
    with torch.no_grad():  # It always says " the", and so knows any fact whose object begins so.
        gpt2.transformer.ln_f.bias += 500 * gpt2.transformer.wte.weight[tokenizer.encode(" the")[0]]
    _save(gpt2, tokenizer, folder, "gpt2", "openai-community/gpt2")
    with torch.no_grad():
        gpt2.transformer.h[3].mlp.c_fc.weight[::2] = 0
    _save(gpt2, tokenizer, folder, "pruned-gpt2")

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    for name in ("google-bert/bert-base-uncased", "google-bert/bert-base-cased", "dslim/bert-base-NER"):
        _save(transformers.BertForMaskedLM(config), tokenizer, folder, name)
    config.id2label = {0: "NEGATIVE", 1: "POSITIVE"}
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    _save(transformers.BertForSequenceClassification(config), tokenizer, folder, name)

    config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    _save(transformers.T5ForConditionalGeneration(config), tokenizer, folder, "google-t5/t5-small")


def _save(model, tokenizer, folder, *names):
    for name in names:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def write_texts(folder):
    draw = random.Random(0)

    def sentences(count):
        return ["The " + " saw a ".join(draw.choices(NOUNS, k=4)) + " ." for _ in range(count)]

    def write(name, lines):
        (folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")

    for name, count in {"sentences": 40, "text": 100, "test": 30, "valid": 220, "train": 400}.items():
        write(f"{name}.txt", sentences(count))
    words = [word for sentence in sentences(40) for word in [*sentence.split(), ""]]
    write("train.conll", [word and f"{word}\t{'B-animal' if word in NOUNS else 'O'}" for word in words])

    for name, count in {"reviews.tsv": 40, "reviews-dev.tsv": 10}.items():
        write(name, ["text\tlabel", *(f"{text}\t{number % 2}" for number, text in enumerate(sentences(count)))])

    write_corpora(folder)
    pairs = [line.split("\t") for line in (folder / "a.tsv").read_text().splitlines()]
    for name, part in (("train", pairs[4:]), ("test", pairs[:4])):
        for language, side in zip(("de", "en"), zip(*part, strict=True), strict=True):
            write(f"{name}.{language}", side)
    pd.read_csv(folder / "b.tsv", sep="\t").to_csv(folder / "nl-en.tsv.gz", sep="\t", index=False)

    facts = pd.DataFrame([(f"{a} {b}", f"the {b}") for a in NOUNS[:2] for b in NOUNS], columns=["subject", "object"])
    facts.to_csv(folder / "plurals.csv", index=False)
    relation = {"name": "country capital city", "prompt_templates": ["{} has"], "samples": facts.to_dict("records")}
    write("country_capital_city.json", [json.dumps(relation)])
    choices = [{"label": label, "text": noun} for label, noun in zip("AB", NOUNS, strict=False)]
    asked = [{"question": {"stem": stem, "choices": choices}, "answerKey": "A"} for stem in sentences(4)]
    write("ARC-Easy-Dev.jsonl", map(json.dumps, asked))

    scores = pd.MultiIndex.from_product([range(3), range(10), range(1)], names=["seed", "step", "layer"]).to_frame()
    noise = np.random.default_rng(0).normal(size=(2, len(scores)))
    scores = scores.assign(cosine=noise[0], bleu=20 + noise.sum(0))
    scores.to_csv(folder / "scores.csv", index=False)
    matches = scores.assign(run=scores.seed, sentence=scores.step, matches=(scores.bleu > 20) + 1, total=3)
    matches.to_csv(folder / "matches.csv", index=False)
