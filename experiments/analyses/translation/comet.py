"""COMET scores, from `unbabel-comet` in any Python environment: its requirements clash with JAX's."""

import json
import logging
import os
import pathlib
import subprocess
import sys
import tempfile

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ...store.files import read_parquet
from ...store.manifest import read_manifest, update_manifest
from .joining import SENTENCE, add_scores, sentence_files

_LOG = logging.getLogger(__name__)

_WORKER = pathlib.Path(__file__).with_name("comet_worker.py")
_TEXTS = ["source", "hypothesis", "reference"]


def add_comet(folder: epath.Path, model: str, python: str | None, batch_size: int) -> None:
    test, paths = read_parquet(folder / "test.parquet"), sentence_files(folder)
    if not paths or "source" not in test:
        raise InputError(f"{folder} has no translations. COMET needs a translation study, measured with --sentences.")
    rows = pd.concat(read_parquet(path, [*SENTENCE, "hypothesis"]).drop_duplicates(SENTENCE) for path in paths)
    rows = rows.merge(test, on="sentence", validate="many_to_one")
    # Late checkpoints and sister seeds repeat one another, and each translation is scored once.
    distinct = rows.loc[:, _TEXTS].drop_duplicates()
    _LOG.info(f"Scoring {len(distinct):,} distinct translations of {len(rows):,}.")
    answer = _ask(
        python or sys.executable, {"model": model, "batch_size": batch_size, "texts": distinct.values.tolist()}
    )
    scored = rows.merge(distinct.assign(value=answer["scores"]), on=_TEXTS, validate="many_to_one")
    add_scores(folder, "comet", scored.loc[:, [*SENTENCE, "value"]])
    signatures = (read_manifest(folder) or {}).get("signatures", {})
    update_manifest(folder, signatures=signatures | {"comet": f"model:{model}|version:{answer['version']}"})


def _ask(python: str, request: dict) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        question, answer = pathlib.Path(scratch, "question.json"), pathlib.Path(scratch, "answer.json")
        question.write_text(json.dumps(request))
        try:
            # Passed as text: run as a file, its folder would be on the path, and this file would hide COMET.
            code = subprocess.run(
                [os.path.expanduser(python), "-c", _WORKER.read_text(), question, answer], stdout=2
            ).returncode
        except OSError as error:
            raise InputError(f"cannot run --comet_python={python}: {error.strerror}.") from error
        reply = json.loads(answer.read_text()) if answer.exists() else {"error": f"it stopped with status {code}."}
    if "error" in reply:
        raise InputError(f"COMET failed in {python}: {reply['error']}")
    return reply
