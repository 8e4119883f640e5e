"""Turn a study's tables into findings, statistics and figures.

    geomjax report --study=out/demo
    geomjax report --study=out/demo --quality=chrf --out=out/demo-chrf

Writes report.html, correlations.csv, further tables and figures/.
"""

from absl import flags

REQUIRED = ["study"]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("study", None, "The folder that holds geometry.csv and quality.csv.", flag_values)
    flags.DEFINE_string("out", None, "The folder to write to. Default: the study's own.", flag_values)
    flags.DEFINE_string(
        "quality",
        None,
        "The score that indicators are compared with: any column of quality.csv. Default: the first of bleu, "
        "chrf, comet and loss that changes during every run; for sentences, chrf.",
        flag_values,
    )


def run(flag_values: flags.FlagValues) -> None:
    from ..study_report import write_report

    write_report(flag_values.study, flag_values.out or None, quality=flag_values.quality or None)
