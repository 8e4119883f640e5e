"""Typed reading of config.json and its like."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from geomjax.errors import InputError
from geomjax.models.config import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "swish",
    "swish": "swish",
}


class Settings:
    """A setting that is absent or null takes its default. Without a default, it is refused by name."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.file = file
        self.nulls = values.keys() - self.values.keys()  # For the few settings where null is not the default.

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def integer(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._typed(name, default, (int,), "a whole number")
        if value < least:
            raise InputError(f"{self._quote(name)}, but it should be {least} or more.")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._typed(name, default, (int, float), "a number"))

    def flag(self, name: str, default: bool) -> bool:
        return self._typed(name, default, (bool,), "true or false")

    def text(self, name: str, default: str | None = None) -> str:
        return self._typed(name, default, (str,), "text")

    def items(self, name: str) -> list[Any]:
        return self._typed(name, [], (list,), "a list")

    def section(self, name: str) -> "Settings":
        return Settings(self._typed(name, {}, (dict,), "an object"), f"{name} in {self.file}")

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings(defaults | self.values, self.file)

    def head_width(self, width: str, heads: str) -> int:
        if self.integer(width) % self.integer(heads):
            raise InputError(f"{self._quote(width)}, which {heads} = {self.integer(heads)} does not divide.")
        return self.integer(width) // self.integer(heads)

    def activation(self, name: str, default: str) -> Activation:
        found = _ACTIVATIONS.get(self.text(name, default))
        return found or self.refuse(name, ", ".join(_ACTIVATIONS))

    def require(self, **implemented: Any) -> None:
        """Refuses any of these settings that is present with another value."""
        for name, value in implemented.items():
            if self.values.get(name, value) != value:
                self.refuse(name, json.dumps(value))

    def refuse(self, name: str, implemented: str) -> NoReturn:
        raise InputError(f"{self._quote(name)}, which is not implemented. geomjax reads only {implemented}.")

    def _typed(self, name: str, default: Any, types: tuple[type, ...], kind: str) -> Any:
        value = self.values.get(name, default)
        if value is None:
            raise InputError(f"{self.file} lacks the setting {name}.")
        if type(value) not in types:
            raise InputError(f"{self._quote(name)}, but it should be {kind}.")
        return value

    def _quote(self, name: str) -> str:
        value = json.dumps(self.values.get(name))
        return f"{self.file} has {name} = {value if len(value) < 80 else value[:77] + '...'}"
