"""Finds a built-in by its name, or a user's own by its import path."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from geomjax.errors import InputError


def find_by_name(what: str, name: str, built_in: Mapping[str, Any]) -> Any:
    if name in built_in:
        return built_in[name]
    if ":" not in name:
        choices = ", ".join(built_in)
        raise InputError(f"there is no {what} {name!r}. Choose from {choices}, or give module:attribute.")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the {what} {name}: {error}. Is its folder on PYTHONPATH?") from error
