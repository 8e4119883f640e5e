"""What every contender's process does: set up once, then time its work whenever it is asked.

Only the standard library is used, since contenders live in environments of their own.
"""

import json
import os
import pathlib
import re
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

Work = Callable[[], Any]
"""Does the work to its end. Returns something to check against the other contenders, or None."""


class Seconds(float):
    """Work that times itself returns this."""


def serve(setups: Mapping[str, Callable[..., Work]]) -> None:
    """Arguments: the name of a set-up, and its keyword arguments as JSON. Each line read asks for one timing."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever libraries print must not pass for a reply.
    work = setups[sys.argv[1]](**json.loads(sys.argv[2]))
    print(json.dumps({"loading_mb": _peak_mb(reset=True)}), file=replies)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = work()
        seconds, result = (result, None) if isinstance(result, Seconds) else (time.perf_counter() - start, result)
        reply = {"seconds": seconds, "result": result, "peak_mb": _peak_mb()}
        print(json.dumps(reply), file=replies)


def read(path: str) -> Any:
    return json.loads(pathlib.Path(path).read_text())


def _peak_mb(*, reset: bool = False) -> float | None:
    status = pathlib.Path("/proc/self/status")
    found = re.search(r"VmHWM:\s+(\d+)", status.read_text()) if status.exists() else None
    if found and reset and os.access("/proc/self/clear_refs", os.W_OK):
        pathlib.Path("/proc/self/clear_refs").write_text("5")
    return int(found[1]) / 1024 if found else None
