"""The Pareto distribution: P(Y > y) = (y / minimum) ** -shape."""

import numpy as np
from numpy.typing import ArrayLike

from latentreg.arrays import PerRow
from latentreg.families.distribution import Distribution, elementwise, floats


class Pareto(Distribution):
    """A Pareto variable above `minimum`, recorded as `right` where it is higher."""

    def __init__(self, alpha: ArrayLike, minimum: ArrayLike, right: ArrayLike | None = None) -> None:
        self.alpha, self.minimum = floats(alpha), floats(minimum)
        self.right = np.fmin(floats(np.inf if right is None else right), np.inf)
        self.shape = np.broadcast(self.alpha, self.minimum, self.right).shape

    def _moment(self, order: int) -> PerRow:
        """E[min(Y, right) ** order], which is infinite without a cap where alpha <= order."""
        span, excess = np.log(self.right / self.minimum), order - self.alpha
        return self.minimum**order * (1 + order * np.where(excess == 0, span, np.expm1(excess * span) / excess))

    @elementwise
    def mean(self) -> PerRow:
        return self._moment(1)

    @elementwise
    def var(self) -> PerRow:
        second = self._moment(2)
        return np.where(second == np.inf, np.inf, second - self._moment(1) ** 2)

    @elementwise
    def sf(self, y: ArrayLike) -> PerRow:
        y = floats(y)
        return np.maximum(y / self.minimum, 1) ** -self.alpha * (y < self.right)

    def cdf(self, y: ArrayLike) -> PerRow:
        return 1 - self.sf(y)

    @elementwise
    def ppf(self, q: ArrayLike) -> PerRow:
        value = self.minimum * np.exp(-np.log1p(-floats(q)) / self.alpha)
        return np.clip(value, np.nextafter(self.minimum, np.inf), self.right)

    def _kinks(self) -> list[PerRow]:
        return [1 - (self.right / self.minimum) ** -self.alpha]
