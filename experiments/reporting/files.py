"""Writes that leave either the old file or the new one, never half of one."""

import os
import uuid

import pandas as pd
from etils import epath


def save_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Saves a table as UTF-8 CSV, without its index and at full precision."""
    save_bytes(table.to_csv(index=False, lineterminator="\n").encode(), path)


def save_bytes(content: bytes, path: str | os.PathLike[str]) -> None:
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
