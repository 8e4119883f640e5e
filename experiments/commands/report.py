"""Report on a study's tables, or on how any table's values vary with the seed.

    geomjax report --study=out/demo
    geomjax report --study=out/demo --quality=chrf --out=out/demo-chrf
    geomjax report --table=results.csv --value=accuracy --run=seed --along=step --out=out/variance

For a study, writes report.html, own_run.csv, correlations.csv, further tables and figures/. For a table, writes
report.html, variance.csv, shares.csv, seeds_needed.csv, outliers.csv, map.csv and figures/; with --threshold, also
time_to_reach.csv and arrivals.csv.
"""

from absl import flags

from geomjax.errors import InputError

from ..options import PAPER, flag
from ..store.kinds import FINETUNING
from . import statistics
from .command import Command

_OF_A_STUDY = ("study", "quality", "variant")
_OF_BOTH = ("out", "paper", "drop_failed")
_FLAGS = {
    "study": flag(None, "The folder that holds geometry.csv and quality.csv.", kind=str),
    "out": flag(None, "The folder to write to. Default: the study's own.", kind=str),
    "quality": flag(
        None,
        "The score that indicators are compared with: any column of quality.csv. Default: the first of bleu, "
        "chrf, comet and loss that changes during every run; for sentences, chrf.",
        kind=str,
    ),
    "variant": flag(None, "Of a study with conditions: one to report on alone, in --out.", kind=str),
    "paper": flag(False, PAPER),
    **statistics.table_flags("value run task along runs bounds drop_failed match threshold direction"),
    "difference": flag(None, "The smallest difference that matters, for the seeds needed.", kind=float),
}


def run(flag_values: flags.FlagValues) -> None:
    source, other = ("table", "study") if flag_values.table else ("study", "table")
    for name in flag_values:
        if flag_values[name].present and name not in _OF_BOTH and (name in _OF_A_STUDY) != (source == "study"):
            raise InputError(f"--{name} is for a report on a {other}, not on a {source}. Leave it out.")
    if source == "study":
        _of_study(flag_values)
        return
    for name in ("value", "out"):
        if not flag_values[name].value:
            raise InputError(f"--{name} is missing. A report on a table needs --value, --run and --out.")

    from ..reports.variance import variance_report

    table, arguments = statistics.read(flag_values, skip=_OF_A_STUDY)
    variance_report(table, **{name: value for name, value in arguments.items() if value is not None})


def _of_study(flag_values: flags.FlagValues) -> None:
    from ..store.manifest import read_manifest

    folders = flag_values.study, flag_values.out or None
    chosen = {
        "quality": flag_values.quality or None,
        "paper": flag_values.paper,
        "drop_failed": flag_values.drop_failed,
    }
    if (read_manifest(flag_values.study) or {}).get("kind") != FINETUNING:
        from ..analyses.translation.report import write_report

        write_report(*folders, variant=flag_values.variant or None, **chosen)
    elif flag_values.variant:
        raise InputError("the report of a fine-tuning covers all its conditions. Leave out --variant.")
    else:
        from ..training.finetuning.report import write_report

        write_report(*folders, **chosen)


COMMAND = Command(run, _FLAGS, ["study|table"], str(__doc__))
