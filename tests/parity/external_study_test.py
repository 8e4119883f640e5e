"""The losses that `measure` reports for language models, against transformers'."""

import pandas as pd
import pytest
import torch
import transformers

from geomjax.checkpoints import load_pretrained
from geomjax.experiments import cli
from geomjax.experiments.analyses.translation.reading import _question

SENTENCES = ["The house is wonderful.", "She walked to the old library and read until they locked the doors.", "Yes"]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilbert-base-uncased"])
def test_the_loss_of_a_language_model(downloaded, name, tmp_path):
    (tmp_path / "models.csv").write_text(f"task,run,step,model\nlm,only,0,{downloaded(name)}\n")
    (tmp_path / "test.txt").write_text("\n".join(SENTENCES))
    flags = [f"--models={tmp_path / 'models.csv'}", f"--test={tmp_path / 'test.txt'}", "--scheme=sublayer"]
    assert cli.run(["measure", f"--study={tmp_path / 'out'}", *flags]) == 0
    assert cli.run(["report", f"--study={tmp_path / 'out'}"]) == 0

    causal, tokenizer, losses = "gpt2" in name, transformers.AutoTokenizer.from_pretrained(name), []
    model = (transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM).from_pretrained(name)
    checkpoint = None if causal else load_pretrained(name)
    for ids in tokenizer(SENTENCES).input_ids:
        seen = ids if causal else _question(checkpoint, ids)[0]
        chances = model(torch.tensor([seen])).logits[0].log_softmax(-1)
        asked = enumerate(ids[1:]) if causal else [p for p in enumerate(ids) if seen[p[0]] == tokenizer.mask_token_id]
        losses += [-chances[place, token].item() for place, token in asked]
    assert len(losses) >= 4
    quality = pd.read_csv(tmp_path / "out/quality.csv")
    assert list(quality) == ["task", "run", "seed", "step", "loss"]
    assert quality.loss.item() == pytest.approx(sum(losses) / len(losses), rel=1e-4)
