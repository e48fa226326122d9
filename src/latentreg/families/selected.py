"""Outcomes that are seen, or differ from their limit, only when a second event happens."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from latentreg.arrays import PerRow
from latentreg.docstrings import documented
from latentreg.errors import DataError
from latentreg.families.laws import NORMAL
from latentreg.families.limited import Distribution, elementwise, floats
from latentreg.families.window import Window


@documented
class Selected:
    """A normal outcome, given that a standard normal variable exceeds a threshold. All arguments broadcast.

    Parameters
    ----------
    mu, sigma : float or array
        The outcome's mean and standard deviation before selection.
    rho : float or array
        The correlation between the two.
    threshold : float or array
        The value that the selecting variable exceeded.
    """

    def __init__(self, mu: ArrayLike, sigma: ArrayLike, rho: ArrayLike, threshold: ArrayLike) -> None:
        self.mu, self.sigma, self.rho, self.threshold = np.broadcast_arrays(*map(floats, (mu, sigma, rho, threshold)))
        if (floats(sigma) <= 0).any() or (np.abs(floats(rho)) > 1).any():
            raise DataError("sigma must be positive, and rho between -1 and 1.")

    @elementwise
    def probability(self) -> PerRow:
        """The chance of being selected.

        Returns
        -------
        float or array
            One for each row.
        """
        return special.ndtr(-self.threshold)

    @elementwise
    def mean(self) -> PerRow:
        """The mean, among those selected.

        Returns
        -------
        float or array
            One for each row.
        """
        return self.mu + self.rho * self.sigma * Window(NORMAL, self.threshold, None).mean()

    @elementwise
    def var(self) -> PerRow:
        """The variance, among those selected.

        Returns
        -------
        float or array
            One for each row.
        """
        shared = self.rho**2 * Window(NORMAL, self.threshold, None).variance()
        return self.sigma**2 * (1 - self.rho**2 + shared) + 0 * self.mu

    @elementwise
    def sf(self, y: ArrayLike) -> PerRow:
        """The upper tail, by Owen's formula for the bivariate normal.

        Returns
        -------
        float or array
            P(outcome > y | selected), to about 1e-16 / P(selected).
        """
        h, k = (np.where(v == 0, 1e-100, v) for v in ((self.mu - floats(y)) / self.sigma, -self.threshold))
        root = np.sqrt(1 - self.rho**2)
        owen = special.owens_t(h, (k / h - self.rho) / root) + special.owens_t(k, (h / k - self.rho) / root)
        both = (special.ndtr(h) + special.ndtr(k)) / 2 - owen - (np.sign(h) != np.sign(k)) / 2
        return np.clip(both / special.ndtr(k), 0, 1)

    def cdf(self, y: ArrayLike) -> PerRow:
        """The distribution function.

        Returns
        -------
        float or array
            P(outcome <= y | selected).
        """
        return Selected(-self.mu, self.sigma, -self.rho, self.threshold).sf(-floats(y))

    def std(self) -> PerRow:
        """The standard deviation, among those selected.

        Returns
        -------
        float or array
            One for each row.
        """
        return np.sqrt(self.var())


class TwoPart(Distribution):
    """A draw from `amount` with chance `passing`, and otherwise the value `limit`, which lies to one side of it."""

    def __init__(self, passing: ArrayLike, amount: Distribution, limit: ArrayLike, at_left: bool) -> None:
        self.passing, self.amount, self.limit = floats(passing), amount, floats(limit)
        self._below = (1 - self.passing) * at_left  # the mass that precedes the amount
        self.shape = np.broadcast_shapes(self.passing.shape, amount.shape, self.limit.shape)

    def probability(self) -> PerRow:
        return self.passing

    @elementwise
    def mean(self) -> PerRow:
        return self.limit + self.passing * (self.amount.mean() - self.limit)

    @elementwise
    def var(self) -> PerRow:
        return self.passing * (self.amount.var() + (1 - self.passing) * (self.amount.mean() - self.limit) ** 2)

    @elementwise
    def cdf(self, y: ArrayLike) -> PerRow:
        return (1 - self.passing) * (floats(y) >= self.limit) + self.passing * self.amount.cdf(y)

    @elementwise
    def sf(self, y: ArrayLike) -> PerRow:
        return (1 - self.passing) * (floats(y) < self.limit) + self.passing * self.amount.sf(y)

    @elementwise
    def ppf(self, q: ArrayLike) -> PerRow:
        within = (floats(q) - self._below) / self.passing
        return np.where((within <= 0) | (within > 1), self.limit, self.amount.ppf(np.clip(within, 0, 1)))

    def _kinks(self) -> list[PerRow]:
        return [self._below + self.passing * level for level in (0, *self.amount._kinks(), 1)]
