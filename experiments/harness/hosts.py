"""Several hosts in one study. With one host, all of this does nothing."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import distributed

from geomjax.errors import InputError

from .hardware import Hardware

_MEETINGS = itertools.count()
_FAILURES = "geomjax/failures/"


def join(hardware: Hardware) -> None:
    if not hardware.coordinator or jax.distributed.is_initialized():
        return
    if hardware.coordinator == "auto":
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError("--coordinator=auto found no cluster. Give HOST:PORT of the first host.") from error
    elif hardware.process_count is None or hardware.process_index is None:
        raise InputError("--coordinator=HOST:PORT needs --process_count and --process_index.")
    else:
        jax.distributed.initialize(hardware.coordinator, hardware.process_count, hardware.process_index)


def is_leader() -> bool:
    return jax.process_index() == 0


def wait_for_all() -> None:
    """For as long as it takes: JAX's public barrier gives up within a minute, and tokenising may take an hour."""
    if jax.process_count() == 1:
        return
    meeting = f"geomjax/meeting-{next(_MEETINGS)}/"
    _store().key_value_set(f"{meeting}{jax.process_index()}", "here")
    while len(_store().key_value_dir_get(meeting)) < jax.process_count():
        for _, message in _store().key_value_dir_get(_FAILURES):
            raise InputError(message)
        time.sleep(0.1)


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
    """Tells the hosts that are waiting why this one will not come."""
    try:
        yield
    except Exception as error:
        if jax.process_count() > 1:
            _store().key_value_set(f"{_FAILURES}{jax.process_index()}", f"on host {jax.process_index()}: {error}")
        raise


def _store() -> Any:
    """The coordination service's key-value store, which JAX has no public name for."""
    return distributed.global_state.client
