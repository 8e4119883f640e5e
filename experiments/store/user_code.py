"""Knows a user's Python by what it says, so that saved work is not reused after it changes.

It follows a class or function to all of the user's that it names: helpers, base classes, modules and constants.
Comments, docstrings and layout do not count. Installed libraries are known by name alone. Loads no JAX.
"""

import argparse
import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import numbers
import pathlib
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

from geomjax.lookup import find_by_name

_CONTAINERS = (list, dict, set, collections.deque)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_CAPTURED = (types.FunctionType, functools.partial, numbers.Number, str, tuple)  # Not a library's caches.
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_KNOWN_BY_REPR = str | bytes | numbers.Number | range | slice | pathlib.PurePath | re.Pattern
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SPECIAL = re.compile(r"__\w+__|_abc_impl")  # Of such members of a class, only methods count.


def code_of(*objects: Any) -> dict[str, str] | None:
    """A digest of the user's code among these objects or "module:attribute" names, and the Python that it holds for.

    None if there is no such code.
    """
    found = [find_by_name("name", one, {}) if isinstance(one, str) and ":" in one else one for one in objects]
    found = [one for one in found if not isinstance(one, str)]
    homes = {getattr(one, "__module__", None) or "" for one in found}
    homes |= {one.partition(":")[0] for one in objects if isinstance(one, str) and ":" in one}
    packages = {home.partition(".")[0] for home in homes} - {"geomjax"}
    if not packages:
        return None
    survey = _Reader(packages, set())
    survey.describe(found)
    text = _Reader(packages, survey.written).describe(found)
    return {"digest": text, "python": "{}.{}".format(*sys.version_info)}


class _Reader:
    """Describes objects. It leaves out `state`: variables that the code itself writes to, as counters and caches."""

    def __init__(self, packages: set[str], state: set[tuple[str, str]]) -> None:
        self._packages, self._state = packages - set(sys.stdlib_module_names) | {"__main__"}, state
        self._seen: dict[int, tuple[Any, str]] = {}  # Holds each object, so that its id is not used again.
        self.written: set[tuple[str, str]] = set()  # How ("assigned" or "mutated"), and the name or .attribute.

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, _KNOWN_BY_REPR):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            self._seen[id(value)] = value, hashlib.sha256(repr(list(self._parts(value))).encode()).hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        describe = self.describe
        if isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield from self._class(value) if self._is_users(value.__module__) else [value.__qualname__]
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.MethodType):
            yield describe((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            yield describe((value.func, value.args, value.keywords))
        elif isinstance(value, property):
            yield describe(value.fget)
        elif isinstance(value, functools.cached_property):
            yield describe(value.func)
        elif isinstance(value, pd.DataFrame | pd.Series):
            yield value.to_csv()
        elif isinstance(value, Mapping):
            yield from ((describe(key), describe(one)) for key, one in value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(map(describe, value))
        elif isinstance(value, list | tuple | collections.deque):
            yield from map(describe, value)
        elif hasattr(value, "__array__"):
            yield self._array(value)
        elif inspect.isroutine(value) or hasattr(value, "__wrapped__"):  # Built in, static, cached, or under `jax.jit`.
            yield getattr(value, "__name__", ""), describe(getattr(value, "__wrapped__", None))
        else:
            yield describe(type(value)), describe(getattr(value, "__name__", None))
            if dataclasses.is_dataclass(value):
                yield from self._variables({one.name: getattr(value, one.name) for one in dataclasses.fields(value)})
            elif self._is_users(type(value).__module__) or isinstance(value, _NAMESPACES):
                yield from self._variables(getattr(value, "__dict__", {}))
            elif isinstance(value, flags.FlagHolder | enum.Enum):
                yield describe(value.value)

    def _array(self, value: Any) -> Any:
        if str(getattr(value, "dtype", "")).startswith("key<"):  # JAX's random keys show their numbers only so.
            return repr(value)
        array = np.asarray(value)
        if array.dtype == object:
            return self.describe(array.tolist())
        return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()

    def _class(self, kind: type) -> Iterator[Any]:
        yield self.describe(kind.__bases__)
        members = vars(kind).items()
        yield from self._variables(
            {name: one for name, one in members if not _SPECIAL.fullmatch(name) or inspect.isfunction(one)}
        )

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        closure = _closure(function)
        if not self._is_users(function.__globals__.get("__name__", "")):
            # A library's decorator or transformation, such as `jax.vmap`, holds the user's function.
            yield function.__code__.co_name
            yield from (self.describe(one) for one in closure.values() if isinstance(one, _CAPTURED))
            return
        steps = list(_instructions(function.__code__))
        self.written.update(_writes(function.__code__))
        for step in steps:
            yield step.opname, self.describe(step.arg if step.opcode in dis.hasjrel else step.argval)
        yield self.describe((function.__defaults__, function.__kwdefaults__))
        names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        named = {name: function.__globals__[name] for name in names if name in function.__globals__} | closure
        named |= {step.argval: self._imported(step.argval, function) for step in steps if step.opname == "IMPORT_NAME"}
        yield from self._variables(named, [""])
        attributes = {step.argval for step in steps if step.opname in (*_ATTRIBUTE_LOADS, "IMPORT_FROM")}
        yield from self._in_modules(named, attributes, set())

    def _in_modules(self, variables: Mapping[str, Any], attributes: set[str], seen: set[str]) -> Iterator[Any]:
        """Of the user's modules and absl flags among the variables, the members that have these names."""
        for _, module in sorted(variables.items()):
            if isinstance(module, flags.FlagValues):
                yield self.describe({name: module[name].value for name in sorted(attributes) if name in module})
            if isinstance(module, types.ModuleType) and module.__name__ not in seen and self._is_users(module.__name__):
                seen.add(module.__name__)
                members = {name: one for name, one in vars(module).items() if name in attributes}
                yield from self._variables(members, ["", "."])
                yield from self._in_modules(members, attributes, seen)

    def _variables(self, variables: Mapping[str, Any], prefixes: Sequence[str] = (".",)) -> Iterator[Any]:
        """`prefixes` say how code refers to them: as attributes, or with "" by name alone."""
        for name, value in sorted(variables.items()):
            writes = {how for how, written in self._state if written in [prefix + name for prefix in prefixes]}
            is_assigned = "assigned" in writes and not callable(value)
            is_mutated = "mutated" in writes and isinstance(value, _CONTAINERS)
            if not (is_assigned or is_mutated or name == "__file__"):
                yield name, self.describe(value)

    def _imported(self, name: str, function: types.FunctionType) -> types.ModuleType | None:
        """A module of the user's that a function imports when it runs, beside its own or at the top."""
        package = function.__globals__.get("__package__")
        for whole in [f"{package}.{name}".rstrip(".")] * bool(package) + [name] * bool(name):
            try:
                spec = importlib.util.find_spec(whole)
            except ImportError:
                continue
            if spec is not None:
                return importlib.import_module(whole) if self._is_users(whole, spec.origin) else None
        return None

    def _is_users(self, module: str, file: str | None = None) -> bool:
        """Whether it is in the package of what was asked about, or else is not installed."""
        package = module.partition(".")[0]
        if package in self._packages:
            return True
        path = pathlib.PurePath(file or getattr(sys.modules.get(module), "__file__", None) or "")
        is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
        return not (is_installed or package == "geomjax" or package in sys.stdlib_module_names)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not yet assigned.
            continue
    return found


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions inside it. A jump's `arg` is the number of its target, whatever the layout."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    for step in steps:
        if step.opname == "KW_NAMES":  # Python 3.11's dis does not look these up.
            step = step._replace(argval=code.co_consts[step.arg or 0])
        is_jump = step.opcode in dis.hasjrel
        yield step._replace(arg=sum(other.offset < step.argval for other in steps)) if is_jump else step
        if isinstance(step.argval, types.CodeType):
            yield from _instructions(step.argval)


def _writes(code: types.CodeType) -> Iterator[tuple[str, str]]:
    """The variables outside a function that it assigns to or mutates."""
    steps = list(dis.get_instructions(code))
    for place, (before, step) in enumerate(itertools.pairwise(steps), 1):
        if isinstance(step.argval, types.CodeType):
            yield from _writes(step.argval)
        elif step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            yield "assigned", step.argval
        elif step.opname in _ATTRIBUTE_LOADS and step.argval in _MUTATORS:
            if before.opname in (*_NAME_LOADS, *_ATTRIBUTE_LOADS):
                yield "mutated", _name(before)
        elif step.opname in ("STORE_SUBSCR", "STORE_ATTR"):
            # In `cache[key] = ...` and `Class.calls += 1`, the loads of the target begin where the store does.
            loads = [one for one in steps[:place] if _start(one) == _start(step) and one.opname.startswith("LOAD_")]
            names = [_name(one) for one in loads if one.opname in (*_NAME_LOADS, *_ATTRIBUTE_LOADS)]
            if step.opname == "STORE_SUBSCR" and names:
                yield "mutated", names[-1]
            elif step.opname == "STORE_ATTR" and loads and loads[0].argval != "self":
                yield "assigned", f".{step.argval}"


def _name(load: dis.Instruction) -> str:
    return f".{load.argval}" if load.opname in _ATTRIBUTE_LOADS else load.argval


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
