"""Measure an encoder's four terms by layer, and what fine-tuning changes.

    geomjax dissect --model=google-bert/bert-base-uncased --input=sentences.txt --out=out/bert
    geomjax dissect --model=google-bert/bert-base-cased --model=dslim/bert-base-NER --input=sentences.txt --out=out/ner

Writes importance.csv, linearity.csv, rank.csv, anisotropy.csv, manifest.json, report.html and figures/; and for
several models, differences.csv.
"""

from absl import flags

from ..dissection.options import Dissecting
from . import _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(Dissecting, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    options = _settings.read(Dissecting, flag_values)

    from .. import devices
    from ..dissection.jobs import dissect

    devices.start(runs=1)
    dissect(options)
