"""Several hosts in one study. With one host, all of this does nothing.

Hosts meet in the same order everywhere, so call these from the main thread only.
"""

import contextlib
import itertools
import os
import re
import signal
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from geomjax.errors import InputError

from ...checkpoints.paths import is_url
from .gpus import own_gpus
from .hardware import Hardware

_MEETINGS = itertools.count()
_FOREVER_SECONDS = 365 * 24 * 3600
# The others may be in a computation that needs the failed host, and then they never come.
_FAILED_HOST_WAITS_SECONDS = 60
_MESSAGE_BYTES = 2048


class _FailedElsewhereError(InputError):
    """Every host knows of it already."""


def join(hardware: Hardware) -> None:
    if hardware.coordinator and not jax.distributed.is_initialized():
        _connect(hardware)
    if jax.distributed.is_initialized() and jax.process_count() > 1 and jax.default_backend() == "gpu":
        _keep_only_a_shared_cache()


def _keep_only_a_shared_cache() -> None:
    """Hosts divide the tuning of a GPU program, and wait a day for the share of one that found it in its cache.

    Only the first host writes compiled programs, so only a bucket is sure to show all of them the same.
    """
    if not is_url(jax.config.values["jax_compilation_cache_dir"]):
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def _connect(hardware: Hardware) -> None:
    gpus, on_sigterm = own_gpus(os.environ), signal.getsignal(signal.SIGTERM)
    if hardware.coordinator == "auto":
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(
                "--coordinator=auto found no cluster. Under Slurm, start the command with srun. "
                "Elsewhere, give HOST:PORT of the first host."
            ) from error
    else:
        _check_address(hardware)
        jax.distributed.initialize(
            hardware.coordinator, hardware.process_count, hardware.process_index, cluster_detection_method="deactivate"
        )
    # JAX takes SIGTERM for a notice of pre-emption and goes on, so `kill` and `scancel` would not stop a study.
    signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)
    if gpus is not None:  # `initialize` gives a task one GPU, and has no argument for all of them.
        jax.config.update("jax_cuda_visible_devices", gpus)
        jax.config.update("jax_rocm_visible_devices", gpus)


def is_leader() -> bool:
    return jax.process_index() == 0


def wait_for_all() -> None:
    """Waits for as long as it takes, since tokenising may take an hour. Raises if another host has failed."""
    if jax.process_count() == 1:
        return
    try:
        failures = _meet("", _FOREVER_SECONDS)
    except jax.errors.JaxRuntimeError as error:
        raise _FailedElsewhereError("another host has stopped. Its own messages say why.") from error
    if failures:
        raise _FailedElsewhereError(failures[0])


@contextlib.contextmanager
def leader_first() -> Iterator[None]:
    """The other hosts enter only when the first has left, and so find what it wrote. All go on together."""
    if not is_leader():
        wait_for_all()
    yield
    if is_leader():
        wait_for_all()
    wait_for_all()


@contextlib.contextmanager
def sharing_failure() -> Iterator[None]:
    """All hosts leave the block together, and if one fails, the others raise its message at their next wait."""
    try:
        yield
    except _FailedElsewhereError:
        raise
    except Exception as error:
        if jax.process_count() > 1:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                _meet(f"on host {jax.process_index()}: {error}", _FAILED_HOST_WAITS_SECONDS)
        raise
    wait_for_all()  # JAX ends every host five minutes after the first one exits.


def _meet(failure: str, seconds: int) -> list[str]:
    """Waits for all hosts, and returns the failures that they bring."""
    from orbax.checkpoint import multihost  # Slow to import. JAX's own public barrier has no time limit to set.

    multihost.get_barrier_sync_fn()(key=f"geomjax-meeting-{next(_MEETINGS)}", timeout_ms=1000 * seconds)
    own = failure.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(own, np.uint8))
    return [text for row in rows if (text := row.tobytes().decode(errors="ignore").strip())]


def _check_address(hardware: Hardware) -> None:
    count, index = hardware.process_count, hardware.process_index
    if not re.fullmatch(r".+:\d+", hardware.coordinator or ""):
        raise InputError(f"--coordinator={hardware.coordinator} has no port. Give HOST:PORT, or auto.")
    if count is None or index is None:
        raise InputError("--coordinator=HOST:PORT needs --process_count and --process_index.")
    if index >= count:
        raise InputError(f"--process_index={index} is not below --process_count={count}. Number the processes from 0.")
