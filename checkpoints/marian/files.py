"""Finds a Marian run's checkpoints, and the files that belong with one."""

import os
import pathlib
import re
from typing import Any, NamedTuple

import yaml

from geomjax.errors import InputError

from ..huggingface.settings import Settings
from ..paths import PathLike

_NUMBERED = re.compile(r"(.+)\.iter(\d+)\.npz")
# Beside its checkpoints, Marian keeps the optimiser's state, and the best model by each metric.
_NO_CHECKPOINT = re.compile(r".*\.npz\..+\.npz")
# What PyYAML refuses, or takes for a line break.
_NOT_PLAIN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]|\r(?!\n)")
_PRIVATE_USE = range(0x10F000, 0x10FFFE)


class Companions(NamedTuple):
    vocabularies: tuple[pathlib.Path, pathlib.Path]  # Of the source and the target.
    splitters: tuple[pathlib.Path, ...]  # For vocabularies that are lists: SentencePiece models, or none.
    decoding: Settings


def is_marian_file(location: PathLike) -> bool:
    return os.fspath(location).endswith(".npz") and not os.path.isdir(os.path.expanduser(location))


def step_of(file: PathLike) -> int:
    """0 unless the name has one."""
    numbered = _NUMBERED.fullmatch(pathlib.Path(file).name)
    return int(numbered[2]) if numbered else 0


def checkpoints_in(location: PathLike) -> dict[int, pathlib.Path]:
    """A Marian run's files by step, or none for another folder. model.npz has no step, so it counts only alone."""
    folder = pathlib.Path(os.path.expanduser(location))
    if not os.fspath(location) or not folder.is_dir() or (folder / "config.json").exists():
        return {}
    files = [file for file in folder.iterdir() if file.suffix == ".npz" and not _NO_CHECKPOINT.fullmatch(file.name)]
    numbered = [file for file in files if _NUMBERED.fullmatch(file.name)]
    runs = sorted({_last_of_run(file).name for file in numbered or files})
    if len(runs) > 1:
        raise InputError(f"{location} holds several models: {', '.join(runs)}. Name a file, or list them in a table.")
    return dict(sorted((step_of(file), file) for file in numbered or files))


def find_companions(model: pathlib.Path) -> Companions:
    last = _last_of_run(model).name
    names = dict.fromkeys([f"{model.name}.decoder.yml", f"{last}.decoder.yml", "decoder.yml", f"{last}.yml"])
    file = next((model.with_name(name) for name in names if model.with_name(name).is_file()), None)
    if file is None:
        raise InputError(
            f"no file names its vocabularies. Copy {last}.decoder.yml from the run to {model.parent}, "
            "or write it with the line `vocabs: [SOURCE, TARGET]`."
        )
    settings = Settings(read_yaml(file.read_bytes(), file.name), file.name)
    written = [pathlib.Path(str(path)) for path in settings.items("vocabs")]
    if len(written) != 2:
        settings.refuse("vocabs", "one vocabulary for the source and one for the target")
    source, target = (_vocabulary(model.parent, path, written, settings) for path in written)
    splitters = tuple(model.with_name(name) for name in ("source.spm", "target.spm"))
    has_splitters = source.suffix != ".spm" and target.suffix != ".spm" and all(map(pathlib.Path.is_file, splitters))
    return Companions((source, target), splitters if has_splitters else (), settings)


def files_read(location: PathLike) -> list[pathlib.Path]:
    """The files that decide a model's outputs."""
    model = pathlib.Path(os.path.expanduser(location))
    if not model.is_file():
        raise InputError(f"cannot load {location}: there is no such file. Check the path.")
    try:
        companions = find_companions(model)
    except InputError as error:
        raise InputError(f"cannot load {location}: {error}") from error
    return [model, *companions.vocabularies, *companions.splitters]


def read_yaml(content: bytes, name: str, *, as_text: bool = False) -> dict[str, Any]:
    """`as_text` keeps a word such as no, null or 1e3 as it is spelt."""
    loader, text = "BaseLoader" if as_text else "SafeLoader", decoded(content, name)
    # Marian's YAML library takes these as plain text, so characters that the file lacks stand in while it is parsed.
    used = set(text)
    spare = (chr(code) for code in _PRIVATE_USE if chr(code) not in used)
    stand_ins = dict(zip(sorted(set(_NOT_PLAIN.findall(text))), spare, strict=False))
    text = _NOT_PLAIN.sub(lambda match: stand_ins[match[0]], text)
    try:
        values = yaml.load(text, getattr(yaml, f"C{loader}" if yaml.__with_libyaml__ else loader))
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not YAML: {' '.join(str(error).split())}. Copy it again.") from error
    if not isinstance(values, dict):
        raise InputError(f"{name} should hold a `name: value` on each line. Copy it again.")
    originals = {ord(stand_in): character for character, stand_in in stand_ins.items()}
    return {str(key).translate(originals): value for key, value in values.items()}


def decoded(content: bytes, name: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text: {error}. Copy it again.") from error


def _last_of_run(file: pathlib.Path) -> pathlib.Path:
    """model.npz, for model.iter600.npz and for model.npz.best-bleu.npz."""
    return file.with_name(re.sub(r"(\.iter\d+|\.npz\..+)\.npz$", ".npz", file.name))


def _vocabulary(folder: pathlib.Path, path: pathlib.Path, both: list[pathlib.Path], settings: Settings) -> pathlib.Path:
    """The paths are those of the place of training, so the working directory of today is never searched."""
    models = settings.items("models") or [settings.text("model", "model.npz")]
    trained_in = pathlib.Path(str(models[0])).parent
    places = []
    if path.is_absolute() == trained_in.is_absolute():  # As it then lay from the model.
        places.append(pathlib.Path(os.path.normpath(folder / os.path.relpath(path, trained_in))))
    if both[0] == both[1] or both[0].name != both[1].name:
        places.append(folder / path.name)
    if path.is_absolute():
        places.append(path)
    for place in places:
        if place.is_file():
            return place
    raise InputError(
        f"its vocabulary {path} is missing. Copy it beside the model, or correct `vocabs` in {settings.file}."
    )
