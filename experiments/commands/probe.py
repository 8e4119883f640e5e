"""Probe each subset of an encoder's terms for words, senses or your own labels.

    geomjax probe --model=bert-base-uncased --task=words --input=sentences.txt --out=out/words
    geomjax probe --model=bert-base-uncased --task=senses --input=semcor.data.xml --out=out/senses
    geomjax probe --model=bert-base-uncased --task=labels --input=train.conll --test=test.conll --out=out/entities
    geomjax probe --model=models.csv --run=all --task=labels --input=train.conll --out=out/seeds

Writes scores.csv, differences.csv, tuning.csv, predictions.parquet, manifest.json, report.html and figures/.
For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html.
"""

from absl import flags

from geomjax.errors import InputError

from ..analyses.probe.options import TASK_FLAGS, ProbeOptions
from . import _analysis, _settings

REQUIRED = ["model", "task", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(ProbeOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    options = _settings.read(ProbeOptions, flag_values)
    for other, own in TASK_FLAGS.items():
        for flag in own:
            if flag_values[flag].present and flag not in TASK_FLAGS[flag_values.task]:
                raise InputError(f"--{flag} is for --task={other}, not {options.task}. Leave it out.")
    _analysis.run("probe", options)
