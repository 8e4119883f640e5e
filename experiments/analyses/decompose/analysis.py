"""`geomjax decompose`: reads the corpus once to check it, and again to split it, a window at a time."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.paths import locate
from ...data.corpus import CorpusFile
from ...estimates.frames import long_table
from ...inference.averaging import Exactness
from ...inference.memory_budget import require_disk
from ...inference.terms.budget import Budget
from ...inference.terms.preparing import Translator, tokenize
from ...inference.terms.request import Request, Sentence
from ...inference.terms.result import exactness_of, logit_rows, token_rows
from ...inference.terms.splitting import Split, Splitter
from ..base import Analysis, Outcome, Saved, Unit
from .examples import Examples, candidates
from .options import DecomposeOptions
from .parts import TableParts
from .reading import choose_decoding, read_windows
from .report import Summary, make_page
from .totals import Means, Shares
from .vectors import save_vectors

_LOG = logging.getLogger(__name__)
_PARTS = ("sentences", "tokens", "logits")


class Decompose(Analysis):
    """A unit is a window of sentences: their files, and their totals."""

    name = "decompose"
    subject = "The terms' shares"
    Options = DecomposeOptions
    headline = (("table", "shares"),)
    version = 2

    @classmethod
    def read(cls, options: Any) -> CorpusFile:
        """The model decides whether it is read as texts or as pairs."""
        return CorpusFile.parse(options.input)

    def __init__(self, options: Any, data: CorpusFile, checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        self._request = request = Request.of(
            checkpoint.model.config,
            options.scheme,
            stack=options.stack,
            indicators=options.indicator,
            vectors=options.vectors,
            logits=options.logits,
            is_edited=checkpoint.intervention is not None,
        )
        self._budget = Budget(
            request=request,
            itemsize=checkpoint.dtype.itemsize,
            gigabytes=options.memory_gb,
            batch_size=options.batch_size,
            option_prefix="--",
        )
        self._decoding_chosen = options.decoding is not None
        decoding = choose_decoding(data, request, options.decoding)
        self._translator = None
        if decoding == "beam":
            self._translator = Translator(self.inference, self._budget, options.beam_size, options.length_factor)
        beam_size = self._translator.search.beam_size if self._translator else None
        self.options = dataclasses.replace(options, stack=request.stack, decoding=decoding, beam_size=beam_size)
        self._sentences = 0
        self._vector_bytes: dict[int, int] = {}  # By the first sentence of each window.
        self._survey()

    def work(self) -> Iterator[Unit]:
        self._bar = tqdm(total=self._sentences, desc="decomposing", unit=" sentences", mininterval=1, delay=1)
        with self._bar:
            for window in self._windows():
                yield Unit(f"sentences-{window[0].number:06}-{window[-1].number:06}", window)
                self._bar.update(window[-1].number + 1 - self._bar.n)

    def measure(self, piece: list[Sentence]) -> Iterator[tuple[str, Any]]:
        """Yields each file as soon as it is full, so that little is held."""
        window, first, translator = tokenize(self.checkpoint, self._request, piece), piece[0].number, self._translator
        need = sum(size for start, size in self._vector_bytes.items() if start >= first)
        require_disk(locate(self.options.out), need, "the vectors", "Leave out --vectors, or give fewer sentences.")
        if translator:
            translator.cut = 0
            window = translator.translate(window)
            self._budget.check(max(window, key=lambda one: one.longer_side))
        means, shares, exactness, tokens = Means(self._request), Shares(self._request), Exactness(), 0
        parts = {name: TableParts(name, first) for name in _PARTS}
        for split in Splitter(self.inference, self._budget).split(window):
            tokens += len(split.result.tokens)
            exactness.merge(exactness_of(split.result))
            shares.add(split)
            self._add_rows(split, means.add(split), parts)
            if split.result.vectors is not None:
                yield f"vectors/sentence-{split.sentence.number:06d}.npz", functools.partial(save_vectors, split.result)
            for table in parts.values():
                yield from table.take()
            self._bar.update()
        for table in parts.values():
            yield from table.take(is_last=True)
        counts = {"tokens": tokens, "cut": translator.cut if translator else 0}
        about = {"exactness": dataclasses.asdict(exactness), "candidates": candidates(window)}
        yield from (means.totals() | shares.totals() | counts | about).items()

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        options, translator = self.options, self._translator
        means, shares, exactness = Means(self._request), Shares(self._request), Exactness()
        for window in saved.values():
            means.merge(window)
            shares.merge(window)
            exactness.merge(Exactness(**window["exactness"]))
        if translator:
            translator.cut = sum(window["cut"] for window in saved.values())
        warnings = list(filter(None, [exactness.warn(dtype=self.checkpoint.dtype), translator and translator.warn()]))
        tables = {"geometry": means.table(), "shares": shares.table()}
        data = {"sentences": self._sentences, "tokens": sum(window["tokens"] for window in saved.values())}

        def page() -> Any:
            examples = Examples(self.inference, self._budget, options.heat_maps)
            shown = examples.split(window["candidates"] for window in saved.values())
            summary = Summary(
                options=options,
                request=self._request,
                sentences=data["sentences"],
                tokens=data["tokens"],
                geometry=tables["geometry"],
                shares=tables["shares"],
                exactness=exactness,
                warnings=warnings,
                examples=shown,
                note_on_examples=examples.note,
            )
            return make_page(summary)

        cuts = {"translations_cut": translator.cut} if translator else {}
        facts = {**dataclasses.asdict(exactness), "data": data | cuts, "warnings": warnings}
        return Outcome(tables, page, lambda: [shares.sums(), means.sums()], facts)

    def _survey(self) -> None:
        """Reads the corpus through, to count it and to refuse what cannot be split."""
        longest = None
        with tqdm(desc="checking", unit=" sentences", delay=3, leave=False) as progress:
            for texts in self._windows():
                window = tokenize(self.checkpoint, self._request, texts)
                self._sentences += len(window)
                longest = max([longest or window[0], *window], key=lambda one: one.longer_side)
                if self.options.vectors:  # A translation is taken to be as long as its source.
                    self._vector_bytes[window[0].number] = sum(map(self._budget.vector_bytes, window))
                progress.update(len(window))
        if longest is None:
            raise InputError(f"{self.options.input} is empty. Give a file with a sentence a line.")
        limit = self._translator.limit(longest) if self._translator else 0
        self._budget.check(longest, max(longest.longer_side, limit))
        if self._translator:
            self._translator.rows(longest)
        if self._translator and not self._decoding_chosen:
            _LOG.info("No line has a target, so the decoder reads the model's own translations.")

    def _windows(self) -> Iterator[list[Sentence]]:
        return read_windows(self.data, self._request, self.options.decoding, chosen=self._decoding_chosen)

    def _add_rows(self, split: Split, means: np.ndarray, parts: dict[str, TableParts]) -> None:
        sentence, result = split.sentence, split.result
        key = {"sentence": sentence.number, "line": sentence.line}
        about = key | {"length": len(result.tokens)} | ({"hypothesis": result.text} if self._translator else {})
        axes = [{"layer": range(len(means))}, {"term": result.terms}, {"indicator": list(result.indicators)}]
        parts["sentences"].add(long_table(axes, value=means), about)
        if self.options.per_token:
            parts["tokens"].add(token_rows(result), key)
        if result.logits is not None:
            parts["logits"].add(logit_rows(result.logits), key)
