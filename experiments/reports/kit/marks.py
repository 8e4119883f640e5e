"""What many figures draw."""

from typing import Any

import numpy as np
from matplotlib import axes, axis, ticker


def band(panel: axes.Axes, x: Any, low: Any, high: Any, color: str) -> None:
    """The intervals around a line."""
    x, low, high = (np.asarray(values, float) for values in (x, low, high))
    panel.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)


def whole_ticks(along: axis.Axis, most: int = 6) -> None:
    along.set_major_locator(ticker.MaxNLocator(most, integer=True))
