"""Brings a folder of format 1 up to date as it is opened. No other module knows what older versions stored.

Format 1 is that of two releases: the first (commit 4303f34), whose manifests list no files, and the second (0e4ba47).

Reading changes nothing: `upgraded` makes today's manifest in memory. Under the folder's lock, `upgrade` also gives the
saved work its keys. It removes no result, each step can be repeated, and the manifest is written last, so it may be
killed at any moment. It writes format 2 by its own rules and not through the store, which reads manifests through it.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import files_in, inside, matching
from ...checkpoints.storage import DamagedFileError, atomic_write, read_json, save_json, sha256, with_checksum

if TYPE_CHECKING:
    from ...checkpoints.bundle import Checkpoint

Manifest = dict[str, Any]
_Converted = Iterator[tuple[str, Any, dict[str, Any]]]  # Each unit's name, key and record.

_MANIFEST, _PAGE = "manifest.json", "report.html"
_EDIT_TABLES = ("text", "choice", "retrieval", "parts", "audit")
# What the first release wrote beside its page and figures: the stems of its CSV tables, and patterns for the rest.
_FIRST_TABLES = {
    "compress": "compression scores errors layers correlations",
    "decompose": "geometry shares",
    "dissect": "importance linearity rank anisotropy differences",
    "edit": "edits scores contrasts parts audit",
    "evaluate": "scores parts",
    "lens": "lens",
    "probe": "scores differences tuning",
    "relations": "relations means correlations variants settings operators curves grid distraction screening "
    "predictions",
}
_FIRST_RESULTS = {
    "decompose": ["vectors/sentence-*.npz", *(f"{name}/part-*.parquet" for name in ("sentences", "tokens", "logits"))],
    "probe": ["predictions.parquet"],
}
_FIRST_WORK = {
    "compress": ["measurements/*/*.parquet"],
    "relations": ["trials/*/*/trial*"],
    **{command: [f"units/{name}.parquet" for name in _EDIT_TABLES] for command in ("edit", "evaluate")},
}
# The first release recorded no weights for these. A column that comes out the same shows that they are the same.
_MAIN_COLUMNS = {
    "decompose": ("geometry.csv", "value"),
    "dissect": ("importance.csv", "estimate"),
    "probe": ("scores.csv", "estimate"),
}
_MODEL_FLAGS = ("model", "revision", "run", "step")
_INCIDENTAL_FLAGS = (
    *_MODEL_FLAGS,
    *("out", "overwrite", "extend", "paper", "source_language", "target_language", "shard", "batch_size"),
)


def upgraded(manifest: Any, folder: epath.Path) -> Any:
    """The content of a folder's manifest in today's format. Nothing is written."""
    if not _is_format_1(manifest):
        return manifest
    with _naming_damage(folder):
        return (_of_analysis if "command" in manifest else _of_study)(manifest, folder) | {"format_version": 2}


def upgrade(folder: epath.Path) -> None:
    """Stores a folder, and those nested in it, in today's format. The caller holds its lock."""
    (folder / ".unfinished-decomposition").rmtree(missing_ok=True)  # What the first release left when it was stopped.
    _finish_moving(folder)
    old = read_json(folder / _MANIFEST) if (folder / _MANIFEST).exists() else {}
    if not _is_format_1(old) or not {"command", "kind"} & set(old):
        return
    new = upgraded(old, folder)
    for nested in [*(folder / name for name in inside(new.get("folders", ()))), *matching(folder, "evaluations/*")]:
        upgrade(nested)
    with _naming_damage(folder):
        if "kind" in old:
            _key_measurements(folder)
        elif "runs" not in old and old["command"] in _CONVERTERS:
            _key_units(folder, new, _CONVERTERS[old["command"]](folder, old, new))
    save_json(new, folder / _MANIFEST)


def list_report(folder: epath.Path) -> None:
    """Lists in .report.json the files of an older report of a study or a sweep, which only its page and paper name."""
    if (folder / ".report.json").exists():
        return
    names, page, preview = [], _text(folder / _PAGE), _text(folder / "paper/preview.tex")
    if "<footer>Written by geomjax" in page:
        saved = re.search("<p>The numbers behind this page are saved beside it, in (.*)</p>", page)
        names += [_PAGE, *_figures(page), *(re.findall(r"\w+\.csv", saved[1]) if saved else [])]
        names += _names(folder, ["sweep_*.csv"]) if (folder / "jobs").exists() else []
    if preview.startswith("% Written by geomjax"):
        stems = re.findall(r"^\\input\{(methods|(?:tables|figures)/[\w-]+)\.tex\}", preview, re.MULTILINE)
        names += ["paper/preview.tex", *(f"paper/{stem}.tex" for stem in stems)]
        names += [f"paper/{stem}.{kind}" for stem in stems if stem.startswith("figures/") for kind in ("pdf", "csv")]
    if names:
        listing = {"finished": True, "files": names, "checksums": dict.fromkeys(names)}
        save_json({"format_version": 2, "command": "report", **listing}, folder / ".report.json")


# What an older folder did not record, and only the present call can tell.


@contextlib.contextmanager
def holding_to_weights(folder: epath.Path, earlier: Manifest, asked: Manifest, results: epath.Path) -> Iterator[None]:
    """Around a call that writes `results`: refuses other weights, where the earlier results record none in full."""
    if not earlier or "weights" in earlier or "runs" in earlier or asked["flags"]["overwrite"]:
        yield
        return
    hint = "so it may have had other weights. Choose another --out, or pass --overwrite to replace them."
    if earlier["command"] == "compress":
        is_same = earlier["settings"]["model"] == f"weights {asked['weights'][:12]}"
    else:
        names = {json.dumps([one["flags"][name] for name in _MODEL_FLAGS]) for one in (earlier, asked)}
        is_same = len(names) == 1
    if not is_same:
        raise InputError(f"{folder} holds results of another --model, --revision, --run or --step, {hint}")
    if earlier["command"] == "compress":  # The start of the digest is the same, so its work gets the whole in its keys.
        earlier["weights"] = asked["weights"]
        _key_units(folder, earlier, _compress_units(folder, earlier, earlier))
    yield
    name, column = _MAIN_COLUMNS.get(earlier["command"], ("", ""))
    if name in earlier["files"] and (folder / name).exists():
        before, now = (_column(one / name, column) for one in (folder, results))
        if len(before) != len(now) or not np.allclose(before, now, rtol=1e-3, atol=1e-4, equal_nan=True):
            results.parent.rmtree()  # Or the next call would take up this one's work.
            raise InputError(f"{folder} holds results made otherwise: its {name} differs, {hint}")


def name_columns(manifest: Manifest, hashes: Mapping[str, str], languages_of: Callable[[str], Sequence[str]]) -> None:
    """The second release read columns that are named only by language in the file's order. They must now be chosen.

    A choice in that order is the same corpus, so the study's hashes are given it. `hashes` are this call's, and
    `languages_of` gives a file's two languages in its order, if it has no other sign of which is the source.
    """
    for name, content in hashes.items():
        bare, _, choice = content.partition(":")
        if choice and bare in manifest["inputs"].values() and choice.lower() == "+".join(languages_of(name)).lower():
            for entry in {"inputs", "contents"} & set(manifest):
                manifest[entry] = json.loads(json.dumps(manifest[entry]).replace(f'"{bare}"', json.dumps(content)))


def refuse_older_translations(folder: epath.Path, manifest: Manifest, load: Callable[[], "Checkpoint"]) -> None:
    """Both releases translated outside models without the rules in their generation settings."""
    from ...checkpoints.digests import decoding_rules  # Loads JAX, which reading a manifest must not.

    if "decoding_rules" not in manifest and decoding_rules(_before_marians_rule(load())):
        raise InputError(
            f"{folder} was translated without the model's generation settings, which now apply. Choose another --study."
        )


def searching_as_begun(manifest: Mapping[str, Any], model: "Checkpoint") -> "Checkpoint":
    """A study that began while Marian's models stopped by transformers' rule keeps that, so its curves are alike."""
    return model if "stops_as_marian" in manifest else _before_marians_rule(model)


def digest_marians_rule(earlier: Manifest, asked: Manifest, models: Iterable["Checkpoint"]) -> None:
    """A Marian model's digest lacked its rule for stopping. Where `earlier` has such a digest, it is given today's.

    The keys of saved work hold the digest too, so that is all done again. `models` are loaded only if a digest differs.
    """
    from ...checkpoints.digests import model_digest  # Loads JAX, which reading a manifest must not.

    def digests(manifest: Manifest) -> set[str]:
        return set(re.findall(r"\b[0-9a-f]{64}\b", json.dumps([manifest.get("weights"), manifest.get("settings")])))

    for model in models if digests(earlier) - digests(asked) else ():
        if (before := _before_marians_rule(model)) is not model:
            old, new = model_digest(before), model_digest(model)
            for entry in {"weights", "settings"} & set(earlier):
                earlier[entry] = json.loads(json.dumps(earlier[entry]).replace(old, new))


def _before_marians_rule(model: "Checkpoint") -> "Checkpoint":
    if model.search is None or model.search.early_stopping != "marian":
        return model
    return dataclasses.replace(model, search=dataclasses.replace(model.search, early_stopping=False))


# Manifests.


def _of_study(old: Manifest, folder: epath.Path) -> Manifest:
    new = _without(old, ["behaviour"])
    written = _names(folder, ["training.csv", "test.parquet"])
    written += _names(folder, [f"texts/{name}.txt" for name in ("test", *old.get("evaluations", ()))])
    new["checksums"] = dict.fromkeys(written) | old.get("checksums", {})
    is_translation = old.get("kind") in ("trained study", "external study")
    if is_translation and "flags" in old and ("signatures" in old or matching(folder, "measurements/*.json")):
        new["flags"] = {"bleu_tokenizer": "13a"} | old["flags"]
    if old.get("kind") == "own task":
        return {"programs": {}, "traced_with": {"geomjax": None}} | new  # So seed 0 is trained again as a check, once.
    if "contents" in old:  # Geomjax trained it.
        new = {"evaluations": {}} | new | {"contents": {"evaluate": []} | old["contents"]}
        if "checkpoint_steps" not in old:
            every, last = old["flags"]["checkpoint_every"], old["flags"]["steps"]
            new["checkpoint_steps"] = [*range(every, last, every), last]
            new["n_runs"] = old["flags"]["seeds"] * len(old["data"]) * len(old["flags"].get("variants", ["none"]))
    return new


def _of_analysis(old: Manifest, folder: epath.Path) -> Manifest:
    """Saved work that has no converter is listed as a result, and so goes when the next call has done it again."""
    results, saved = _files(old, folder)
    nested = [name for name in saved if name.endswith(f"/{_MANIFEST}")]
    work = [name for name in saved if name not in nested]
    new = _without(old, ["kept", "fixed_flags", "tasks", "relations"])
    new |= {
        "identity": None,
        "finished": old.get("finished", bool(results)),
        "files": [*results, *work],
        "checksums": dict.fromkeys([*results, *work]) | old.get("checksums", {}),
        "folders": [name.removesuffix(f"/{_MANIFEST}") for name in nested],
        "units": work,
    }
    if "runs" in old:
        return new
    new["settings"] = _settings(old, work)
    if old["command"] in ("edit", "evaluate", "compress"):
        calls = old.get("calls", [old["flags"]])
        new["calls"] = [_without(call, _INCIDENTAL_FLAGS) for call in calls]
        new["finished"] = bool(results)  # If it is an extension that stopped, the calls before it still count.
    if old["command"] == "dissect" and "weights" in old:
        new["weights"], *new["settings"]["weights for comparison"] = old["weights"].split()
    return new


def _files(old: Manifest, folder: epath.Path) -> tuple[list[str], list[str]]:
    """Its results, and its saved work."""
    if "files" in old:  # Work was listed before it was written.
        return list(old["files"]), [name for name in inside(old["kept"]) if (folder / name).exists()]
    command = old["command"]
    tables = [f"{stem}.csv" for stem in _FIRST_TABLES.get(command, "").split()]
    operators = [f"operators/{stem}.safetensors" for stem in old.get("relations", ())]
    patterns = [_PAGE, *tables, *operators, *_FIRST_RESULTS.get(command, ()), *_figures(_text(folder / _PAGE))]
    return _names(folder, patterns), _names(folder, _FIRST_WORK.get(command, ()))


def _settings(old: Manifest, work: Sequence[str]) -> dict[str, Any]:
    """What a later call may not change. Only those that the later call has too are compared."""
    flags, command = old["flags"], old["command"]
    if command in ("edit", "evaluate"):
        return {"seed": flags["seed"]} | {f"data for {name}": data for name, data in old["tasks"].items()}
    if command == "compress":
        files = ("input", "choice", "retrieval", "calibration")
        fixed = {f"--{name}" if name in files else name: value for name, value in old["fixed_flags"].items()}
        return fixed | {f"weights for {name}": place for name, place in old["models"].items()}
    if command == "relations":
        stems = [name.split("/")[1] for name in work]
        facts = {f"facts for {stem}": old["relations"][stem] for stem in stems}
        return _without(old["fixed_flags"], _MODEL_FLAGS) | facts if work else {}
    flags = _without(flags, _INCIDENTAL_FLAGS)
    files = [name for name, value in flags.items() if value in (None, "", *old["inputs"])]
    return flags | {f"--{name}": old["inputs"].get(flags[name]) for name in files}


# Saved work.


def _key_measurements(folder: epath.Path) -> None:
    """A study's manifest fixes all that decides them, so their key is empty. A damaged one is left to be found."""
    for path in matching(folder, "measurements/*.json"):
        with contextlib.suppress(DamagedFileError):
            record = read_json(path)
            if isinstance(record, dict) and "finite" in record and "key" not in record:
                sentences = [name for name in [f"sentences/{path.stem}.parquet"] if (folder / name).exists()]
                _save_record(path, [None, None], record | {"files": _checksums(folder, sentences)})


def _key_units(folder: epath.Path, new: Manifest, units: _Converted) -> None:
    """Writes the record of each unit, and lists it in the manifest."""
    base, new["units"] = [new.get(name) for name in ("weights", "languages", "analysis_version", "code")], []
    for name, key, record in units:
        files = _checksums(folder, record.get("files") or record["tables"].values())
        _save_record(folder / f"units/{name}.json", [base, key], record | {"files": files})
        new["units"].append(name)
        new["files"] = [file for file in new["files"] if file not in files]
        new["checksums"] |= files | {f"units/{name}.json": sha256(folder / f"units/{name}.json")}


def _edit_units(folder: epath.Path, old: Manifest, new: Manifest) -> _Converted:
    """Format 1 has one table of each kind, with the rows of every edit and task."""
    from ...checkpoints.digests import digest  # Loads JAX, which reading a manifest must not.

    settings = {one["edit"]: one for one in [{"edit": "unedited", "site": "none"}, *old["edits"]]}
    for kind in _EDIT_TABLES:
        path = folder / f"units/{kind}.parquet"
        table = _read_whole(path) if f"units/{kind}.parquet" in new["files"] else pd.DataFrame()
        if table is None and len(new["calls"]) > 1:  # No one call can make all its rows again.
            raise DamagedFileError(
                path, "it cannot be read", "Restore it from a copy, or remove it to lose its scores."
            )
        groups: Any = () if table is None or table.empty else table.groupby(["task", "edit"], sort=False)
        for (task, edit), rows in groups:
            name = f"{kind}-{digest(task, edit)[:16]}"
            with atomic_write(folder / f"units/{name}/rows.parquet") as file:
                rows.drop(columns=["task", "edit"]).to_parquet(file, index=False, compression="zstd")
            data = old["tasks"][{"parts": "text", "audit": "the audit"}.get(kind, task)]
            record = {"kind": kind, "task": task, "setting": settings[edit]}
            tables = {"rows": f"units/{name}/rows.parquet"}
            yield name, {"data": data, "seed": old["flags"]["seed"]}, record | {"tables": tables}


def _compress_units(folder: epath.Path, old: Manifest, new: Manifest) -> _Converted:
    from ...checkpoints.digests import digest  # Loads JAX, which reading a manifest must not.

    shared = ("window", "windows", "error_windows", "questions", "seed", "--input", "--choice", "--retrieval")
    for model, place in ({"dense": "dense"} | old["models"]).items():
        files = [name for name in new["checksums"] if name.startswith(f"measurements/{place}/")]
        if f"measurements/{place}/text.parquet" not in files:  # It was written last.
            continue
        is_method = model != "dense" and not place.startswith("copy-")
        is_calibrated = is_method and not model.startswith("rtn")
        deciding = [*shared, *["group_size"] * is_method, *["--calibration"] * is_calibrated]
        record = {
            "method": model,
            "folder": place,
            "warning": old["warnings"].get(place, ""),
            "calibration": old["data"]["calibration"] if is_calibrated else None,
            "tables": {name: name for name in files},
        }
        key = {name: new["settings"][name] for name in deciding} | {"folder": place}
        yield f"model-{digest(model)[:16]}", key, record


def _trial_units(folder: epath.Path, old: Manifest, new: Manifest) -> _Converted:
    """Each file of a trial is a unit, which its path names."""
    for name in [name for name in new["files"] if name.startswith("trials/")]:
        key = [old["relations"][name.split("/")[1]], _without(old["fixed_flags"], _MODEL_FLAGS)]
        yield name, key, {"tables": {name: name}} if name.endswith(".parquet") else {"files": [name]}


_CONVERTERS = {"edit": _edit_units, "evaluate": _edit_units, "compress": _compress_units, "relations": _trial_units}


def _finish_moving(folder: epath.Path) -> None:
    """The second release may have been stopped while it moved whole results into place."""
    staging = folder / ".unfinished"
    if not (staging / _MANIFEST).exists():
        return
    new = read_json(staging / _MANIFEST)
    old = read_json(folder / _MANIFEST) if (folder / _MANIFEST).exists() else new
    with _naming_damage(folder):
        results, work = _files(old, folder)
        replaced = {*results, *work} - {*new["files"], *new["kept"]}
    for name in inside(replaced):
        (folder / name).unlink(missing_ok=True)
    for origin in (staging / "kept", staging / "results"):
        for name in sorted(files_in(origin), key=lambda name: (origin / name).name == _PAGE):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (origin / name).replace(folder / name)
    (staging / _MANIFEST).replace(folder / _MANIFEST)


def _save_record(path: epath.Path, key: Any, record: Mapping[str, Any]) -> None:
    hashed = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    save_json(with_checksum({"tables": {}, **record, "key": hashed}), path, indent=None)


def _checksums(folder: epath.Path, names: Collection[str]) -> dict[str, str | None]:
    """A table that is damaged already gets None, which no content matches."""
    whole = [name for name in names if not name.endswith(".parquet") or _is_whole(folder / name)]
    return dict.fromkeys(names) | {name: sha256(folder / name) for name in whole}


def _is_whole(path: epath.Path) -> bool:
    try:
        with path.open("rb") as file:
            pq.ParquetFile(file, page_checksum_verification=True).scan_contents()
    except (ValueError, OSError, pa.ArrowException):
        return False
    return True


def _read_whole(path: epath.Path) -> pd.DataFrame | None:
    if not _is_whole(path):
        return None
    with path.open("rb") as file:
        return pd.read_parquet(file)


def _column(path: epath.Path, name: str) -> Any:
    with path.open("rb") as file:
        return pd.read_csv(file).get(name, [])


def _is_format_1(manifest: Any) -> bool:
    return isinstance(manifest, dict) and manifest.get("format_version") == 1


def _without(entries: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}


@contextlib.contextmanager
def _naming_damage(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DamagedFileError(folder / _MANIFEST, f"it lacks the entry {error}") from error
    except (TypeError, AttributeError) as error:
        raise DamagedFileError(folder / _MANIFEST, f"an entry has the wrong type ({error})") from error


def _figures(page: str) -> list[str]:
    stems = re.findall(r'<span class="file">figures/([\w-]+)\.pdf<', page)
    return [f"figures/{stem}.{kind}" for stem in stems for kind in ("png", "pdf")]


def _text(path: epath.Path) -> str:
    return path.read_bytes().decode(errors="replace") if path.is_file() else ""


def _names(folder: epath.Path, patterns: Iterable[str]) -> list[str]:
    return [str(path.relative_to(folder)) for path in matching(folder, *patterns)]
