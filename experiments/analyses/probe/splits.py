"""Training, development and test sentences, with none in two of them."""

import collections
import dataclasses
from typing import Any

import numpy as np

from geomjax.errors import InputError

from ...data.conll import read_conll
from ...data.senses import read_senses
from ...data.sentences import Sentence, read_text, sample
from .options import ProbeOptions, Probing

SPLITS = ("train", "dev", "test")
_HELD_OUT = 0.2


@dataclasses.dataclass(frozen=True)
class Splits:
    sentences: dict[str, list[Sentence]]
    repeats: dict[str, int]  # Sentences removed because a later split has their text.


def read_splits(options: ProbeOptions, train: Any, dev: Any, test: Any) -> Splits:
    """Reads each in the format of the task. `dev` and `test` may be None."""
    for name, source, keys in (("dev", dev, options.dev_keys), ("test", test, options.test_keys)):
        if source is None and keys:
            raise InputError(f"{name}_keys is given without {name}. Name the XML file too.")

    def read(source: Any, keys: str | None) -> list[Sentence]:
        if options.task == "words":
            return read_text(source, running=options.running_text)
        if options.task == "senses":
            return read_senses(source, keys or None)
        return read_conll(source, token_column=options.token_column, label_column=options.label_column)

    splits = make_splits(
        read(train, options.keys),
        None if dev is None else read(dev, options.dev_keys),
        None if test is None else read(test, options.test_keys),
        options,
    )
    if options.task == "labels" and len({word.labels for one in splits.sentences["train"] for word in one.words}) < 2:
        raise InputError(f"every training word of {train} has the same label. Check which is the label_column.")
    return splits


def make_splits(
    train: list[Sentence], dev: list[Sentence] | None, test: list[Sentence] | None, settings: Probing
) -> Splits:
    """A split that is not given takes a fifth of the sentences of `train`, in whole documents."""
    given = {name: sentences for name, sentences in (("dev", dev), ("test", test)) if sentences is not None}
    parts = _carve(train, [name for name in ("test", "dev") if name not in given], settings.seed) | given
    chosen, repeats, later = {}, {}, set()
    for name in reversed(SPLITS):
        unseen = [one for one in parts[name] if _wording(one) not in later]
        if not unseen:
            raise InputError(f"every {name} sentence is also held out for a later stage. Give different files.")
        later |= set(map(_wording, unseen))
        repeats[name] = len(parts[name]) - len(unseen)
        chosen[name] = sample(unseen, getattr(settings, f"{name}_sentences"), settings.seed)
    return Splits({name: chosen[name] for name in SPLITS}, repeats)


def _carve(sentences: list[Sentence], held_out: list[str], seed: int) -> dict[str, list[Sentence]]:
    """Deals documents in random order, each to the split that has least of its share."""
    by_document = collections.defaultdict(list)
    for one in sentences:
        by_document[one.document].append(one)
    shares = {"train": 1 - _HELD_OUT * len(held_out)} | dict.fromkeys(held_out, _HELD_OUT)
    if len(by_document) < len(shares):
        raise InputError(
            f"{sentences[0].file or 'the text'} has too few documents to split: {len(by_document)}. "
            f"Give more, or separate {' and '.join(held_out)} data."
        )
    documents, parts = list(by_document.values()), {name: [] for name in shares}
    for index in np.random.default_rng([seed, 1]).permutation(len(documents)):
        parts[min(parts, key=lambda name: len(parts[name]) / shares[name])] += documents[index]
    return parts


def _wording(sentence: Sentence) -> str:
    return "".join(sentence.text.casefold().split())
