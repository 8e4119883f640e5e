"""`geomjax decompose`: reads the corpus once to check it, and again to split it, a window at a time."""

import copy
import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath
from flax import serialization
from tqdm import tqdm

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ...data.corpus import CorpusFile
from ...estimates.frames import long_table
from ...inference.averaging import Exactness
from ...inference.memory_budget import require_disk
from ...store.folders import figure_files
from ...store.parts import Parts
from ...store.store import Layout, Store
from ..base import BaseAnalysis, Outcome
from .budget import Budget
from .examples import Examples
from .options import DecomposeOptions
from .preparing import Translator, tokenize
from .reading import choose_decoding, read_windows
from .report import Summary, make_page
from .request import Request, Sentence
from .result import exactness_of, logit_rows, token_rows
from .splitting import Split, Splitter
from .totals import Means, Shares
from .vectors import save_vectors

_LOG = logging.getLogger(__name__)
_PARTS = ("sentences", "tokens", "logits")


class Decompose(BaseAnalysis):
    Options = DecomposeOptions
    layout = Layout(
        "decompose",
        results=[
            *("geometry.csv", "shares.csv", "vectors/sentence-*.npz"),
            *(f"{name}/part-*.parquet" for name in _PARTS),
            *figure_files("shares", "indicators", "parts", "sentence-*"),
        ],
        witness=("geometry.csv", "value"),
    )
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
        self._means, self._shares, self._exactness = Means(request), Shares(request), Exactness()
        self._examples = Examples(self.inference, self._budget, options.heat_maps)
        self._sentences = self._tokens = 0
        self._survey()

    def run(self, store: Store) -> Outcome:
        if not store.progress():
            require_disk(
                store.folder, self._vector_bytes, "the vectors", "Leave out --vectors, or give fewer sentences."
            )
        self._split(store)
        options, translator = self.options, self._translator
        inexact = self._exactness.warn(dtype=self.checkpoint.dtype)
        cut = translator and translator.warn()
        warnings = [warning for warning in (inexact, cut) if warning]
        tables = {"geometry": self._means.table(), "shares": self._shares.table()}
        data = {"sentences": self._sentences, "tokens": self._tokens}

        def page() -> Any:
            examples = {"examples": self._examples.split(), "note_on_examples": self._examples.note}
            about = {"options": options, "request": self._request, "exactness": self._exactness, "warnings": warnings}
            return make_page(Summary(**about, **data, **tables, **examples))

        cuts = {"translations_cut": translator.cut} if translator else {}
        facts = {**dataclasses.asdict(self._exactness), "data": data | cuts, "warnings": warnings}
        return Outcome(tables, page, lambda: [self._shares.sums(), self._means.sums()], facts)

    def _survey(self) -> None:
        longest, vector_bytes = None, 0
        with tqdm(desc="checking", unit=" sentences", delay=3, leave=False) as progress:
            for window in self._windows():
                self._sentences += len(window)
                longest = max([longest or window[0], *window], key=lambda one: one.longer_side)
                if self.options.vectors:  # A translation is taken to be as long as its source.
                    vector_bytes += sum(self._budget.vector_bytes(one) for one in window)
                progress.update(len(window))
        if longest is None:
            raise InputError(f"{self.options.input} is empty. Give a file with a sentence a line.")
        limit = self._translator.limit(longest) if self._translator else 0
        self._budget.check(longest, max(longest.longer_side, limit))
        if self._translator:
            self._translator.rows(longest)
        self._vector_bytes = vector_bytes
        if self._translator and not self._decoding_chosen:
            _LOG.info("No line has a target, so the decoder reads the model's own translations.")

    def _split(self, store: Store) -> None:
        """Saves its state after each window, and goes on from the last that was saved."""
        saved = store.progress()
        done, written = self._restore(saved) if saved else (0, dict.fromkeys(_PARTS, 0))
        splitter = Splitter(self.inference, self._budget)
        parts = {name: Parts(store.results / name, written[name]) for name in _PARTS}
        bar = tqdm(total=self._sentences, initial=done, desc="decomposing", unit=" sentences", mininterval=1, delay=1)
        with bar:
            for window in itertools.dropwhile(lambda window: window[0].number < done, self._windows()):
                if self._translator:
                    window = self._translator.translate(window)
                    self._budget.check(max(window, key=lambda one: one.longer_side))
                self._examples.consider(window)
                for split in splitter.split(window):
                    self._record(split, parts, store.results)
                    bar.update()
                for table in parts.values():
                    table.flush()
                if (done := window[-1].number + 1) < self._sentences:
                    store.save_progress(self._state(done, parts))

    def _state(self, done: int, parts: dict[str, Parts]) -> bytes:
        state = {
            "done": done,
            "written": {name: table.written for name, table in parts.items()},
            "means": self._means.state,
            "shares": self._shares.state,
            "exactness": dataclasses.asdict(self._exactness),
            "tokens": self._tokens,
            "cut": self._translator.cut if self._translator else 0,
            "examples": json.dumps([dataclasses.asdict(one) for one in self._examples.chosen]),
        }
        return serialization.msgpack_serialize(copy.deepcopy(state), in_place=True)  # Its own copy would sort the keys.

    def _restore(self, saved: bytes) -> tuple[int, dict[str, int]]:
        state: Any = copy.deepcopy(serialization.msgpack_restore(saved))  # Its arrays come back read-only.
        self._means.state, self._shares.state, self._tokens = state["means"], state["shares"], state["tokens"]
        self._exactness = Exactness(**state["exactness"])
        self._examples.chosen = [Sentence(**one) for one in json.loads(state["examples"])]
        if self._translator:
            self._translator.cut = state["cut"]
        return state["done"], state["written"]

    def _windows(self) -> Iterator[list[Sentence]]:
        for window in read_windows(self.data, self._request, self.options.decoding, chosen=self._decoding_chosen):
            yield tokenize(self.checkpoint, self._request, window)

    def _record(self, split: Split, parts: dict[str, Parts], results: epath.Path) -> None:
        sentence, result = split.sentence, split.result
        self._tokens += len(result.tokens)
        self._exactness.merge(exactness_of(result))
        self._shares.add(split)
        means = self._means.add(split)

        key = {"sentence": sentence.number, "line": sentence.line}
        about = key | {"length": len(result.tokens)} | ({"hypothesis": result.text} if self._translator else {})
        axes = [{"layer": range(len(means))}, {"term": result.terms}, {"indicator": list(result.indicators)}]
        parts["sentences"].add(long_table(axes, value=means), about)
        if self.options.per_token:
            parts["tokens"].add(token_rows(result), key)
        if result.logits is not None:
            parts["logits"].add(logit_rows(result.logits), key)
        if result.vectors is not None:
            save_vectors(results / "vectors", sentence.number, result)
