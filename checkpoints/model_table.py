"""A table of models that were trained elsewhere: task, run, step and model, and optionally others."""

import collections
import difflib
import logging
import os
import pathlib
import re
import unicodedata
from typing import Any, NamedTuple

import pandas as pd

from geomjax.errors import InputError

from ..stats import read_table
from ..stats.cells import MISSING, numbers_in
from ..stats.forks import unnamed_parents
from .marian.files import checkpoints_in

_LOG = logging.getLogger(__name__)

_REQUIRED = ("task", "run", "step", "model")
LANGUAGE_OPTIONS = ("source_language", "target_language")
_CHOOSING = ("revision", *LANGUAGE_OPTIONS)  # Without one of these, another model than the one meant would load.
SHARED_WEIGHTS = "shared_weights"  # Says that a row is meant to have the weights of another.
_KNOWN = (*_REQUIRED, "seed", "start", *_CHOOSING, SHARED_WEIGHTS)
_LIKE_REVISION = ("branch", "commit", "tag", "rev", "ref", "subfolder")
_ANSWERS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")


class ModelRow(NamedTuple):
    task: str
    run: str
    seed: int | None
    step: int
    location: str
    revision: str | None
    source_language: str | None
    target_language: str | None
    shared_weights: bool
    start: str | None


def read_model_table(path: str, named_before: set[tuple[str, str]]) -> list[ModelRow]:
    columns = _columns(path)
    columns |= {name: _whole_numbers(columns[name], name, path) for name in ("step", "seed") if name in columns}
    cells = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    rows = [_row(of_row, path, number) for number, of_row in enumerate(cells, 1)]
    if not rows:
        raise InputError(f"{path} lists no models.")
    for name in ("task", "run"):
        _refuse_lookalikes(columns[name], name, path)
    # Runs numbered afresh in each task are different runs, and get its name, unless they are known without it.
    clash = len({row.run for row in rows}) < len({row[:2] for row in rows})
    rows = [row._replace(run=f"{row.task}-{row.run}") if clash and row[:2] not in named_before else row for row in rows]
    (run, step), times = collections.Counter((row.run, row.step) for row in rows).most_common(1)[0]
    if times > 1:
        raise InputError(f"{path} lists {run} at step {step} {times} times. Keep one row for each run and step.")
    starts: dict[str, str | None] = {}
    for row in rows:
        if starts.setdefault(row.run, row.start) != row.start:
            raise InputError(f"{path} gives {row.run} more than one start. Write the same in all its rows.")
    return sorted(rows, key=lambda row: (row.task, row.run, row.step))


def _refuse_lookalikes(labels: list[str], name: str, path: str) -> None:
    """Refuses labels that differ only by a slip of the keyboard, which would make one run or task into two."""
    seen: dict[str, str] = {}
    for label in labels:
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label:
            raise InputError(
                f"{path} has both the {name} {other!r} and {label!r}. Spell them alike if they are one, and further "
                "apart if they are two."
            )


def _columns(path: str) -> dict[str, list[Any]]:
    """The cells of the known columns as typed."""
    options: dict[str, Any] = {"decimal": ".", "summary_rows": "keep"}  # A run may well be named `average`.
    header = list(read_table(path, **options).columns)
    table = read_table(path, text=header, **options)
    names = _checked_names(list(map(str, table.columns)), path)
    if parent := unnamed_parents(table.set_axis(names, axis=1), "run", ["task"]):
        raise InputError(
            f"in {path}, several runs share a {parent}, so they are not independent seeds. Name them PARENT-fork0, "
            "PARENT-fork1 and so on, to count each parent once."
        )
    return {name: list(map(_text, table.iloc[:, place])) for place, name in enumerate(names) if name in _KNOWN}


def _checked_names(typed: list[str], path: str) -> list[str]:
    """The columns' names in our spelling, however they are capitalised or spaced."""
    names = [re.sub(r"[\s-]+", "_", name.casefold()) for name in typed]
    if missing := [name for name in _REQUIRED if name not in names]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}. It has {', '.join(typed)}.")
    for name in _KNOWN:
        if names.count(name) > 1:
            raise InputError(f"{path} has {names.count(name)} columns named {name}. Keep one.")
    others = {name: spelt for name, spelt in zip(names, typed, strict=True) if name not in _KNOWN}
    for name in _CHOOSING:
        if name not in names and (near := difflib.get_close_matches(name, others, n=1, cutoff=0.84)):
            raise InputError(f"{path} has a column {others[near[0]]!r}. If that is {name}, spell it so; or remove it.")
    if "revision" not in names and (like := [others[name] for name in _LIKE_REVISION if name in others]):
        raise InputError(f"{path} has a column {like[0]!r}. If that is revision, spell it so; or remove it.")
    if others:
        _LOG.warning(f"{path}: leaving out {', '.join(others.values())}. The columns read are {', '.join(_KNOWN)}.")
    return names


def _text(cell: Any) -> str | None:
    """A cell as text, or None if it is empty. Parquet has numbers where CSV has text."""
    if pd.isna(cell):
        return None
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() or None


def _whole_numbers(cells: list[str | None], name: str, path: str) -> list[int | None]:
    # Only a cell such as 1,000,000 shows that its mark separates thousands.
    separators = {mark for mark in ".," for cell in cells if cell and cell.count(mark) > 1}

    def whole(cell: str, number: int) -> int:
        digits = cell
        if _GROUPED.fullmatch(cell):
            digits = re.sub("[.,]", "", cell)
            if cell[-4] not in separators:
                raise InputError(
                    f"{path}, row {number}: {name} is {cell!r}, which may be {float(cell.replace(',', '.')):g} or "
                    f"{digits}. Write it with digits only."
                )
        if digits.isdecimal():
            return int(digits)
        values = numbers_in([digits])
        if values is None or values.item() < 0 or not float(values.item()).is_integer():
            raise InputError(f"{path}, row {number}: {name} is {cell!r}, not a whole number.")
        return int(values.item())

    return [
        None if cell is None or cell.lower() in MISSING else whole(cell, number) for number, cell in enumerate(cells, 1)
    ]


def _row(cells: dict[str, Any], path: str, number: int) -> ModelRow:
    for name in _REQUIRED:
        if cells[name] is None:
            raise InputError(f"{path}, row {number}: {name} is empty.")
    model, step = cells["model"], cells["step"]
    beside_table = pathlib.Path(os.path.expanduser(path)).parent / pathlib.Path(os.path.expanduser(model))
    model = str(beside_table) if beside_table.is_dir() or beside_table.is_file() else model
    if saved := checkpoints_in(model):
        if step not in saved and list(saved) != [0]:
            raise InputError(
                f"{path}, row {number}: {model} has no checkpoint at {step}. Saved: {', '.join(map(str, saved))}."
            )
        model = str(saved.get(step) or saved[0])
    shared = cells.get(SHARED_WEIGHTS) or "no"
    if shared.lower() not in _ANSWERS:
        raise InputError(f"{path}, row {number}: {SHARED_WEIGHTS} is {shared!r}. Write yes or no.")
    choices = {name: cells.get(name) for name in _CHOOSING}
    labels = cells["task"], cells["run"], cells.get("seed"), step
    return ModelRow(*labels, model, **choices, shared_weights=_ANSWERS[shared.lower()], start=cells.get("start"))
