"""Powell's censored quantile objective, the sum of w * check(y - clip(x'b, left, right)), and its minimisation.

A row's loss is piecewise linear in x'b: convex at y, and concave at each limit that y has not reached. So there are
many local minima. The search has three stages:

1. Newton's method on a smoothed objective, sharpened step by step, finds a good basin at little cost.
2. The minima of convex majorants lead down to a corner where k rows are fitted exactly.
3. An exact search along every edge through that corner leaves it for any better one, and stage 2 resumes.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from latentreg.arrays import TINY, Array
from latentreg.solve.kinks import STILL, lowest_in_box
from latentreg.solve.newton import NoMaximum, Reason, Search
from latentreg.solve.objective import Evaluation

# Lengths are in units of a typical residual.
LAST_WIDTH = 0.3  # in corner spacings: finer smoothing sees single corners, and gains nothing
SMOOTHED_ITERATIONS = 12  # for each width. The exact stages finish the job.
SMOOTHED_GAIN = 0.1  # nor is a smaller gain in the whole objective worth another step
LEAST_TOLERANCE = 1e-9  # but below this for each row, a gain is rounding error
LEAST_RADIUS = 1e-3  # of a majorant's box, which ties would otherwise shrink to a point
MOST_KINKS = 4_000  # on one line. In large data, the smoothing stage has already ruled out distant points.
PLATEAU_TILT = 1e-7  # makes the nearest point of a plateau its lowest
SPANNED = 1e-10  # a row with only this share of its square left is a combination of earlier rows
LEAST_GAIN = 1e-12  # a smaller relative fall in the loss is rounding error
SAME_CORNER = 1e-11  # two ways to one corner differ by less, which is rounding error
MOST_DESCENTS = 500
MOST_CELLS = 20_000  # rows times the lines that are searched together, to stay in the cache


@dataclass(frozen=True)
class Powell:
    """`x` is (rows, k) with orthonormal columns, times sqrt(rows). Residuals are of order 1."""

    x: Array
    y: Array
    left: Array
    right: Array
    weights: Array
    quantile: float
    # Rows that are left out, because they lie far from their kinks, add `constant + pull @ beta` to the loss.
    far_rows: int = 0
    constant: float = 0.0
    pull: Array | float = 0.0

    def take(self, rows: Array) -> "Powell":
        return Powell(self.x[rows], self.y[rows], self.left[rows], self.right[rows], self.weights[rows], self.quantile)

    def near(self, beta: Array, is_near: Array) -> "Powell":
        """The same loss from fewer rows, for as long as none of the others passes a kink on its way from beta."""
        fitted, (falling, rising) = self.x @ beta, self._slopes
        is_linear = ~is_near & (self.left < fitted) & (fitted < self.right)
        pull = (np.where(fitted > self.y, rising, -falling) * is_linear) @ self.x
        constant = self.row_losses(fitted) @ ~is_near - pull @ beta
        near = self.take(np.flatnonzero(is_near))
        return replace(near, far_rows=len(fitted) - len(near.x), constant=constant, pull=pull)

    @cached_property
    def sizes(self) -> Array:
        """How far each row's fit can move in a step of unit length."""
        return np.asarray(np.sqrt(np.einsum("nk,nk->n", self.x, self.x)))

    def distances_to_kinks(self, fitted: Array) -> Array:
        """The length of the shortest step that brings each row to a kink."""
        gaps = np.full(len(fitted), np.inf)
        for place, change in self._kinks:
            np.minimum(gaps, np.where(change != 0, np.abs(place - fitted), np.inf), out=gaps)
        return np.asarray(gaps / (self.sizes + TINY))

    def passes_a_kink(self, before: Array, after: Array) -> Array:
        passes = [((before < place) != (after < place)) & (change != 0) for place, change in self._kinks]
        return np.asarray(np.any(passes, axis=0))

    def row_losses(self, fitted: Array) -> Array:
        residual = self.y - np.minimum(np.maximum(fitted, self.left), self.right)
        return np.asarray(self.weights * residual * (self.quantile - (residual < 0)))

    def loss(self, beta: Array) -> float:
        return float(self.row_losses(self.x @ beta).sum() + self.constant + np.sum(self.pull * beta))

    @cached_property
    def _slopes(self) -> tuple[Array, Array]:
        """How steeply each row's loss falls below y and rises above it."""
        falling = np.where(self.y > self.left, self.weights * self.quantile, 0)
        rising = np.where(self.y < self.right, self.weights * (1 - self.quantile), 0)
        return falling, rising

    @cached_property
    def _kinks(self) -> list[tuple[Array, Array]]:
        """(place, change of slope) for y, and for each limit that some row has."""
        falling, rising = self._slopes
        limits = [(np.isfinite(limit), limit, slope) for limit, slope in ((self.left, falling), (self.right, rising))]
        return [
            (self.y, falling + rising),
            *((np.where(has, at, 0), -slope * has) for has, at, slope in limits if has.any()),
        ]

    @cached_property
    def _tilt(self) -> Array:
        """With it, the loss is a constant + tilt @ beta + the sum over kinks of change * |x'b - place| / 2."""
        falling, rising = self._slopes
        return np.asarray((rising * np.isinf(self.right) - falling * np.isinf(self.left)) @ self.x / 2 + self.pull)

    @cached_property
    def _kink_table(self) -> tuple[Array, Array]:
        """Places and half the changes of slope, each with a row for each kind of kink."""
        places, changes = zip(*self._kinks, strict=True)
        return np.array(places), np.array(changes) / 2

    def _smoothed(self, width: float, beta: Array, hessian: bool) -> Evaluation:
        """Minus the loss, with |r| replaced by sqrt(r^2 + width^2)."""
        places, halves = self._kink_table
        gaps = self.x @ beta - places
        squares = gaps * gaps + width**2
        sizes = np.sqrt(squares)
        pulls = halves / sizes
        value, gradient = self._tilt @ beta + np.vdot(halves, sizes), self._tilt + (pulls * gaps).sum(axis=0) @ self.x
        return Evaluation(-value, -gradient, np.dot(self.x.T * (pulls / squares).sum(axis=0), self.x) * width**2)

    @property
    def corner_spacing(self) -> float:
        """About how far apart the corners near the minimum lie."""
        rows, k = self.x.shape
        return float(k / (rows + self.far_rows) ** 0.8)

    def smooth(self, beta: Array, width: float) -> Array:
        rows, k = self.x.shape
        tolerance = max(SMOOTHED_GAIN / rows, LEAST_TOLERANCE)
        search = Search(np.ones(k, dtype=bool), self.weights.sum(), tolerance=tolerance, iterations=SMOOTHED_ITERATIONS)
        while width > LAST_WIDTH * self.corner_spacing:
            # A smoothed objective need have no minimum. The exact stages then start from where this one stood.
            with suppress(NoMaximum):
                beta = search.maximise(partial(self._smoothed, width), beta).theta
            width /= 4
        return beta

    def _majorant_step(self, beta: Array) -> Array:
        """The minimum, near beta, of a convex function that lies above the loss and touches it at beta."""
        fitted = self.x @ beta
        falling, rising = self._slopes
        # An exact row predicted beyond a limit is flat there, until it is as far off on the other side.
        over, under = (fitted > self.right) & (rising > 0), (fitted < self.left) & (falling > 0)
        odds = self.quantile / (1 - self.quantile)
        kink = np.where(
            over, self.y - (self.right - self.y) / odds, np.where(under, self.y + (self.y - self.left) * odds, self.y)
        )
        gap, falling, rising = kink - fitted, falling * ~under, rising * ~over
        # Rows far from their kink keep their side, within a box, and so enter as one linear term.
        k = len(beta)
        count = min(len(gap) - 1, 60 + 15 * k)
        order = np.argpartition(np.abs(gap), count)
        near, radius = order[:count], max(abs(gap[order[count]]), LEAST_RADIUS)
        slopes = np.where(gap > 0, -falling, rising)
        slopes[near] = (rising[near] - falling[near]) / 2
        pull = slopes @ self.x + self.pull
        return np.asarray(radius * lowest_in_box(self.x[near], gap[near] / radius, (rising + falling)[near], pull))

    def _along(self, beta: Array, directions: Array) -> Array:
        """The lowest point on any of the lines through beta, found by sorting each line's kinks."""
        (places, halves), lines = self._kink_table, np.arange(len(directions))
        kinds, rows = halves.nonzero()
        speeds = directions @ self.x.T
        fastest = np.abs(speeds).max(axis=1, keepdims=True)
        speeds = np.where(np.abs(speeds) > STILL * fastest, speeds, 0)[:, rows]
        times = (places - self.x @ beta)[kinds, rows] / np.where(speeds != 0, speeds, np.inf)
        changes = 2 * halves[kinds, rows] * np.abs(speeds)
        slopes = directions @ self._tilt - changes.sum(axis=1) / 2  # before the first kink
        if len(rows) > MOST_KINKS:
            close = np.argpartition(np.where(speeds != 0, np.abs(times), np.inf), MOST_KINKS)[:, :MOST_KINKS]
            slopes += (changes * (times < 0)).sum(axis=1)
            times, changes = np.take_along_axis(times, close, 1), np.take_along_axis(changes, close, 1)
            slopes -= (changes * (times < 0)).sum(axis=1)
        times, changes = (np.column_stack((each, np.zeros(len(lines)))) for each in (times, changes))  # beta itself
        order = np.argsort(times)
        times, changes = np.take_along_axis(times, order, 1), np.take_along_axis(changes, order, 1)
        values = np.zeros(times.shape)
        values[:, 1:] = np.cumsum((slopes[:, None] + np.cumsum(changes, axis=1)[:, :-1]) * np.diff(times), axis=1)
        values -= values[lines, np.argmax(times >= 0, axis=1), None]
        lowest = np.argmin(values + PLATEAU_TILT * np.abs(times) * fastest, axis=1)
        line = np.argmin(values[lines, lowest])
        return np.asarray(beta + times[line, lowest[line]] * directions[line])

    def _edges(self, beta: Array) -> Array:
        """Directions that keep all but one of the k best-fitted rows fitted.

        Those rows may lack a rare level, whose fit has strayed. The directions that move none of them can mend that.
        """
        k, miss = len(beta), np.abs(self.y - self.x @ beta)
        closest = np.argpartition(miss, min(len(miss) - 1, 20 * k))[: 20 * k]
        basis: list[Array] = []
        remainders = self.x[closest[np.argsort(miss[closest])]]
        for row, remainder in zip(remainders.copy(), remainders, strict=True):
            if len(basis) < k and remainder @ remainder > SPANNED * (row @ row):
                basis.append(row)
                remainders -= np.outer(remainders @ remainder, remainder) / (remainder @ remainder)
        corner = np.array(basis).reshape(-1, k)
        edges = np.linalg.pinv(corner).T
        return np.asarray(edges if len(basis) == k else np.vstack((edges, np.linalg.svd(corner)[2][len(basis) :])))

    def _trials(self, beta: Array) -> Iterator[Array]:
        """Points that may be lower, the cheapest first."""
        step = self._majorant_step(beta)
        yield beta + step
        yield self._along(beta, step[None])
        edges = self._edges(beta)
        at_once = max(MOST_CELLS // len(self.x), 1)
        lowest = (self._along(beta, edges[first : first + at_once]) for first in range(0, len(edges), at_once))
        yield min(lowest, key=self.loss, default=beta)

    def descend(self, beta: Array, ends: Sequence[Array] = (), farthest: float = np.inf) -> Array:
        """Stages 2 and 3, until neither helps, or until they reach one of the `ends` of earlier descents."""
        start = beta
        for _ in range(MOST_DESCENTS):
            if np.linalg.norm(beta - start) > farthest:
                raise NoMaximum(Reason.EDGE)
            for end in ends:
                if np.abs(beta - end).max() < SAME_CORNER:
                    return end
            bar = self.loss(beta) * (1 - LEAST_GAIN)
            lower = next((trial for trial in self._trials(beta) if self.loss(trial) < bar), None)
            if lower is None:
                return beta
            beta = lower
        raise NoMaximum(Reason.UNSETTLED)
