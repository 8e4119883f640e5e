"""`geomjax similarity`: each model reads one sample of the text once, and every pair is compared from that."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tqdm import tqdm

from geomjax.errors import InputError

from ....checkpoints.digests import digest, digest_of
from ....checkpoints.references import Found, ModelReference
from ...data.corpus import CorpusFile
from ..base import Measured, Outcome, Saved, Unit
from ..over_pairs import ONE_RUN, PairAnalysis, side_by_side
from .activations import Activations
from .comparing import matches_of, members_of, scores_of
from .models import Member, Models, Untrained
from .options import SimilarityOptions
from .report import About, make_page
from .sample import draw_sample
from .tables import Results

_TILE = 16  # Pairs are compared in tiles of so many runs by so many, which bounds the memory.


class _Comparison(NamedTuple):
    tile: tuple[int, ...]  # Its first number is the round: the floors, and then each step from the last.
    pair: tuple[Member, Member]
    has_matches: bool = True


class Similarity(PairAnalysis):
    """A unit is a pair of models: two runs at one step, a run and its last checkpoint, or two untrained ones."""

    name = "similarity"
    Options = SimilarityOptions
    units = "pairs"

    @classmethod
    def read(cls, options: Any) -> CorpusFile:
        """The models decide whether it is read as texts or as pairs."""
        if "none" in options.match and len(options.match) > 1:
            raise InputError("--match=none cannot stand beside heads or neurons. Give one or the other.")
        return CorpusFile.parse(options.input)

    def __init__(self, options: Any, data: CorpusFile, found: Found) -> None:
        super().__init__(options, data, found)
        if len(found.models) < 2:
            failures = f" ({', '.join(found.diverged)} diverged)" if found.diverged else ""
            raise InputError(f"{ONE_RUN}{failures}. Give several runs, a second --model, or several steps.")
        self._sources = _sources_by_task(options.sources, found)
        self._models = models = Models(found.models, options, self._sources)
        self._steps = [[one for one in step if one in models.weights] for step in side_by_side(found)]
        self._last = {model.run: model for step in self._steps for model in step}
        if all(len(step) < 2 for step in self._steps) and len(self._last) == len(models.weights):
            raise InputError(
                "no two runs have finite weights at one step. To compare each at its own last, give --step=final."
            )
        self._sample = draw_sample(data, models.readers, options.tokens, options.seed)
        self._wanted = models.wanted(self._sample)
        self._read_digests = [
            digest_of(part for text in texts for part in (tuple(text.ids), text.source_ids, text.words))
            for texts in self._sample.texts
        ]

    def files(self) -> Iterable[str]:
        return [self.options.input, *self._sources.values()]

    def shared_settings(self) -> dict[str, Any]:
        """Runs and steps may be added. None may have other weights than before."""
        settings = {name: value for name, value in super().shared_settings().items() if name != "sources"}
        sources = {f"sources for {task}": self.input_hashes[path] for task, path in self._sources.items()}
        return settings | sources | {f"weights for {model}": one for model, one in self._models.weights.items()}

    def work(self) -> Iterator[Unit]:
        options = self.options
        shared = [digest(self._wanted, self._sample.types), options.scheme, options.stack, options.dtype]
        for one in self._comparisons():
            yield Unit(_name(one), one, [*shared, *map(self._known_as, one.pair)])

    def measure_all(self, units: Iterable[Unit]) -> Iterator[tuple[Unit, Measured]]:
        """Runs each model that a missing pair needs, and keeps its activations until its last pair is done."""
        tiles = [list(tile) for _, tile in itertools.groupby(units, lambda unit: unit.piece.tile)]
        last_use = {member: n for n, tile in enumerate(tiles) for unit in tile for member in unit.piece.pair}
        held: dict[Any, Activations] = {}
        try:
            with tqdm(total=len(last_use), desc="comparing", unit="model", delay=3, mininterval=1) as progress:
                for number, tile in enumerate(tiles):
                    for member in members_of([unit.piece.pair for unit in tile]):
                        if member not in held:
                            held[member] = self._run(member)
                            progress.update()
                    yield from self._compare(tile, held)
                    for member in [member for member in held if last_use[member] == number]:
                        held.pop(member).close()
        finally:
            for activations in held.values():
                activations.close()

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        by_pair = {one.pair: saved[_name(one)] for one in self._comparisons()}
        tables = Results(self.found, self._models, self._wanted, by_pair, self.options).tables()
        sample, failed = self._sample, [one for one in self.found.models if one not in self._models.weights]
        data = {"lines": sample.n_lines, "texts": len(sample.texts[0]), "rows": len(sample.types)}
        about = About(
            **data,
            runs=list(dict.fromkeys(model.run for model in self.found.models)),
            by_word=sample.by_word,
            untrained=self.options.untrained,
            depths=sorted({self._models.stack_of(model).layers for model in self._models.weights}),
            failed=list(dict.fromkeys(model.run for model in [*self.found.failed, *failed])),
        )
        facts = {"data": data | {"by_word": sample.by_word}, "diverged": self.found.diverged}
        return Outcome(tables, functools.partial(make_page, about, tables), list, facts)

    def _comparisons(self) -> Iterator[_Comparison]:
        """In an order that needs few models' activations at a time."""
        of_runs = []
        for number, models in enumerate(reversed(self._steps), 1):
            for (row, first), (column, second) in itertools.combinations(enumerate(models), 2):
                of_runs.append(_Comparison((number, 0, row // _TILE, column // _TILE), (first, second)))
            for row, model in enumerate(models):
                if model != (last := self._last[model.run]):
                    of_runs.append(_Comparison((number, 1, row // _TILE), (model, last), has_matches=False))
        for first, second in sorted({tuple(sorted(map(self._models.reader_of, one.pair))) for one in of_runs}):
            for one, other in itertools.combinations(range(self.options.untrained), 2):
                yield _Comparison((0, first, second), (Untrained(first, one), Untrained(second, other)))
        yield from sorted(of_runs, key=lambda one: one.tile)

    def _known_as(self, member: Member) -> list[Any]:
        """What decides a model's activations: its weights, and what it reads."""
        reader = self._models.reader_of(member)
        if isinstance(member, ModelReference):
            return [self._models.weights[member], self._read_digests[reader]]
        return [self._models.readers[reader].shape, self.options.seed, member.number, self._read_digests[reader]]

    def _run(self, member: Any) -> Activations:
        reader = self._models.reader_of(member)
        request, texts = self._models.readers[reader].request, self._sample.texts[reader]
        return Activations(str(member), self._models.load(member), request, texts, self._wanted)

    def _compare(self, tile: list[Unit], held: Mapping[Any, Activations]) -> Iterator[tuple[Unit, Measured]]:
        pairs = [unit.piece.pair for unit in tile]
        scores = scores_of(pairs, held, self._sample.types, self._wanted)
        matches = matches_of(pairs, held, self._wanted) if tile[0].piece.has_matches else {}
        for unit, pair in zip(tile, pairs, strict=True):
            yield unit, {"scores": scores[pair]} | ({"matches": matches[pair]} if matches else {})


def _name(comparison: _Comparison) -> str:
    """Runs' names may be paths, and too long for a file's."""
    return f"pair-{digest(*map(str, comparison.pair))[:20]}"


def _sources_by_task(given: Iterable[str], found: Found) -> dict[str, str]:
    sources, tasks = {}, list(dict.fromkeys(model.task for model in found.models))
    for item in given:
        task, _, path = item.partition("=")
        if task not in tasks or task in sources or not path:
            raise InputError(f"--sources cannot hold {item!r}. Give TASK=FILE, once for any of {', '.join(tasks)}.")
        sources[task] = path
    return sources
