"""Makes one table of several files, in which each run is counted once."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from . import gaps, paths
from .cells import numbers_in
from .errors import TableError
from .paths import Origin
from .sources import Source
from .trackers import harness_revision, step_column

_LOG = logging.getLogger(__name__)

_SCHEDULE = re.compile(r"(.*[\W_])?(epoch|step|lr|learning.rate)([\W_].*)?", re.IGNORECASE)  # Alike in every run.
_TELLING = 3  # So many different fractions, all equal in two files, are no coincidence.
_NAME_THE_RUNS = "Say which files are which run with {run} in the pattern, as in 'logs/{run}/*.csv', or leave one out."


def combined(
    sources: Sequence[Source], tables: Sequence[pd.DataFrame], run: str | None, text: Collection[str], along: str | None
) -> pd.DataFrame:
    """The files' rows, with the columns that their paths give, and with a column of runs."""
    # Under {method}/{task}.csv, a file that holds several seeds is no run.
    holds_runs = run is None and any(map(_holds_runs, sources, tables))
    run = run or "run"
    origins = paths.origins(sources, [harness_revision(table) for table in tables])
    for source, table in zip(sources, tables, strict=True):
        for name in table.columns[table.columns.duplicated()]:
            raise TableError(f"{source.path} has several columns named {name!r}. Rename all but one.")
        if (run in table) != (run in tables[0]):
            raise TableError(
                f"only one of {sources[0].path} and {source.path} has a column {run!r}. Give it to both, or neither."
            )
    file = np.repeat(np.arange(len(tables)), [len(table) for table in tables])  # Of each row.
    table = gaps.concat(tables)
    cells = [_cells_from_path(origin, of_file, along) for origin, of_file in zip(origins, tables, strict=True)]
    for name in dict.fromkeys(name for of_file in cells for name in of_file):
        if name != run or all(name in origin.labels for origin in origins):
            column = _typed([of_file.get(name) for of_file in cells], name in text).take(file).set_axis(table.index)
            table[name] = table[name].mask(column.notna(), column) if name in table else column

    seeds = _seeds(origins)
    are_named = holds_runs or run in table or seeds is not None or all("run" in origin.labels for origin in origins)
    compared = table if "seed" in tables[0] else table.drop(columns="seed", errors="ignore")
    if "file" in text:  # The user sets the files against each other.
        compared = compared.assign(_series=np.array([origin.series for origin in origins])[file])
    distinct = _without_copies(compared, file, origins, seeds, are_named)
    if not are_named:
        _check_none_goes_on(table, file, origins, distinct, along)

    if run not in table and not holds_runs and "file" not in text:
        _check_no_bare_steps([origins[place] for place in distinct], [tables[place] for place in distinct], along)

    files = [origin.file for origin in origins]
    if run not in table and not holds_runs:
        runs = _run_labels(origins, seeds, as_numbers=run == "seed")
        table[run] = _typed(runs, run in text or run != "seed").take(file).set_axis(table.index)
        names = list(dict.fromkeys(runs[place] for place in distinct))
        _LOG.info("Taking %d files as %d runs: %s.", len(tables), len(names), ", ".join(names[:8]))
        series = [origin.series for origin in origins]
        files = series if seeds is not None and len(set(series)) > 1 else files if "file" in text else None
    if files is not None and "file" not in table:  # They may be of different tasks or conditions.
        table["file"] = _typed(files, True).take(file).set_axis(table.index)
    return table.loc[np.isin(file, distinct)].reset_index(drop=True)


def _holds_runs(source: Source, table: pd.DataFrame) -> bool:
    is_labelled = bool(source.fields) and "run" not in source.fields
    return is_labelled and "seed" in table and len(table.loc[:, ["seed"]].drop_duplicates()) > 1


def _cells_from_path(origin: Origin, table: pd.DataFrame, along: str | None) -> dict[str, str]:
    cells = {name: str(number) for name, number in origin.found.items()}
    cells |= {name: paths.number_in(label, name) for name, label in origin.labels.items()}
    # A log has its own steps, and its path only says how far it had come.
    step = step_column(table, along) or "epoch"
    if "step" in table or (step in table and len(table[step].dropna().unique()) > 1):
        cells.pop("step", None)
    for name in origin.labels.keys() & cells.keys() & set(table.columns):
        in_table = table[name].dropna().astype(str).unique().tolist()
        values = numbers_in([cells[name], *in_table])
        if set(in_table) - {cells[name], origin.labels[name]} and (values is None or values.nunique() > 1):
            raise TableError(
                f"the pattern gives {origin.file} the {name} {cells[name]!r}, but its own column {name!r} says "
                "otherwise. Put another name in the braces, or a star in their place."
            )
    return {name: cell for name, cell in cells.items() if name not in table}


def _typed(labels: Sequence[str | None], is_text: bool) -> pd.Series:
    """The labels as numbers, if they print as they were typed."""
    known = sorted({label for label in labels if label is not None})
    values = None if is_text else numbers_in(known)
    if values is None or list(map(str, values.tolist())) != known:
        return pd.Series(labels)
    return pd.Series(labels).map(dict(zip(known, values.tolist(), strict=True)))


def _seeds(origins: Sequence[Origin]) -> list[str] | None:
    """The seeds in the paths, if all have one and they can tell runs apart."""
    if all("seed" in origin.labels for origin in origins):
        return [paths.number_in(origin.labels["seed"], "seed") for origin in origins]
    seeds = [origin.found.get("seed") for origin in origins]
    is_one_run = len({origin.name for origin in origins}) == 1
    return list(map(str, seeds)) if None not in seeds and (len(set(seeds)) > 1 or is_one_run) else None


def _run_labels(origins: Sequence[Origin], seeds: list[str] | None, *, as_numbers: bool) -> list[str]:
    names = [origin.name for origin in origins]
    if all("run" in origin.labels for origin in origins):
        return [origin.labels["run"] for origin in origins]
    if seeds is not None:
        # Files of one seed may be of one model, so only the seeds are certain to be independent.
        if as_numbers:
            return seeds
        is_name_enough = len(set(names)) == len(set(seeds)) == len(set(zip(names, seeds, strict=True)))
        return names if is_name_enough and "seed" not in origins[0].labels else [f"seed{seed}" for seed in seeds]
    if len(set(names)) > 1:
        return names
    labels = [[label for name, label in origin.labels.items() if name != "step"] for origin in origins]
    return ["/".join(parts) or name for parts, name in zip(labels, names, strict=True)]


def _without_copies(
    table: pd.DataFrame, file: np.ndarray, origins: Sequence[Origin], seeds: list[str] | None, are_named: bool
) -> list[int]:
    """The files that are not the start of another. Each of a Trainer's checkpoints holds the log so far."""
    rows = np.split(np.arange(len(table)), np.searchsorted(file, np.arange(1, len(origins))))
    hashes = cast(Any, pd).util.hash_pandas_object(table, index=False, categorize=False).to_numpy()
    n_filled = np.bincount(file, table.notna().sum(axis=1), len(origins))
    measured = [
        table[name].to_numpy(float, na_value=np.nan)
        for name in table
        if table[name].dtype.kind == "f" and not _SCHEDULE.fullmatch(str(name))
    ]
    places = [place for place, of_file in enumerate(rows) if len(of_file)]
    longest_first = sorted(places, key=lambda place: (-len(rows[place]), -n_filled[place]))

    def fractions(shared: np.ndarray) -> list[int]:
        """How many different ones each column has in the shared rows, unless another run has them too, as a grid."""
        starts = (rows[place][: len(shared)] for place in places if len(rows[place]) >= len(shared))
        other = next((start for start in starts if _shared_rows(table, hashes, shared, start) < len(shared)), None)
        counts = []
        for column in measured:
            if other is None or not np.array_equal(column[other], column[shared], equal_nan=True):
                values = column[shared][np.isfinite(column[shared])]
                counts.append(len(np.unique(values[values % 1 != 0])))
        return counts

    kept: dict[int, list[int]] = {}  # By their first row.
    copies = []
    for place in longest_first:
        short, origin = rows[place], origins[place]
        rivals = kept.setdefault(hashes[short[0]], [])
        for rival in rivals:
            shared = _shared_rows(table, hashes, short, rows[rival])
            is_start = shared == len(short)
            has_other_seed = seeds is not None and seeds[place] != seeds[rival]
            if is_start and origin.name == origins[rival].name and not has_other_seed:
                break
            if shared < 2 and are_named:  # One row shows no copy. This spares the search among many ties.
                continue
            counts = fractions(short[:shared])
            is_earlier = len(short) < len(rows[rival]) and not has_other_seed
            if is_start and max(counts, default=0) >= (2 if is_earlier else _TELLING):
                _LOG.warning("%s holds the same run as %s, so it is counted once.", origin.file, origins[rival].file)
                break
            evidence = sum(counts) if is_start else max(counts, default=0)
            if evidence >= _TELLING and not are_named and origin.name != origins[rival].name:
                raise TableError(
                    f"{origins[rival].file} and {origin.file} begin with the same numbers, so they may be one run. "
                    + _NAME_THE_RUNS
                )
        else:
            rivals.append(place)
            continue
        copies.append(place)
    return sorted(set(places) - set(copies))


def _shared_rows(table: pd.DataFrame, hashes: np.ndarray, short: np.ndarray, long: np.ndarray) -> int:
    """How many rows two files begin with. More may have been logged at the shorter one's last step since."""
    differing = np.flatnonzero(hashes[short] != hashes[long[: len(short)]])
    if len(differing) and differing[0] < len(short) - 1:
        return int(differing[0])
    if len(differing):
        last = table.iloc[[short[-1], long[len(short) - 1]]]
        last = last.loc[:, last.notna().iloc[0]].astype(str)
        return len(short) - (not last.iloc[0].equals(last.iloc[1]))
    return len(short)


def _check_no_bare_steps(origins: Sequence[Origin], tables: Sequence[pd.DataFrame], along: str | None) -> None:
    """One run's checkpoints must not pass for seeds. A file that holds a whole curve is no checkpoint."""
    files = {}
    for origin, table in zip(origins, tables, strict=True):
        step = step_column(table, along)
        is_curve = step is not None and len(table[step].dropna().unique()) > 1
        if not (is_curve or {"run", "step"} & {*origin.labels} or {"step", "epoch"} & {*origin.found}):
            files[origin.name] = origin.file
    if alike := paths.numbered_like_steps(list(files)):
        raise TableError(
            f"{files[alike[0]]} and {files[alike[1]]} may be checkpoints of one run, or separate runs. Say which in "
            "the pattern, with {step} or {run} in the place of that number, as in 'model_{step}.json'."
        )


def _check_none_goes_on(
    table: pd.DataFrame, file: np.ndarray, origins: Sequence[Origin], distinct: list[int], along: str | None
) -> None:
    """A run that is resumed often logs to a new file, as Lightning's version_1 follows version_0."""
    name = step_column(table, along)
    if name is None:
        return
    steps = pd.Series(pd.to_numeric(table[name], errors="coerce")).astype(float)
    curves = {place: np.unique(logged.dropna()) for place, logged in steps.groupby(file) if place in distinct}
    earliest: dict[tuple[str, ...], int] = {}
    for place in sorted((place for place in distinct if len(curves[place]) > 1), key=lambda place: curves[place][0]):
        first = earliest.setdefault(tuple(origins[place].labels.values()), place)
        early, late = curves[first], curves[place]
        starts_late = late[0] > early[-1] or late[0] - early[0] > 2 * np.diff(late).max()
        if starts_late and late[-1] > early[-1] and origins[first].name != origins[place].name:
            raise TableError(
                f"{origins[place].file} begins only at {name} {late[0]:g}, so it may be the run of "
                f"{origins[first].file}, resumed. {_NAME_THE_RUNS}"
            )
