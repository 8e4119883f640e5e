"""How a model writes, from its generation settings."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from geomjax.beam_search import Search
from geomjax.decoding_rules import Rules
from geomjax.errors import InputError
from geomjax.models import StackConfig

from .files import ModelFiles
from .settings import Settings

GENERATION_FILE = "generation_config.json"
DEFAULT_LENGTH = 256  # Where the model names none. The default of transformers, 20, cuts ordinary sentences.

_TOKENS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
# Settings that ask for another way of decoding, with the values at which they do nothing.
_OTHER_METHODS = {
    "do_sample": False,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": [],
    "force_words_ids": [],
    "guidance_scale": 1,
    "watermarking_config": None,
    "token_healing": False,
    "stop_strings": [],
    "max_time": None,
}
RULE_SETTINGS = {field.name for field in dataclasses.fields(Rules)} - {"end_ids", "forced_tokens"}
RULE_SETTINGS |= {"bad_words_ids", "suppress_tokens"}


def generation_settings(files: ModelFiles, config: Settings) -> Settings:
    """The settings of generation_config.json; or as in transformers, without that file, of config.json.

    Tokens that this file lacks come from config.json too.
    """
    config = config.with_defaults(**config.section("text_config").values)
    if GENERATION_FILE not in files:
        return config
    tokens = {name: config.values[name] for name in _TOKENS if name in config}
    return Settings(files.json(GENERATION_FILE), GENERATION_FILE).with_defaults(**tokens)


def token_ids(settings: Settings, name: str) -> tuple[int, ...]:
    """The ids of a setting that holds one id, a list of them, or none."""
    value = settings.values.get(name)
    return tuple(one for one in (value if isinstance(value, list) else [value]) if type(one) is int)


def other_methods(settings: Settings) -> list[str]:
    """The settings that ask for more than beam search or greedy decoding under `Rules`."""
    return [name for name, idle in _OTHER_METHODS.items() if settings.values.get(name, idle) != idle]


def read_search(settings: Settings, decoder: StackConfig, overrides: Mapping[str, Any]) -> Search:
    """How an encoder-decoder translates."""
    settings = Settings({**settings.values, **overrides}, settings.file)
    settings = settings.with_defaults(decoder_start_token_id=settings.values.get("bos_token_id"))

    def token(name: str) -> int:
        if name not in settings:
            raise InputError(f"{settings.file} lacks the setting {name}.")
        value = settings.values[name]
        ids = _ids(settings, name, value if isinstance(value, list) else [value], decoder.vocabulary_size)
        return ids[0] if len(ids) == 1 else settings.refuse(name, f"single ids below {decoder.vocabulary_size}")

    end_id, first_id = (
        token("eos_token_id"),
        token("forced_bos_token_id") if "forced_bos_token_id" in settings else None,
    )
    rules = read_rules(settings, decoder.vocabulary_size, (end_id,))
    # Beam search bans single tokens by itself, and faster.
    bans = [(phrase, bias) for phrase, bias in rules.sequence_bias if len(phrase) == 1 and bias == -math.inf]
    rules = dataclasses.replace(rules, sequence_bias=tuple(one for one in rules.sequence_bias if one not in bans))
    has_rules = rules != Rules(end_ids=(end_id,))
    early_stopping = settings.values.get("early_stopping", False)
    if early_stopping not in (False, True, "never"):
        settings.refuse("early_stopping", 'true, false and "never"')
    with_start = settings.integer("max_length", DEFAULT_LENGTH + 1, least=2)
    length = settings.integer("max_new_tokens", with_start - 1)
    return Search(
        start_id=token("decoder_start_token_id"),
        end_id=end_id,
        max_length=min(length, decoder.max_positions or length),
        beam_size=settings.integer("num_beams", Search.beam_size),
        length_penalty=settings.number("length_penalty", 1.0),
        banned_ids=tuple(sorted(phrase[0] for phrase, _ in bans)),
        first_id=first_id,
        renormalise=settings.flag("renormalize_logits", False),
        early_stopping="never" if early_stopping == "never" else bool(early_stopping),
        rules=dataclasses.replace(rules, forced_tokens=int(first_id is not None)) if has_rules else None,
        other_method=" and ".join(other_methods(settings)) or None,
    )


def read_rules(settings: Settings, vocabulary_size: int, end_ids: tuple[int, ...]) -> Rules:
    def ids(name: str, listed: Any) -> tuple[int, ...]:
        return _ids(settings, name, listed if isinstance(listed, list) and listed else [listed], vocabulary_size)

    def penalty(name: str) -> float:
        return value if (value := settings.number(name, 1)) > 0 else settings.refuse(name, "numbers above 0")

    biases = {}
    for entry in settings.items("sequence_bias"):
        phrase, bias = _with_number(settings, "sequence_bias", entry, "[[ids], bias] for each phrase")
        biases[ids("sequence_bias", phrase)] = bias
    banned = {ids("bad_words_ids", word) for word in settings.items("bad_words_ids")} - {(end,) for end in end_ids}
    banned |= {ids("suppress_tokens", one) for one in settings.items("suppress_tokens")}
    decay = None
    if (name := "exponential_decay_length_penalty") in settings:
        start, factor = _with_number(settings, name, settings.items(name), "[start, factor]")
        decay = (start, factor) if type(start) is int else settings.refuse(name, "[start, factor]")
    first = _ids(settings, "begin_suppress_tokens", settings.items("begin_suppress_tokens"), vocabulary_size)
    return Rules(
        end_ids=end_ids,
        sequence_bias=tuple(sorted((biases | dict.fromkeys(banned, -math.inf)).items())),
        repetition_penalty=penalty("repetition_penalty"),
        encoder_repetition_penalty=penalty("encoder_repetition_penalty"),
        no_repeat_ngram_size=settings.integer("no_repeat_ngram_size", 0, least=0),
        encoder_no_repeat_ngram_size=settings.integer("encoder_no_repeat_ngram_size", 0, least=0),
        min_length=0 if "min_new_tokens" in settings else settings.integer("min_length", 0, least=0),
        min_new_tokens=settings.integer("min_new_tokens", 0, least=0),
        exponential_decay_length_penalty=decay,
        begin_suppress_tokens=first,
    )


def _ids(settings: Settings, name: str, listed: list[Any], vocabulary_size: int) -> tuple[int, ...]:
    if not all(type(one) is int and 0 <= one < vocabulary_size for one in listed):
        settings.refuse(name, f"single ids below {vocabulary_size}")
    return tuple(listed)


def _with_number(settings: Settings, name: str, pair: Any, form: str) -> tuple[Any, float]:
    if not isinstance(pair, list) or len(pair) != 2 or type(pair[1]) not in (int, float):
        settings.refuse(name, form)
    return pair[0], float(pair[1])
