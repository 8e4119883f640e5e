"""Train many seeds and save their checkpoints: the first stage of study.

    geomjax train --out=out/mine --task=de=train.de+train.en --seeds=5 --steps=4000

The same command resumes. With a higher --seeds it adds runs.
"""

from absl import flags

from ..training.translation.settings import TranslationOptions
from . import _training

REQUIRED = ["out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _training.define(TranslationOptions, flag_values, reports=False)


def run(flag_values: flags.FlagValues) -> None:
    request = _training.read(TranslationOptions, flag_values)

    from ..training.stages import run_training

    run_training(request.out, request.design(), request.hardware)
