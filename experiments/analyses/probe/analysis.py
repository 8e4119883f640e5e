"""`geomjax probe`: one of the three probing experiments, by its flags."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
from etils import epath

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.references import Found, ModelReference
from ...data.senses import keys_beside
from ...reports.kit import Page
from ..base import Analysis, Outcome, Saved, Unit
from .extraction import Arrays
from .options import ProbeOptions
from .report import make_page, page_over_runs
from .splits import Splits, read_splits
from .tasks import run_task


class Probe(Analysis):
    """A unit of work is one split's terms, or one round of training. Each is fetched when it is needed."""

    name = "probe"
    subject = "Probes of the terms"
    Options = ProbeOptions
    headline = (("table", "scores"), ("labels", "real"))
    version = 2

    @classmethod
    def read(cls, options: Any) -> Splits:
        return read_splits(options, options.input, options.dev or None, options.test or None)

    def __init__(self, options: Any, data: Splits, checkpoint: Checkpoint) -> None:
        keys = {}
        if options.task == "senses":
            for flag, xml in (("keys", options.input), ("dev_keys", options.dev), ("test_keys", options.test)):
                keys[flag] = getattr(options, flag) or (xml and keys_beside(xml))
        super().__init__(dataclasses.replace(options, **keys), data, checkpoint)
        self._fetched = collections.Counter()

    def work(self) -> tuple[()]:
        return ()

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        probes = run_task(self.inference, self.data, self.options, self._arrays)
        tables = {name: getattr(probes, name) for name in ("scores", "differences", "tuning")}
        facts = {
            "max_reconstruction_error": probes.max_reconstruction_error,
            "data": probes.data.set_index("split").to_dict("index"),
            "notes": probes.notes,
        }
        page = functools.partial(make_page, probes, self.options.short_name, self.options.task)
        return Outcome(tables | {"predictions.parquet": probes.predictions}, page, lambda: [probes.sums], facts)

    @classmethod
    def between_runs(
        cls,
        options: Any,
        found: Found,
        folder_of: Callable[[ModelReference], epath.Path],
        tables: dict[str, Any],
        page: Page,
    ) -> tuple[dict[str, pd.DataFrame], Page]:
        return tables, page_over_runs(tables["variance"], page)

    def _arrays(self, kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
        self._fetched[kind] += 1
        return self.fetch(Unit(f"{kind}-{self._fetched[kind]}", key=key), lambda _: compute())
