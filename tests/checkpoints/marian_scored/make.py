"""Has Marian write and score the tiny models in this folder. Run it here, after `pip install pymarian numpy`.

Marian trains each for one step, which gives its own names, shapes and settings. Every weight, gain and bias is then
drawn at random. The scores are those of Marian's validation, which reads a whole target at once, as training does.
"""

import json
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import numpy as np

PAIRS = [
    ("ena dyo tria", "one two three"),
    ("exi pente tessera tria dyo ena ena null", "six five four three two one one no"),
    ("pente Ж", "five yes Ж"),
]
MODELS = {
    "post-norm": "-v both.spm both.spm --dim-vocabs 28 28 --tied-embeddings-all --transformer-ffn-activation relu",
    "pre-norm": "-v source.yml target.yml --tied-embeddings --transformer-preprocess n --transformer-postprocess da"
    " --transformer-postprocess-top n",
    "untied": "-v source.spm target.spm --dim-vocabs 19 20 --transformer-ffn-activation gelu"
    " --transformer-postprocess-emb nd --transformer-decoder-dim-ffn 6",
    "rms": "-v both.yml both.yml --tied-embeddings-src --transformer-postprocess dar --output-omit-bias",
}
SIZES = "--type transformer --dim-emb 8 --transformer-heads 2 --transformer-dim-ffn 12 --enc-depth 1 --dec-depth 2"
QUICKLY = "--cpu-threads 1 --workspace 50 --after-batches 1 --seed 1 --shuffle none"
SMALL_FILES = "--sentencepiece-options=--normalization_rule_name=identity"


def marian(folder, flags):
    command = [sys.executable, "-m", "pymarian", *f"-t source target {SIZES} {QUICKLY} {flags}".split(), SMALL_FILES]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def write_sides(folder, prefix, pairs):
    for name, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
        (folder / f"{prefix}{name}").write_text("".join(f"{line}\n" for line in lines), "utf-8")


def make(name, flags, work):
    write_sides(work, "", [*PAIRS[:2], ("pente", "five yes")] * 40)
    marian(work, f"{flags} -m model.npz")
    draw, tensors = np.random.default_rng(0), dict(np.load(work / "model.npz"))
    for key, x in tensors.items():
        if not key.startswith("special:"):
            tensors[key] = draw.normal(float("scale" in key), 0.4, x.shape).astype(np.float32)
    folder = pathlib.Path(name)
    folder.mkdir(exist_ok=True)
    np.savez(folder / "model.npz", **tensors)
    for file in ["model.npz.decoder.yml", *flags.split()[1:3]]:
        shutil.copy(work / file, folder)
    scores = []
    for number, pair in enumerate(PAIRS):
        write_sides(work, "valid.", [pair])
        shutil.copy(folder / "model.npz", work / f"{number}.npz")
        validating = "--learn-rate 1e-30 --valid-sets valid.source valid.target --valid-metrics ce-sum"
        log = marian(work, f"{flags} -m {number}.npz {validating}")
        scores.append([*pair, -float(re.findall(r"ce-sum : (\S+)", log)[-1])])
    return scores


if __name__ == "__main__":
    scores = {}
    for name, flags in MODELS.items():
        with tempfile.TemporaryDirectory() as work:
            scores[name] = make(name, flags, pathlib.Path(work))
    pathlib.Path("scores.json").write_text(json.dumps(scores, indent=1, ensure_ascii=False) + "\n", "utf-8")
