"""Rotary frequencies, from the settings of transformers 4 (`rope_scaling`) and 5 (`rope_parameters`)."""

import numpy as np

from geomjax.models import Rotary

from ..settings import Settings


def rope_settings(settings: Settings, **defaults: float) -> Settings:
    section = settings.section("rope_scaling" if "rope_scaling" in settings else "rope_parameters")
    return section.with_defaults(**defaults)


def rotary(rope: Settings, channels: int, *, interleaved: bool = False) -> Rotary:
    frequencies = rope.number("rope_theta") ** (-np.arange(0, channels, 2) / channels)
    name = "rope_type" if "rope_type" in rope else "type"
    match rope.text(name, "default"):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            # Pairs that turn often within the original context are kept, and slow ones slowed by the factor.
            turns = rope.integer("original_max_position_embeddings") * frequencies / (2 * np.pi)
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            kept = np.interp(turns, [low, high], [0, 1])
            frequencies *= kept + (1 - kept) / rope.number("factor")
        case _:
            rope.refuse(name, "default, linear and llama3")
    return Rotary(frequencies=tuple(frequencies.tolist()), interleaved=interleaved)
