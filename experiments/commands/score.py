"""Add quality scores to a measured study: COMET, or another tool's from a table.

    geomjax score --study=out/mine --comet=Unbabel/wmt22-comet-da --comet_python=comet-env/bin/python
    geomjax score --study=out/mine --table=bleurt.csv

The scores become columns of quality.csv and sentences/. Then: geomjax report --study=out/mine --quality=comet
"""

from absl import flags

from geomjax.errors import InputError

from . import _tables

REQUIRED = ["study", ("table", "comet")]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("study", None, "The folder of a measured study.", flag_values)
    flags.DEFINE_string(
        "table", None, "Scores, labelled by run and step, and if per sentence by sentence.", flag_values
    )
    flags.DEFINE_list("value", [], "The table's columns to add. Default: all that hold numbers.", flag_values)
    _tables.define_spelling(flag_values)
    flags.DEFINE_string("comet", None, "A COMET model: its name on the Hub, or its .ckpt file.", flag_values)
    flags.DEFINE_string("comet_python", None, "A Python that has unbabel-comet. Default: this one.", flag_values)
    flags.DEFINE_integer("batch_size", 32, "Sentences that COMET scores at a time.", 1, flag_values=flag_values)


def run(flag_values: flags.FlagValues) -> None:
    if flag_values.table and flag_values.comet:
        raise InputError("give either --table or --comet, not both.")

    from ...checkpoints.paths import locate
    from ..analyses.translation.added_scores import add_from_table
    from ..analyses.translation.comet import add_comet
    from ..reports.kit.publishing import watching_tables
    from ..store.edited_files import spare_edited_tables
    from ..store.folders import locking
    from ..store.manifest import read_manifest

    folder = locate(flag_values.study)
    if read_manifest(folder) is None or not (folder / "quality.csv").exists():
        raise InputError(f"{folder} is not a measured study. Run geomjax measure first.")
    with locking(folder), watching_tables(folder):
        spare_edited_tables(folder)
        if flag_values.table:
            add_from_table(folder, flag_values.table, flag_values.value, flag_values.decimal, flag_values.encoding)
        else:
            add_comet(folder, flag_values.comet, flag_values.comet_python, flag_values.batch_size)
