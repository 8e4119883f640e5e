"""The record of one checkpoint's measurement, from which a study's tables are rebuilt."""

import logging
from typing import Any

from etils import epath

from ....checkpoints.paths import file_name
from ....checkpoints.storage import DamagedFileError, read_json, save_json, with_checksum
from ...store.files import check_parquet

_LOG = logging.getLogger(__name__)

_PARTS = {"quality", "signatures", "exactness", "geometry"}


def record_file(folder: epath.Path, run: str, step: int) -> epath.Path:
    return folder / "measurements" / f"{_stem(run, step)}.json"


def sentence_file(folder: epath.Path, run: str, step: int) -> epath.Path:
    return folder / "sentences" / f"{_stem(run, step)}.parquet"


def save_record(record: dict[str, Any], folder: epath.Path, run: str, step: int) -> None:
    save_json(with_checksum(record), record_file(folder, run, step), indent=None)


def read_record(folder: epath.Path, run: str, step: int) -> dict[str, Any]:
    record = read_json(path := record_file(folder, run, step))
    if not isinstance(record, dict) or "finite" not in record or (record["finite"] and _PARTS - set(record)):
        raise DamagedFileError(path, "it lacks a part of the measurement")
    return record


def is_measured(folder: epath.Path, run: str, step: int) -> bool:
    """Whether its files are there and whole. Tables of sentences are optional, and may be removed to save room."""
    if not record_file(folder, run, step).exists():
        return False
    try:
        read_record(folder, run, step)
        if (sentences := sentence_file(folder, run, step)).exists():
            check_parquet(sentences)
    except DamagedFileError as error:
        _LOG.warning(f"{error.path} is damaged, so that checkpoint is measured again.")
        return False
    return True


def _stem(run: str, step: int) -> str:
    return f"{file_name(run)}-{step:07}"
