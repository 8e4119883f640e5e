"""Requests to the Hugging Face Hub, and what their failures mean to a user."""

import contextlib
import pathlib
import shutil
from collections.abc import Collection

import huggingface_hub
from huggingface_hub import constants, errors

from geomjax.errors import InputError

from ..storage import save_bytes

_PATIENCE_SECONDS = 20


def resolve(name: str, revision: str | None) -> tuple[str, set[str]]:
    """The commit that a revision stands for now, and the files that it has."""
    try:
        info = huggingface_hub.model_info(name, revision=revision, timeout=_PATIENCE_SECONDS)
    except Exception as error:  # Network errors are those of an HTTP library that changes by version.
        raise InputError(_explain(error, revision)) from error
    if not info.sha:
        raise InputError("the server names no commit for it. Check HF_ENDPOINT, or give a folder.")
    return info.sha, {file.rfilename for file in info.siblings or []}


def download(name: str, revision: str | None, commit: str, file: str) -> pathlib.Path:
    """One file at the commit that `revision` was resolved to."""
    try:
        path = pathlib.Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:
        raise InputError(f"{file} did not download: {_explain(error, revision)}") from error
    if revision != commit and path.parent.name == commit:
        _note_commit(path.parents[2] / "refs" / (revision or "main"), commit)
    return path


def check_room(name: str, commit: str, files: Collection[str]) -> None:
    """Refuses files that would not all fit in the cache. The library only warns, and then fills the disk."""
    need, cache = 0, pathlib.Path(constants.HF_HUB_CACHE)
    for file in files:
        with contextlib.suppress(Exception):  # The download itself will say what is wrong.
            asked = huggingface_hub.hf_hub_download(name, file, revision=commit, dry_run=True)
            need += (asked.file_size or 0) * asked.will_download
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if need > free:
        raise InputError(
            f"its weights need {need / 2**20:,.0f} MiB more in {cache}, where {free / 2**20:,.0f} MiB is free. Set "
            "HF_HOME to a folder with room, or remove other models with `hf cache rm`."
        )


def earlier_download(name: str, revision: str | None) -> pathlib.Path | None:
    """The cache's folder of that revision, which is named for its commit."""
    for file in ("config.json", "adapter_config.json"):
        if isinstance(path := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str):
            return pathlib.Path(path).parent
    return None


def _note_commit(reference: pathlib.Path, commit: str) -> None:
    """The library notes a branch's commit only when it fetches by branch, and needs the note to work offline."""
    with contextlib.suppress(OSError):  # A shared cache may be read-only.
        if not reference.exists() or reference.read_text() != commit:
            save_bytes(commit.encode(), reference)


def _explain(error: BaseException, revision: str | None) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # The library words nearly every failure as a lost connection.
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_status(error.response.status_code, error.response.headers.get("Retry-After", ""), revision)
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"{error}. Set HF_HOME to a folder with room."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids reaching the Hugging Face Hub. Unset it, or give a folder."
    cause = str(error).partition("\n")[0]
    return f"the Hugging Face Hub cannot be reached ({cause}). Check the network, or give a folder."


def _explain_status(status: int, retry_after: str, revision: str | None) -> str:
    if status in (401, 403, 404):
        wanted = f"model with a revision {revision}" if revision else "model"
        return f"the Hugging Face Hub offers no such {wanted}. Check the name; if private, run `hf auth login`."
    if status in (402, 429):
        wait = f"{retry_after} seconds" if retry_after.isdecimal() else "a while"
        return (
            f"the Hugging Face Hub's rate limit is reached (HTTP {status}). Wait {wait}, "
            "or run `hf auth login` for a limit of your own."
        )
    return f"the Hugging Face Hub answered with an error (HTTP {status}). Try again later, or give a folder."
