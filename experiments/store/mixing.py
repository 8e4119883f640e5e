"""Decides whether a call may add to the results in a folder. Without --overwrite, every analysis is refused here."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from .folders import changed_flags, refuse_mixing
from .results import Manifest

_EXTEND = "Choose another --out, or pass --extend to add to them, or --overwrite to replace them."


def joined(
    folder: epath.Path, earlier: Manifest, asked: Manifest, defaults: Mapping[str, Any], *, compare_code: bool
) -> Manifest:
    """The manifest of two calls together, unless their results must not be mixed.

    `defaults` are those of the flags that decide results, other than files. A flag that the earlier call lacks is newer
    than its results, which so had the default. Without `compare_code`, other code only gives units other keys.
    """
    newer = {name: value for name, value in defaults.items() if name not in earlier["flags"]}
    for change in _other_origins(earlier, asked, compare_code):
        refuse_mixing(folder, [change])
    if "settings" not in asked:  # Of a set of runs, whose models' folders compare their own.
        return asked
    clashes = _other_settings(newer | earlier["settings"], asked["settings"])
    both = asked | {"settings": earlier["settings"] | asked["settings"]}
    if "calls" not in asked:
        refuse_mixing(folder, clashes)
        return both

    now = {name: asked["flags"][name] for name in defaults}
    changed = min((changed_flags(dict(defaults) | call, now) for call in earlier["calls"]), key=len)
    if clashes:
        refuse_mixing(folder, clashes if asked["flags"]["extend"] else changed or clashes)
    if not asked["flags"]["extend"]:
        refuse_mixing(folder, changed, _EXTEND)
    if not earlier["finished"]:
        return both
    calls = earlier["calls"] + (asked["calls"] if changed else [])
    return both | {"calls": calls, "units": earlier["units"], "inputs": earlier["inputs"] | asked["inputs"]}


def _other_origins(earlier: Manifest, asked: Manifest, compare_code: bool) -> Iterator[str]:
    """A phrase for each difference in the model or in the code."""
    if ("runs" in earlier) != ("runs" in asked):
        before, now = ("a set of runs" if "runs" in one else "one model" for one in (earlier, asked))
        yield f"they are of {before}, not of {now}"
    if earlier.get("weights") not in (None, asked.get("weights")):
        model = earlier["flags"]["model"]
        yield f"{model if isinstance(model, str) else ' and '.join(model)} had other weights"
    before, now = (" to ".join(one.get("languages", ["none"])) for one in (earlier, asked))
    if before != now:
        yield f"the languages were {before}, not {now}"
    if earlier["finished"] and not earlier.get("units"):  # It has no work to mix with the new.
        return
    if earlier.get("analysis_version") != asked.get("analysis_version"):
        yield f"another version of geomjax computed {earlier['command']} otherwise"
    # Under another Python, code cannot be compared. The units then have other keys, and are measured again.
    before, now = (one.get("code") for one in (earlier, asked))
    if compare_code and before and now and before["python"] == now["python"] and before != now:
        yield f"the code of {earlier['command']}, or a value that it reads, has changed"


def _other_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each that both have, with different values. One is named as "seed", "--input" or "data for text"."""
    before, now = json.loads(json.dumps([before, now]))
    contents = [name for name in now if name.startswith("--") or " " in name]
    changed = [name for name in contents if before.get(name, now[name]) != now[name]]
    return changed_flags(before, now, contents) + [
        f"another {name}" if name.startswith("--") else f"other {name}" for name in changed
    ]
