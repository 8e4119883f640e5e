"""Runs in COMET's environment, so it imports nothing of geomjax. Arguments: the question's file, the answer's."""

import importlib
import importlib.metadata
import json
import os
import pathlib
import sys
from typing import Any


def answer(question: dict[str, Any]) -> dict[str, Any]:
    try:
        comet, torch = importlib.import_module("comet"), importlib.import_module("torch")
    except ImportError as error:
        hint = "Install unbabel-comet in an environment of its own, and give its Python as --comet_python."
        return {"error": f"{error}. {hint}"}
    name = os.path.expanduser(question["model"])
    try:
        is_file = pathlib.Path(name).is_file() or name.endswith(".ckpt")
        model = comet.load_from_checkpoint(name if is_file else comet.download_model(name))
    except Exception as error:  # COMET raises bare exceptions.
        return {"error": f"cannot load {name} ({error}). Give a name on the Hub, or a .ckpt file."}
    samples = [
        {"src": source, "mt": hypothesis, "ref": reference} for source, hypothesis, reference in question["texts"]
    ]
    prediction = model.predict(samples, batch_size=question["batch_size"], gpus=int(torch.cuda.is_available()))
    return {"scores": list(prediction.scores), "version": importlib.metadata.version("unbabel-comet")}


if __name__ == "__main__":
    question_file, answer_file = map(pathlib.Path, sys.argv[1:])
    answer_file.write_text(json.dumps(answer(json.loads(question_file.read_text()))))
