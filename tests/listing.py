"""Holds a folder against the manifests in it."""

import json
import pathlib
import re

_MANIFESTS = ("manifest.json", ".report.json")
_HIDDEN = re.compile(r"\.lock|\..+\.[0-9a-f]{8}\.tmp")  # A lock, or the half of a file that a kill left.


def check_listed(folder):
    """Every file is in a manifest, and every file in a manifest is there. The user's edits are in none."""
    folder = pathlib.Path(folder)
    files = {path for path in folder.rglob("*") if path.is_file() and not _HIDDEN.fullmatch(path.name)}
    manifests = {path for path in files if path.name in _MANIFESTS}
    listed = {one.parent / name for one in manifests for name in json.loads(one.read_text())["checksums"]}
    ours = {path for path in files - manifests if "edited" not in path.relative_to(folder).parts}
    assert not ours - listed, f"in no manifest: {sorted(map(str, ours - listed))}"
    assert not listed - ours, f"listed, but absent: {sorted(map(str, listed - ours))}"
