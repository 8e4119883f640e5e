"""Flags from the fields of a settings dataclass, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from absl import flags

from ..options import check_rules

Settings = TypeVar("Settings")

_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}


def define(kind: type, flag_values: flags.FlagValues) -> None:
    for field in dataclasses.fields(kind):
        rules, default = field.metadata, field.default
        define: Any = flags.DEFINE_multi_string if rules.get("repeated") else _DEFINE[rules.get("kind", type(default))]
        choices = f" Choices: {', '.join(rules['choices'])}." if "choices" in rules else ""
        default = list(default) if isinstance(default, tuple) else default
        define(field.name, default, rules["help"] + choices, flag_values=flag_values)


def read(kind: type[Settings], flag_values: flags.FlagValues, defaults: Mapping[str, Any] | None = None) -> Settings:
    """`defaults` stand in for the flags that were not given."""
    values = {}
    for field in dataclasses.fields(kind):  # pyright: ignore[reportArgumentType]
        given = flag_values[field.name]
        value = given.value if given.present or not defaults else defaults.get(field.name, given.value)
        values[field.name] = tuple(value) if isinstance(value, list) else value
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None:
                check_rules(f"--{field.name}", item, field.metadata)
    return kind(**values)
