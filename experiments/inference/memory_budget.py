"""The one memory budget. Each analysis says what its work needs; this says what may be used, and refuses the rest."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from etils import epath

from geomjax.errors import InputError
from geomjax.models import StackConfig

from ...checkpoints.paths import is_url
from .devices import GIGABYTE, free_memory


@dataclasses.dataclass(frozen=True)
class Memory:
    """Working memory, beside the weights.

    Attributes:
        gigabytes: The user's limit, or None for most of what is free.
        option: How the user gives that limit, such as "--memory_gb", if they can.
    """

    gigabytes: float | None = None
    option: str | None = None

    def __post_init__(self) -> None:
        if self.gigabytes is not None and not self.gigabytes > 0:
            raise InputError(f"{self.option} must be above 0, not {self.gigabytes}.")

    def allowed(self) -> float:
        """How many bytes may be used."""
        return 0.8 * free_memory() if self.gigabytes is None else min(self.gigabytes * GIGABYTE, free_memory())

    def require(self, need: float, what: str, hints: Sequence[str]) -> None:
        """Refuses work that needs more bytes than are allowed. Each hint is a way to need fewer."""
        if need <= (allowed := self.allowed()):
            return
        if self.option and need < free_memory():
            hints = [f"pass {self.option}={1.06 * need / GIGABYTE:.2g}", *hints]
        advice = ", or ".join(hints)
        raise InputError(
            f"{what} needs about {need / GIGABYTE:.3g} GB, but {allowed / GIGABYTE:.3g} GB may be used. "
            f"{advice[0].upper()}{advice[1:]}."
        )


def require_disk(folder: epath.Path, need: int, what: str, hint: str) -> None:
    if not is_url(folder) and need > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{what} would take {need / GIGABYTE:.3g} GB, but {folder} has {free / GIGABYTE:.3g} GB free. {hint}"
        )


@contextlib.contextmanager
def reporting_out_of_memory(hint: str) -> Iterator[None]:
    """Turns XLA's error into one message."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(f"the device ran out of memory. {hint}") from error


class BlockSize(NamedTuple):
    """How many numbers a pass through one block holds, counting the copies that XLA keeps."""

    width: int
    inner: int
    heads: int

    @classmethod
    def of(cls, stack: StackConfig) -> "BlockSize":
        inner = stack.feed_forward_width * (2 if stack.gated else 1)
        return cls(max(stack.width, stack.heads * stack.head_width), inner, stack.heads)

    def a_token(self, keys: int) -> int:
        return 10 * self.width + 3 * self.inner + 4 * self.heads * keys

    def weights(self, attentions: int = 1) -> int:
        return 2 * self.width * (4 * attentions * self.width + 2 * self.inner)
