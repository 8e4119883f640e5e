"""Calls on a released model, against what transformers gives for the question that they ask."""

import pathlib

import pytest
import torch
import transformers

import geomjax
from geomjax.experiments.data.prompts import read_prompts

PROMPTS = pathlib.Path(__file__).parents[1] / "fixtures/inputs/suffix-token/prompts.jsonl"


def test_t5_s_suffixes_and_centred_logits(downloaded):
    name = downloaded("google-t5/t5-small")
    model, tokenizer = geomjax.load(name), transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)

    @torch.no_grad()
    def logits_after(source, target):
        return reference(**tokenizer(source, text_target=target, return_tensors="pt")).logits[0, -1]

    suffix, stop, book = tokenizer.convert_tokens_to_ids(["in", ".", "▁Buch"])
    for prompt in read_prompts(PROMPTS):
        logits = logits_after(prompt.source, prompt.text)
        found = model.attribute(prompt.source, prompt.answer, versus=prompt.versus, target=prompt.text, by="term")
        assert found.logit == pytest.approx(float(logits[suffix] - logits[stop]), abs=1e-3)

    source = "translate English to German: I have not read the book because I had no time."
    logits, found = logits_after(source, "Ich habe das"), model.attribute(source, " Buch", by="token")
    assert found.contributions.sum() == pytest.approx(float(logits[book] - logits.mean()), abs=1e-3)
    assert found.term_tokens[found.contributions.idxmax()] == "▁book"
