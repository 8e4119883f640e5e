"""An exported run, read by transformers."""

import jax
import numpy as np
import pytest
import transformers

from geomjax.beam_search import beam_search
from geomjax.checkpoints import export_marian
from geomjax.models import Tokens
from tests.parity.comparing import batch_of, geomjax_outputs, largest_error, transformers_outputs
from tests.random_run import SOURCES, TARGETS, random_run


@pytest.mark.filterwarnings("ignore:Recommended")
def test_transformers_gives_the_same_ids_logits_and_translations(tmp_path):
    run = random_run(seed=4)  # Its translations are not all unknown tokens.
    export_marian(run, tmp_path)
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert not any(report.values())

    sources, targets = run.tokenizer.encode(SOURCES, source=True), run.tokenizer.encode(TARGETS)
    assert run.tokenizer.pieces(sources[3], source=True).count("<0xE7>") == 1
    assert tokenizer(SOURCES)["input_ids"] == sources
    assert tokenizer(text_target=TARGETS)["input_ids"] == targets

    batch = batch_of(targets, sources[2:])
    assert largest_error(geomjax_outputs(run, batch), transformers_outputs(model, run.model.config, batch)) < 1e-4

    best = jax.jit(beam_search, static_argnums=(0, 3))(run.model, run.params, Tokens.pad(sources), run.search)
    ours = [run.tokenizer.decode(ids[:n]) for ids, n in zip(best.ids.tolist(), best.lengths, strict=True)]
    inputs = tokenizer(SOURCES, padding=True, return_tensors="pt")
    output = model.generate(**inputs, return_dict_in_generate=True, output_scores=True)
    assert all(ours)
    assert tokenizer.batch_decode(output.sequences, skip_special_tokens=True) == ours
    np.testing.assert_allclose(best.scores, output.sequences_scores, atol=1e-4)
