"""Scale the parallel and perpendicular parts of updates, and score the damage.

    geomjax edit --model=gpt2 --input=text.txt --out=out/edits
    geomjax edit --model=gpt2 --input=text.txt --site=exclude_self --parallel=0,0.5,2 --layers=2-12 --out=out/scales
    geomjax edit --model=out/suppress --run=all --input=text.txt --out=out/seeds

Reads running text; --choice and --retrieval add further tasks. Scales are shares kept, so 1 changes nothing.
Writes edits.csv, scores.csv, contrasts.csv, parts.csv, audit.csv, units/, manifest.json, report.html and figures/.
The same command resumes a sweep that was stopped.
For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html.
"""

from absl import flags

from ..analyses.edit.options import EditOptions
from . import _analysis, _settings

REQUIRED = ["model", "input", "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(EditOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("edit", _settings.read(EditOptions, flag_values))
