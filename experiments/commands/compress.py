"""Compress a language model, and find the direction of each block's error.

    geomjax compress --model=gpt2 --input=test.txt --calibration=valid.txt --out=out/gpt2
    geomjax compress --model=gpt2 --input=test.txt --compressed=mine=pruned-gpt2 --out=out/mine
    geomjax compress --model=out/suppress --run=all --input=test.txt --methods=rtn4 --out=out/seeds

Simulates Wanda, round-to-nearest and AWQ on the weights, or reads your own copy, and correlates each part of the
error with the loss of quality. Writes compression.csv, scores.csv, errors.csv, layers.csv, correlations.csv,
measurements/, manifest.json, report.html and figures/.
For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html.
"""

from absl import flags

from ..analyses.compress.options import CompressOptions
from . import _analysis, _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(CompressOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("compress", _settings.read(CompressOptions, flag_values))
