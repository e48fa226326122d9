"""The level of the fitted law at which a quantile holds its share of new outcomes.

Real errors are seldom normal. If the law were right, each row's place in its blind forecast would be uniform between
0 and 1. A histogram of those places shows how far it is wrong. A censored row gives only a range of places, and is
shared among the bins in that range by Turnbull's iteration. Where no row can tell, the law's own shape stays.
"""

from dataclasses import dataclass

import numpy as np

from latentreg.arrays import TINY, Array
from latentreg.families.limited import Censored

EDGES = np.array([0, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99, 1])
PRIOR_ROWS = 100  # the fitted law counts for this many rows, which steadies bins that few rows reach
ITERATIONS = 50
CONVINCING = 19.0  # a gain in log-likelihood that chance gives once in 1,000 times, with 16 bins
MOST_ROWS = 30_000  # enough to place a quantile within 0.2% of the rows


@dataclass(frozen=True)
class Levels:
    shares: Array | None = None  # of the outcomes, below each of EDGES; None if the law fits

    @classmethod
    def of(cls, forecasts: Censored, lower: Array, upper: Array, weights: Array) -> "Levels":
        """From forecasts of rows that they did not see, and the two ends between which each outcome lay."""
        widths, weights = np.diff(EDGES), weights / weights.mean()
        low, high = forecasts.cdf(lower), forecasts.cdf(upper)
        # Each row's chance in each bin, up to a factor. For an exact row, that is only its own bin.
        chances = np.maximum(np.minimum(high[:, None], EDGES[1:]) - np.maximum(low[:, None], EDGES[:-1]), 0)
        points = np.flatnonzero(high <= low)
        chances[points, np.searchsorted(EDGES[1:-1], low[points])] = 1
        chances /= chances.sum(axis=1, keepdims=True)
        density = np.ones(len(widths))
        for _ in range(ITERATIONS):
            counts = density * ((weights / (chances @ density + TINY)) @ chances)
            density = (counts / widths + PRIOR_ROWS) / (len(weights) + PRIOR_ROWS)
        gain = weights @ np.log(chances @ density) / np.mean(weights**2)  # unequal weights are worth fewer rows
        return cls(np.append(0, np.cumsum(density * widths)) if gain > CONVINCING else None)

    def holding(self, shares: Array) -> Array:
        return shares if self.shares is None else np.asarray(np.interp(shares, self.shares, EDGES))
