"""Turn checkpoints into tables of geometry and quality: the second stage of study.

    geomjax measure --study=out/mine
    geomjax measure --study=out/pythia --models=checkpoints.csv --test=sentences.txt

The same command resumes, and measures only what is new.
"""

from absl import flags

from ..analyses.translation.options import ExternalOptions, MeasureOptions
from ..inference.hardware import Hardware
from ..options import flag
from .command import Command, flags_of, read_options

_FLAGS = {
    "study": flag(None, "The study's folder: train's --out, or with --models a new one.", kind=str),
    **flags_of(ExternalOptions, MeasureOptions, Hardware),
}


def run(flag_values: flags.FlagValues) -> None:
    from ..store.manifest import read_manifest

    study = flag_values.study
    # auto means the tokenizer of the study's own scores.
    before = (read_manifest(study) or {}).get("flags", {}) | {"bleu_tokenizer": "auto"}
    measuring = read_options(MeasureOptions, flag_values, before)
    hardware, external = read_options(Hardware, flag_values), read_options(ExternalOptions, flag_values)

    from ..training.stages import run_measuring

    run_measuring(study, measuring, hardware, external)


COMMAND = Command(run, _FLAGS, ["study"], str(__doc__), resumes=True)
