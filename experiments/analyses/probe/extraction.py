"""The last-layer terms of the words to be probed."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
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
from ....checkpoints.digests import digest
from ...data.sentences import Sentence
from ...inference.batching import Ids
from ...inference.loop import Inference, packed_rows, packed_shape
from ..dissect.encoder import TERMS, added_ids, as_batch, checked_error, encoder_of, tokenize
from .options import Probing

Arrays = Mapping[str, np.ndarray]
# From a kind of work, a digest of what decides it and how to compute it, to its result. A command stores each.
Fetch = Callable[[str, str, Callable[[], Arrays]], Arrays]

PIECES = {"mean": slice(None), "sum": slice(None), "first": slice(1), "last": slice(-1, None)}
_CHOSEN, _MASKED, _REPLACED = 0.15, 0.8, 0.1


def unstored(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """The `Fetch` of the Python interface, which has no folder."""
    return compute()


class _Target(NamedTuple):
    positions: tuple[int, ...]  # The tokens whose terms are pooled.
    text: str
    labels: tuple[Any, ...]
    lemma: str = ""


@dataclasses.dataclass(frozen=True)
class Examples:
    """The words of one split. Their terms are extracted when first read, so bad labels are refused before that."""

    extract: Callable[[], Arrays]  # Gives "terms", and the largest reconstruction "error".
    labels: np.ndarray  # [N, most labels of a word]. A word with fewer repeats its first.
    about: pd.DataFrame  # sentence, line, position, word, lemma
    without_tokens: int = 0  # Labelled words that the tokenizer drops whole.

    @functools.cached_property
    def _extracted(self) -> Arrays:
        return dict(self.extract())

    @property
    def terms(self) -> Float[np.ndarray, "N K D"]:
        return self._extracted["terms"]

    @property
    def error(self) -> float:
        return float(self._extracted["error"])

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, wanted: Any) -> "Examples":
        wanted = np.asarray(wanted)
        about = self.about.loc[wanted].reset_index(drop=True)
        return Examples(lambda: {**self._extracted, "terms": self.terms[wanted]}, self.labels[wanted], about)


@dataclasses.dataclass(frozen=True)
class Extractor:
    inference: Inference
    settings: Probing
    fetch: Fetch = unstored

    def labelled_words(self, sentences: Sequence[Sentence], pieces: str) -> Examples:
        """A word's pieces are the tokens that overlap it. Every rule is linear, so a word's terms still sum."""
        checkpoint, targets = self.inference.checkpoint, [[] for _ in sentences]
        for one, found in zip(sentences, targets, strict=True):
            spans = token_spans(checkpoint.tokenizer, one.text, source=checkpoint.model.config.is_encoder_decoder)
            starts, ends = np.array(spans).T
            for word in one.words:
                overlapping = np.flatnonzero(np.minimum(ends, word.end) > np.maximum(starts, word.start))
                if positions := tuple(overlapping[PIECES[pieces]].tolist()):
                    found.append(_Target(positions, one.text[word.start : word.end], word.labels, word.lemma))
        examples = self._examples(sentences, tokenize(checkpoint, sentences), targets, average=pieces == "mean")
        return dataclasses.replace(examples, without_tokens=sum(len(one.words) for one in sentences) - len(examples))

    def masked_tokens(self, sentences: Sequence[Sentence]) -> Examples:
        """BERT's rule: 15% of tokens are chosen, and of those 80% masked, 10% replaced at random and 10% kept."""
        checkpoint, corrupted, targets = self.inference.checkpoint, [], []
        if (mask_id := checkpoint.mask_id) is None:
            raise InputError(
                "this model has no mask token, so it cannot be probed on masked words. Try senses or labels."
            )
        special, vocabulary_size = [*added_ids(checkpoint), mask_id], encoder_of(checkpoint).vocabulary_size
        for ids in map(np.array, tokenize(checkpoint, sentences)):
            # Seeded by its tokens, a sentence is masked alike in a sample of any size.
            generator = np.random.default_rng([self.settings.seed, zlib.crc32(ids.astype("<i8").tobytes())])
            chance, fate = generator.random((2, len(ids)))
            chosen = (chance < _CHOSEN) & ~np.isin(ids, special)
            other = np.where(fate < _MASKED + _REPLACED, generator.integers(vocabulary_size, size=len(ids)), ids)
            corrupted.append(np.where(chosen, np.where(fate < _MASKED, mask_id, other), ids).tolist())
            hidden = zip(np.flatnonzero(chosen), checkpoint.tokenizer.pieces(ids[chosen].tolist()), strict=True)
            targets.append([_Target((int(place),), piece, (int(ids[place]),)) for place, piece in hidden])
        return self._examples(sentences, corrupted, targets, average=False)

    def _examples(
        self, sentences: Sequence[Sentence], ids: Sequence[Ids], targets: list[list[_Target]], *, average: bool
    ) -> Examples:
        flat = [(number, target) for number, words in enumerate(targets) for target in words]
        if not flat:
            file = sentences[0].file or "the text"
            raise InputError(f"a split of {file} has no word to probe. Give more sentences.")
        read = [row for row, words in zip(ids, targets, strict=True) if words]
        positions = [[target.positions for target in words] for words in targets if words]
        key, compute = digest(read, positions, average), functools.partial(self._terms, read, positions, average)

        most = max(len(target.labels) for _, target in flat)
        labels = np.array([(target.labels + target.labels[:1] * most)[:most] for _, target in flat])
        rows = [(number, sentences[number].line, one.positions[0], one.text, one.lemma) for number, one in flat]
        about = pd.DataFrame(rows, columns=pd.Index(["sentence", "line", "position", "word", "lemma"]))
        return Examples(lambda: self.fetch("terms", key, compute), labels, about)

    def _terms(self, ids: Sequence[Ids], positions: list[list[tuple[int, ...]]], average: bool) -> Arrays:
        first_of, batch_size, worst = np.cumsum([0, *map(len, positions)]), self.settings.batch_size, 0.0
        pooled = np.empty((first_of[-1], len(TERMS), encoder_of(self.inference.checkpoint).width), np.float32)
        with tqdm(total=len(ids), desc="extracting", unit=" sentences", mininterval=1, delay=3) as progress:
            for tokens in packed_rows(ids, packed_shape(ids, batch_size), batch_size):
                terms_BTKD, error = self.inference.run(_last_layer, tokens)
                worst = max(worst, checked_error(float(error.max())))
                for row, column in np.argwhere(tokens.mask & (tokens.positions == 0)):
                    sentence = tokens.sequences[row, column] - 1
                    for number, word in enumerate(positions[sentence], first_of[sentence]):
                        pooled[number] = terms_BTKD[row, np.add(word, column)].sum(0) / (len(word) if average else 1)
                    progress.update()
        return {"terms": pooled, "error": np.array(worst)}


def _last_layer(model: Transformer, params: Any, tokens: Tokens) -> tuple[Any, Any]:
    split = decompose(model, params, as_batch(model, tokens), "sublayer", reduce=whole_terms, stack="encoder")
    return jnp.moveaxis(split.values[-1], 0, 2), split.error[-1]
