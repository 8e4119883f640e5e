"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import logging
import os
import pathlib
from collections.abc import Callable, Collection
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils

from geomjax.errors import InputError

_LOG = logging.getLogger(__name__)
_PATIENCE_SECONDS = 20


class ModelFiles:
    """Says which files a model has, and fetches each only when it is asked for."""

    def __init__(self, name: str, listed: Collection[str], fetch: Callable[[str], pathlib.Path]) -> None:
        self.name, self._listed, self._fetch = name, listed, fetch

    def __contains__(self, file: str) -> bool:
        return file in self._listed

    def path(self, file: str) -> pathlib.Path:
        if file not in self:
            raise InputError(f"{file} is missing. Copy or download the whole model again.")
        return self._fetch(file)

    def text(self, file: str) -> str:
        try:
            return self.path(file).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8 text: {error}. Save it as UTF-8.") from error

    def lines(self, file: str) -> list[str]:
        """Not `splitlines`, since a token may be a separator such as U+2028."""
        return self.text(file).removesuffix("\n").split("\n")

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and file not in self:
            return {}
        try:
            content = json.loads(self.text(file))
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
        return _in_folder(name, folder)
    if folder.is_file():
        raise InputError("it is a file. Give the folder that holds config.json and the weights.")
    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError as error:
        raise InputError("there is no such folder, nor is it a name on the Hugging Face Hub.") from error
    return _on_hub(name, revision)


def hub_commit(name: str, revision: str | None) -> str | None:
    """The commit that a name and a revision stand for now, or None if the Hub does not say."""
    try:
        return huggingface_hub.model_info(name, revision=revision, timeout=_PATIENCE_SECONDS).sha
    except Exception:  # Loading the model says what is wrong.
        return None


def _in_folder(name: str, folder: pathlib.Path) -> ModelFiles:
    return ModelFiles(name, {path.name for path in folder.iterdir() if path.is_file()}, folder.joinpath)


def _on_hub(name: str, revision: str | None) -> ModelFiles:
    try:
        info = huggingface_hub.model_info(name, revision=revision, timeout=_PATIENCE_SECONDS)
    except Exception as error:  # Network errors are those of an HTTP library that changes by version.
        return _in_cache(name, revision, _explain(error, revision))

    def fetch(file: str) -> pathlib.Path:
        try:
            return pathlib.Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
        except Exception as error:
            raise InputError(f"{file} did not download: {_explain(error, revision)}") from error

    return ModelFiles(name, {file.rfilename for file in info.siblings or []}, fetch)


def _in_cache(name: str, revision: str | None, problem: str) -> ModelFiles:
    config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        raise InputError(f"there is no such folder or earlier download, and {problem}")
    _LOG.info("Using the earlier download of %s, since the Hugging Face Hub did not offer it.", name)
    return _in_folder(name, pathlib.Path(config).parent)


def _explain(error: Exception, revision: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        wanted = f"model with a revision {revision}" if revision else "model"
        return f"the Hugging Face Hub offers no such {wanted}. Check the name; if private, run `hf auth login`."
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"{error}. Set HF_HOME to a folder with room."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids reaching the Hugging Face Hub. Unset it, or give a folder."
    cause = str(error).partition("\n")[0]
    return f"the Hugging Face Hub cannot be reached ({cause}). Check the network, or give a folder."
