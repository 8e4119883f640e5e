"""Write a translation run as a Marian folder that transformers loads.

    geomjax export --study=out/demo --run=russian-s0 --out=models/russian
    geomjax export --study=out/demo --run=russian-s0 --step=500 --out=models/russian-500

The folder holds the weights, both vocabularies and the settings of beam search.
"""

import logging

from absl import flags

from geomjax.errors import InputError

from ..options import flag
from .command import Command

_LOG = logging.getLogger(__name__)
_FLAGS = {
    "study": flag(None, "The folder that geomjax study or train wrote.", kind=str),
    "run": flag(None, "The run to export, as the study's tables name it.", kind=str),
    "step": flag(None, "The checkpoint to export. Default: the last.", kind=int),
    "out": flag(None, "The folder to write. It must be new or empty.", kind=str),
    "spelt_tags": flag(False, "Export a run that read >>tags<< as plain text, which transformers cannot."),
}


def run(flag_values: flags.FlagValues) -> None:
    from ...checkpoints import export_marian
    from ...checkpoints.paths import locate
    from ...checkpoints.study import load_run
    from ...checkpoints.vocabulary import LANGUAGE_TAG
    from ..store.files import read_parquet

    checkpoint = load_run(flag_values.study, flag_values.run, flag_values.step)
    test = locate(flag_values.study) / "test.parquet"
    columns = read_parquet(test).to_dict("list") if test.exists() and not flag_values.spelt_tags else {}
    sources = columns.get("source", [])
    for tag in sorted({tag for source in sources for tag in LANGUAGE_TAG.findall(source)}):
        if checkpoint.tokenizer.pieces(checkpoint.tokenizer.encode([tag], source=True)[0], source=True)[0] != tag:
            raise InputError(
                f"this run read {tag} as plain text, but transformers' MarianTokenizer would take it for an unknown "
                "token. Train the study afresh, or pass --spelt_tags and encode sources with source.spm or "
                "geomjax.load."
            )
    export_marian(checkpoint, flag_values.out)
    _LOG.info("Wrote %s.", flag_values.out)


COMMAND = Command(run, _FLAGS, ["study", "run", "out"], str(__doc__))
