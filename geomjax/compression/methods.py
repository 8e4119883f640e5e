"""The methods by name, each with the sums over calibration tokens that it needs."""

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax.compression.pruning import wanda
from geomjax.compression.quantising import Kernel, awq, round_to_nearest
from geomjax.errors import InputError

GROUP_SIZE = 128

Inputs = Float[Array, "tokens I"]  # Zero at padding.


@dataclasses.dataclass(frozen=True)
class Wanda:
    """Keeps `kept` of every `group` consecutive inputs; or, unstructured, `kept` percent of them all."""

    kept: int
    group: int | None = None

    @property
    def name(self) -> str:
        return f"wanda{self.kept}:{self.group}" if self.group else f"wanda{100 - self.kept}"

    def sums(self, x: Inputs, count: Array) -> Any:
        return jnp.sum(x**2, 0)

    def compress(self, kernel: Kernel, sums: Any) -> Kernel:
        zeros = self.group - self.kept if self.group else len(kernel) * (100 - self.kept) // 100
        return wanda(kernel, jnp.sqrt(sums), zeros=zeros, group=self.group or len(kernel))


@dataclasses.dataclass(frozen=True)
class RoundToNearest:
    bits: int
    group: int = GROUP_SIZE

    @property
    def name(self) -> str:
        return f"rtn{self.bits}"

    def compress(self, kernel: Kernel, sums: Any) -> Kernel:
        return round_to_nearest(kernel, bits=self.bits, group=self.group)


@dataclasses.dataclass(frozen=True)
class Awq:
    bits: int
    group: int = GROUP_SIZE
    clip: bool = False

    @property
    def name(self) -> str:
        return f"awq{self.bits}_clip" if self.clip else f"awq{self.bits}"

    def sums(self, x: Inputs, count: Array) -> Any:
        return jnp.sum(jnp.abs(x), 0), x.T @ x, count

    def compress(self, kernel: Kernel, sums: Any) -> Kernel:
        absolute, gram, count = sums
        return awq(kernel, absolute / count, gram / count, bits=self.bits, group=self.group, clip=self.clip)[0]


Method = Wanda | RoundToNearest | Awq


def method_named(name: str, group_size: int = GROUP_SIZE) -> Method:
    """wanda50 (percent pruned), wanda2:4 (kept of each group), rtn4, awq4 or awq4_clip (bits), with any numbers."""
    plain = name.strip().lower()
    if group_size < 2:
        raise InputError(f"a group of {group_size} inputs has no range to round within. Make the group size 2 or more.")
    if match := re.fullmatch(r"wanda([1-9][0-9]?)", plain):
        return Wanda(100 - int(match[1]))
    if (match := re.fullmatch(r"wanda([0-9]+):([0-9]+)", plain)) and 0 < int(match[1]) < int(match[2]):
        return Wanda(int(match[1]), int(match[2]))
    if match := re.fullmatch(r"rtn([2-8])", plain):
        return RoundToNearest(int(match[1]), group_size)
    if match := re.fullmatch(r"awq([2-8])(_clip)?", plain):
        return Awq(int(match[1]), group_size, bool(match[2]))
    raise InputError(
        f"there is no compression method {name!r}. Write wanda50 (1 to 99 percent pruned), wanda2:4 (2 of every 4 "
        "kept), or rtn4, awq4 or awq4_clip (2 to 8 bits)."
    )
