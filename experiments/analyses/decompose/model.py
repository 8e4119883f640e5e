"""The Python interface: load a model, give it text, and get named terms."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from geomjax.errors import InputError
from geomjax.ledger import Scheme
from geomjax.models import Batch, Transformer
from geomjax.models.transformer import Output
from geomjax.precision import dtype_of

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.references import find_models
from ...harness.averaging import Exactness
from ...harness.inference import Inference, computing
from ..translation.options import Measuring
from .budget import Budget
from .preparing import Translator, tokenize
from .request import FurtherIndicators, LogitChoice, Request, Sentence
from .result import Result
from .splitting import Splitter
from .totals import exactness_of

__all__ = ["Model", "load"]


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    run: str | None = None,
    step: int | None = None,
    dtype: DTypeLike = "float32",
    source_language: str | None = None,
    target_language: str | None = None,
) -> "Model":
    """Loads a Hugging Face model, one that Marian trained, or one run of a study.

    Args:
        name_or_folder: A name on the Hub, such as "gpt2"; a model's folder; one of Marian's .npz files, or their
            folder; a study's folder; or a table of models.
        revision: A branch, tag or commit on the Hub.
        run: A study's run, as its tables name it, such as "rus-eng-s0".
        step: That run's checkpoint; by default the last.
        dtype: "float32", or "float64" where terms cancel. JAX's global settings are left alone.
        source_language: For M2M100, NLLB and mBART, in the model's own code: "fr", "fra_Latn" or "fr_XX".
        target_language: Likewise.
    """
    found = find_models(name_or_folder, revision=revision, runs=run, steps=step)
    found = found.in_languages(source_language, target_language)
    if found.is_set and len(found.models) > 1:
        names = ", ".join(dict.fromkeys(one.run for one in found.models))
        raise InputError(f"that is {len(found.models)} models, of {names}. Name one, or use geomjax.load_runs.")
    return Model(found.models[0].load(float_type(dtype)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model that reads text. `checkpoint` holds the Transformer, weights and tokenizer underneath."""

    checkpoint: Checkpoint

    def decompose(
        self,
        text: str | Sequence[str],
        target: str | Sequence[str] | None = None,
        *,
        scheme: str | Scheme = "sublayer",
        stack: str | None = None,
        indicators: FurtherIndicators = (),
        vectors: bool = False,
        logits: bool | str = False,
        logit_of: str | int | None = None,
        memory_gb: float | None = None,
    ) -> Result | list[Result]:
        """Splits every layer's embeddings of a text into terms that sum to them. A list gives a list.

        Args:
            text: What the model reads; for an encoder-decoder, the source.
            target: What an encoder-decoder's decoder reads; by default its own translation.
            scheme: "sublayer", "components", "heads", "tokenwise", "tokens", or a `Scheme` of your own.
            stack: "encoder" or "decoder"; by default the last.
            indicators: Functions of terms and embeddings, beside the usual four: a list, or a dict by name.
            vectors: Keep the terms themselves.
            logits: Split a logit at each position. True takes the text's next token, or the predicted one
                where there is none; "predicted" takes the predicted one everywhere.
            logit_of: Split this token's logit at every position instead: its text, its label or its id.
            memory_gb: Working memory, beside the weights; by default set by what is free.
        """
        checkpoint, choice = self.checkpoint, self._logit_choice(logits, logit_of)
        request = Request.of(
            checkpoint.model.config,
            scheme,
            stack=stack,
            indicators=indicators,
            vectors=vectors,
            logits=choice is not None,
        )
        budget = self._budget(request, memory_gb)
        sentences = tokenize(checkpoint, request, _sentences(request, text, target))
        if request.has_source and target is None:
            sentences = self._translated(sentences, budget, None, Measuring.length_factor)
        for sentence in sentences:
            budget.check(sentence)
        budget.check_results(sentences)

        splits = sorted(
            Splitter(Inference(checkpoint), budget, choice).split(sentences), key=lambda x: x.sentence.number
        )
        results, exactness = [split.result for split in splits], Exactness()
        for result in results:
            exactness.merge(exactness_of(result))
        exactness.warn('geomjax.load(..., dtype="float64")', dtype_of(checkpoint.params))
        return results[0] if isinstance(text, str) else results

    def translate(
        self,
        text: str | Sequence[str],
        *,
        beam_size: int | None = None,
        length_factor: float = Measuring.length_factor,
    ) -> str | list[str]:
        """An encoder-decoder's best translation by beam search. A list gives a list.

        Args:
            text: The source.
            beam_size: The beam's width; by default the model's own.
            length_factor: A translation may have this many tokens per source token, plus 8.
        """
        request = Request.of(self.checkpoint.model.config, "sublayer")
        if not request.has_source:
            raise InputError("only an encoder-decoder can translate.")
        sentences = tokenize(self.checkpoint, request, _sentences(request, text, None))
        translated = self._translated(sentences, self._budget(request, None), beam_size, length_factor)
        return translated[0].text if isinstance(text, str) else [one.text for one in translated]

    def apply(self, batch: Batch) -> Output:
        """The compiled forward pass on token ids, without dropout. The result has `logits` and `embedding`."""
        checkpoint = self.checkpoint
        with computing(checkpoint):
            return _apply(checkpoint.model, checkpoint.params, batch, checkpoint.intervention)

    def __repr__(self) -> str:
        config = self.checkpoint.model.config
        stacks = [(name, getattr(config, name)) for name in ("encoder", "decoder")]
        parts = [f"{name} of {stack.layers} layers, {stack.width} wide" for name, stack in stacks if stack]
        return f"<Model: {'; '.join(parts)}; {dtype_of(self.checkpoint.params)}>"

    def _budget(self, request: Request, memory_gb: float | None) -> Budget:
        return Budget(request=request, itemsize=dtype_of(self.checkpoint.params).itemsize, gigabytes=memory_gb)

    def _translated(
        self, sentences: list[Sentence], budget: Budget, beam_size: int | None, length_factor: float
    ) -> list[Sentence]:
        translator = Translator(Inference(self.checkpoint), budget, beam_size, length_factor)
        translated = translator.translate(sentences) if sentences else []
        translator.warn("model.translate's length_factor")
        return translated

    def _logit_choice(self, logits: bool | str, token: str | int | None) -> LogitChoice | None:
        if logits not in (False, True, "predicted"):
            raise InputError(f"logits is True or 'predicted', not {logits!r}. Name a token with logit_of.")
        if token is None:
            return LogitChoice(predicted=logits == "predicted") if logits else None
        if logits == "predicted":
            raise InputError("give logits='predicted' or logit_of, not both.")
        return LogitChoice(token_id=_token_id(self.checkpoint, token))


ModelLike = Model | Checkpoint | str | os.PathLike[str]


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: Transformer, params: Any, batch: Batch, intervention: Any) -> Any:
    return model.apply(params, batch, intervention=intervention)


def checkpoint_of(model: ModelLike) -> Checkpoint:
    loaded = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(loaded, Model | Checkpoint):
        raise InputError(f"a model is a name, a folder or what geomjax.load returns, not a {type(model).__name__}.")
    return loaded.checkpoint if isinstance(loaded, Model) else loaded


def _sentences(request: Request, text: Any, target: Any) -> list[Sentence]:
    if target is not None and not request.has_source:
        raise InputError("only the decoder of an encoder-decoder reads a target. Leave it out.")
    texts = _texts("text", text)
    targets = [""] * len(texts) if target is None else _texts("target", target)
    if len(targets) != len(texts):
        raise InputError(f"there are {len(texts)} texts, but {len(targets)} targets. Give one for each.")
    return [
        Sentence(
            where="the text" if isinstance(text, str) else f"text {number}",
            number=number,
            text=own_target if request.has_source else own_text,
            source=own_text if request.has_source else None,
        )
        for number, (own_text, own_target) in enumerate(zip(texts, targets, strict=True))
    ]


def _texts(name: str, given: Any) -> list[str]:
    texts: Any = [given] if isinstance(given, str | bytes) or not np.iterable(given) else list(given)
    for number, text in enumerate(texts):
        if not isinstance(text, str) or not text:
            where = f"the {name}" if text is given else f"{name} {number}"
            raise InputError(f"{where} is {text!r}. Give a string that is not empty, or a list of them.")
    return texts


def _token_id(checkpoint: Checkpoint, token: str | int) -> int:
    tokenizer, size = checkpoint.tokenizer, checkpoint.model.config.stack().vocabulary_size
    if not isinstance(token, str):
        if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < size:
            raise InputError(f"logit_of is a token's text, or an id from 0 to {size - 1}, not {token!r}.")
        return int(token)
    ids, added = tokenizer.encode([token, ""])
    for special in added:
        ids.remove(special)
    if len(ids) == 1 and (tokenizer.decode(ids).strip() or token.isspace()):  # An unknown token decodes to nothing.
        return ids[0]
    labels = tokenizer.pieces(range(size))
    if token not in labels:
        raise InputError(f"{token!r} is not one token, but {tokenizer.pieces(ids)}. Choose one, or give an id.")
    return labels.index(token)


def float_type(dtype: DTypeLike) -> np.dtype:
    for choice in map(np.dtype, ("float32", "float64")):
        if dtype in (choice.name, choice.type, getattr(jnp, choice.name)):
            return choice
    raise InputError(f"terms are computed in float32 or float64, not {dtype}.")
