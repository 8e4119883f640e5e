"""Train causal or masked language models over many seeds, and analyse them.

    geomjax pretrain --out=out/lm --input=book.txt --seeds=8
    geomjax pretrain --out=out/bert --input=sentences.txt --objective=masked --analysis=dissect
    geomjax pretrain --out=out/relations --flagfile=relations

The same command resumes a stopped study. With a higher --seeds or --steps it extends a finished one.
The flag files dissection, relations and edits test three papers' claims over seeds.
"""

from absl import flags

from ..training.language.settings import PretrainOptions
from . import _training

REQUIRED = ["out", ("input", "manifest")]
SETTINGS = PretrainOptions


def define_flags(flag_values: flags.FlagValues) -> None:
    _training.define(SETTINGS, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _training.run_study(_training.read(SETTINGS, flag_values))
