"""Compress a language model, and find the direction of each block's error.

    geomjax compress --model=gpt2 --input=test.txt --calibration=valid.txt --out=out/gpt2
    geomjax compress --model=gpt2 --input=test.txt --compressed=mine=pruned-gpt2 --out=out/mine

Simulates Wanda, round-to-nearest and AWQ on the weights, or reads your own copy, and correlates each part of the
error with the loss of quality. Writes compression.csv, scores.csv, errors.csv, layers.csv, correlations.csv,
measurements/, manifest.json, report.html and figures/.
"""

from absl import flags

from ..compressing.options import Options
from . import _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(Options, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    options = _settings.read(Options, flag_values)

    from .. import devices
    from ..compressing.diagnosis import diagnose

    devices.start(runs=1)
    diagnose(options)
