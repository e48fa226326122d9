"""Slopes without bias from short levels, by Honoré's (1992) trimmed pairs.

Two rows of one level have exchangeable errors, but are censored at different values of the error, because their
regressors differ. Censoring each at the other's limits too restores the symmetry. Their difference then has a mean
of 0, whatever the level's effect, the number of its rows, and the errors' law. A row's trimmed residual r is the
mean of those differences over its partners. The slopes solve X~'r = 0, here by one Newton step from the maximum.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentreg.arrays import Array, PerRow
from latentreg.fitting.absorbed.profiled import Profiled
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.outcome import taken
from latentreg.sample.limits import LEFT, RIGHT
from latentreg.solve.absorbed.objectives import gram_of
from latentreg.solve.blocks import add
from latentreg.solve.matrix import grouping_operator
from latentreg.solve.threads import CHUNK_ROWS, each

LONGEST_LEVEL = 32  # rows. A longer level has many pairs and little bias, and keeps the likelihood's own scores
WIDEST_GAP = 4.0  # in sigmas: under heavy tails, a pair's difference counts as no more than this


@dataclass(frozen=True)
class Trimmed:
    residuals: Array
    jacobian: Array  # of -X~'Wr in the slopes
    is_short: Array  # the rows whose levels were trimmed


@dataclass(frozen=True)
class Trimming:
    rows: Profiled
    limits: tuple[PerRow, PerRow]

    @property
    def _codes(self) -> Array:
        levels = self.rows.sample.levels
        return levels.codes[levels.pattern.widest]

    @cached_property
    def _sigma(self) -> float:
        return float(np.exp(self.rows.predictors[SCALE]))

    @cached_property
    def _errors(self) -> tuple[Array, PerRow, PerRow]:
        """Each row's recorded error, and the errors at which it is censored."""
        mean = self.rows.predictors[MEAN]
        lower, upper = (limit if np.ndim(limit) == 0 and np.isinf(limit) else limit - mean for limit in self.limits)
        return self.rows.sample.rows.recorded.point - mean, lower, upper

    @cached_property
    def _widest_gap(self) -> float:
        return np.inf if self.rows.sample.model.family.kind.is_log_concave else WIDEST_GAP * self._sigma

    def trimmed(self) -> Trimmed:
        rows, codes, columns = self.rows, self._codes, self.rows.columns
        count = max(rows.sample.levels.pattern.counts)
        is_short = (np.bincount(codes, rows.sample.copies * (rows.weights != 0), count) <= LONGEST_LEVEL)[codes]
        weights, errors = rows.weights * is_short, self._errors[0]
        grouping = grouping_operator(codes, count, weights)
        sizes = np.bincount(codes, weights, count)
        inverse = np.divide(1, sizes, out=np.zeros(count), where=sizes != 0)
        # Where nothing is trimmed, the mean difference from the partners is that from the level's mean.
        residuals, totals = errors - (grouping @ errors * inverse)[codes], grouping @ columns
        if not is_short.all():
            scale = self._sigma**2
            residuals = np.where(is_short, residuals, scale * rows.terms.first[MEAN])
            weights = np.where(is_short, weights, -scale * rows.terms.second[MEAN, MEAN] * rows.weights)
        jacobian = gram_of(columns, weights) - totals.T @ (totals * inverse[:, None])
        changes = None
        for found in each(lambda pairs: self._changes(*pairs, inverse), list(self._pairs(is_short)), len(codes)):
            changes = add(changes, found)
        if changes is not None:
            residuals += np.bincount(np.concatenate(changes[0]), np.concatenate(changes[1]), len(codes))
            jacobian -= changes[2]
        return Trimmed(residuals, jacobian, is_short)

    def _pairs(self, is_short: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Rows that some partner may trim, in chunks; and how to find their partners, level by level."""
        codes, (errors, lower, upper) = self._codes, self._errors
        used = np.flatnonzero(is_short & (self.rows.weights != 0))
        count, is_suspect = codes.max() + 1, np.zeros(len(used), dtype=bool)
        if self._widest_gap < np.inf:
            lower, upper = np.maximum(lower, errors - self._widest_gap), np.minimum(upper, errors + self._widest_gap)
        for side, ends in ((LEFT, lower), (RIGHT, upper)):
            if np.ndim(ends):
                nearest = np.full(count, np.inf)
                np.minimum.at(nearest, codes[used], side * ends[used])
                is_suspect |= side * errors[used] > nearest[codes[used]]
        suspects, is_touched = used[is_suspect], np.zeros(count, dtype=bool)
        is_touched[codes[suspects]] = True
        members = used[is_touched[codes[used]]]
        members = members[np.argsort(codes[members], kind="stable")]
        sizes = np.bincount(codes[members], minlength=count)
        starts = np.cumsum(sizes) - sizes
        step = CHUNK_ROWS // 4
        return ((suspects[at : at + step], members, starts, sizes) for at in range(0, len(suspects), step))

    def _is_outside(self, one: Array, other: Array) -> Array:
        """Whether one row's error is beyond the other's limits."""
        errors, lower, upper = self._errors
        return np.asarray((errors[one] < taken(lower, other)) | (errors[one] > taken(upper, other)))

    def _changes(
        self, suspects: Array, members: Array, starts: Array, sizes: Array, inverse: Array
    ) -> tuple[list[Array], list[Array], Array]:
        """What trimming adds to the residuals, as rows and amounts, and what it takes from the Jacobian."""
        levels, (errors, lower, upper) = self._codes[suspects], self._errors
        one = np.repeat(suspects, sizes[levels])
        ends = np.cumsum(sizes[levels])
        other = members[np.arange(len(one)) + np.repeat(starts[levels] + sizes[levels] - ends, sizes[levels])]
        gap = errors[one] - errors[other]
        is_cut = self._is_outside(one, other)
        if self._widest_gap < np.inf:
            is_cut |= np.abs(gap) > self._widest_gap
        one, other, gap = one[is_cut], other[is_cut], gap[is_cut]
        floor = np.maximum(taken(lower, one), taken(lower, other))
        ceiling = np.minimum(taken(upper, one), taken(upper, other))
        cut, other_cut = (np.minimum(np.maximum(errors[at], floor), ceiling) for at in (one, other))
        is_other_cut = self._is_outside(other, one)
        difference = np.clip(cut - other_cut, -self._widest_gap, self._widest_gap)
        # The difference falls as the first row's mean rises, at a rate of 1 less 1 for each row that is cut.
        is_flat = (floor >= ceiling) | (np.abs(difference) == self._widest_gap)
        lost = np.where(is_flat, 1.0, 1.0 * self._is_outside(one, other) + is_other_cut)
        share = np.where(is_other_cut | (np.abs(gap) > self._widest_gap), 0.5, 1.0)  # such a pair is met from both ends
        share *= inverse[self._codes[one]]
        weights, change = self.rows.weights, share * (difference - gap)
        steps = self.rows.columns.take(one, axis=0) - self.rows.columns.take(other, axis=0)
        taken_away = gram_of(steps, lost * share * weights[one] * weights[other])
        return [one, other], [change * weights[other], -change * weights[one]], taken_away
