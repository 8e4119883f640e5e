"""`geomjax decompose`: reads the corpus once to check it, and again to split it, a window at a time."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from geomjax.errors import InputError

from ...checkpoints.storage import sha256
from ..averaging import Exactness
from ..files import save_table
from ..folders import claiming
from ..manifest import write_manifest
from ..reporting import count, write_page
from ..text import read_lines
from . import folder
from .budget import Budget
from .examples import Examples
from .options import Options
from .preparing import Translator, tokenize
from .reading import choose_decoding, read_windows
from .report import Outcome, make_page
from .request import Request, Sentence
from .result import logit_rows, long_table, token_rows
from .splitting import Split, Splitter
from .totals import Means, Shares, exactness_of, exactness_warning

_LOG = logging.getLogger(__name__)
# These change no table, except by rounding. The input is known by its content.
_INCIDENTAL = ("input", "out", "heat_maps", "batch_size", "memory_gb", "overwrite")


def decompose_corpus(options: Options) -> None:
    if not any(text.strip() for _, text in read_lines(options.input)):
        raise InputError(f"{options.input} is empty. Give a file with a sentence a line.")
    digest = sha256(options.input)
    with claiming(options.out, "decompose", folder.WRITES) as (out, earlier), folder.staging(out) as unfinished:
        job = _Job(options)
        flags = dataclasses.asdict(job.options) | {"indicator": list(options.indicator)}
        if earlier and not options.overwrite:
            folder.check_same(out, earlier, {k: v for k, v in flags.items() if k not in _INCIDENTAL}, digest)
        job.survey(out)
        job.split(unfinished)
        write_manifest(unfinished, flags=flags, inputs={options.input: digest}, **job.conclude(unfinished))
        folder.publish(unfinished, out)
    _LOG.info("Largest reconstruction error: %.1e. Wrote %s.", job.error, out / "report.html")


class _Job:
    def __init__(self, options: Options) -> None:
        self._checkpoint = checkpoint = options.load(options.dtype).checkpoint
        self._request = request = Request.of(
            checkpoint.model.config,
            options.scheme,
            stack=options.stack,
            indicators=options.indicator,
            vectors=options.vectors,
            logits=options.logits,
        )
        self._budget = Budget(
            request=request,
            itemsize=np.dtype(options.dtype).itemsize,
            gigabytes=options.memory_gb,
            batch_size=options.batch_size,
            option_prefix="--",
        )
        self._decoding_chosen = options.decoding is not None
        decoding = choose_decoding(options.input, request, options.decoding)
        self._translator = None
        if decoding == "beam":
            self._translator = Translator(checkpoint, self._budget, options.beam_size, options.length_factor)
        beam_size = self._translator.search.beam_size if self._translator else None
        self.options = dataclasses.replace(options, stack=request.stack, decoding=decoding, beam_size=beam_size)
        self._means, self._shares, self._exactness = Means(request), Shares(request), Exactness()
        self._examples = Examples(checkpoint, self._budget, options.heat_maps)
        self._sentences = self._tokens = 0
        self._warnings: list[str] = []

    @property
    def error(self) -> float:
        return self._exactness.max_reconstruction_error

    def survey(self, out: epath.Path) -> None:
        """Refuses whatever can be refused without running the model."""
        longest, vector_bytes, with_tabs = None, 0, 0
        with tqdm(desc="checking", unit=" sentences", delay=3, leave=False) as progress:
            for window in self._windows():
                self._sentences += len(window)
                longest = max([longest or window[0], *window], key=lambda one: one.longer_side)
                with_tabs += sum("\t" in one.text for one in window)
                if self.options.vectors:  # A translation is taken to be as long as its source.
                    vector_bytes += sum(self._budget.vector_bytes(one) for one in window)
                progress.update(len(window))
        assert longest is not None
        limit = self._translator.limit(longest) if self._translator else 0
        self._budget.check(longest, max(longest.longer_side, limit))
        if self._translator:
            self._translator.rows(longest)
        folder.check_disk(out, vector_bytes)
        if self._translator and not self._decoding_chosen:
            _LOG.info("No line has a tab and a target, so the decoder reads the model's own translations.")
        if with_tabs:
            self._warnings.append(
                f"{count(with_tabs, 'line')} had a tab. This model has one stack, so each is one text."
            )
            _LOG.warning(self._warnings[-1])

    def split(self, unfinished: epath.Path) -> None:
        splitter = Splitter(self._checkpoint, self._budget)
        parts = {name: folder.Parts(unfinished / name) for name in ("sentences", "tokens", "logits")}
        with tqdm(total=self._sentences, desc="decomposing", unit=" sentences", mininterval=1) as progress:
            for window in self._windows():
                window = self._translator.translate(window) if self._translator else window
                self._examples.consider(window)
                for split in splitter.split(window):
                    self._record(split, parts, unfinished)
                    progress.update()
        for table in parts.values():
            table.flush()

    def conclude(self, unfinished: epath.Path) -> dict[str, Any]:
        """Writes the corpus-level tables and the report. Returns what the manifest adds to them."""
        options, translator = self.options, self._translator
        inexact = exactness_warning(self._exactness, np.dtype(options.dtype), "--dtype=float64")
        cut = translator and translator.warn("--length_factor")
        outcome = Outcome(
            options=options,
            request=self._request,
            sentences=self._sentences,
            tokens=self._tokens,
            geometry=self._means.table(),
            shares=self._shares.table(),
            exactness=self._exactness,
            warnings=[warning for warning in (inexact, cut, *self._warnings) if warning],
            examples=self._examples.split(),
            note_on_examples=self._examples.note,
        )
        save_table(outcome.geometry, unfinished / "geometry.csv")
        save_table(outcome.shares, unfinished / "shares.csv")
        write_page(make_page(outcome), unfinished)
        data = {"sentences": self._sentences, "tokens": self._tokens}
        data |= {"translations_cut": translator.cut} if translator else {}
        return {
            "command": "decompose",
            **dataclasses.asdict(self._exactness),
            "data": data,
            "warnings": outcome.warnings,
        }

    def _windows(self) -> Iterator[list[Sentence]]:
        options = self.options
        for window in read_windows(options.input, self._request, options.decoding, chosen=self._decoding_chosen):
            yield tokenize(self._checkpoint, self._request, window)

    def _record(self, split: Split, parts: dict[str, folder.Parts], unfinished: epath.Path) -> None:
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
            folder.save_vectors(unfinished / "vectors", sentence.number, result)
