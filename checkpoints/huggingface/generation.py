"""How an encoder-decoder translates, from its generation settings."""

import logging
from collections.abc import Mapping
from typing import Any

from geomjax.beam_search import Search
from geomjax.errors import InputError
from geomjax.models import StackConfig

from .files import ModelFiles
from .settings import Settings

_LOG = logging.getLogger(__name__)
_FILE = "generation_config.json"
DEFAULT_LENGTH = 256  # Where the model names none. The default of transformers, 20, cuts ordinary sentences.

# Settings that beam search does not implement, with the values at which they do nothing.
_IDLE = {
    "do_sample": False,
    "early_stopping": False,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "num_beam_groups": 1,
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "exponential_decay_length_penalty": None,
}


def read_search(files: ModelFiles, config: Settings, decoder: StackConfig, overrides: Mapping[str, Any]) -> Search:
    """Older folders keep these settings in config.json, so that is where missing ones come from."""
    settings = config
    if _FILE in files:
        settings = Settings(files.json(_FILE), f"{_FILE} or {config.file}").with_defaults(**config.values)
    settings = Settings({**settings.values, **overrides}, settings.file)

    def token(name: str, value: object) -> int:
        (value,) = value if isinstance(value, list) and len(value) == 1 else [value]
        if value is None:
            raise InputError(f"{settings.file} lacks the setting {name}.")
        if type(value) is not int or not 0 <= value < decoder.vocabulary_size:
            settings.refuse(name, f"single ids below {decoder.vocabulary_size}")
        return value

    def named_token(name: str) -> int:
        return token(name, settings.values.get(name))

    end_id = named_token("eos_token_id")
    words = settings.items("bad_words_ids")
    phrases = [word for word in words if isinstance(word, list) and len(word) > 1]
    banned = {token("bad_words_ids", word) for word in words if word not in phrases} - {end_id}
    banned |= {token("suppress_tokens", one) for one in settings.items("suppress_tokens")}
    unused = [name for name, idle in _IDLE.items() if settings.values.get(name, idle) != idle]
    if phrases:
        unused.append("bad_words_ids of several tokens")
    if unused:
        _LOG.warning(
            "%s asks for %s, which beam search here does not apply. Terms of given text are not affected.",
            files.name,
            ", ".join(unused),
        )
    with_start = settings.integer("max_length", DEFAULT_LENGTH + 1, least=2)
    length = settings.integer("max_new_tokens", with_start - 1)
    return Search(
        start_id=named_token("decoder_start_token_id"),
        end_id=end_id,
        max_length=min(length, decoder.max_positions or length),
        beam_size=settings.integer("num_beams", Search.beam_size),
        length_penalty=settings.number("length_penalty", 1.0),
        banned_ids=tuple(sorted(banned)),
        first_id=named_token("forced_bos_token_id") if "forced_bos_token_id" in settings else None,
        renormalise=settings.flag("renormalize_logits", False),
    )
