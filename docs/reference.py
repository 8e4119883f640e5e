"""Writes docs/flags.md from the commands' help, and docs/python.md from the source: `make docs`."""

import ast
import importlib
import inspect
import pathlib
import textwrap
from collections.abc import Iterator
from typing import Any

import geomjax
from geomjax.experiments import cli

FOLDER = pathlib.Path(__file__).parent
# The public modules, and what each is for. Their public names are those in `__all__`.
MODULES = {
    "geomjax.stats": "[statistics](statistics.md) on any DataFrame, without JAX",
    "geomjax.checkpoints": "reading and writing [models](models.md) and operators",
    "geomjax.models": "the Flax module, its configs and inputs, and the sites of [an intervention](interventions.md)",
    "geomjax.interventions": "[ablating, patching and reading](interventions.md) on token ids",
    "geomjax.decomposition": "[terms](decompose.md) as pure functions, for `jit`, `vmap` and `grad`",
    "geomjax.attribution": "[a logit by token or by neuron](attribution.md), as pure functions",
    "geomjax.schemes": "the [built-in schemes](decompose.md#schemes)",
    "geomjax.ledger": "[a scheme of your own](extending.md#a-scheme), and what it is told",
    "geomjax.indicators": "[how a term lies against its embedding](decompose.md#indicators)",
    "geomjax.similarity": "[how alike two models' vectors and predictions are](similarity.md#measures)",
    "geomjax.matching": "[matching heads or neurons](similarity.md#heads-and-neurons) between runs",
    "geomjax.beam_search": "translation in one compiled loop",
    "geomjax.relations": "[a relation's operator](relations.md#method), as a pytree",
    "geomjax.directional": "measuring and editing the [parallel and perpendicular parts](edits.md) of updates",
    "geomjax.experiments.analyses": "[an analysis of your own](extending.md#an-analysis)",
    "geomjax.experiments.study_report": "[a study's report](report.md), from its tables",
    "geomjax.experiments.dissection": "[an encoder's terms](dissection.md) by layer, and probes on them",
    "geomjax.experiments.relating": "[linear relations](relations.md) on text",
    "geomjax.experiments.compressing": "[compression](compression.md), and the direction of its error",
}
# Classes that calls return, and that nobody needs to import.
RETURNED = (
    "geomjax.experiments.analyses.library.Runs",
    "geomjax.experiments.inference.terms.result.Result",
    "geomjax.experiments.inference.terms.result.LogitTerms",
    "geomjax.experiments.inference.terms.attribution.Attribution",
    "geomjax.experiments.inference.terms.explanation.Explanation",
    "geomjax.models.transformer.Output",
)
_INTERNAL = ("replace", "within", "choosing", "resume", "read_prefix", "decode_state", "held_logit")  # Methods.
_PYTHON = """\
These names keep working in every later version, as does `geomjax.experiments.lm_eval.GeomjaxLM`. Everything else is
internal. A mistake raises `geomjax.errors.InputError`, or `TableError` in the statistics. `make docs` writes this page
from the source."""


def flags_page() -> str:
    parts = [
        "# Flags",
        "`make docs` writes this page from each command's `--help`. See also [what they share](commands.md).",
        "\n".join(f"- [`{name}`](#{name}): {one.help.splitlines()[0]}" for name, one in cli.COMMANDS.items()),
    ]
    for name, command in cli.COMMANDS.items():
        parts += [f"## {name}", f"```text\n{command.usage(name)}\n```"]
    return "\n\n".join(parts) + "\n"


def python_page() -> str:
    front = {"geomjax": "loading, training and analysing, and [what these return](#what-calls-return)"}
    contents = [f"- [`{path}`](#{path.replace('.', '')}): {use}" for path, use in (front | MODULES).items()]
    parts = ["# Python reference", _PYTHON, "\n".join(contents), *_section("geomjax", list(geomjax._HOMES))]
    parts.append("## What calls return")
    for module, _, name in (path.rpartition(".") for path in RETURNED):
        parts += _entries(name, getattr(importlib.import_module(module), name))
    for path in MODULES:
        parts += _section(path, importlib.import_module(path).__all__)
    return "\n\n".join(parts) + "\n"


def _section(path: str, names: list[str]) -> Iterator[str]:
    yield f"## {path}"
    yield textwrap.fill(", ".join(f"`{name}`" for name in names), 120)
    for name in names:
        yield from _entries(name, getattr(importlib.import_module(path), name))


def _entries(name: str, thing: Any) -> Iterator[str]:
    """Of a function, or of a class and its own documented members. Constants and aliases of types have no docstring."""
    if not getattr(thing, "__module__", "").startswith("geomjax") or not callable(thing):
        return
    text = inspect.cleandoc(thing.__doc__ or "")
    if text.startswith(f"{name}("):  # Python made this one up.
        text = ""
    yield _entry(name, _declaration(thing) if inspect.isclass(thing) else _call(name, thing), text)
    for key in vars(thing) if inspect.isclass(thing) else ():
        member = getattr(thing, key, None)
        if key[0] == "_" or key in _INTERNAL or not member.__doc__:
            continue
        if isinstance(member, property):
            yield _entry(f"{name}.{key}", inspect.cleandoc(member.__doc__))
        elif inspect.isroutine(member):
            yield from _entries(f"{name}.{key}", member)


def _entry(name: str, *paragraphs: str) -> str:
    return f"### {name}\n\n```text\n" + "\n\n".join(filter(None, paragraphs)) + "\n```"


def _declaration(kind: type) -> str:
    """The class's name and its public fields, as its source has them, with their comments."""
    lines = inspect.getsource(kind).splitlines()
    (node,) = ast.parse("\n".join(lines)).body
    assert isinstance(node, ast.ClassDef)
    shown = [f"class {kind.__name__}"]
    bases = [base for base in kind.__bases__ if base.__module__.startswith("geomjax")]
    if inherited := ", ".join(name for base in bases for name in getattr(base, "__dataclass_fields__", ())):
        shown += textwrap.wrap(f"Inherited: {inherited}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8)
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and not ast.unparse(field.target).startswith("_"):
            first = field.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            shown += lines[first : field.end_lineno]
    return "\n".join(shown)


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
