"""Restricted maximum likelihood for value = mean + random effects + residual (Patterson and Thompson, 1971)."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from .arrays import Floats, Ints, root

_LEAST_RESIDUAL = 1e-10  # As a share of the whole variance. Below it, the likelihood is rounding error.


class RandomEffects:
    """A fitted model. `variances` has one for each factor, and then the residual's."""

    def __init__(self, values: Floats, factors: Sequence[Ints]) -> None:
        from scipy import sparse  # Slow to import, and seldom needed.

        self._n, self._unit = len(values), float(np.var(values))
        y = (values - values.mean()) / math.sqrt(self._unit)
        designs = [sparse.csr_array((np.ones(self._n), (np.arange(self._n), codes))) for codes in factors]
        sizes = [int(codes.max()) + 1 for codes in factors]
        # The largest factor's block of the equations is diagonal, and is eliminated by hand.
        self._largest = int(np.argmax(sizes))
        others = [number for number in range(len(factors)) if number != self._largest]
        self._factor_of = np.repeat(others, [sizes[number] for number in others]).astype(int)
        rest = sparse.hstack([*(designs[number] for number in others), sparse.csr_array(np.c_[np.ones(self._n), y])])
        self._counts = np.bincount(factors[self._largest])
        self._between = (designs[self._largest].T @ rest).toarray()
        means = self._between / self._counts[:, None]
        self._within = (rest.T @ rest).toarray() - self._between.T @ means

        products = self._within
        fitted = products[-1, :-1] @ np.linalg.pinv(products[:-1, :-1], 1e-12, hermitian=True) @ products[:-1, -1]
        residual = (products[-1, -1] - fitted) / self._n
        self.is_exact = bool(residual < _LEAST_RESIDUAL)
        if self.is_exact:
            return
        start = np.append(np.full(len(factors), 1 / len(factors)), residual)
        self._best, self._least = _minimised(self._deviance, start)
        self.variances = self._unit * np.where(self._best < 1e-9 * self._best[-1], 0, self._best)

    def profile_interval(self, number: int, confidence: float) -> tuple[float, float]:
        """The values of one variance at which the best fit of the others is not significantly worse."""
        threshold = self._least + special.chdtri(1, 1 - confidence)
        # A variance near zero has no slope in the search, so each starts a little above it.
        start = np.delete(np.maximum(self._best, 0.01 * self._best[-1]), number)

        def excess(variance: float) -> float:
            return _minimised(lambda others: self._deviance(np.insert(others, number, variance)), start)[1] - threshold

        def end(inside: float, outside: float, factor: float) -> float:
            while excess(outside) < 0:
                inside, outside = outside, outside * factor
            return math.exp(root(lambda log: excess(math.exp(log)), math.log(inside), math.log(outside), 1e-7))

        best = max(self._best[number], 1e-12 * self._best[-1])
        is_residual = number == len(self._best) - 1
        low = 0.0 if not is_residual and excess(0) <= 0 else end(best, best / 4, 1 / 4)
        return self._unit * low, self._unit * end(best, 4 * max(best, self._best[-1] / self._n), 4)

    def _deviance(self, variances: Floats) -> float:
        """-2 log likelihood, less a constant, from one Cholesky factor of the mixed-model equations."""
        ratios, residual = variances[:-1] / variances[-1], variances[-1]
        diagonal = 1 + ratios[self._largest] * self._counts
        equations = self._within + self._between.T @ (self._between / (self._counts * diagonal)[:, None])
        scale = np.append(np.sqrt(ratios[self._factor_of]), [1, 1])
        equations = equations * np.outer(scale, scale) + np.diag(np.append(np.ones(len(self._factor_of)), [0, 0]))
        try:
            pivots = np.diag(np.linalg.cholesky(equations)) ** 2
        except np.linalg.LinAlgError:  # Only at absurd ratios, which the search then leaves.
            return 1e100
        determinants = np.log(diagonal).sum() + np.log(pivots[:-1]).sum()
        return float(determinants + pivots[-1] / residual + (self._n - 1) * math.log(residual))


def _minimised(deviance: Callable[[Floats], float], start: Floats) -> tuple[Floats, float]:
    """The variances with the least deviance, and that deviance."""
    best, least = _searched(deviance, start)
    # On the scale of logarithms a variance near zero has no slope, so a search that overshoots stays there.
    for number in np.flatnonzero(best < 1e-4 * best.max()):
        sizes = best.max() * np.geomspace(1e-8, 0.1, 8)
        lifted = min((np.where(np.arange(len(best)) == number, size, best) for size in sizes), key=deviance)
        if deviance(lifted) < least - 1e-7:
            best, least = _searched(deviance, lifted)
    return best, least


def _searched(deviance: Callable[[Floats], float], start: Floats) -> tuple[Floats, float]:
    """Searches over log variances, so that components of very different sizes converge alike."""
    from scipy import optimize

    found = optimize.minimize(
        lambda logs: deviance(np.exp(logs)),
        np.log(start),
        method="L-BFGS-B",
        jac="3-point",
        bounds=[(-60, 25)] * len(start),
        options={"ftol": 1e-14, "gtol": 1e-9},
    )
    return np.exp(found.x), float(found.fun)
