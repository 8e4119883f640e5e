"""Score a language model as it is: perplexity, multiple choice and retrieval.

    geomjax evaluate --model=gpt2 --input=text.txt --choice=ARC-Easy-Dev.jsonl --retrieval=256,1024 --out=out/gpt2

A run that was trained with suppression is scored with it.
Writes scores.csv, parts.csv, units/, manifest.json, report.html and figures/.
"""

from absl import flags

from ..evaluating.options import Evaluation
from . import _settings

REQUIRED = ["model", ("input", "choice"), "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(Evaluation, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    options = _settings.read(Evaluation, flag_values)

    from .. import devices
    from ..editing.sweep import sweep

    devices.start(runs=1)
    sweep(options)
