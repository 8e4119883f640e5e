"""Classical multidimensional scaling: places runs so that their distances are kept as well as a few axes allow."""

import numpy as np

from .arrays import Floats

_NEGLIGIBLE = 1e-9  # Of the first axis's variance.


def inner_products(distances: Floats) -> Floats:
    """[runs, runs]: of the runs' positions, measured from their centre."""
    squares = distances**2
    return (squares.mean(axis=0) + squares.mean(axis=1, keepdims=True) - squares - squares.mean()) / 2


def principal_coordinates(distances: Floats) -> tuple[Floats, float]:
    """[runs, 2] coordinates (Torgerson, 1952), and the share of the runs' spread that they show.

    An axis that the runs do not spread along is all zeros. On each other, the run furthest out is on the positive side.
    """
    variances, axes = np.linalg.eigh(inner_products(distances))
    variances, axes = np.where(variances > _NEGLIGIBLE * variances[-1], variances, 0)[::-1], axes[:, ::-1]
    coordinates = axes[:, :2] * np.sqrt(variances[:2])
    coordinates *= np.sign(coordinates[np.abs(coordinates).argmax(axis=0), [0, 1]])
    return coordinates, float(variances[:2].sum() / variances.sum()) if variances[0] > 0 else np.nan
