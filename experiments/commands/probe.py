"""Probe each subset of an encoder's terms for words, senses or your own labels.

    geomjax probe --model=bert-base-uncased --task=words --input=sentences.txt --out=out/words
    geomjax probe --model=bert-base-uncased --task=senses --input=semcor.data.xml --out=out/senses
    geomjax probe --model=bert-base-uncased --task=labels --input=train.conll --test=test.conll --out=out/entities

Writes scores.csv, differences.csv, tuning.csv, predictions.parquet, manifest.json, report.html and figures/.
"""

from absl import flags

from geomjax.errors import InputError

from ..dissection.options import TASK_FLAGS, ProbeTask, Probing
from . import _settings

REQUIRED = ["model", "task", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(ProbeTask, flag_values)
    _settings.define(Probing, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    task, settings = _settings.read(ProbeTask, flag_values), _settings.read(Probing, flag_values)
    for other, own in TASK_FLAGS.items():
        for flag in own:
            if flag_values[flag].present and flag not in TASK_FLAGS[flag_values.task]:
                raise InputError(f"--{flag} is for --task={other}, not {task.task}. Leave it out.")

    from .. import devices
    from ..dissection.jobs import probe

    devices.start(runs=1)
    probe(task, settings)
