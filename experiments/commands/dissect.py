"""Measure an encoder's four terms by layer, and what fine-tuning changes.

    geomjax dissect --model=google-bert/bert-base-uncased --input=sentences.txt --out=out/bert
    geomjax dissect --model=google-bert/bert-base-cased --model=dslim/bert-base-NER --input=sentences.txt --out=out/ner
    geomjax dissect --model=out/demo --run=all --step=all --input=sources.txt --out=out/encoders

Writes importance.csv, linearity.csv, rank.csv, anisotropy.csv, manifest.json, report.html and figures/; and for
several models, differences.csv.
For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html.
"""

from absl import flags

from ..analyses.dissect.options import DissectOptions
from . import _analysis, _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(DissectOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("dissect", _settings.read(DissectOptions, flag_values))
