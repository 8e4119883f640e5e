"""Options are dataclasses whose fields are flags. These are the parts that they share. Loads nothing heavy."""

import dataclasses
import math
import os
import pathlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from geomjax.errors import InputError

if TYPE_CHECKING:
    from .decomposing.model import Model

MOST_REPEATS = 10_000  # Of seeds or trials, and of the numbers in a range.
RANGES = "A list, whose items may be ranges such as 5-8, or FIRST:LAST:STEP."


def flag(default: Any, help: str, **rules: Any) -> Any:
    """`rules`: `least`, `below`, `choices`, `repeated`, or `kind` where the default is None.

    Results that were begun before a flag existed are taken to have its default, so that must be the old behaviour.
    """
    return dataclasses.field(default=default, metadata={"help": help, **rules})


def repeats(default: int, help: str) -> Any:
    return flag(default, help, least=1, below=MOST_REPEATS + 1)


def check_rules(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if "choices" in rules and value not in rules["choices"]:
        raise InputError(f"{name} cannot be {value!r}. Choose from {', '.join(rules['choices'])}.")
    if "least" in rules and not rules["least"] <= value < rules.get("below", math.inf):
        below = f" and below {rules['below']}" if "below" in rules else ""
        raise InputError(f"{name}={value} is out of range. Make it at least {rules['least']}{below}.")


def checked(kind: type, given: Mapping[str, Any], allowed: Collection[str] = ()) -> dict[str, Any]:
    """A library call's keywords, held to the rules of their flags. Those that are None are left out."""
    rules = {field.name: field.metadata for field in dataclasses.fields(kind) if field.name in allowed or not allowed}
    for name, value in given.items():
        if name not in rules:
            raise InputError(f"there is no option {name!r}. Choose from {', '.join(rules)}.")
        if value is not None:
            check_rules(name, value, rules[name])
    return {name: value for name, value in given.items() if value is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelChoice:
    model: str = flag("", "A Hugging Face name or folder; or a study's folder, with --run.")
    revision: str | None = flag(None, "The branch, tag or commit of a Hugging Face model.", kind=str)
    run: str | None = flag(None, "A study's run, as its tables name it.", kind=str)
    step: int | None = flag(None, "That run's checkpoint. Default: the last.", kind=int)

    @property
    def short_name(self) -> str:
        return self.run or pathlib.PurePath(self.model).name or self.model

    def load(self, dtype: str = "float32") -> "Model":
        from .decomposing.model import load

        return load(self.model, revision=self.revision, run=self.run, step=self.step, dtype=dtype)


def name_and_path(given: str, name_of: Callable[[str], str]) -> tuple[str, str]:
    """Of NAME=PATH, or of a path alone, which may itself hold an equals sign."""
    name, _, path = given.partition("=")
    return (name, path) if name and path and not os.path.exists(os.path.expanduser(given)) else (name_of(given), given)


def numbers(name: str, items: Sequence[str]) -> list[float]:
    """The distinct numbers of a flag, in the order given. A range includes its last."""
    found: list[float] = []
    for item in items:
        try:
            parts = [float(part) for part in re.split(r":|(?<=[\d ])-", str(item).strip())]
            first, last, step = parts * 2 + [1] if len(parts) == 1 else [*parts, 1] if len(parts) == 2 else parts
            count = math.floor((last - first) / step + 1e-9) + 1
        except (ValueError, ZeroDivisionError, OverflowError):
            first = step = count = 0
        if first < 0 or step <= 0 or not 0 < count <= MOST_REPEATS:
            raise InputError(f"--{name} cannot hold {item!r}. Give numbers from 0 up, or ranges such as 5-8 or 0:12:2.")
        found += [round(first + index * step, 9) for index in range(count)]
    if not found:
        raise InputError(f"--{name} is empty. Give at least one number.")
    return list(dict.fromkeys(found))


def whole_numbers(name: str, items: Sequence[str], least: int = 0) -> list[int]:
    found = numbers(name, items)
    for number in found:
        if number % 1 or number < least:
            raise InputError(f"--{name} cannot hold {number:g}. Give whole numbers from {least} up.")
    return [int(number) for number in found]
