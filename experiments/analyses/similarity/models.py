"""The set that is compared: each model's weights and reader, the untrained ones, and what all have in common."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from geomjax.errors import InputError
from geomjax.models import Transformer
from geomjax.schemes import Components

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import model_digest, tokenizer_digest
from ....checkpoints.references import ModelReference
from ...inference.terms.request import Request
from .activations import EMBEDDING, Wanted
from .sample import Reader, Sample

_UNTRAINED = 2**30  # Keeps the untrained models' weights apart from those that any study starts with.


class Untrained(NamedTuple):
    """One of the fresh models of a reader's shape."""

    reader: int
    number: int

    def __str__(self) -> str:
        return f"untrained model {self.reader}.{self.number}"


Member = ModelReference | Untrained


class Models:
    """Looks at each model once, and keeps none of their weights.

    Attributes:
        readers: One for each shape, tokenizer, edit and file of sources in the set.
        weights: Each model's digest. One whose weights are not finite has failed, and has none.
    """

    def __init__(self, references: Sequence[ModelReference], options: Any, sources: Mapping[str, str]) -> None:
        self._options = options
        self.readers: list[Reader] = []
        self.weights: dict[ModelReference, str] = {}
        self._reader_of: dict[ModelReference, int] = {}
        numbers: dict[Any, int] = {}
        tokenizers: dict[str, set[str]] = {}
        for reference in references:
            checkpoint = self.load(reference)
            config, edit, tokenizer = checkpoint.model.config, checkpoint.intervention, tokenizer_digest(checkpoint)
            key = config, getattr(edit, "site", None), tokenizer, sources.get(reference.task)
            if numbers.setdefault(key, len(numbers)) == len(self.readers):
                request = Request.of(config, options.scheme, stack=options.stack, is_edited=edit is not None)
                empty = dataclasses.replace(checkpoint, params={})
                self.readers.append(Reader(empty, request, model_digest(empty), key[-1]))
            self._reader_of[reference] = numbers[key]
            tokenizers.setdefault(reference.task, set()).add(tokenizer)
            if all(np.isfinite(weight).all() for weight in jax.tree.leaves(checkpoint.params)):
                self.weights[reference] = model_digest(checkpoint)
        _check_schemes([reader.request for reader in self.readers])
        has_source = self.readers[0].request.has_source
        if sources and not has_source:
            raise InputError("--sources is for the decoder of an encoder-decoder. Leave it out.")
        if has_source and not sources and len(set(map(frozenset, tokenizers.values()))) > 1:
            raise InputError(
                "the tasks have different vocabularies, so the sources of --input may be foreign to some. Give each "
                "task its own with --sources=TASK=FILE, even if that is the same file."
            )

    def reader_of(self, member: Member) -> int:
        return member.reader if isinstance(member, Untrained) else self._reader_of[member]

    def stack_of(self, member: Member) -> Any:
        request = self.readers[self.reader_of(member)].request
        return request.config.stack(request.stack)

    def load(self, member: Member) -> Checkpoint:
        if isinstance(member, ModelReference):
            try:
                return member.load(self._options.dtype)
            except InputError as error:
                raise InputError(f"{member}: {error}") from error.__cause__
        checkpoint = self.readers[member.reader].checkpoint
        key = jax.random.fold_in(jax.random.key(self._options.seed), _UNTRAINED + member.number)
        params = jax.device_get(_initial_params(checkpoint.model, key))
        return dataclasses.replace(checkpoint, params=jax.tree.map(lambda x: x.astype(self._options.dtype), params))

    def wanted(self, sample: Sample) -> Wanted:
        requests = [reader.request for reader in self.readers]
        stacks = [request.config.stack(request.stack) for request in requests]
        terms = [name for name in requests[0].names(1, 1) if all(name in one.names(1, 1) for one in requests)]
        sources = {tuple(text.source_ids for text in texts) for texts in sample.texts}
        has_heads = "heads" in self._options.match and all(stack.heads > 1 for stack in stacks)
        kinds = {
            "head": has_heads,
            "cross_head": has_heads and requests[0].has_source and len(sources) == 1,
            "neuron": "neurons" in self._options.match,
        }
        # An encoder sees the token that it would predict.
        predicts = all(request.config.head and request.stack == "decoder" for request in requests)
        return Wanted(
            depth=min(stack.layers for stack in stacks),
            terms=tuple(terms),
            kinds=tuple(kind for kind, is_wanted in kinds.items() if is_wanted),
            predictions=predicts and not sample.by_word and len({stack.vocabulary_size for stack in stacks}) == 1,
        )


@functools.partial(jax.jit, static_argnums=0)
def _initial_params(model: Transformer, key: jax.Array) -> Any:
    return model.initial_params(key)


def _check_schemes(requests: Sequence[Request]) -> None:
    """Refuses terms whose names do not mean the same in every model."""
    first = requests[0]
    if any(request.has_source != first.has_source for request in requests):
        raise InputError("only some of these models read a source. Compare like with like, or pass --stack=encoder.")
    if first.terms_vary:
        raise InputError("this scheme has a term for each token. Choose one with fixed terms, such as tokenwise.")
    if EMBEDDING in first.names(1, 1):
        raise InputError(f"the tables call the whole vector {EMBEDDING!r}. Give your scheme's term another name.")
    if isinstance(first.scheme, Components):
        if first.scheme.per_head or first.scheme.per_expert:
            raise InputError(
                "a head or an expert has another number in each run, so their terms cannot be compared by name. Use "
                "--scheme=components, and see matches.csv for the heads."
            )
        if len({request.config.stack(request.stack).layers for request in requests}) > 1:
            raise InputError("these models differ in depth, and so in their components. Use --scheme=sublayer.")
