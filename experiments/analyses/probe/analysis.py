"""`geomjax probe`: one of the three probing experiments, by its flags."""

import dataclasses
import functools
from typing import Any

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ...data.senses import keys_beside
from ...store.folders import figure_files
from ...store.store import Layout, Store
from ..base import BaseAnalysis, Outcome
from . import library
from .options import EPOCHS, TASK_FLAGS, ProbeOptions, Probing
from .report import make_page

_PROBES = {"words": library.probe_masked_words, "senses": library.probe_senses, "labels": library.probe_labels}


class Probe(BaseAnalysis):
    Options = ProbeOptions
    layout = Layout(
        "probe",
        results=[
            *("scores.csv", "differences.csv", "tuning.csv", "predictions.parquet"),
            *figure_files("head", "learned", "neighbours"),
        ],
        witness=("scores.csv", "estimate"),
    )
    headline = (("table", "scores"), ("labels", "real"))

    def __init__(self, options: Any, data: None, checkpoint: Checkpoint) -> None:
        if options.task is None:
            raise InputError(f"task is missing. Choose from {', '.join(_PROBES)}.")
        keys = {}
        if options.task == "senses":
            for flag, xml in (("keys", options.input), ("dev_keys", options.dev), ("test_keys", options.test)):
                keys[flag] = getattr(options, flag) or (xml and keys_beside(xml))
        epochs = options.epochs or EPOCHS[options.task]
        super().__init__(dataclasses.replace(options, **keys, epochs=epochs), data, checkpoint)

    def run(self, store: Store) -> Outcome:
        """Terms and trained probes are cached, which is what resumes."""
        options = self.options
        names = [*TASK_FLAGS[options.task], *(field.name for field in dataclasses.fields(Probing))]
        splits = {"dev": options.dev or None, "test": options.test or None}
        probes = _PROBES[options.task](
            self.checkpoint, options.input, **splits, **{name: getattr(options, name) for name in names}
        )
        tables = {name: getattr(probes, name) for name in ("scores", "differences", "tuning")}
        facts = {
            "max_reconstruction_error": probes.max_reconstruction_error,
            "data": probes.data.set_index("split").to_dict("index"),
            "notes": probes.notes,
        }
        page = functools.partial(make_page, probes, options.short_name, options.task)
        return Outcome(tables | {"predictions.parquet": probes.predictions}, page, lambda: [probes.sums], facts)
