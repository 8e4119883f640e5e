"""Attribute, ablate and patch every attention head, for a logit or a difference of two.

    geomjax heads --model=gpt2 --input=prompts.jsonl --out=out/heads
    geomjax heads --model=out/suppress --run=all --input=prompts.jsonl --methods=zero,mean --out=out/heads

Each line of the input is {"text": "...", "answer": " Mary", "versus": " John", "other": "..."}; the last two may be
left out. Writes heads.csv, score.csv, manifest.json, report.html and figures/.
"""

from absl import flags

from ..analyses.heads.options import HeadsOptions
from . import _analysis, _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(HeadsOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("heads", _settings.read(HeadsOptions, flag_values))
