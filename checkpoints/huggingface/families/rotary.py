"""Rotary frequencies, from the settings of transformers 4 (`rope_scaling`) and 5 (`rope_parameters`)."""

import math
from typing import NamedTuple

import numpy as np

from geomjax.models import Rotary

from ..settings import Settings


class Rotation(NamedTuple):
    rotary: Rotary
    positions: int
    attention_scale: float | None = None


def rope_settings(settings: Settings, **defaults: float) -> Settings:
    section = settings.section("rope_scaling" if "rope_scaling" in settings else "rope_parameters")
    return section.with_defaults(**defaults)


def rotary(rope: Settings, channels: int, *, interleaved: bool = False) -> Rotary:
    frequencies, name = _unscaled(rope, channels), _name_of_type(rope)
    match rope.text(name, "default"):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            # Pairs that turn often within the original context are kept, and slow ones slowed by the factor.
            turns = rope.integer("original_max_position_embeddings") * frequencies / (2 * np.pi)
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            unscaled = np.interp(turns, [low, high], [0, 1])
            frequencies *= unscaled + (1 - unscaled) / rope.number("factor")
        case _:
            rope.refuse(name, "default, linear and llama3, and yarn in Llama, Mistral and Qwen")
    return Rotary(frequencies=tuple(frequencies.tolist()), interleaved=interleaved)


def is_yarn(rope: Settings) -> bool:
    return rope.text(_name_of_type(rope), "default") == "yarn"


def yarn(rope: Settings, channels: int, positions: int) -> Rotation:
    """YaRN (Peng et al. 2023), for heads that are rotated whole. `positions` is what config.json says."""
    original = rope.integer("original_max_position_embeddings", positions)
    factor = rope.number("factor", positions / original)
    if factor < 1:
        rope.refuse("factor", "1 or more")

    def pair_with(turns: float) -> float:
        """The pair of channels that turns so many times within the original context."""
        return channels / 2 * math.log(original / (2 * math.pi * turns), rope.number("rope_theta"))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    fast, slow = pair_with(rope.number("beta_fast", 0) or 32), pair_with(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, channels - 1)
    slowed = np.clip((np.arange(channels // 2) - fast) / (slow - fast or 0.001), 0, 1)
    frequencies = _unscaled(rope, channels) * (1 - slowed + slowed / factor)

    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    length = rope.number("attention_factor", magnitude(above) / magnitude(below) if above and below else magnitude(1))
    # Queries and keys are both lengthened. Qwen's recipe stretches the context without raising its stated limit.
    return Rotation(
        Rotary(frequencies=tuple(frequencies.tolist())),
        max(positions, int(factor * original)),
        length**2 / channels**0.5,
    )


def _unscaled(rope: Settings, channels: int) -> np.ndarray:
    return rope.number("rope_theta") ** (-np.arange(0, channels, 2) / channels)


def _name_of_type(rope: Settings) -> str:
    return "rope_type" if "rope_type" in rope else "type"
