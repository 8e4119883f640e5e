"""Means that leave undefined values out, and a tally of how exactly the terms summed."""

import dataclasses
import logging

import numpy as np

_LOG = logging.getLogger(__name__)

_LARGE_CANCELLATION = 100.0


def mean(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """NaN where nothing was counted."""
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

    def warn(self, hint: str = "--dtype=float64") -> str | None:
        """Logs and returns a warning, where terms are so large that their sum loses digits."""
        if self.max_cancellation < _LARGE_CANCELLATION or self.max_reconstruction_error < 1e-5:
            return None
        message = (
            f"Terms cancel: together they are up to {self.max_cancellation:.0f} times as long as their sum. The "
            f"reconstruction error reaches {self.max_reconstruction_error:.1e} of the embedding, and "
            f"{self.max_reconstruction_error_over_terms:.1e} of the terms. For more digits, use {hint}."
        )
        _LOG.warning(message)
        return message
