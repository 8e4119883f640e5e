"""`geomjax attribute`: explains the answers to a corpus, a window of sentences at a time."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from etils import epath
from tqdm import tqdm

from geomjax.attribution import Contributions
from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.references import Found, ModelReference
from ...data.corpus import CorpusFile
from ...data.writing_systems import space_between
from ...estimates.estimate import estimate, make_sums
from ...inference.scoring import given_ids
from ...inference.terms import answers
from ...inference.terms.backward import error_of, split_logits
from ...inference.terms.budget import Budget
from ...inference.terms.explanation import Explanation, cell_rows
from ...inference.terms.preparing import Translator, tokenize
from ...inference.terms.request import Request, Sentence
from ...reports.kit import Page
from ...store.files import read_parquet
from ..base import Analysis, Outcome, Saved, Unit
from ..decompose.options import DecomposeOptions
from ..decompose.parts import TableParts
from ..decompose.reading import choose_decoding, read_windows
from . import faithfulness
from .agreement import agreement_tables
from .options import AttributeOptions
from .report import About, make_page, page_over_runs

_SENTENCES_A_UNIT = 256
_WORDS = "words.parquet"
_LONGEST_SHOWN = 48  # Rows of a matrix in the report.


class Attribute(Analysis):
    name = "attribute"
    subject = "Attribution"
    Options = AttributeOptions
    headline = (("table", "aopc"),)
    version = 2

    @classmethod
    def read(cls, options: Any) -> CorpusFile:
        """The model decides whether it is read as texts or as pairs."""
        return CorpusFile.parse(options.input)

    def __init__(self, options: Any, data: CorpusFile, checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        is_edited = checkpoint.intervention is not None
        self._request = request = Request.of(checkpoint.model.config, "tokenwise", logits=True, is_edited=is_edited)
        self._budget = Budget(
            request=request, itemsize=checkpoint.dtype.itemsize, gigabytes=options.memory_gb, option_prefix="--"
        )
        self._decoding = choose_decoding(data, request, options.decoding)
        self._translator = None
        if self._decoding == "beam":
            self._translator = Translator(self.inference, self._budget, None, DecomposeOptions.length_factor)
        self._has_pairs = not request.has_source and len(data.paths) + max(len(data.columns) - 1, 0) > 1
        if self._has_pairs and not (checkpoint.labels or answers.continues(checkpoint)):
            raise InputError(f"{data} names pairs, but a masked language model reads one text. Choose one column.")
        self._count = sum(len(self._checked(window)) for window in self._windows())
        if not self._count:
            raise InputError(f"{data} has no sentences. Give a file with a text a line.")
        self._masked = set(np.random.default_rng(options.seed).permutation(self._count)[: options.masked].tolist())

    def work(self) -> Iterator[Unit]:
        with tqdm(total=self._count, desc="attributing", unit=" sentences", mininterval=1, delay=3) as bar:
            for window in self._windows():
                yield Unit(f"sentences-{window[0].number:06}", window)
                bar.update(len(window))

    def measure(self, piece: list[Sentence]) -> Iterator[tuple[str, Any]]:
        options, found = self.options, self._answers(self._checked(piece))
        splits = split_logits(self.inference, self._budget, [one.query for one in found], options.rule)
        cells, rows, words, shown = TableParts("contributions", piece[0].number), [], [], []
        for sentence, answer, split in zip(piece, found, splits, strict=True):
            one = answers.explanation_of(self.checkpoint, answer, split, options.by)
            cells.add(cell_rows(one), {"sentence": sentence.number})
            yield from cells.take()
            share = {} if one.source_share is None else {"source_share": one.source_share}
            row = {"sentence": sentence.number, "line": sentence.line, "text": one.text, "answer": one.answer}
            rows.append(row | {"logit": float(split.logits.mean())} | share)
            words.append(self._words(answer, split))
            shown += [one] if len(one.inputs) <= _LONGEST_SHOWN else []
        yield from cells.take(is_last=True)
        yield from {"sentences": pd.DataFrame(rows), "words": pd.concat(words, ignore_index=True)}.items()
        yield "shown", pd.DataFrame({"explanation": [_stored(one) for one in shown[:100]]}, dtype=str)
        yield from {"error": max(map(error_of, splits)), "cut": self._translator.cut if self._translator else 0}.items()
        if tested := [n for n, sentence in enumerate(piece) if sentence.number in self._masked]:
            totals = [answers.by_input(splits[n]).sum(1) for n in tested]
            yield "falls", faithfulness.falls(self.inference, [found[n] for n in tested], totals, options.seed)

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        def joined(name: str) -> pd.DataFrame:
            return pd.concat([one[name] for one in saved.values() if name in one], ignore_index=True)

        sentences, sums = joined("sentences"), faithfulness.sums_of(joined("falls")) if self._masked else {}
        for name, bounds in (("logit", None), ("source_share", (0, 1))):
            if name in sentences:
                values = {"unit": sentences["sentence"], "total": sentences[name], "weight": 1}
                sums[name] = make_sums(values, "sentences", bounds=bounds, table=name)
        tables = {
            name: estimate(one, by_label=True).drop(columns=["table", "metric", *["p"] * (name != "lead")])
            for name, one in sums.items()
        }
        tables |= {"sentences": sentences, _WORDS: joined("words")}
        if self._translator:
            self._translator.cut = sum(one["cut"] for one in saved.values())
        stored = (text for one in saved.values() for text in one["shown"]["explanation"])
        about = About(
            examples=list(map(_restored, itertools.islice(stored, self.options.examples))),
            has_mask=self.checkpoint.mask_id is not None,
            has_softmax=self.checkpoint.model.config.has_softmax,
            cautions=list(filter(None, [self._translator and self._translator.warn()])),
        )
        facts = {"max_reconstruction_error": max(one["error"] for one in saved.values())}
        facts |= {"data": {"sentences": self._count, "masked": len(self._masked)}}
        return Outcome(tables, functools.partial(make_page, self.options, about, tables), sums.values, facts)

    @classmethod
    def between_runs(
        cls,
        options: Any,
        found: Found,
        folder_of: Callable[[ModelReference], epath.Path],
        tables: dict[str, Any],
        page: Page,
    ) -> tuple[dict[str, pd.DataFrame], Page]:
        tables = tables | agreement_tables(
            found, lambda model: read_parquet(folder_of(model) / _WORDS), drop_failed=options.drop_failed
        )
        return tables, page_over_runs(tables, page)

    def _windows(self) -> Iterator[list[Sentence]]:
        if self._has_pairs:
            pairs = (pair for pair in self.data.pairs() if pair.source or pair.target)
            sentences = (
                Sentence(where=f"{self.data}, line {line}", number=number, line=line, text=first, second=second)
                for number, (line, first, second) in enumerate(pairs)
            )
        else:
            windows = read_windows(self.data, self._request, self._decoding, chosen=self.options.decoding is not None)
            sentences = itertools.chain.from_iterable(windows)
        if chat := answers.chat_of(self.checkpoint):
            sentences = (one.replace(text=chat.restored(one.text)) for one in sentences)
        while window := list(itertools.islice(sentences, _SENTENCES_A_UNIT)):
            yield window

    def _checked(self, sentences: list[Sentence]) -> list[Sentence]:
        """Tokenized. Refuses what can be refused without running the model."""
        checkpoint = self.checkpoint
        for one in sentences if self._has_pairs else ():
            if not one.text or not one.second:
                raise InputError(f"{one.where} lacks one of its two texts. Fill it in, or remove the line.")
        if answers.continues(checkpoint):
            if self._has_pairs:
                given_ids(checkpoint, sentences, self._continuations(sentences))
            else:
                tokenize(checkpoint, self._request, sentences)
            return sentences
        sentences = tokenize(checkpoint, self._request, sentences)
        for one in () if self._request.has_source else sentences:
            answers.answer_positions(checkpoint, one)
        return sentences

    def _answers(self, sentences: list[Sentence]) -> list[answers.Answer]:
        if answers.continues(self.checkpoint):
            targets = self._continuations(sentences) if self._has_pairs else None
            prompts = [one.replace(second=None) for one in sentences]
            return answers.continuations(self.checkpoint, prompts, targets, self.options.max_tokens, None)
        if self._translator:
            self._translator.cut = 0
            sentences = self._translator.translate(sentences)
        return answers.answers_to(self.inference, sentences)

    def _continuations(self, sentences: list[Sentence]) -> list[str]:
        """The reader strips each cell, so any space between a prompt and its continuation is put back."""
        chat, found = answers.chat_of(self.checkpoint), []
        for one in sentences:
            gap, second = chat.gap_after(one.text) if chat else None, one.second or ""
            found.append((space_between(one.text, second) if gap is None else gap) + second)
        return found

    def _words(self, answer: answers.Answer, split: Contributions) -> pd.DataFrame:
        """What each word of the given text adds to the whole answer."""
        sentence = answer.query.sentence
        ids, text = (sentence.source_ids or sentence.ids)[: answer.given], sentence.source or sentence.text
        words = answers.units_of(self.checkpoint, ids, text, "word", source=self._request.has_source)
        is_ordinary = np.isin(np.arange(len(ids)), answers.ordinary_positions(self.checkpoint, ids, text))
        columns = {
            "position": range(len(words.labels)),
            "word": words.labels,
            "is_special": words.summed(is_ordinary) == 0,
        }
        totals = words.summed(answers.by_input(split)[: answer.given].sum(1, float))
        return pd.DataFrame({"sentence": sentence.number, **columns, "contribution": totals})


def _stored(explanation: Explanation) -> str:
    return json.dumps(dataclasses.asdict(explanation), default=np.ndarray.tolist)


def _restored(text: str) -> Explanation:
    fields = json.loads(text)
    return Explanation(**fields | {name: np.array(fields[name]) for name in ("contributions", "logits")})
