"""The `geomjax` command: picks a subcommand, parses its flags, and turns mistakes into one message."""

import difflib
import importlib
import logging
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from absl import flags

import geomjax
from geomjax.errors import InputError

from . import commands
from .commands._flag_files import with_flag_files

_HELP = {"--help", "-h", "-help"}
_INPUTS = (
    *("table", "join", "study", "manifest", "model", "models", "operator", "comet"),
    *("input", "dev", "test", "calibration", "keys", "dev_keys", "test_keys"),
)


def main() -> NoReturn:
    _repeat_lost_interrupts()
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit status."""
    _log_to_stderr()
    try:
        dispatch(arguments)
    except KeyboardInterrupt:
        again = "resumes from there" if arguments and arguments[0] in commands.RESUMABLE else "starts it again"
        print(f"\ngeomjax: stopped. What was saved is kept, and the same command {again}.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not _is_users_mistake(error):
            raise
        print(f"geomjax: {error}", file=sys.stderr)
        return 2
    return 0


def dispatch(arguments: Sequence[str]) -> None:
    """Runs one command line, and lets any mistake be raised."""
    if len(arguments) == 2 and arguments[0] == "help":
        arguments = [arguments[1], "--help"]
    if not arguments or arguments[0] in _HELP | {"help"}:
        print(_overview())
        return
    if arguments[0] == "--version":
        print(geomjax.__version__)
        return
    if _HELP.intersection(arguments[1:]):
        print(_command_help(*_with_flags(arguments[0])))
        return
    command, flag_values = parse(arguments)
    command.run(flag_values)


def parse(arguments: Sequence[str]) -> tuple[ModuleType, flags.FlagValues]:
    (name, command, flag_values), rest = _with_flags(arguments[0]), arguments[1:]
    listed = ["table"] if "join" in flag_values else []  # The commands for any table take several.
    stray = flag_values([name, *with_flag_files(rest, single=_single_inputs(flag_values), listed=listed)])[1:]
    if stray:
        raise InputError(f"unexpected argument {stray[0]!r}. Write each as --flag=value: see {name} --help.")
    for first, *others in _required(command):
        if not any(flag_values[one].value for one in (first, *others)):
            instead = "".join(f" Or give --{other}." for other in others)
            raise InputError(f"--{first} is missing. {_summary(flag_values[first])}{instead}")
    return command, flag_values


def _with_flags(name: str) -> tuple[str, ModuleType, flags.FlagValues]:
    name, flag_values = name.replace("-", "_"), flags.FlagValues()
    command = _load_command(name)
    command.define_flags(flag_values)
    return name, command, flag_values


def _single_inputs(flag_values: flags.FlagValues) -> list[str]:
    """The flags that name one input. Where there is a model, so does --run; elsewhere it is a column."""
    names = [*_INPUTS, "run"] if "model" in flag_values else _INPUTS
    return [name for name in names if name in flag_values and not isinstance(flag_values[name], flags.MultiFlag)]


def _required(command: ModuleType) -> list[tuple[str, ...]]:
    return [(one,) if isinstance(one, str) else one for one in command.REQUIRED]


def _summary(flag: flags.Flag) -> str:
    return flag.help.split(";\n")[0]  # absl appends a line of its own to repeatable flags.


def _is_users_mistake(error: Exception) -> bool:
    from ..stats.errors import TableError  # Loads pandas, so only once something has gone wrong.

    return isinstance(error, InputError | TableError | flags.Error | OSError)


def _command_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(commands.__path__) if module.name[0] != "_"]


def _load_command(name: str) -> ModuleType:
    if name not in _command_names():
        near = difflib.get_close_matches(name, _command_names(), n=1)
        hint = f"Did you mean {near[0]}?" if near else "See geomjax --help."
        raise InputError(f"there is no command {name!r}. {hint}")
    return importlib.import_module(f"{commands.__name__}.{name}")


def _overview() -> str:
    names, lines = _command_names(), ["usage: geomjax COMMAND [--flag=value ...]; COMMAND --help shows its flags."]
    listed = [name for group in commands.GROUPS.values() for name in group]
    for title, group in (commands.GROUPS | {"Others": [name for name in names if name not in listed]}).items():
        rows = [f"  {name:<13}{(_load_command(name).__doc__ or '').splitlines()[0]}" for name in group if name in names]
        if title == commands.BRIEFLY:
            rows = [f"  {', '.join(group)}"]
        lines += [title, *rows] if rows else []
    return "\n".join(lines)


def _command_help(name: str, command: ModuleType, flag_values: flags.FlagValues) -> str:
    lines = [f"usage: geomjax {name} [--flag=value ...]", "", (command.__doc__ or "").strip(), "", "Flags:"]
    required = {first: "".join(f", or --{other}" for other in others) for first, *others in _required(command)}
    for flag_name in flag_values:
        flag = flag_values[flag_name]
        unquoted = str(flag.default_as_str)[1:-1]
        default = "" if flag.default in (None, [], "") else f" Default: {unquoted}."
        lines.append(f"  --{flag_name}" + (f" (required{required[flag_name]})" if flag_name in required else ""))
        lines.append(flags.text_wrap(_summary(flag) + default, length=100, indent=" " * 6))
    return "\n".join([*lines, "  --flagfile", "      Read further flags from this file, one a line."])


def _repeat_lost_interrupts() -> None:
    """Python drops a Ctrl-C that lands in a finaliser, or in the callback that JAX gives the garbage collector."""
    usual = sys.unraisablehook

    def hook(event: Any) -> None:
        if isinstance(event.exc_value, KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()  # Raised here, it would be dropped too.
        else:
            usual(event)

    sys.unraisablehook = hook


def _log_to_stderr() -> None:
    """A warning is given once, though a report makes many calls on one table, and a set has many runs."""
    logger, handler, given = logging.getLogger("geomjax"), logging.StreamHandler(sys.stderr), set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        is_repeat = record.getMessage() in given
        given.add(record.getMessage())
        return not is_repeat

    handler.addFilter(is_new)
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
