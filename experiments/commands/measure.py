"""Turn checkpoints into tables of geometry and quality: the second stage of study.

    geomjax measure --study=out/mine
    geomjax measure --study=out/pythia --models=checkpoints.csv --test=sentences.txt

The same command resumes, and measures only what is new.
"""

from absl import flags

from ..analyses.translation.options import ExternalOptions, MeasureOptions
from ..inference.hardware import Hardware
from . import _settings

REQUIRED = ["study"]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("study", None, "The study's folder: train's --out, or with --models a new one.", flag_values)
    for kind in (ExternalOptions, MeasureOptions, Hardware):
        _settings.define(kind, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    from ..store.manifest import read_manifest

    study = flag_values.study
    before = (read_manifest(study) or {}).get("flags")
    measuring = _settings.read(MeasureOptions, flag_values, before)
    hardware, external = _settings.read(Hardware, flag_values), _settings.read(ExternalOptions, flag_values)

    from ..training.stages import run_measuring

    run_measuring(study, measuring, hardware, external)
