"""Training, development and test sentences, with none in two of them."""

import collections
import dataclasses

import numpy as np

from geomjax.errors import InputError

from ...data.sentences import Sentence, sample
from .options import Probing

SPLITS = ("train", "dev", "test")
_HELD_OUT = 0.2


@dataclasses.dataclass(frozen=True)
class Splits:
    sentences: dict[str, list[Sentence]]
    repeats: dict[str, int]  # Sentences removed because a later split has their text.


def make_splits(
    train: list[Sentence], dev: list[Sentence] | None, test: list[Sentence] | None, settings: Probing
) -> Splits:
    """A split that is not given takes a fifth of the sentences of `train`, in whole documents."""
    given = {name: sentences for name, sentences in (("dev", dev), ("test", test)) if sentences is not None}
    parts = _carve(train, [name for name in ("test", "dev") if name not in given], settings.seed) | given
    kept, repeats, later = {}, {}, set()
    for name in reversed(SPLITS):
        own = [one for one in parts[name] if _wording(one) not in later]
        if not own:
            raise InputError(f"every {name} sentence is also held out for a later stage. Give different files.")
        later |= set(map(_wording, own))
        repeats[name] = len(parts[name]) - len(own)
        kept[name] = sample(own, getattr(settings, f"{name}_sentences"), settings.seed)
    return Splits({name: kept[name] for name in SPLITS}, repeats)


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
