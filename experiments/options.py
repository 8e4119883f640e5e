"""Options are dataclasses whose fields are flags. These are the parts that they share. Loads nothing heavy."""

import dataclasses
import math
import os
import pathlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self, cast

from geomjax.errors import InputError

MOST_REPEATS = 10_000  # Of seeds or trials, and of the numbers in a range.
_KINDS = {int: "a whole number", float: "a number", bool: "True or False"}
_MULTILINGUAL = "Only for M2M100, NLLB and mBART, in the model's own code, such as"
_FOR_EACH = "Once for all models, or once for each."
FORMATS = "Plain text, TSV, CSV, JSON Lines, Parquet, WMT's SGML or XML, or TMX; FILE:COLUMN chooses a column."
RANGES = "A list, whose items may be ranges such as 5-8, or FIRST:LAST:STEP."
PAPER = "Also write paper/: LaTeX tables, figures one column wide with their data, and a methods paragraph."
DROP_FAILED = "Give p-values and next-seed intervals although runs failed: of the survivors."


def flag(default: Any, help: str, **rules: Any) -> Any:
    """A field of an options dataclass, which becomes a flag and a keyword.

    `rules` may hold `least`, `below`, `choices` and `repeated`; `kind`, where the default is None; `file=True` for an
    input, which is known by its content; and `decides=False` for a flag that changes results by rounding at most.

    Results that were begun before a flag existed are taken to have its default, so that must be the old behaviour.
    """
    return dataclasses.field(default=default, metadata={"help": help, **rules})


def repeats(default: int, help: str) -> Any:
    return flag(default, help, least=1, below=MOST_REPEATS + 1)


def check_rules(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    """Holds an option's value, or each of a list of them, to the rules of its flag. None means that it is not given."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if item is None:
            continue
        if "choices" in rules and item not in rules["choices"]:
            raise InputError(f"{name} cannot be {item!r}. Choose from {', '.join(rules['choices'])}.")
        if "least" in rules and not rules["least"] <= item < rules.get("below", math.inf):
            below = f" and below {rules['below']}" if "below" in rules else ""
            raise InputError(f"{name}={item} is out of range. Make it at least {rules['least']}{below}.")


def from_keywords(kind: type, given: Mapping[str, Any], allowed: Collection[str] = ()) -> Any:
    """Options from a library call, held to the rules of their flags. `allowed` names those that it takes, if not all.

    Values may be numbers, paths and lists where a flag takes text. None leaves the default.
    """
    fields = {field.name: field for field in dataclasses.fields(kind) if field.name in allowed or not allowed}
    values = {}
    for name, value in given.items():
        if name not in fields:
            raise InputError(f"there is no option {name!r}. Choose from {', '.join(fields)}.")
        if value is not None:
            values[name] = _as_flag(value, fields[name])
            check_rules(name, values[name], fields[name].metadata)
    return kind(**values)


def _as_flag(value: Any, field: dataclasses.Field) -> Any:
    """A Python value in the type of its flag."""
    expected: Any = field.metadata.get("kind", type(field.default))
    texts = [str(item) for item in (value if isinstance(value, list | tuple | range) else [value])]
    if expected is str:
        return ",".join(texts)
    if expected is tuple and field.name in ("run", "step"):
        return (",".join(texts),)
    if expected is tuple:
        return tuple(texts if field.metadata.get("repeated") else ",".join(texts).split(","))
    if not isinstance(value, Integral if expected in (int, bool) else Real):
        raise InputError(f"{field.name} must be {_KINDS[expected]}, not {value!r}.")
    return cast(Any, expected)(value)


def flags_with(options: Any, rule: str, value: bool) -> list[str]:
    """The names of the flags that declare this rule."""
    return [field.name for field in dataclasses.fields(options) if field.metadata.get(rule) is value]


# The weights decide the results, and are compared by their digest, whatever they are called.
MODEL_FLAGS = ("model", "revision", "run", "step")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    out: str = flag("", "The folder to write to. The same command resumes there.", decides=False)
    overwrite: bool = flag(
        False, "Replace this command's results in --out, once the new ones are whole. Others never are.", decides=False
    )
    paper: bool = flag(False, PAPER, decides=False)
    drop_failed: bool = flag(False, DROP_FAILED, decides=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelChoice:
    model: str = flag(
        "", "A Hugging Face name or folder, Marian's .npz or its folder, a study, or a table of models.", decides=False
    )
    revision: str | None = flag(None, "The branch, tag or commit of a Hugging Face model.", kind=str, decides=False)
    run: str | None = flag(None, "Of a study or a table: a run's name, several, or all.", kind=str, decides=False)
    step: int | str | None = flag(
        None,
        "Their checkpoints: last (the default; the last that all have), final (each run's own last), all, or N,M.",
        kind=str,
        decides=False,
    )

    def __post_init__(self) -> None:
        if isinstance(self.step, str) and self.step.isdecimal():
            object.__setattr__(self, "step", int(self.step))

    @property
    def short_name(self) -> str:
        return self.run or pathlib.PurePath(self.model).name or self.model


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnalysisOptions(Output, ModelChoice):
    """The flags of every analysis: which models, and where to write. A subclass adds its own with `flag`."""

    # They decide results, but a table may give them too, so the driver compares those that the model was loaded with.
    source_language: str | None = flag(None, f"{_MULTILINGUAL} fr, fra_Latn or fr_XX.", kind=str, decides=False)
    target_language: str | None = flag(None, f"{_MULTILINGUAL} en, eng_Latn or en_XX.", kind=str, decides=False)

    def choices(self) -> list[ModelChoice]:
        return [self]

    def choosing(self, choice: ModelChoice) -> Self:
        """The same options, for another model."""
        return dataclasses.replace(self, **{name: getattr(choice, name) for name in MODEL_FLAGS})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LargeModelOptions(AnalysisOptions):
    """For analyses that use the weights only through the model."""

    dtype: str = flag(
        "float32",
        "The type of the weights. Under bfloat16 they take half the memory, and all is still computed in float32.",
        choices=("float32", "float64", "bfloat16"),
    )
    shard: bool = flag(False, "Split the weights among this host's devices, in place of a copy on each.", decides=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeveralModels(Output):
    """For analyses that compare the models of a repeated --model."""

    model: tuple[str, ...] = flag(
        (),
        "A Hugging Face name or folder, a study, or a table of models. Repeat it to compare them.",
        repeated=True,
        decides=False,
    )
    revision: tuple[str, ...] = flag(
        (), f"A Hugging Face branch, tag or commit. {_FOR_EACH}", repeated=True, decides=False
    )
    run: tuple[str, ...] = flag(
        (), f"A study's run, several with commas, or all. {_FOR_EACH}", repeated=True, decides=False
    )
    step: tuple[str, ...] = flag(
        (), f"Its checkpoints: last (the default), all, or N,M. {_FOR_EACH}", repeated=True, decides=False
    )

    def choices(self) -> list[ModelChoice]:
        given = {name: getattr(self, name) for name in MODEL_FLAGS}
        count = max(map(len, given.values()))
        for name, values in given.items():
            if len(values) not in (0, 1, count):
                raise InputError(
                    f"--{name} is given {len(values)} times for {count} models. Give it once, or for each."
                )
        each: list[dict[str, Any]] = [
            {name: values[number % len(values)] or None for name, values in given.items() if values}
            for number in range(count)
        ]
        return [ModelChoice(**flags) for flags in each]

    def choosing(self, choice: ModelChoice) -> Self:
        """The same options, for this model alone."""
        values = {name: getattr(choice, name) for name in MODEL_FLAGS}
        return dataclasses.replace(
            self, **{name: () if value is None else (str(value),) for name, value in values.items()}
        )


def name_and_path(given: str, name_of: Callable[[str], str]) -> tuple[str, str]:
    """Splits NAME=PATH, or names a path alone, which may itself hold an equals sign."""
    name, _, path = given.partition("=")
    return (name, path) if name and path and not os.path.exists(os.path.expanduser(given)) else (name_of(given), given)


def numbers(name: str, items: Sequence[str]) -> list[float]:
    """The distinct numbers of a flag, in the order given. A range includes its last."""
    found: list[float] = []
    for item in items:
        try:
            parts = [float(part) for part in re.split(r":|(?<=[\d ])-", str(item).strip())]
            first = parts[0]
            last = parts[1] if len(parts) > 1 else first
            (step,) = parts[2:] or [1]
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
