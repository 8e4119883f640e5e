"""Test whether a language model decodes relations linearly, and edit what it recalls.

    geomjax relations --model=gpt2 --relation=country_capital_city.json --trials=3 --out=out/capitals
    geomjax relations --model=gpt2 --relation=plurals.csv --template='The plural of {} is' --out=out/plurals
    geomjax relations --model=models.csv --run=all --relation=country_capital_city.json --out=out/seeds

Estimates each relation's linear operator from the Jacobians of a few examples, and measures its faithfulness and
causality beside baselines, over layers, ranks and betas. Writes relations.csv, screening.csv, further tables,
operators/, manifest.json, report.html and figures/. A stopped run resumes, and further --trials are added to it.
For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html.
"""

from absl import flags

from ..analyses.relations.options import RelationsOptions
from . import _analysis, _settings

REQUIRED = ["model", "relation", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(RelationsOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("relations", _settings.read(RelationsOptions, flag_values))
