"""A command: its flags, their help, and their parsing. Flags never touch absl's global registry."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from absl import flags

from geomjax.errors import InputError

from ..options import check_rules
from .flag_files import with_flag_files

Flags = dict[str, dataclasses.Field]  # By name, each as `options.flag` makes it.
Options = TypeVar("Options")

_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}
_INPUTS = (
    *("table", "join", "study", "manifest", "model", "models", "operator", "comet"),
    *("input", "dev", "test", "calibration", "keys", "dev_keys", "test_keys"),
)


@dataclasses.dataclass(frozen=True)
class Command:
    """A row of the table of commands.

    Attributes:
        run: Does the work, given the parsed flags.
        flags: Those that it takes.
        required: The flags that must be given. "input|choice" asks for either.
        help: A summary line, then examples.
        resumes: Whether, run again, it goes on from what it had saved.
    """

    run: Callable[[flags.FlagValues], None]
    flags: Flags
    required: Sequence[str]
    help: str
    resumes: bool = False

    def define_flags(self, flag_values: Any) -> None:
        for name, field in self.flags.items():
            rules, default = field.metadata, field.default
            define = flags.DEFINE_multi_string if rules.get("repeated") else _DEFINE[rules.get("kind", type(default))]
            value: Any = list(default) if isinstance(default, tuple) else default
            define(name, value, _help_of(field), flag_values=flag_values)

    def parse(self, arguments: Sequence[str]) -> Any:
        """The checked flags of a command line, which begins with the command's name."""
        (name, *rest), flag_values = arguments, flags.FlagValues()
        self.define_flags(flag_values)
        listed = ["table"] if "join" in self.flags else []  # The commands for any table take several.
        stray = flag_values([name, *with_flag_files(rest, single=self._single_inputs(), listed=listed)])[1:]
        if stray:
            raise InputError(f"unexpected argument {stray[0]!r}. Write each as --flag=value: see {name} --help.")
        for first, *others in self.alternatives():
            if not any(_is_given(flag_values[one].value) for one in (first, *others)):
                instead = "".join(f" Or give --{other}." for other in others)
                raise InputError(f"--{first} is missing. {_help_of(self.flags[first])}{instead}")
        for flag, field in self.flags.items():
            check_rules(f"--{flag}", flag_values[flag].value, field.metadata)
        return flag_values

    def usage(self, name: str) -> str:
        """What --help prints."""
        lines = [f"usage: geomjax {name} [--flag=value ...]", "", self.help.strip(), "", "Flags:"]
        required = {first: "".join(f", or --{other}" for other in others) for first, *others in self.alternatives()}
        for flag, field in self.flags.items():
            default = "" if field.default in (None, (), "") else f" Default: {_as_typed(field.default)}."
            lines.append(f"  --{flag}" + (f" (required{required[flag]})" if flag in required else ""))
            lines.append(flags.text_wrap(_help_of(field) + default, length=100, indent=" " * 6))
        return "\n".join([*lines, "  --flagfile", "      Read further flags from this file, one a line."])

    def alternatives(self) -> list[list[str]]:
        """For each requirement, the flags of which any one meets it."""
        return [names.split("|") for names in self.required]

    def _single_inputs(self) -> list[str]:
        """The flags that name one input. Where there is a model, so does --run; elsewhere it is a column."""
        names = [*_INPUTS, "run"] if "model" in self.flags else _INPUTS
        return [name for name in names if name in self.flags and not self.flags[name].metadata.get("repeated")]


def flags_of(*kinds: type) -> Flags:
    """The fields of these dataclasses of options."""
    return {field.name: field for kind in kinds for field in dataclasses.fields(kind)}


def read_options(kind: type[Options], flag_values: Any, defaults: Mapping[str, Any] | None = None) -> Options:
    """Options from the flags of their names. `defaults` stand in for those that were not given."""
    values = {}
    for name, field in flags_of(kind).items():
        if name not in flag_values:
            continue
        value = flag_values[name].value
        if defaults and name in defaults and not flag_values[name].present:
            check_rules(f"--{name}", value := defaults[name], field.metadata)
        values[name] = tuple(value) if isinstance(value, list) else value
    return kind(**values)


def _is_given(value: Any) -> bool:
    """A switch that is off or an empty text is not, but a zero is."""
    return bool(value) or isinstance(value, float)


def _help_of(field: dataclasses.Field) -> str:
    rules = field.metadata
    return rules["help"] + (f" Choices: {', '.join(rules['choices'])}." if "choices" in rules else "")


def _as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
