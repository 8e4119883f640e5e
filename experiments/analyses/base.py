"""What an analysis is: a check of one model, work that can be resumed, and tables. It knows nothing of other models."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ..data.corpus import formats_of
from ..estimates.estimate import estimate, make_sums
from ..inference.loop import Inference
from ..options import MODEL_FLAGS, AnalysisOptions, flag, flags_with
from ..reports.kit import Page, Section, Table
from ..store.folders import changed_flags, refuse_mixing, with_defaults
from ..store.store import Layout, Manifest, Store
from ..store.user_code import code_of

__all__ = ["Analysis", "AnalysisOptions", "BaseAnalysis", "Outcome", "flag"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What an analysis found in one model. The page is drawn for one model, and the sums are wanted for several.

    Attributes:
        tables: By the names of their files.
        page: Makes the page.
        sums: Makes the sums behind the tables (see `estimates.estimate`), with each table's name in the key `table`.
        facts: For the manifest.
        failure: Why there is no main result, though the tables are worth saving.
    """

    tables: Mapping[str, pd.DataFrame]
    page: Callable[[], Page]
    sums: Callable[[], Iterable[pd.DataFrame]]
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    failure: str = ""


class BaseAnalysis(abc.ABC):
    """An analysis of one model. Its constructor refuses all that can be refused without running the model."""

    layout: ClassVar[Layout]
    Options: ClassVar[type]
    takes_sets: ClassVar[bool] = True  # Whether its results can be averaged over runs.
    headline: ClassVar[tuple[tuple[str, Any], ...]] = ()  # Keys and values: the rows that lead a page over runs.
    version: ClassVar[int] = 1  # Raise it when the numbers change, so that an older folder's work is not mixed in.

    def __init__(self, options: Any, data: Any, checkpoint: Checkpoint) -> None:
        self.options, self.data, self.checkpoint = options, data, checkpoint
        self.inference = Inference(checkpoint)

    @classmethod
    def read(cls, options: Any) -> Any:
        """Reads the inputs into `data`: once for all models, and before any is loaded."""
        return None

    @classmethod
    def user_code(cls, options: Any) -> dict[str, str] | None:
        """What the manifest says of a user's analysis, scheme or indicators. None where all are built in."""
        named = [getattr(options, "scheme", None) or "", *np.ravel(getattr(options, "indicator", ())).tolist()]
        return code_of(cls, *named)

    def files(self) -> Iterable[str]:
        """The input files, which the manifest knows by their content."""
        return filter(None, (getattr(self.options, name) for name in flags_with(self.options, "file", True)))

    def record(self) -> Manifest:
        """What else the manifest must say before any work is kept."""
        return {}

    def reconcile(self, store: Store, earlier: Manifest, asked: Manifest) -> Manifest:
        """Refuses to mix this call with an earlier one, or returns the manifest of both. By default they must agree."""
        before, now = with_defaults(earlier["flags"], self.options), asked["flags"]
        files = flags_with(self.options, "file", True)
        ignored = [*files, *self.incidental_flags(earlier)]

        def reading(manifest: Manifest, name: str | None) -> Any:
            """The end of a file's name decides how the same bytes are read."""
            return (manifest["inputs"].get(name), formats_of([name])) if name else None

        others = [name for name in files if reading(earlier, before[name]) != reading(asked, now[name])]
        refuse_mixing(store.folder, changed_flags(before, now, ignored) + [f"another --{name}" for name in others])
        return asked

    def incidental_flags(self, earlier: Manifest) -> list[str]:
        """Those that may differ from an earlier call's. The model's name may, only where its weights are known."""
        names = flags_with(self.options, "decides", False)
        return names if earlier.get("weights") else [name for name in names if name not in MODEL_FLAGS]

    @abc.abstractmethod
    def run(self, store: Store) -> Outcome:
        """Does whatever work the store has not kept."""


class Analysis(BaseAnalysis):
    """An analysis whose results are ratios of sums. It gets runs, resuming, intervals and a page.

    A subclass sets `name`, `Options` (a frozen dataclass that extends `AnalysisOptions`) and `units`, and writes `work`
    and `measure`. It may use `self.options`, `self.checkpoint` and `self.inference`, and check the model in `__init__`.
    """

    name: ClassVar[str]
    units: ClassVar[str] = "sentences"  # What its intervals resample.

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "name"):
            cls.layout = Layout(cls.name, results=[f"{cls.name}.csv"], kept=["sums/*.parquet"])

    @abc.abstractmethod
    def work(self) -> Iterable[Any]:
        """The pieces of work, the same at every call. Each is saved once it is measured."""

    @abc.abstractmethod
    def measure(self, piece: Any) -> pd.DataFrame:
        """A table with columns of keys, then unit (a whole number), total and weight. Each result is their ratio."""

    def run(self, store: Store) -> Outcome:
        pieces = [
            store.cached(f"sums/part-{number:06}.parquet", functools.partial(self.measure, piece))
            for number, piece in enumerate(self.work())
        ]
        if not pieces:
            raise InputError(f"{self.name} has nothing to measure. Check that its input is not empty.")
        sums = make_sums(pd.concat(pieces, ignore_index=True), self.units)
        table = estimate(sums, by_label=True).drop(columns=["metric", "p"])
        section = Section("Results", [Table(table, f"With 95% intervals. All are in {self.name}.csv.", digits=3)])
        page = functools.partial(Page, self.name, subtitle=self.options.short_name, sections=[section])
        return Outcome({self.name: table}, page, lambda: [sums])
