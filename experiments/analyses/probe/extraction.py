"""The last-layer terms of the words to be probed: extracted once, and cached."""

import dataclasses
import pathlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float
from tqdm import tqdm

from geomjax.decomposition import decompose, whole_terms
from geomjax.errors import InputError
from geomjax.models import Tokens, Transformer

from ....checkpoints.bundle import token_spans
from ....checkpoints.storage import read_json, save_json
from ...data.sentences import Sentence
from ...inference.batching import Ids
from ...inference.loop import packed_rows, packed_shape
from ...store.cache import cached
from ..dissect.encoder import TERMS, Encoder, as_batch, cache_key, checked_error

PIECES = {"mean": slice(None), "sum": slice(None), "first": slice(1), "last": slice(-1, None)}
_CHOSEN, _MASKED, _REPLACED = 0.15, 0.8, 0.1


class _Target(NamedTuple):
    positions: tuple[int, ...]  # The tokens whose terms are pooled.
    text: str
    labels: tuple[Any, ...]
    lemma: str = ""


@dataclasses.dataclass(frozen=True)
class Examples:
    """The words of one split."""

    terms: Float[np.ndarray, "N K D"]
    labels: np.ndarray  # [N, most labels of a word]. A word with fewer repeats its first.
    about: pd.DataFrame  # sentence, line, position, word, lemma
    error: float = 0.0
    without_tokens: int = 0  # Labelled words that the tokenizer drops whole.

    def __len__(self) -> int:
        return len(self.terms)

    def select(self, keep: Any) -> "Examples":
        keep = np.asarray(keep)
        about = self.about.loc[keep].reset_index(drop=True)
        return dataclasses.replace(self, terms=self.terms[keep], labels=self.labels[keep], about=about)


def labelled_words(encoder: Encoder, sentences: Sequence[Sentence], pieces: str) -> Examples:
    """A word's pieces are the tokens that overlap it. Every rule is linear, so a word's terms still sum."""
    ids, targets = encoder.tokenize(sentences), []
    for one in sentences:
        spans = token_spans(encoder.checkpoint.tokenizer, one.text, source=encoder.is_source)
        starts, ends = np.array(spans).T
        own = []
        for word in one.words:
            overlapping = np.flatnonzero(np.minimum(ends, word.end) > np.maximum(starts, word.start))
            positions = tuple(overlapping[PIECES[pieces]].tolist())
            own += [_Target(positions, one.text[word.start : word.end], word.labels, word.lemma)] if positions else []
        targets.append(own)
    examples = _examples(encoder, sentences, ids, targets, average=pieces == "mean")
    return dataclasses.replace(examples, without_tokens=sum(len(one.words) for one in sentences) - len(examples))


def masked_tokens(encoder: Encoder, sentences: Sequence[Sentence], seed: int) -> Examples:
    """BERT's rule: 15% of tokens are chosen, and of those 80% masked, 10% replaced at random and 10% kept."""
    checkpoint, corrupted, targets = encoder.checkpoint, [], []
    mask_id = checkpoint.mask_id
    if mask_id is None:
        raise InputError("this model has no mask token, so it cannot be probed on masked words. Try senses or labels.")
    for ids in map(np.array, encoder.tokenize(sentences)):
        # Seeded by its own tokens, a sentence is masked alike in a sample of any size.
        generator = np.random.default_rng([seed, zlib.crc32(ids.astype("<i8").tobytes())])
        chance, fate = generator.random((2, len(ids)))
        chosen = (chance < _CHOSEN) & ~np.isin(ids, [*encoder.added_ids, mask_id])
        other = np.where(
            fate < _MASKED + _REPLACED, generator.integers(encoder.stack.vocabulary_size, size=len(ids)), ids
        )
        corrupted.append(np.where(chosen, np.where(fate < _MASKED, mask_id, other), ids).tolist())
        own = zip(np.flatnonzero(chosen).tolist(), checkpoint.tokenizer.pieces(ids[chosen].tolist()), strict=True)
        targets.append([_Target((place,), piece, (int(ids[place]),)) for place, piece in own])
    return _examples(encoder, sentences, corrupted, targets, average=False)


def _examples(
    encoder: Encoder, sentences: Sequence[Sentence], ids: Sequence[Ids], targets: list[list[_Target]], *, average: bool
) -> Examples:
    flat = [(number, target) for number, own in enumerate(targets) for target in own]
    if not flat:
        raise InputError(f"a split of {sentences[0].file or 'the text'} has no word to probe. Give more sentences.")
    read = [row for row, own in zip(ids, targets, strict=True) if own]
    positions = [[target.positions for target in own] for own in targets if own]
    key = cache_key(encoder.fingerprint, read, positions, average)
    folder = cached("terms", key, lambda folder: _extract(encoder, read, positions, average, folder))

    most = max(len(target.labels) for _, target in flat)
    labels = np.array([(target.labels + target.labels[:1] * most)[:most] for _, target in flat])
    rows = [(number, sentences[number].line, one.positions[0], one.text, one.lemma) for number, one in flat]
    about = pd.DataFrame(rows, columns=pd.Index(["sentence", "line", "position", "word", "lemma"]))
    return Examples(np.load(folder / "terms.npy"), labels, about, read_json(folder / "error.json"))


def _last_layer(model: Transformer, params: Any, tokens: Tokens) -> tuple[Any, Any]:
    split = decompose(model, params, as_batch(model, tokens), "sublayer", reduce=whole_terms, stack="encoder")
    return jnp.moveaxis(split.values[-1], 0, 2), split.error[-1]


def _extract(
    encoder: Encoder, ids: Sequence[Ids], positions: list[list[tuple[int, ...]]], average: bool, folder: pathlib.Path
) -> None:
    first_of = np.cumsum([0, *map(len, positions)])
    pooled = np.empty((first_of[-1], len(TERMS), encoder.stack.width), np.float32)
    shape, worst = packed_shape(ids, encoder.batch_size), 0.0
    with tqdm(total=len(ids), desc="extracting", unit=" sentences", mininterval=1, delay=3) as progress:
        for tokens in packed_rows(ids, shape, encoder.batch_size):
            terms_BTKD, error = encoder.inference.run(_last_layer, tokens)
            worst = max(worst, checked_error(float(error.max())))
            for row, column in np.argwhere(tokens.mask & (tokens.positions == 0)):
                sentence = tokens.sequences[row, column] - 1
                for number, own in enumerate(positions[sentence], first_of[sentence]):
                    pooled[number] = terms_BTKD[row, np.add(own, column)].sum(0) / (len(own) if average else 1)
                progress.update()
    np.save(folder / "terms.npy", pooled)
    save_json(worst, folder / "error.json")
