"""What an analysis is: units of work on one model, and then tables, sums and a page. It knows of no other model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.digests import tokenizer_digest
from ...checkpoints.references import Found, ModelReference
from ..data.corpus import content_of, formats_of
from ..estimates.estimate import estimate, make_sums
from ..inference.loop import Inference
from ..options import AnalysisOptions, flag, flags_with
from ..reports.kit import Page, Section, Table
from ..reports.one_model import page_of_estimates
from ..store.results import Store
from ..store.units import Measured, Saved, Unit

__all__ = ["Analysis", "AnalysisOptions", "Measured", "Outcome", "Saved", "Unit", "flag"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What an analysis found in one model. The page is drawn for one model, and the sums are wanted for several.

    Attributes:
        tables: By the names of their files.
        page: Makes the page.
        sums: Makes the sums behind the tables (see `estimates.estimate`), with each table's name in the key `table`.
        facts: For the manifest.
        failure: Why there is no main result, though the tables are worth saving.
        files: Results other than tables: by the name of each, a function that writes it at a path.
    """

    tables: Mapping[str, pd.DataFrame]
    page: Callable[[], Page]
    sums: Callable[[], Iterable[pd.DataFrame]]
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    failure: str = ""
    files: Mapping[str, Callable[[epath.Path], None]] = dataclasses.field(default_factory=dict)


class Analysis:
    """An analysis of one model. It gets runs, resuming, intervals and a page.

    A subclass sets `name`, `Options` (a frozen dataclass that extends `AnalysisOptions`) and `units`, and writes `work`
    and `measure`. It may use `self.options`, `self.checkpoint` and `self.inference`, and check the model in `__init__`.
    Unless its results are ratios of sums, it also writes `summarise`.
    """

    name: ClassVar[str]
    Options: ClassVar[type]
    subject: ClassVar[str] = ""  # What it measures, for the title of a page over runs. By default its name.
    units: ClassVar[str] = "sentences"  # What its intervals resample.
    takes_sets: ClassVar[bool] = True  # Whether its results can be averaged over runs.
    follows_matches: ClassVar[bool] = False  # Whether its options have `matches` and `follow`, as those of heads do.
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
    def flag_naming_heads(cls, options: Any) -> str:
        """The flag that names single heads by number, if any. Runs that do not share a start are then refused."""
        return ""

    def files(self) -> Iterable[str]:
        """The input files, which the manifest knows by their content."""
        return filter(None, (getattr(self.options, name) for name in flags_with(self.options, "file", True)))

    def shared_settings(self) -> dict[str, Any]:
        """What all the work in a folder shares, as JSON values. A call that changes one of them needs --overwrite.

        By default these are all the options that decide results. A file is known by its content, and by the end of its
        name, which decides how the same bytes are read.
        """
        files = {name: getattr(self.options, name) for name in flags_with(self.options, "file", True)}
        contents = {f"--{name}": self.input_hashes[path] if path else None for name, path in files.items()}
        formats = {f"--{name} format": formats_of([path]) for name, path in files.items() if path}
        return deciding_flags(self.options) | contents | formats

    def work(self) -> Iterable[Any]:
        """The units of work, each of which is saved once it is measured.

        One that is no `Unit` is known by its place, so those must be the same at every call.
        """
        raise NotImplementedError(f"{type(self).__name__} must define work().")

    def measure(self, piece: Any) -> Measured:
        """A table with columns of keys, then unit (a whole number), total and weight. Each result is their ratio.

        For a `summarise` of your own, it may be any table, or a dict of tables, arrays and JSON values.
        """
        raise NotImplementedError(f"{type(self).__name__} must define measure().")

    def measure_all(self, units: Iterable[Unit]) -> Iterator[tuple[Unit, Measured]]:
        """Measures the units that the folder lacks. Override it to measure several in one call."""
        return ((unit, self.measure(unit.piece)) for unit in units)

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        """Makes the tables, the sums and the page from what each unit measured."""
        if not saved:
            raise InputError(f"{self.name} has nothing to measure. Check that its input is not empty.")
        sums = make_sums(pd.concat([one["sums"] for one in saved.values()], ignore_index=True), self.units)
        table = estimate(sums, by_label=True).drop(columns=["metric", "p"])
        return Outcome(
            {self.name: table},
            lambda: page_of_estimates(self.name, self.options.short_name, self.units, table, self.sections(table)),
            lambda: [sums],
        )

    def sections(self, table: pd.DataFrame) -> list[Section]:
        """The report's sections, given the table of estimates."""
        caption = f"Each result, with its 95% interval over {self.units}, as in {self.name}.csv."
        return [Section("Results", [Table(table, caption, digits=3)])]

    @classmethod
    def between_runs(
        cls,
        options: Any,
        found: Found,
        folder_of: Callable[[ModelReference], epath.Path],
        tables: dict[str, Any],
        page: Page,
    ) -> tuple[dict[str, pd.DataFrame], Page]:
        """The tables and the page of a set of runs. Override it to add what compares the models' own folders."""
        return tables, page

    def find(self, unit: Unit) -> Saved | None:
        """What a unit measured, if the folder has it."""
        saved = self._store.find(self._keyed(unit))
        if saved is not None:
            self._used[unit.name] = None
        return saved

    def fetch(self, unit: Unit, measure: Callable[[Any], Measured] | None = None) -> Saved:
        """Finds a unit, or else measures it now: for work that depends on the results of other work."""
        saved = self.find(unit)
        return self._save(unit, (measure or self.measure)(unit.piece)) if saved is None else saved

    def complete(self, store: Store) -> Outcome:
        """Measures the missing units and summarises all, with those of any earlier calls that this one extends."""
        self._store, self._used = store, dict.fromkeys(store.manifest.get("units", ()))
        saved: dict[str, Saved | None] = dict.fromkeys(self._used)

        def missing() -> Iterator[Unit]:
            for number, piece in enumerate(self.work()):
                unit = piece if isinstance(piece, Unit) else Unit(f"part-{number:06}", piece)
                saved[unit.name] = self.find(unit)
                if saved[unit.name] is None:
                    yield unit

        for unit, measured in self.measure_all(missing()):
            saved[unit.name] = self._save(unit, measured)
        outcome = self.summarise({name: store.read(name) if one is None else one for name, one in saved.items()})
        store.manifest["units"] = list(dict.fromkeys([*saved, *self._used]))
        return outcome

    def _save(self, unit: Unit, measured: Measured) -> Saved:
        self._used[unit.name] = None
        return self._store.save(self._keyed(unit), measured)

    def _keyed(self, unit: Unit) -> Unit:
        return unit._replace(key=self._usual_key) if unit.key is None else unit

    @functools.cached_property
    def _usual_key(self) -> list[Any]:
        return [self.shared_settings(), tokenizer_digest(self.checkpoint)]

    @functools.cached_property
    def input_hashes(self) -> dict[str, str]:
        """The SHA-256 of each input file."""
        return {path: content_of(path) for path in self.files()}


def deciding_flags(options: Any) -> dict[str, Any]:
    """The flags that decide results, less the files, which are known by their content."""
    others = [*flags_with(options, "decides", False), *flags_with(options, "file", True)]
    return {name: value for name, value in dataclasses.asdict(options).items() if name not in others}
