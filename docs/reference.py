"""Writes docs/flags.md from the commands' flags, and docs/python.md from the docstrings: `make docs`."""

import importlib
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import geomjax
from geomjax.experiments import cli

FOLDER = pathlib.Path(__file__).parent
_INTERNAL = ("replace", "within", "choosing", "resume", "read_prefix", "decode_state", "held_logit")  # Methods.


def flags_page() -> str:
    parts = [
        "# Flags",
        "`make docs` writes this page from each command's `--help`. [Commands](commands.md) says what they share.",
    ]
    for name, command in cli.COMMANDS.items():
        parts += [f"## {name}", f"```text\n{command.usage(name)}\n```"]
    return "\n\n".join(parts) + "\n"


def python_page() -> str:
    parts = [
        "# Python docstrings",
        "`make docs` writes this page from the source. [The list of public names](api.md) says what each is for.",
        "## geomjax",
        *(entry for name in geomjax._HOMES for entry in _entries(name, getattr(geomjax, name))),
    ]
    for path in re.findall(r"^## `([\w.]+)`", (FOLDER / "api.md").read_text("utf-8"), re.MULTILINE):
        module = importlib.import_module(path)
        parts += [f"## {path}", *(entry for name in module.__all__ for entry in _entries(name, getattr(module, name)))]
    return "\n\n".join(parts) + "\n"


def _entries(name: str, thing: Any) -> Iterator[str]:
    """Of a function, or of a class and its own documented methods. Constants and aliases of types have no docstring."""
    if not getattr(thing, "__module__", "").startswith("geomjax") or not callable(thing):
        return
    is_class, text = inspect.isclass(thing), inspect.cleandoc(thing.__doc__ or "")
    if text.startswith(f"{name}("):  # Python made this one up.
        text = ""
    yield (
        f"### {name}\n\n```text\n"
        + "\n\n".join(filter(None, [f"class {name}" if is_class else _call(name, thing), text]))
        + "\n```"
    )
    for method in vars(thing) if is_class else ():
        member = getattr(thing, method, None)
        if method[0] != "_" and method not in _INTERNAL and inspect.isroutine(member) and member.__doc__:
            yield from _entries(f"{name}.{method}", member)


def _call(name: str, function: Any) -> str:
    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = ... if " at 0x" in repr(parameter.default) else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [plain(one) for one in inspect.signature(function).parameters.values() if one.name != "self"]
    call = name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return textwrap.fill(call, 116, subsequent_indent="    ")


PAGES = {"flags.md": flags_page, "python.md": python_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (FOLDER / file).write_text(page(), "utf-8")
