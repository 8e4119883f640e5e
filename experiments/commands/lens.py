"""Show which object a relation's operator reads from every layer and token of a prompt.

    geomjax lens --model=gpt2 --operator=out/capitals/operators/country-capital-city.safetensors \\
        --prompt='The capital of France is Oslo. The capital of France is' --out=out/lens

Draws the attribute lens with the logit lens beside it. Writes lens.csv, manifest.json, report.html and figures/.
"""

from absl import flags

from ..analyses.lens.options import LensOptions
from . import _analysis, _settings

REQUIRED = ["model", ("prompt", "input"), "out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    _settings.define(LensOptions, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    _analysis.run("lens", _settings.read(LensOptions, flag_values))
