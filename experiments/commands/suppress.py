"""Train language models with and without attention's parallel part, seed by seed.

    geomjax suppress --out=out/suppress --input=book.txt
    geomjax suppress --out=out/mine --input=train.txt --test=valid.txt --variants=none,value --seeds=8 --size=small

The same command resumes a stopped study. With a higher --seeds or more --variants it extends a finished one.
Then: geomjax edit --model=out/mine --run=value-s0 --input=valid.txt --out=out/mine-edits
"""

from absl import flags

from ..harness.hardware import Hardware
from ..training.language.settings import MEASURING, Suppressing
from . import _settings

REQUIRED = ["out", "input"]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", None, "The study's folder. Give it again to resume or extend.", flag_values)
    _settings.define(Suppressing, flag_values)
    _settings.define(Hardware, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    settings, hardware = _settings.read(Suppressing, flag_values), _settings.read(Hardware, flag_values)

    from ..training.language.design import language_design
    from ..training.stages import run_study

    run_study(flag_values.out, language_design(settings), MEASURING, hardware)
