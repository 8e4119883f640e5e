"""Train many seeds, measure every checkpoint and write the report.

    geomjax study --out=out/demo
    geomjax study --out=out/mine --task=de=train.de+train.en --test=test.de+test.en --seeds=5
    geomjax study --out=out/tatoeba --flagfile=tatoeba --data_dir=data/tatoeba
    geomjax study --out=out/rates --condition=learning_rate=0.004,0.008
    geomjax study --out=out/again --manifest=out/mine/manifest.json

The same command resumes a stopped study. With a higher --seeds or --steps it extends a finished one.
"""

from absl import flags

from ..analyses.translation.options import MeasureOptions
from ..training.translation.settings import TranslationOptions
from . import _settings, _training

REQUIRED = ["out"]
SETTINGS = TranslationOptions


def define_flags(flag_values: flags.FlagValues) -> None:
    _training.define(SETTINGS, flag_values)
    _settings.define(MeasureOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _training.run_study(_training.read(SETTINGS, flag_values))
