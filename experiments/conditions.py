"""Conditions: scalars that differ among the runs of one seed. From flags, and from tables. Loads nothing heavy."""

import math
import re
from collections.abc import Iterable

from geomjax.errors import InputError

ORDER_SEED = "order_seed"  # As a condition, it crosses initialisations with data orders.
DROPOUT_SEED = "dropout_seed"  # Likewise with dropout's masks.
STREAM_SEEDS = (ORDER_SEED, DROPOUT_SEED)


def parse_conditions(texts: Iterable[str]) -> dict[str, list[float]]:
    """The values of each condition, from flags such as learning_rate=0.001,0.003."""
    grid: dict[str, list[float]] = {}
    for text in texts:
        name, _, listing = (part.strip() for part in text.partition("="))
        try:
            values = [float(value) for value in listing.split(",")]
        except ValueError:
            values = []
        if not name.isidentifier() or not values or not all(map(math.isfinite, values)):
            raise InputError(f"--condition={text} is not a name with numbers. For example: dropout=0,0.1.")
        if name in grid or len({f"{value:.12g}" for value in values}) < len(values):
            raise InputError(f"--condition repeats {name}, or one of its values. List each once.")
        if name in STREAM_SEEDS and any(value < 0 or value % 1 for value in values):
            raise InputError(f"--condition={text} needs whole numbers from 0 up.")
        grid[name] = values
    return grid


def condition_of(variant: str | None) -> dict[str, float]:
    """The values in a run's variant, such as value+dropout=0.1."""
    parts = (re.fullmatch(r"(\w+)=(-?\d+\.?\d*(?:e-?\d+)?)", part) for part in (variant or "").split("+"))
    return {part[1]: float(part[2]) for part in parts if part}


def without_order(variant: str) -> str:
    """A variant without the seeds of its data order and its dropout."""
    return "+".join(part for part in variant.split("+") if part.partition("=")[0] not in STREAM_SEEDS)
