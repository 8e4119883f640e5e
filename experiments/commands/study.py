"""Train many seeds, measure every checkpoint and write the report.

    geomjax study --out=out/demo
    geomjax study --out=out/mine --task=de=train.de+train.en --test=test.de+test.en --seeds=5
    geomjax study --out=out/tatoeba --flagfile=tatoeba --data_dir=data/tatoeba

The same command resumes a stopped study. With a higher --seeds it extends a finished one.
"""

from absl import flags

from ..analyses.translation.options import Measuring
from . import _settings, _training

REQUIRED = ["out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _training.define(flag_values)
    _settings.define(Measuring, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    out, training, hardware = _training.read(flag_values)
    measuring = _settings.read(Measuring, flag_values)

    from ..training.stages import run_study
    from ..training.translation.design import translation_design

    run_study(out, translation_design(training), measuring, hardware)
