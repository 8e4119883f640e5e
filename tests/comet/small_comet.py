"""Runs in COMET's environment: builds a small random checkpoint, and scores each given triple on its own."""

import json
import pathlib
import string
import sys

import pytorch_lightning
import torch
import transformers
import yaml
from comet.models import RegressionMetric

folder = pathlib.Path(sys.argv[1])
pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(a + b for a in ("", "##") for b in string.ascii_lowercase)]
(folder / "vocab.txt").write_text("\n".join(pieces))
transformers.BertTokenizerFast(str(folder / "vocab.txt")).save_pretrained(folder / "encoder")
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
transformers.BertConfig(len(pieces), **sizes, initializer_range=0.5).save_pretrained(folder / "encoder")

torch.manual_seed(0)
model = RegressionMetric(
    encoder_model="BERT", pretrained_model=str(folder / "encoder"), hidden_sizes=[8], load_pretrained_weights=False
).eval()
(folder / "checkpoints").mkdir()
saved = {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}
torch.save(saved | {"pytorch-lightning_version": pytorch_lightning.__version__}, folder / "checkpoints/model.ckpt")
(folder / "hparams.yaml").write_text(yaml.dump(dict(model.hparams)))

with torch.no_grad():
    triples = json.loads((folder / "triples.json").read_text())
    scores = [model(**model.prepare_sample([triple], stage="predict")).score.item() for triple in triples]
(folder / "scores.json").write_text(json.dumps(scores))
