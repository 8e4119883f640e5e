"""Each analysis with the smallest flags, on stored studies and tiny models."""

import dataclasses
import functools
import pathlib
import shlex

import jax
import numpy as np
import pandas as pd

from geomjax.checkpoints import references
from geomjax.experiments import cli
from tests.experiments.planted_relation import planted
from tests.release import pin
from tests.stand_ins import overruled, serve, skip_drawing

_TEXT = "--input=results_v1/scored.txt --windows=4"
# The set of runs, one of them, and the other flags.
ANALYSES = {
    "decompose": ("study_v1", "numbers-s1", "--input=pairs.tsv --heat_maps=0"),
    "attribute": ("study_v1", "numbers-s1", "--input=pairs.tsv --examples=0 --masked=2"),
    "ablate": ("study_v1", "numbers-s1", "--input=pairs.tsv --heads=cross_attention.1"),
    "dissect": ("study_v1", "numbers-s1", "--input=sources.txt"),
    "probe": ("study_v1", "numbers-s1", "--task=labels --input=words.conll --trials=1 --epochs=1 --seeds=2"),
    "relations": (
        "planted.csv",
        "b",
        "--relation=results_v1/planted.json --trials=2 --examples=4 --ranks=99 --betas=0 --layers=0 --max_distracted=0",
    ),
    "evaluate": ("suppression_v1", "value-s1", _TEXT),
    "edit": ("suppression_v1", "value-s1", f"{_TEXT} --site=attention --audit_windows=1"),
    "compress": ("suppression_v1", "value-s1", f"{_TEXT} --methods=rtn3,rtn2"),
    "heads": ("suppression_v1", "value-s1", "--input=prompts.jsonl"),
    "similarity": ("suppression_v1", "none-s0,none-s1", "--input=results_v1/scored.txt --tokens=256"),
    "lens": ("suppression_v1", "none-s1", "--prompt=one"),
}


def set_up(folder, monkeypatch):
    """Makes `folder` the working one, with every input in it."""
    enter(folder, monkeypatch)
    pin.link_fixtures(folder)
    pin.write_inputs()
    pathlib.Path("planted.csv").write_text("task,run,seed,step,model\nt,a,0,1,planted\nt,b,1,1,forgetful\n")


def enter(folder, monkeypatch):
    monkeypatch.chdir(folder)
    serve(monkeypatch, _planted)
    skip_drawing(monkeypatch)


def arguments(command, *flags):
    """For one run, unless the flags say otherwise."""
    model, run, others = ANALYSES[command]
    return [command, *overruled([f"--model={model}", f"--run={run}", "--out=out", *shlex.split(others)], flags)]


def run(command, *flags):
    return cli.run(arguments(command, *flags))


def change_weights(monkeypatch):
    """From now on every name stands for slightly different weights."""
    load = references.ModelReference.load

    def changed(model, *dtype, **options):
        checkpoint = load(model, *dtype, **options)
        return dataclasses.replace(checkpoint, params=jax.tree.map(lambda x: x * np.float32(1.01), checkpoint.params))

    monkeypatch.setattr(references.ModelReference, "load", changed)


def contents(folder="out"):
    """The bytes of every file that is not hidden."""
    paths = (path for path in pathlib.Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if "/." not in f"/{path}"}


def tables(folder="out"):
    found = {name: content for name, content in contents(folder).items() if name.endswith(".csv")}
    parts = pathlib.Path(folder).rglob("sentences")
    return found | {str(part.relative_to(folder)): pd.read_parquet(part).to_csv() for part in parts}


@functools.cache
def _planted(name):
    """`forgetful` lacks two facts that `planted` knows."""
    model = planted()
    params = jax.tree.map(np.copy, model.params)
    if name == "forgetful":
        params["params"]["decoder"]["blocks"]["self_attention"]["value"]["kernel"][1, -4:] = 0
    return dataclasses.replace(model, params=params)
