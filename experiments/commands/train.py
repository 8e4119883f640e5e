"""Train many seeds and save their checkpoints: the first stage of study.

    geomjax train --out=out/mine --task=de=train.de+train.en --seeds=5 --steps=4000

The same command resumes. With a higher --seeds it adds runs.
"""

from absl import flags

from . import _training

REQUIRED = ["out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _training.define(flag_values)


def run(flag_values: flags.FlagValues) -> None:
    out, training, hardware = _training.read(flag_values)

    from ..training.stages import run_training
    from ..training.translation.design import translation_design

    run_training(out, translation_design(training), hardware)
