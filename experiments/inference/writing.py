"""What a model writes for the texts of a Python call, under an intervention: continuations and translations."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from geomjax.decoding_rules import Rules
from geomjax.errors import InputError
from geomjax.generation import Sampling
from geomjax.models import Intervention
from geomjax.models.trained_under import under

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.huggingface.generation import other_methods, read_rules, token_ids
from .batching import Ids, padded_length
from .continuing import STEPS, continue_until
from .language_model import check_language_model, decode_after, encode_open
from .loop import Inference
from .terms.budget import Budget
from .terms.preparing import Translator, tokenize
from .terms.request import Request, Sentence
from .terms.texts import Sizes, forms_of, sentences_of


def sampling_of(count: int, seed: Any, temperature: Any, top_k: Any, top_p: Any) -> Sampling | None:
    """A stream of draws for each of so many texts; or None for greedy decoding."""
    check_whole("seed", seed, 0)
    check_whole("top_k", top_k, 1)
    if temperature is not None and not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise InputError(f"temperature is a number from 0 up, not {temperature!r}.")
    if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
        raise InputError(f"top_p is above 0 and at most 1, not {top_p!r}.")
    if temperature == 0 or all(one is None for one in (seed, temperature, top_k, top_p)):
        return None
    keys = [np.random.SeedSequence(seed or 0, spawn_key=[number]).generate_state(2) for number in range(count)]
    return Sampling(np.array(keys), float(temperature or 1), top_k, None if top_p is None else float(top_p))


def generate(checkpoint: Checkpoint, text: Any, max_tokens: int, intervention: Any, **drawing: Any) -> list[str]:
    """`drawing` has the keywords of `sampling_of`."""
    check_whole("max_tokens", 0 if max_tokens is None else max_tokens, 1)
    request = Request.of(checkpoint.model.config, "sublayer")
    sentences = sentences_of(request, text, None)
    sampling = sampling_of(len(sentences), **drawing)
    if not request.has_source:
        prompts, found = written_ids(checkpoint, sentences, max_tokens, intervention, sampling)
        found = [ids[:-1] if ids[-1] in checkpoint.end_ids else ids for ids in found]
        return [decode_after(checkpoint.tokenizer, *both) for both in zip(prompts, found, strict=True)]
    found = _written_targets(checkpoint, tokenize(checkpoint, request, sentences), max_tokens, intervention, sampling)
    return list(map(checkpoint.tokenizer.decode, found))


def translate_sentences(
    inference: Inference,
    budget: Budget,
    sentences: Sequence[Sentence],
    intervention: Any,
    beam_size: int | None,
    length_factor: float,
) -> tuple[list[Sentence], Translator]:
    """The tokenized sentences with their translations, and a translator that has counted those that were cut."""
    plain, found = Translator(inference, budget, beam_size, length_factor), {}
    sizes = [Sizes(0, plain.limit(one, longest=True), len(one.source_ids or ())) for one in sentences]
    for edit, numbers in forms_of(budget.request.config, intervention, sizes):
        translator = Translator(_edited(inference, edit), budget, beam_size, length_factor)
        found.update(zip(numbers, translator.translate([sentences[n] for n in numbers]), strict=True))
        plain.cut += translator.cut
    return [found[number] for number in range(len(sentences))], plain


def written_ids(
    checkpoint: Checkpoint,
    sentences: Sequence[Sentence],
    max_tokens: int,
    intervention: Any = None,
    sampling: Sampling | None = None,
) -> tuple[list[list[int]], list[list[int]]]:
    """Each prompt's ids, and those that a decoder-only model writes after it, with any end token."""
    check_language_model(checkpoint)
    config, rules = checkpoint.model.config, _rules(checkpoint)
    prompts = encode_open(checkpoint, [one.text for one in sentences])
    for one, ids in zip(sentences, prompts, strict=True):
        if not ids:
            raise InputError(f"{one.where} has no tokens. Remove it.")
        if len(ids) + max_tokens - 1 > (config.stack().max_positions or math.inf):
            raise InputError(
                f"{one.where} has {len(ids)} tokens, which with {max_tokens} more exceed the model's "
                f"{config.stack().max_positions} positions. Lower max_tokens, or shorten it."
            )

    return prompts, _write(
        checkpoint, prompts, None, max_tokens, checkpoint.end_ids, intervention, sampling, rules=rules
    )


def _written_targets(
    checkpoint: Checkpoint, sentences: list[Sentence], max_tokens: int, intervention: Any, sampling: Sampling | None
) -> list[list[int]]:
    """What an encoder-decoder writes for tokenized sources, under the rules of its beam search."""
    search = checkpoint.search
    assert search is not None
    # As in transformers, the last place is the end token's where the model asks for that.
    most = max_tokens - (checkpoint.generation is not None and "forced_eos_token_id" in checkpoint.generation)
    if most + 1 > (positions := checkpoint.model.config.stack().max_positions or math.inf):
        raise InputError(f"the model has only {positions} positions. Lower max_tokens.")
    rules, bans = search.rules or Rules(), (((token,), -math.inf) for token in search.banned_ids)
    rules = dataclasses.replace(rules, sequence_bias=(*rules.sequence_bias, *bans))
    prompts, sources = [[search.start_id]] * len(sentences), [one.source_ids or () for one in sentences]
    forced = () if search.first_id is None else (search.first_id,)
    return _write(
        checkpoint, prompts, sources, most, (search.end_id,), intervention, sampling, rules=rules, forced=forced
    )


def _write(
    checkpoint: Checkpoint,
    prompts: Sequence[Ids],
    sources: Sequence[Ids] | None,
    most: int,
    end_ids: Ids,
    intervention: Any,
    sampling: Sampling | None,
    **decoding: Any,
) -> list[list[int]]:
    """Up to `most` tokens after each prompt. `decoding` has further keywords of `continue_until`."""

    def is_finished(_: int, ids: list[int]) -> bool:
        return len(ids) >= most or any(token in end_ids for token in ids[-1:])

    if sources:
        sizes = [Sizes(0, most + 1, len(ids)) for ids in sources]
    else:
        sizes = [Sizes(len(ids), len(ids) + most - 1, None) for ids in prompts]
    written = {}
    for edit, numbers in forms_of(checkpoint.model.config, intervention, sizes):
        some, read = [prompts[n] for n in numbers], sources and [sources[n] for n in numbers]
        # Unfinished texts are read again after so many steps, which should not cost more than the steps did.
        steps = min(math.ceil(most / 4) * 4, max(STEPS, padded_length(max(map(len, read or some)))))
        drawn = sampling and sampling.replace(keys=sampling.keys[numbers])
        found = continue_until(
            checkpoint, some, is_finished, intervention=edit, sampling=drawn, steps=steps, sources=read, **decoding
        )
        written.update(zip(numbers, found, strict=True))
    return [written[number] for number in range(len(prompts))]


def _edited(inference: Inference, intervention: Intervention | None) -> Inference:
    if intervention is None:
        return inference
    return Inference(dataclasses.replace(inference.checkpoint, params=under(inference.checkpoint.params, intervention)))


def _rules(checkpoint: Checkpoint) -> Rules | None:
    """The model's own, such as a repetition penalty. Whether to sample is the caller's choice."""
    settings = checkpoint.generation
    if settings is None:
        return None
    forced = [name for name in ("forced_bos_token_id", "forced_eos_token_id") if name in settings]
    for name in [*(name for name in other_methods(settings) if name != "do_sample"), *forced]:
        raise InputError(f"{settings.file} sets {name}, which geomjax does not apply. Take it out of that file.")
    return read_rules(settings, checkpoint.model.config.stack().vocabulary_size, token_ids(settings, "eos_token_id"))


def check_whole(name: str, value: Any, least: int) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise InputError(f"{name} is a whole number from {least} up, not {value!r}.")
