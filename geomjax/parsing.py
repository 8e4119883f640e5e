"""Parses paths, and what geomjax itself stored. Loads nothing heavy, so that checkpoints and reports can share it."""

import json
from typing import Any

from geomjax.errors import InputError


def parse_json(content: bytes, origin: object) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(f"{origin} is damaged: {error}. Restore it from a copy.") from error


def is_url(path: object) -> bool:
    """Such as gs://bucket/folder."""
    return "://" in str(path)
