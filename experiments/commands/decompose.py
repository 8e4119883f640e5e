"""Split a model's embeddings of a corpus into terms that sum exactly.

    geomjax decompose --model=gpt2 --input=sentences.txt --out=out/gpt2
    geomjax decompose --model=Helsinki-NLP/opus-mt-ru-en --input=pairs.tsv --scheme=tokens --out=out/ru-en

Reads a sentence a line; for an encoder-decoder, a source, or a source and its target with a tab between them.
Writes geometry.csv, shares.csv, sentences/, manifest.json, report.html and figures/.
"""

from absl import flags

from ..decomposing.options import Options
from . import _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(Options, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    options = _settings.read(Options, flag_values)

    from .. import devices
    from ..decomposing.corpus import decompose_corpus

    devices.start(runs=1)
    decompose_corpus(options)
