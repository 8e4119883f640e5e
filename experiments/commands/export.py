"""Write a fine-tuned or translation run as a folder that transformers loads.

    geomjax export --study=out/demo --run=russian-s0 --step=500 --out=models/russian-500
    geomjax export --study=out/sentiment --run=sentences-s0 --out=models/sentiment

The folder holds the weights, with any adapters merged, the tokenizer, and any labels or settings of beam search. Any
extra_params are in extra_params.npz, which geomjax.load reads and transformers does not.
"""

import logging
from typing import Any

from absl import flags

from geomjax.errors import InputError

from ..options import flag
from .command import Command

_LOG = logging.getLogger(__name__)
_FLAGS = {
    "study": flag(None, "The folder that geomjax finetune, study or train wrote.", kind=str),
    "run": flag(None, "The run to export, as the study's tables name it.", kind=str),
    "step": flag(None, "The checkpoint to export. Default: the last.", kind=int),
    "out": flag(None, "The folder to write. It must be new or empty.", kind=str),
    "spelt_tags": flag(False, "Export a run that read >>tags<< as plain text, which transformers cannot."),
}


def run(flag_values: flags.FlagValues) -> None:
    from ...checkpoints.huggingface.export import export_marian, export_pretrained
    from ...checkpoints.paths import files_in, locate
    from ...checkpoints.study import load_run
    from ..store.checksums import checksums_of
    from ..store.manifest import write_manifest

    checkpoint = load_run(flag_values.study, flag_values.run, flag_values.step)
    files = getattr(checkpoint.tokenizer, "files", None) or {}
    if "config.json" in files:
        export_pretrained(checkpoint, {name: path().read_bytes() for name, path in files.items()}, flag_values.out)
    else:
        if not flag_values.spelt_tags:
            _check_tags(checkpoint.tokenizer, flag_values.study)
        export_marian(checkpoint, flag_values.out)
    out, given = locate(flag_values.out), {name: flag_values[name].value for name in _FLAGS}
    write_manifest(out, flags=given, inputs={}, command="export", checksums=checksums_of(out, files_in(out)))
    _LOG.info("Wrote %s.", flag_values.out)


def _check_tags(tokenizer: Any, study: str) -> None:
    from ...checkpoints.paths import locate
    from ...checkpoints.vocabulary import LANGUAGE_TAG
    from ..store.files import read_parquet

    test = locate(study) / "test.parquet"
    sources = read_parquet(test).to_dict("list").get("source", []) if test.exists() else []
    for tag in sorted({tag for source in sources for tag in LANGUAGE_TAG.findall(source)}):
        if tokenizer.pieces(tokenizer.encode([tag], source=True)[0], source=True)[0] != tag:
            raise InputError(
                f"this run read {tag} as plain text, but transformers' MarianTokenizer would take it for an unknown "
                "token. Train the study afresh, or pass --spelt_tags and encode sources with source.spm or "
                "geomjax.load."
            )


COMMAND = Command(run, _FLAGS, ["study", "run", "out"], str(__doc__))
