"""Tables from JSON and JSON Lines, and from any other list of records."""

import io
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import gaps
from .cells import as_numbers, is_no_plain_number
from .errors import TableError

MOST_LEVELS = 100
_STRING = re.compile(rb'"(?:[^"\\\n]+|\\.)*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ABSENT = object()
# A whole number too long for 64 bits is an identifier, and Python refuses to parse the very longest.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 21 else digits)


def json_records(data: bytes) -> list[dict[str, Any]]:
    """Reads JSON Lines, a list of records, one record, lists of equal length, or the log in a `trainer_state.json`."""
    _check_depth(data)
    text = data.decode()
    try:
        records = _records_in(_DECODER.decode(text))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise TableError(
                f"line {error.lineno} is not JSON ({error.msg}). Mend it, or fetch the file again."
            ) from None
        lines = io.StringIO(text, newline=None)
        records = [_record(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    if not records or not all(isinstance(record, dict) and record for record in records):
        raise TableError('this JSON holds no table. Write a record for each row, such as {"seed": 0, "bleu": 20.5}.')
    return [_flat(record) for record in records]


def table_of(records: Sequence[Mapping[str, Any]], text: Collection[str], numbers: Collection[str]) -> pd.DataFrame:
    """A column for each key. A record without the key logged nothing."""
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [record.get(name, _ABSENT) for record in records]
        values = None if name in text else _numbers(cells, name in numbers)
        if values is None:
            values = pd.Series([None if cell is _ABSENT else cell for cell in cells], dtype=object)
            if name not in text and pd.api.types.infer_dtype(values, skipna=True) == "boolean":
                values = values.astype("boolean" if values.hasnans else bool)
            else:
                values = values.map(str, na_action="ignore")
        columns[name] = values
    return pd.DataFrame(columns)


def _numbers(cells: list[Any], is_asked: bool) -> pd.Series | None:
    present = [cell for cell in cells if cell is not _ABSENT]
    kinds = set(map(type, present))
    if kinds in ({float}, {float, int}):  # The usual case, which needs no parsing.
        values = np.array([np.nan if cell is _ABSENT else cell for cell in cells], float)
        return gaps.with_gaps(values, np.array([cell is _ABSENT for cell in cells]))
    # JSON has no words for NaN and infinity, so writers that keep to it quote them. Other quoted numbers are labels.
    quoted = {cell for cell in present if isinstance(cell, str)}
    if bool in kinds or kinds == {type(None)} or not (is_asked or all(map(is_no_plain_number, quoted))):
        return None
    values = as_numbers(["" if cell is None else str(cell) for cell in present])
    if values is None or len(present) == len(cells):
        return values
    # A writer that leaves keys out has no need of null for a gap: it is how some spell NaN.
    is_absent = np.array([cell is _ABSENT for cell in cells])
    filled, is_gap = np.full(len(cells), np.nan), is_absent.copy()
    filled[~is_absent], is_gap[~is_absent] = values.to_numpy(float, na_value=np.nan), gaps.not_logged(values)
    return gaps.with_gaps(filled, is_gap)


def _check_depth(data: bytes) -> None:
    brackets = np.frombuffer(_STRING.sub(b"", data).translate(None, _NOT_BRACKETS), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0) > MOST_LEVELS:
        raise TableError(
            f"this JSON is nested more than {MOST_LEVELS} levels deep, which no table is. Write a record for each row."
        )


def _record(line: str, number: int) -> Any:
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise TableError(f"line {number} is not JSON ({error.msg}). Complete or remove it.") from None


def _records_in(content: Any) -> list[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if isinstance(content.get("log_history"), list):
        return content["log_history"]
    if all(isinstance(value, list) for value in content.values()) and len(set(map(len, content.values()))) == 1:
        return [dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)]
    return [content]


def _flat(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"eval": {"loss": 2}} has the column eval.loss. A list, such as the layers [1, 3], becomes text."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            flat[prefix + key] = json.dumps(value, ensure_ascii=False)
        elif isinstance(value, str):
            flat[prefix + key] = value.strip() or None  # As in CSV, or "" would count as one more run.
        else:
            flat[prefix + key] = value
    return flat
