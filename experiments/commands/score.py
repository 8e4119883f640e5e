"""Add quality scores to a measured study: COMET, or another tool's from a table.

    geomjax score --study=out/mine --comet=Unbabel/wmt22-comet-da --comet_python=comet-env/bin/python
    geomjax score --study=out/mine --table=bleurt.csv

The scores become columns of quality.csv and sentences/. Then: geomjax report --study=out/mine --quality=comet
"""

from absl import flags

from geomjax.errors import InputError

from ..options import flag
from .command import Command
from .statistics import SPELLING

_FLAGS = {
    "study": flag(None, "The folder of a measured study.", kind=str),
    "table": flag(None, "Scores, labelled by run and step, and if per sentence by sentence.", kind=str),
    "value": flag((), "The table's columns to add. Default: all that hold numbers."),
    **SPELLING,
    "comet": flag(None, "A COMET model: its name on the Hub, or its .ckpt file.", kind=str),
    "comet_python": flag(None, "A Python that has unbabel-comet. Default: this one.", kind=str),
    "batch_size": flag(32, "Sentences that COMET scores at a time.", least=1),
}


def run(flag_values: flags.FlagValues) -> None:
    if flag_values.table and flag_values.comet:
        raise InputError("give either --table or --comet, not both.")

    from ...checkpoints.paths import locate
    from ..analyses.translation.added_scores import add_from_table
    from ..analyses.translation.comet import add_comet
    from ..reports.kit.publishing import changing_tables
    from ..store.folders import locking
    from ..store.manifest import read_manifest

    folder = locate(flag_values.study)
    if read_manifest(folder) is None or not (folder / "quality.csv").exists():
        raise InputError(f"{folder} is not a measured study. Run geomjax measure first.")
    with locking(folder), changing_tables(folder):
        if flag_values.table:
            add_from_table(folder, flag_values.table, flag_values.value, flag_values.decimal, flag_values.encoding)
        else:
            add_comet(folder, flag_values.comet, flag_values.comet_python, flag_values.batch_size)


COMMAND = Command(run, _FLAGS, ["study", "table|comet"], str(__doc__))
