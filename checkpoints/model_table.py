"""A table of models that were trained elsewhere: task, run, step and model, and optionally others."""

import collections
import os
import pathlib
from typing import Any, NamedTuple

import pandas as pd

from geomjax.errors import InputError

from ..stats import read_table
from .marian.files import checkpoints_in

_REQUIRED = ("task", "run", "step", "model")
LANGUAGE_OPTIONS = ("source_language", "target_language")


class ModelRow(NamedTuple):
    task: str
    run: str
    seed: int | None
    step: int
    location: str
    revision: str | None
    source_language: str | None
    target_language: str | None


def read_model_table(path: str, named_before: set[tuple[str, str]]) -> list[ModelRow]:
    table = read_table(path, text=("task", "run", "model", "revision", *LANGUAGE_OPTIONS))
    if missing := [name for name in _REQUIRED if name not in table]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}. It has {', '.join(table.columns)}.")
    rows = [_row(cells, path, number) for number, cells in enumerate(table.to_dict("records"), 1)]
    if not rows:
        raise InputError(f"{path} lists no models.")
    # Runs numbered afresh in each task are different runs, and get its name, unless they are known without it.
    clash = len({row.run for row in rows}) < len({row[:2] for row in rows})
    rows = [row._replace(run=f"{row.task}-{row.run}") if clash and row[:2] not in named_before else row for row in rows]
    (run, step), times = collections.Counter((row.run, row.step) for row in rows).most_common(1)[0]
    if times > 1:
        raise InputError(f"{path} lists {run} at step {step} {times} times. Keep one row for each run and step.")
    return sorted(rows, key=lambda row: (row.task, row.run, row.step))


def _row(cells: dict[Any, Any], path: str, number: int) -> ModelRow:
    def text(name: str) -> str | None:
        value = cells.get(name)
        if value is None or pd.isna(value):
            if name in _REQUIRED:
                raise InputError(f"{path}, row {number}: {name} is empty.")
            return None
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    def whole(name: str) -> int | None:
        value = text(name)
        if value is not None and not value.isdecimal():
            raise InputError(f"{path}, row {number}: {name} is {value!r}, not a whole number.")
        return None if value is None else int(value)

    model = str(text("model"))
    beside_table = pathlib.Path(os.path.expanduser(path)).parent / pathlib.Path(os.path.expanduser(model))
    model, step = str(beside_table) if beside_table.is_dir() or beside_table.is_file() else model, whole("step") or 0
    if saved := checkpoints_in(model):
        if step not in saved and list(saved) != [0]:
            raise InputError(
                f"{path}, row {number}: {model} has no checkpoint at {step}. Saved: {', '.join(map(str, saved))}."
            )
        model = str(saved.get(step) or saved[0])
    return ModelRow(
        str(text("task")), str(text("run")), whole("seed"), step, model, text("revision"), *map(text, LANGUAGE_OPTIONS)
    )
