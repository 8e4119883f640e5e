"""Train language models with and without attention's parallel part, seed by seed.

    geomjax suppress --out=out/suppress --input=book.txt
    geomjax suppress --out=out/mine --input=train.txt --test=valid.txt --variants=none,value --seeds=8 --size=small

The same command resumes a stopped study. With a higher --seeds or more --variants it extends a finished one.
Then: geomjax edit --model=out/mine --run=value-s0 --input=valid.txt --out=out/mine-edits
"""

from absl import flags

from ..training.language.settings import SuppressOptions
from . import _training

REQUIRED = ["out", ("input", "manifest")]
SETTINGS = SuppressOptions


def define_flags(flag_values: flags.FlagValues) -> None:
    _training.define(SETTINGS, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _training.run_study(_training.read(SETTINGS, flag_values))
