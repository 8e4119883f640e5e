"""Prompts whose next token is known, from JSON Lines."""

import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from geomjax.errors import InputError

from .records import Record, read_records

_LAYOUT = 'Write each prompt as {"text": "...", "answer": " Mary", "versus": " John", "other": "..."}.'


class Prompt(NamedTuple):
    line: int
    text: str  # For an encoder-decoder, the start of the target, which may be empty.
    answer: str
    versus: str | None = None
    other: str | None = None  # The text to patch from.
    source: str | None = None
    other_source: str | None = None


def read_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """Further keys are ignored, unless they look misspelt. White space is kept, since it is part of a token."""
    return _prompts(read_records(path, _LAYOUT), str(path), f"{path}, line")


def prompts_from(given: Any) -> list[Prompt]:
    """From a dict, or a list of dicts, with the keys of a file's lines."""
    records = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(record, Mapping) for record in records):
        raise InputError(f"prompts are a dict, or a list of dicts. {_LAYOUT}")
    return _prompts(enumerate(map(dict, records)), "the list", "prompt")


def _prompts(records: Iterable[tuple[int, Record]], name: str, where: str) -> list[Prompt]:
    prompts = [_prompt(record, number, f"{where} {number}") for number, record in records]
    if not prompts:
        raise InputError(f"{name} holds no prompts. {_LAYOUT}")
    for key in Prompt._field_defaults:
        lacking = [one.line for one in prompts if getattr(one, key) is None]
        if 0 < len(lacking) < len(prompts):
            raise InputError(f"{where} {lacking[0]}: {key} is missing. Give it for every prompt, or for none.")
    return prompts


def _prompt(record: Record, number: int, where: str) -> Prompt:
    fields = {key: record.get(key) for key in Prompt._fields[1:]}
    absent = [key for key, value in fields.items() if value is None]
    for key in [key for key in record if key not in fields]:
        for meant in difflib.get_close_matches(key.lower(), absent, 1, cutoff=0.85):
            raise InputError(f"{where}: the key {key!r} is not read. Write it as {meant}, or give it another name.")
    for key, value in fields.items():
        if not isinstance(value, str) and (value is not None or key not in Prompt._field_defaults):
            raise InputError(f"{where}: {key} is {'missing' if value is None else 'not a text'}. {_LAYOUT}")
    return Prompt(number, **fields)  # pyright: ignore[reportArgumentType]
