"""Means that leave undefined values out, and a tally of how exactly the terms summed."""

import dataclasses
import logging

import numpy as np
from numpy.typing import DTypeLike

from geomjax.errors import InputError

_LOG = logging.getLogger(__name__)

_LARGE_CANCELLATION = 100.0
_LARGEST_ERROR = 0.01  # Of the embedding's length, and so of a share.


def mean(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sums over counts, and NaN where nothing was counted."""
    return np.divide(sums, counts, out=np.full(np.shape(sums), np.nan), where=counts > 0)


@dataclasses.dataclass
class Exactness:
    """The worst seen so far. The names are the manifest's."""

    max_reconstruction_error: float = 0.0
    max_reconstruction_error_over_terms: float = 0.0
    max_cancellation: float = 0.0

    def merge(self, other: "Exactness") -> None:
        for name, value in dataclasses.asdict(other).items():
            setattr(self, name, max(getattr(self, name), value))

    def require_sum(self, dtype: DTypeLike = "float32") -> None:
        """Refuses terms that miss their sum by more than rounding could."""
        half_the_digits = np.finfo(np.dtype(dtype).name).eps ** 0.5
        if self.max_reconstruction_error_over_terms >= half_the_digits:
            raise InputError(
                f"the terms do not sum to the embedding: they miss it by up to {self.max_reconstruction_error:.1e} of "
                "its length, which is far beyond rounding. If the scheme is your own, check its rules."
            )

    def require_digits(self, where: str, float64: str, dtype: DTypeLike) -> None:
        """Refuses terms that do not sum, or whose rounding spoils the shares. `float64` is how to ask for that type."""
        self.require_sum(dtype)
        if self.max_reconstruction_error >= _LARGEST_ERROR:
            remedy = "Choose the scheme sublayer" if np.dtype(dtype) == np.float64 else f"Use {float64}"
            raise InputError(
                f"{where} has terms that cancel: together they are up to {self.max_cancellation:.0f} times as long as "
                f"their sum, which rounding makes them miss by {self.max_reconstruction_error:.0%}. {remedy}."
            )

    def warn(self, float64: str = "--dtype=float64", dtype: DTypeLike = "float32") -> str | None:
        """Refuses terms that do not sum. Logs and returns a warning where they cancel, and so have fewer digits."""
        self.require_sum(dtype)
        if self.max_cancellation < _LARGE_CANCELLATION or self.max_reconstruction_error < 1e-5:
            return None
        more = "" if np.dtype(dtype) == np.float64 else f" For more digits, use {float64}."
        message = (
            f"Terms cancel: together they are up to {self.max_cancellation:.0f} times as long as their sum. The "
            f"reconstruction error reaches {self.max_reconstruction_error:.1e} of the embedding, and "
            f"{self.max_reconstruction_error_over_terms:.1e} of the terms.{more}"
        )
        _LOG.warning(message)
        return message
