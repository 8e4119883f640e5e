"""Score a language model as it is: perplexity, multiple choice and retrieval.

    geomjax evaluate --model=gpt2 --input=text.txt --choice=ARC-Easy-Dev.jsonl --retrieval=256,1024 --out=out/gpt2
    geomjax evaluate --model=out/suppress --run=all --step=all --input=text.txt --out=out/curves

A run that was trained with suppression is scored with it.
Writes scores.csv, parts.csv, units/, manifest.json, report.html and figures/.
For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html.
"""

from absl import flags

from ..analyses.evaluate.options import EvaluateOptions
from . import _analysis, _settings

REQUIRED = ["model", ("input", "choice"), "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(EvaluateOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("evaluate", _settings.read(EvaluateOptions, flag_values))
