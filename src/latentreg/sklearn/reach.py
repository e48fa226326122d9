"""Quantiles of rows that the trees place beyond every recorded value.

No row says how far beyond the limit such an outcome lies, and there the trees level off. If a plane through their
other predictions goes on rising, the truth may too. That doubt adds to the noise on the far side. On the near side,
the censored rows still bound the outcome.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from latentreg.arrays import Array, DenseOrSparse, PerRow
from latentreg.solve.linalg import as_dense, is_dense

TRUSTED_DISTANCE = 1.0  # in sigmas: so near the limit, enough rows still fall short of it


@dataclass(frozen=True)
class Reach:
    # The extreme recorded values, on the model's scale. They are infinite on a side where no row is censored.
    lowest: float
    highest: float
    # The plane
    columns: Array
    centres: Array
    slopes: Array
    level: float

    @classmethod
    def of(
        cls, X: DenseOrSparse, categories: Collection[int], medians: Array, sigma: PerRow, lower: Array, upper: Array
    ) -> "Reach | None":
        """From the two ends of each row's outcome. None where the trees stay within reach, or no row is."""
        ends = np.concatenate((lower, upper))
        ends = ends[np.isfinite(ends)]
        lowest = ends.min() if np.isinf(lower).any() else -np.inf
        highest = ends.max() if np.isinf(upper).any() else np.inf
        is_trusted = np.maximum(medians - highest, lowest - medians) < TRUSTED_DISTANCE * sigma
        if is_trusted.all() or not is_trusted.any():
            return None
        X, medians = X[is_trusted], medians[is_trusted]
        # A sparse column that is mostly empty is a dummy, along which nothing can go on rising.
        is_number = np.ones(X.shape[1], dtype=bool) if is_dense(X) else (X != 0).sum(axis=0) > len(medians) / 2
        columns = np.setdiff1d(np.flatnonzero(is_number), list(categories))
        numbers = as_dense(X[:, columns]).astype(float)
        centres = np.nansum(numbers, axis=0) / np.maximum(np.isfinite(numbers).sum(axis=0), 1)
        slopes = np.linalg.lstsq(np.nan_to_num(numbers - centres), medians - medians.mean())[0]
        return cls(lowest, highest, columns, centres, slopes, medians.mean())

    def widened(self, X: DenseOrSparse, quantiles: Array, medians: Array, sigma: PerRow) -> Array:
        plane = self.level + np.nan_to_num(as_dense(X[:, self.columns]) - self.centres) @ self.slopes
        is_upper = quantiles > medians
        beyond = np.where(is_upper, medians - self.highest, self.lowest - medians) / sigma - TRUSTED_DISTANCE
        gap = np.where(is_upper, plane - medians, medians - plane) / sigma
        doubt = np.maximum(np.minimum(beyond, gap), 0)  # in sigmas
        return np.asarray(medians + (quantiles - medians) * np.hypot(1, doubt))
