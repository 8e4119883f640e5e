"""Runs the checks and the timings, and writes check.json."""

import contextlib
import itertools
import logging
import math
import platform
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from geomjax.errors import InputError

from ...checkpoints.orbax_store import check_writable
from ...checkpoints.paths import locate
from ...checkpoints.storage import save_json
from ..inference import devices, hosts
from ..inference.hardware import Hardware
from ..inference.memory_budget import reporting_out_of_memory
from ..store.manifest import new_manifest
from ..store.results import open_store, scratch_in
from .checks import Outcome, analysis_checks, compiler_check, training_checks
from .timing import time_runs, timed_workload
from .workload import Workload

_LOG = logging.getLogger(__name__)
_FILE = "check.json"
_TIMED = ("width", "layers", "feed_forward", "target_vocabulary", "batch_size", "steps", "train_dtype")


def check(out: str, hardware: Hardware, run_counts: Sequence[int], train_dtype: str = "auto") -> None:
    """Raises `InputError` if a check fails, once the file is written."""
    devices.start(hardware)
    folder, dtype = locate(out), devices.training_type(train_dtype)
    check_writable(folder)
    manifest = new_manifest(flags={"runs": list(run_counts), "train_dtype": dtype}, inputs={}, identity="")
    with hosts.sharing_failure(), contextlib.ExitStack() as stack:
        store = stack.enter_context(open_store(folder, "check")) if hosts.is_leader() else None
        if store:
            store.begin(manifest)
        hosts.wait_for_all()
        _LOG.info(f"Checking {jax.device_count()} x {jax.devices()[0].device_kind}.")
        training = training_checks(hardware, dtype, scratch_in(folder))
        found = itertools.chain([compiler_check()], analysis_checks(), training)
        outcomes = list(map(_told, found))
        workload = timed_workload(hardware, dtype)
        timings = [_timing(workload, runs) for runs in run_counts]
        hosts.wait_for_all()
        if store:
            content = {
                "passed": all(outcome.passed for outcome in outcomes),
                "checks": list(map(_entry, outcomes)),
                "timings": timings,
                "timed": {name: getattr(workload.settings, name) for name in _TIMED},
                "devices": manifest["devices"],
                "hosts": jax.process_count(),
                "run_mapping": hardware.run_mapping,
                "system": f"{platform.system()} {platform.machine()}",
                "backend": " ".join(jax.devices()[0].client.platform_version.split()),
                "versions": manifest["versions"],
            }
            save_json(content, store.results / _FILE)
            store.finish()
    if failed := [outcome.name for outcome in outcomes if not outcome.passed]:
        raise InputError(
            f"these checks failed: {'; '.join(failed)}. Do not trust results from these devices. Please send us "
            f"{folder / _FILE}."
        )
    _LOG.info(f"All checks passed. Wrote {folder / _FILE}.")


def _told(own: Outcome) -> Outcome:
    """A check is as bad as it is on the worst host."""
    errors = multihost_utils.process_allgather(np.float32(own.error)) if jax.process_count() > 1 else own.error
    outcome = own._replace(error=float(np.max(errors)))
    verdict = "ok    " if outcome.passed else "FAILED"
    _LOG.info(f"{verdict} {outcome.name}: {outcome.error:.1e}, of at most {outcome.allowed:g}. {outcome.note}".strip())
    return outcome


def _entry(outcome: Outcome) -> dict[str, Any]:
    error = outcome.error if math.isfinite(outcome.error) else None  # JSON has no NaN.
    return {"passed": outcome.passed, **outcome._asdict(), "error": error}


def _timing(workload: Workload, runs: int) -> dict[str, Any]:
    try:
        with reporting_out_of_memory("They were not timed."):
            timing = time_runs(workload, runs)
    except InputError as error:
        _LOG.warning(f"{runs} runs: {error}")
        return {"runs": runs, "note": str(error)}
    _LOG.info(
        "{runs:>4} runs: {step_ms:.3g} ms a step, {step_of_a_run_ms:.3g} for each run. The host works for "
        "{host_ms:.2g} ms of it, and the devices are idle for {idle_share:.0%}.".format(**timing)
    )
    return timing
