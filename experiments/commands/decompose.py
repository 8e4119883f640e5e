"""Split a model's embeddings of a corpus into terms that sum exactly.

    geomjax decompose --model=gpt2 --input=sentences.txt --out=out/gpt2
    geomjax decompose --model=Helsinki-NLP/opus-mt-ru-en --input=pairs.tsv --scheme=tokens --out=out/ru-en
    geomjax decompose --model=out/demo --run=all --input=pairs.tsv --out=out/terms

Reads a sentence a line; for an encoder-decoder, sources alone, or pairs in any form that study reads.
Writes geometry.csv, shares.csv, sentences/, manifest.json, report.html and figures/.
For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html.
"""

from absl import flags

from ..analyses.decompose.options import DecomposeOptions
from . import _analysis, _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(DecomposeOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("decompose", _settings.read(DecomposeOptions, flag_values))
