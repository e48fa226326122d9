"""Powell's censored quantile objective, the sum of w * check(y - clip(x'b, left, right)), and its minimisation.

A row's loss is piecewise linear in x'b: convex at y, and concave at each limit that y has not reached. So there are
many local minima. The search has three stages:

1. Newton's method on a smoothed objective, sharpened step by step, finds a good basin at little cost.
2. Linear programs (HiGHS) on a convex majorant descend to a corner where k rows are fitted exactly.
3. An exact search along every edge through that corner leaves it for any better one, and stage 2 resumes.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from latentreg.arrays import Array
from latentreg.solve.newton import NoMaximum, Reason, Search
from latentreg.solve.objective import Evaluation

# Lengths are in units of a typical residual.
FIRST_WIDTH, REPLICATE_WIDTH, RIVAL_WIDTH = 0.5, 0.1, 0.3  # of the smoothing: narrower from a start that is closer
LAST_WIDTH, RESTART_WIDTH = 0.3, 0.4  # in corner spacings: finer smoothing sees single corners, and gains nothing
SMOOTHED_ITERATIONS = 12  # for each width. The exact stages finish the job.
SMOOTHED_GAIN = 0.1  # nor is a smaller gain in the whole objective worth another step
LEAST_TOLERANCE = 1e-9  # but below this for each row, a gain is rounding error
LEAST_RADIUS = 1e-3  # of a linear program's box, which ties would otherwise shrink to a point
STILL = 1e-9  # a row that moves this slowly along a line, beside the fastest, stays put
MOST_KINKS = 4_000  # on one line. In large data, the smoothing stage has already ruled out distant points.
PLATEAU_TILT = 1e-7  # makes the nearest point of a plateau its lowest
SPANNED = 1e-10  # a row with only this share of its square left is a combination of earlier rows
LEAST_GAIN = 1e-12  # a smaller relative fall in the loss is rounding error
SAME_CORNER = 1e-11  # two ways to one corner differ by less, which is rounding error
MOST_DESCENTS = 500
MOST_RESTARTS, RESTART_BUDGET, RESTARTED_ROWS = 24, 60_000, 10_000  # the budget is rows times restarts


@dataclass(frozen=True)
class Powell:
    """`x` is (rows, k) with orthonormal columns, times sqrt(rows). Residuals are of order 1."""

    x: Array
    y: Array
    left: Array
    right: Array
    weights: Array
    quantile: float

    def row_losses(self, fitted: Array) -> Array:
        residual = self.y - np.clip(fitted, self.left, self.right)
        return np.asarray(self.weights * residual * (self.quantile - (residual < 0)))

    def loss(self, beta: Array) -> float:
        return float(self.row_losses(self.x @ beta).sum())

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
        """With it, a row's loss is a constant + tilt * m + the sum over kinks of change * |m - place| / 2."""
        falling, rising = self._slopes
        return np.asarray((rising * np.isinf(self.right) - falling * np.isinf(self.left)) / 2)

    def _smoothed(self, width: float, beta: Array, hessian: bool) -> Evaluation:
        """Minus the loss, with |r| replaced by sqrt(r^2 + width^2)."""
        fitted = self.x @ beta
        value, slope, curvature = self._tilt @ fitted, self._tilt, np.zeros(len(fitted))
        for place, change in self._kinks:
            gap = fitted - place
            size = np.sqrt(gap * gap + width**2)
            pull = change / (2 * size)
            value, slope = value + change @ size / 2, slope + pull * gap
            curvature += pull * width**2 / (size * size)
        return Evaluation(-value, -(slope @ self.x), np.dot(self.x.T * curvature, self.x))

    @property
    def _corner_spacing(self) -> float:
        """About how far apart the corners near the minimum lie."""
        rows, k = self.x.shape
        return float(k / rows**0.8)

    def smooth(self, beta: Array, width: float) -> Array:
        rows, k = self.x.shape
        tolerance = max(SMOOTHED_GAIN / rows, LEAST_TOLERANCE)
        search = Search(np.ones(k, dtype=bool), self.weights.sum(), tolerance=tolerance, iterations=SMOOTHED_ITERATIONS)
        while width > LAST_WIDTH * self._corner_spacing:
            # A smoothed objective need have no minimum. The exact stages then start from where this one stood.
            with suppress(NoMaximum):
                beta = search.maximise(partial(self._smoothed, width), beta).theta
            width /= 4
        return beta

    def _majorant_step(self, beta: Array) -> Array:
        """The minimum, near beta, of a convex function that lies above the loss and touches it at beta."""
        from scipy.optimize import linprog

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
        linear = np.where(gap > 0, falling, -rising)
        linear[near] = 0
        # The dual program has k constraints, and their multipliers are the step.
        bounds: Any = np.vstack((np.column_stack((-rising[near], falling[near])), [[0, np.inf]] * (2 * k)))
        result: Any = linprog(
            np.concatenate((-gap[near] / radius, np.ones(2 * k))),
            A_eq=np.hstack((self.x[near].T, np.eye(k), -np.eye(k))),
            b_eq=-(linear @ self.x),
            bounds=bounds,
            options={"presolve": False},
        )
        return np.asarray(-radius * result.eqlin.marginals) if result.success else np.zeros(k)

    def _along(self, beta: Array, directions: Array) -> Array:
        """The lowest point on any of the lines through beta, found by sorting each line's kinks."""
        fitted, best = self.x @ beta, (0.0, beta)
        for direction in directions:
            speed = self.x @ direction
            moving = np.abs(speed) > STILL * np.abs(speed).max()
            if not moving.any():
                continue
            times = np.concatenate([(place - fitted)[moving] / speed[moving] for place, _ in self._kinks] + [[0.0]])
            changes = np.concatenate([(change * np.abs(speed))[moving] for _, change in self._kinks] + [[0.0]])
            slope = self._tilt @ speed - changes.sum() / 2
            kept = np.flatnonzero((changes != 0) | (times == 0))
            if len(kept) > MOST_KINKS:
                close = np.abs(times) <= np.partition(np.abs(times[kept]), MOST_KINKS)[MOST_KINKS]
                slope += changes[~close & (times < 0)].sum()
                kept = kept[close[kept]]
            kept = kept[np.argsort(times[kept])]
            times = times[kept]
            values = np.concatenate(([0.0], np.cumsum((slope + np.cumsum(changes[kept])[:-1]) * np.diff(times))))
            values -= values[np.searchsorted(times, 0)]
            lowest = np.argmin(values + PLATEAU_TILT * np.abs(times) * np.abs(speed).max())
            best = min(best, (values[lowest], beta + times[lowest] * direction), key=lambda pair: pair[0])
        return best[1]

    def _edges(self, beta: Array) -> Array:
        """Directions that keep all but one of the k best-fitted rows fitted."""
        k, miss = len(beta), np.abs(self.y - self.x @ beta)
        closest = np.argpartition(miss, min(len(miss) - 1, 20 * k))[: 20 * k]
        basis: list[Array] = []
        remainders = self.x[closest[np.argsort(miss[closest])]]
        for row, remainder in zip(remainders.copy(), remainders, strict=True):
            if len(basis) < k and remainder @ remainder > SPANNED * (row @ row):
                basis.append(row)
                remainders -= np.outer(remainders @ remainder, remainder) / (remainder @ remainder)
        return np.asarray(np.linalg.pinv(np.array(basis).reshape(-1, k)).T)

    def _trials(self, beta: Array) -> Iterator[Array]:
        """Points that may be lower, the cheapest first."""
        step = self._majorant_step(beta)
        yield beta + step
        yield self._along(beta, step[None])
        yield self._along(beta, self._edges(beta))

    def descend(self, beta: Array, ends: Sequence[Array] = ()) -> Array:
        """Stages 2 and 3, until neither helps, or until they reach one of the `ends` of earlier descents."""
        for _ in range(MOST_DESCENTS):
            for end in ends:
                if np.abs(beta - end).max() < SAME_CORNER:
                    return end
            bar = self.loss(beta) * (1 - LEAST_GAIN)
            lower = next((trial for trial in self._trials(beta) if self.loss(trial) < bar), None)
            if lower is None:
                return beta
            beta = lower
        raise NoMaximum(Reason.UNSETTLED)

    def minimise(self, start: Array, thorough: bool) -> Array:
        """`thorough` adds restarts on small data, where local minima lie far apart."""
        rows = len(self.x)
        best = self.descend(self.smooth(start, FIRST_WIDTH if thorough else REPLICATE_WIDTH))
        if not thorough or rows > RESTARTED_ROWS:
            return best
        random, ends = np.random.default_rng(0), [best]
        for restart in range(min(RESTART_BUDGET // rows, MOST_RESTARTS)):
            # The minimum under random weights is a plausible rival, on the scale of the sampling error.
            rival = replace(self, weights=self.weights * random.exponential(size=rows) ** (1 + restart % 2))
            rough = rival.smooth(best if restart % 3 else start, RIVAL_WIDTH)
            found = self.descend(self.smooth(rough, RESTART_WIDTH * self._corner_spacing), ends)
            if not any(found is end for end in ends):
                best, ends = min(best, found, key=self.loss), [*ends, found]
        return best
