"""What geomjax asks of XLA for its own programs."""

import os
from typing import Any

import jax


def compiler_options(*, runs_once: bool = False) -> dict[str, Any] | None:
    """A CPU's programs compile sooner at level 1, and run as fast. Level 0 would round initial weights otherwise."""
    if jax.default_backend() != "cpu" or "optimization_level" in os.environ.get("XLA_FLAGS", ""):
        return None
    return {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": runs_once}
