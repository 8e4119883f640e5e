"""The edits of a sweep: from flags to settings, and from a setting to its intervention."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from geomjax.directional.diagonal import RemoveDiagonal
from geomjax.directional.edits import VALUE_SITES, Edit, chosen_layers
from geomjax.directional.parts import group_size
from geomjax.errors import InputError
from geomjax.models import StackConfig
from geomjax.models.sites import Intervention

from ...options import whole_numbers
from .options import DIAGONAL_SITES, EditOptions


class Setting(NamedTuple):
    """One edit, as the tables' columns describe it."""

    edit: str  # A label that tells it from every other.
    site: str
    parallel: float | None = None
    perpendicular: float | None = None
    layers: str | None = None
    heads_per_group: int | None = None
    control: bool = False

    @property
    def changes_nothing(self) -> bool:
        return self == UNEDITED or (self.parallel, self.perpendicular) == (1, 1)

    def blocks(self, depth: int) -> list[int]:
        return _parse_layers(self.layers or "all", depth)

    def intervention(self, depth: int, seed: int) -> Intervention | None:
        if self == UNEDITED:
            return None
        layers = self.blocks(depth)
        if self.parallel is None or self.perpendicular is None:
            return RemoveDiagonal(chosen_layers(depth, layers), renormalise=self.site == "diagonal_renormalised")
        return Edit.of(
            self.site,
            depth,
            parallel=self.parallel,
            perpendicular=self.perpendicular,
            layers=layers,
            heads_per_group=self.heads_per_group or 1,
            random_key=jax.random.key(seed) if self.control else None,
        )


UNEDITED = Setting("unedited", "none")


def scale_pairs(options: EditOptions) -> list[tuple[float, float]]:
    if not options.parallel and not options.perpendicular:
        return [(0.0, 1.0), (1.0, 0.0)]
    return list(
        itertools.product(_scales("parallel", options.parallel), _scales("perpendicular", options.perpendicular))
    )


def group_sizes(options: EditOptions, stack: StackConfig) -> list[int]:
    sizes = []
    for given in map(str.strip, options.heads_per_group or ("1",)):
        if given != "all" and not given.isdecimal():
            raise InputError(f"--heads_per_group takes whole numbers, or all, not {given!r}.")
        sizes.append(group_size(stack.heads, None if given == "all" else int(given)))
    return list(dict.fromkeys(sizes))


def make_grid(options: EditOptions, stack: StackConfig) -> list[Setting]:
    if not options.site:
        raise InputError("--site is empty. Name a site, or use geomjax evaluate to score the model as it is.")
    layer_sets = [_spell_layers(_parse_layers(given, stack.layers)) for given in options.layers or ("all",)]
    every_layer = _spell_layers(range(1, stack.layers + 1))
    grid = []
    for site, layers in itertools.product(options.site, layer_sets):
        where = f", layers {layers}" if layers != every_layer else ""
        if site in DIAGONAL_SITES:
            grid.append(Setting(site + where, site, layers=layers))
            continue
        sizes = group_sizes(options, stack) if site in VALUE_SITES else [None]
        controls = [False, True] if options.control else [False]
        for size, scales, control in itertools.product(sizes, scale_pairs(options), controls):
            if control and scales == (1, 1):
                continue
            label = f"{site} ({', '.join(np.format_float_positional(scale, trim='-') for scale in scales)}){where}"
            if size not in (None, 1):
                label += f", {size} heads a group"
            grid.append(Setting(f"{label}, random" if control else label, site, *scales, layers, size, control))
    return list(dict.fromkeys(grid))


def _scales(name: str, given: Sequence[str]) -> list[float]:
    scales = []
    for text in given or ("1",):
        try:
            scale = float(text) + 0.0  # −0 is 0.
        except ValueError:
            scale = math.nan
        if not abs(scale) <= np.finfo(np.float32).max.item():
            raise InputError(f"--{name} takes finite numbers, such as 0,0.5,1, not {text!r}.")
        scales.append(scale)
    return scales


def _parse_layers(given: str, depth: int) -> list[int]:
    if given.strip() == "all":
        return list(range(1, depth + 1))
    layers = sorted(whole_numbers("layers", given.split(",")))
    chosen_layers(depth, layers)  # Refuses what is no block.
    return layers


def _spell_layers(layers: Sequence[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in itertools.groupby(enumerate(layers), lambda x: x[1] - x[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
