"""A model's files, in a folder or on the Hugging Face Hub."""

import functools
import json
import logging
import os
import pathlib
import re
from collections.abc import Callable, Collection
from typing import Any

from huggingface_hub import errors, utils

from geomjax.errors import InputError

from . import hub

_LOG = logging.getLogger(__name__)


class ModelFiles:
    """Says which files a model has, and fetches each only when it is asked for."""

    def __init__(
        self,
        name: str,
        listed: Collection[str],
        fetch: Callable[[str], pathlib.Path],
        commit: str | None,
        check_room: Callable[[Collection[str]], None] = lambda files: None,
    ) -> None:
        self.name, self._listed, self._fetch, self._check_room = name, listed, fetch, check_room
        self.commit = commit  # None for a user's folder.

    def __contains__(self, file: str) -> bool:
        return file in self._listed

    def path(self, file: str) -> pathlib.Path:
        if file not in self:
            raise InputError(f"{file} is missing. Copy or download the whole model again.")
        return self._fetch(file)

    def paths(self, files: Collection[str]) -> list[pathlib.Path]:
        """Large files, of which none is fetched unless the disk has room for all."""
        self._check_room([file for file in files if file in self])
        return [self.path(file) for file in files]

    def text(self, file: str) -> str:
        try:
            return self.path(file).read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8 text: {error}. Save it as UTF-8.") from error

    def lines(self, file: str) -> list[str]:
        """A file's lines. `splitlines` would not do, since a token may be a separator such as U+2028."""
        return re.sub("\r\n?", "\n", self.text(file)).removesuffix("\n").split("\n")

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and file not in self:
            return {}
        try:
            content = json.loads(self.text(file), strict=False)  # A token may hold a control character.
        except json.JSONDecodeError as error:
            raise InputError(f"{file} is not JSON: {error}. Mend it, or download it again.") from error
        if not isinstance(content, dict):
            raise InputError(f"{file} should hold a JSON object, not a {type(content).__name__}.")
        return content


def find_files(name_or_folder: str | os.PathLike[str], revision: str | None) -> ModelFiles:
    """A folder if there is one of that name, and otherwise a repository on the Hub."""
    name = os.fspath(name_or_folder)
    folder = pathlib.Path(os.path.expanduser(name))
    if name and folder.is_dir():
        if revision:
            raise InputError(f"a folder has no revision {revision}. Leave the revision out.")
        return in_folder(folder, name)
    if folder.is_file():
        raise InputError(
            "it is a file. Give the folder that holds config.json and the weights, or an .npz to geomjax.load."
        )
    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError as error:
        raise InputError("there is no such folder, nor is it a name on the Hugging Face Hub.") from error
    return _on_hub(name, revision)


def hub_commit(name: str, revision: str | None) -> str | None:
    """The commit that a name and a revision stand for now, if that decides its weights.

    None where neither the Hub nor its cache says, and for an adapter, whose base may move.
    """
    try:
        files = find_files(name, revision)
        files.path("config.json")  # So that the cache knows the commit too, for when there is no network.
    except InputError:  # Loading the model says what is wrong.
        return None
    return None if "adapter_config.json" in files else files.commit


def in_folder(folder: pathlib.Path, name: str | None = None, commit: str | None = None) -> ModelFiles:
    listed = {path.name for path in folder.iterdir() if path.is_file()}
    return ModelFiles(name or str(folder), listed, folder.joinpath, commit)


def _on_hub(name: str, revision: str | None) -> ModelFiles:
    """All files come from one commit, even if the branch moves meanwhile."""
    try:
        commit, listed = hub.resolve(name, revision)
    except InputError as problem:
        folder = hub.earlier_download(name, revision)
        if folder is None:
            raise InputError(f"there is no such folder or earlier download, and {problem}") from problem.__cause__
        _LOG.info("Using the earlier download of %s, at commit %s, since %s", name, folder.name, problem)
        return in_folder(folder, name, folder.name)
    fetch = functools.partial(hub.download, name, revision, commit)
    return ModelFiles(name, listed, fetch, commit, functools.partial(hub.check_room, name, commit))
