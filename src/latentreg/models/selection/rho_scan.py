"""The search over rho in the selection model.

For a fixed rho the likelihood has one maximum (Olsen 1982). So its profile over rho shows every maximum that there is.
Throughout, t is atanh(rho), which is the parameter that is estimated.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from latentreg.arrays import Array
from latentreg.fitting.maxima.peaks import NEGLIGIBLE, Branch
from latentreg.solve.linalg import Cholesky, as_dense, submatrix
from latentreg.solve.newton import Maximum, NoMaximum, Reason, Search
from latentreg.solve.objective import Evaluation, RowObjective

GRID = (0.25, 0.75, 1.3, 2.0, 2.8, 4.0)  # values of t, on either side of 0; the last is rho = 0.9993
NEAR_EDGE = 1.83  # rho = 0.95
EDGE = 7.0  # rho = 0.999998, which stands for 1
STRIDE = 0.7  # in t, toward the edge: each fit is still a good start for the next
# Intervals need the profile's shape, and not only its peaks.
FINE_GRID = (*np.arange(0.1, 2.2, 0.2).tolist(), *np.linspace(2.4, EDGE, 9).tolist())

DEEP = 0.05  # per row: the profile is not followed beyond a valley as deep as this
PLAUSIBLE = 12.0  # a subsample cannot rule out a value of rho whose log-likelihood is this near its best
CLEAR_FALL = 5 * NEGLIGIBLE  # a profile that falls by this much beside a maximum does not return before the edge
NARROW = 4  # so few plausible points of the grid around one peak leave no room for another

GRID_ITERATIONS = 40  # the problem is concave, so a search that needs more has failed
# A search on the grid ends when Newton's last step gains little enough for its forecast of that gain to be trusted.
GRID_UNITS, NEARLY_QUADRATIC = 10.0, 0.01  # of log-likelihood: in all, and at most for each row
SAFE_STEP = 0.1  # a step that gains less for each row needs no line search
ROUGH_SHARE = 0.5  # of how far the point is expected to lie below the best
FINEST_GRID_TOLERANCE = 1e-9  # what rounding allows
SHORT_STEP = 0.3  # in t: about half way to the next point of the grid
EDGE_TOLERANCE = 1e-7  # enough to compare log-likelihoods to a fraction of NEGLIGIBLE


class Point(NamedTuple):
    """The maximum at one fixed t, and how it moves with t."""

    theta: Array
    value: float
    t: float
    slope: float  # of the profile
    curvature: float  # positive where the profile bends down
    tangent: Array  # the parameters' derivatives in t

    @classmethod
    def near(cls, theta: Array, at: Evaluation, free: Array, place: int) -> "Point | None":
        """Newton's forecast from an evaluation at theta. None where the likelihood is not concave."""
        try:
            solver = Cholesky(submatrix(at.information, free))
        except np.linalg.LinAlgError:
            return None
        step, tangent = np.zeros(len(free)), np.zeros(len(free))
        with_t = as_dense(at.information[place : place + 1])[0]
        step[free], tangent[free] = solver.solve(at.gradient[free]), solver.solve(-with_t[free])
        tangent[place] = 1
        gain, slope = float(step.dot(at.gradient)), float(tangent.dot(at.gradient))
        return cls(theta + step, at.value + gain / 2, float(theta[place]), slope, float(with_t.dot(tangent)), tangent)

    def carried_to(self, t: float) -> Array:
        """A start for another t. The other parameters move nearly in proportion to rho."""
        theta = self.theta + self.tangent * ((math.tanh(t) - math.tanh(self.t)) * math.cosh(self.t) ** 2)
        return np.asarray(theta)

    def uphill(self, place: int) -> Array:
        """A start for the climb: Newton's step along the profile, unless that is a long one."""
        if not abs(self.slope) < SHORT_STEP * self.curvature:
            return self.theta
        theta = self.carried_to(t := self.t + self.slope / self.curvature)
        theta[place] = t
        return theta


Profile = dict[float, Point]


def _hides_ripple(a: Point, b: Point) -> bool:
    """Whether the cubic through two points that slope the same way slopes the other way in between."""
    mean_slope = (b.value - a.value) / (b.t - a.t)
    linear, square = 6 * mean_slope - 4 * a.slope - 2 * b.slope, 3 * (a.slope + b.slope - 2 * mean_slope)
    if a.slope * b.slope <= 0 or not square or not 0 < -linear / (2 * square) < 1:
        return False
    return bool((a.slope - linear**2 / (4 * square)) * a.slope < 0)


def beyond_edge(places: list[int], theta: Array) -> bool:
    return any(abs(theta[place]) > EDGE for place in places)


@dataclass(frozen=True)
class RhoScan:
    """The profile over one rho."""

    objective: RowObjective
    pilot: RowObjective | None
    search: Search
    observations: int
    rho: str

    @cached_property
    def _held(self) -> Array:
        return self.objective.layout.mask(self.rho)

    @property
    def unit(self) -> float:
        """One unit of log-likelihood in the objective, whose weights need not average 1."""
        return self.search.size / self.observations

    @cached_property
    def _place(self) -> int:
        return int(self.objective.layout[self.rho].start)

    def t(self, theta: Array) -> float:
        return float(theta[self._place])

    def _with_rho_held(self, tolerance: float) -> Search:
        return replace(
            self.search, free=self.search.free & ~self._held, tolerance=tolerance, escaped=None, watched=None
        )

    def _walk(self, objective: RowObjective, search: Search, theta: Array, ts: Iterable[float]) -> Iterator[Maximum]:
        """The maximum at each t in turn, each from the one before, until a search fails."""
        for t in ts:
            found = search.attempt(objective, np.where(self._held, t, theta))
            if isinstance(found, NoMaximum):
                return
            theta = found.theta
            yield found

    # Finding the maxima

    def peaks_of_profile(self, start: Array) -> tuple[list[Array], list[Array]]:
        """The plausible peaks, and those that a subsample ruled out. A larger sample looks only where doubt is left."""
        samples = [self.objective] if self.pilot is None else [self.pilot.thinned(4), self.pilot, self.objective]
        starts: dict[float, Array | None] = dict.fromkeys((*GRID, *(-t for t in GRID)))
        plausible: list[Array] = []
        ruled_out: list[Array] = []
        for sample in samples:
            profile = self._profile(sample, starts, start)
            if not profile:
                continue
            floor = max(found.value for found in profile.values()) - PLAUSIBLE * self.unit * sample.factor
            in_doubt = [t for t in profile if profile[t].value > floor]
            plausible = []
            for t in self._tops(profile):
                kept = plausible if t in in_doubt or sample is self.objective else ruled_out
                kept.append(profile[t].uphill(self._place))
            if self._may_hide_peak_at_zero(profile, sample):
                if sample is self.objective:
                    plausible.append(start)
                elif GRID[0] not in in_doubt:
                    ruled_out.append(start)
            if len(plausible) == 1 and len(in_doubt) <= NARROW and max(map(abs, in_doubt)) < GRID[-1]:
                break
            starts = {t: profile[t].theta for t in in_doubt}
        return plausible, ruled_out

    def _profile(self, sample: RowObjective, starts: dict[float, Array | None], first: Array) -> Profile:
        """Maximise at each t, outward from zero. One that has no start of its own follows on from its neighbour."""
        rows = self.observations / sample.factor
        finest = max(1 / rows, min(GRID_UNITS / rows, NEARLY_QUADRATIC), FINEST_GRID_TOLERANCE)
        search = replace(self._with_rho_held(finest), iterations=GRID_ITERATIONS)
        too_deep, best = max(DEEP, 2 * PLAUSIBLE / rows) * search.size, -np.inf
        profile: Profile = {}
        for sign in (1, -1):
            neighbour = profile.get(GRID[0])
            for t in sorted((t for t in starts if sign * t > 0), key=abs):
                own, search.tolerance = starts[t], finest
                if own is None and neighbour is not None:
                    own, expected = neighbour.carried_to(t), neighbour.value + neighbour.slope * (t - neighbour.t)
                    search.tolerance = max(finest, ROUGH_SHARE * min(best - expected, too_deep) / search.size)
                found = self._point(sample, search, t, first if own is None else own)
                if found is None and starts[t] is None and neighbour is not None:
                    found = self._point(sample, search, t, neighbour.theta)
                if found is None:
                    break
                profile[t] = neighbour = found
                if found.value < (best := max(best, found.value)) - too_deep:
                    break
        return profile

    def _point(self, sample: RowObjective, search: Search, t: float, start: Array) -> Point | None:
        """The maximum at t. From a good start, one evaluation forecasts it well enough."""
        theta = start.copy()
        theta[self._place] = t
        at = sample(theta, True)
        point = Point.near(theta, at, search.free, self._place)
        if point is not None and (decrement := 2 * (point.value - at.value) / search.size) < SAFE_STEP:
            if decrement < search.tolerance:
                return point
            theta = point.theta
        found = search.attempt(sample, theta)
        if isinstance(found, NoMaximum):
            return None
        point = Point.near(
            found.theta, Evaluation(found.value, found.gradient, found.information), search.free, self._place
        )
        return point and point._replace(theta=found.theta, value=found.value)  # those have had Newton's step already

    def _tops(self, profile: Profile) -> list[float]:
        """The points that are as high as their neighbours, and those beside a peak that the slopes show."""
        ts = sorted(profile)
        values = [-np.inf, *(profile[t].value for t in ts), -np.inf]
        tops = [t for i, t in enumerate(ts) if values[i] <= values[i + 1] >= values[i + 2]]
        turns = [(a, b) for a, b in pairwise(ts) if profile[a].slope > 0 > profile[b].slope]
        ripples = [b if profile[b].slope < 0 else a for a, b in pairwise(ts) if _hides_ripple(profile[a], profile[b])]
        return tops + [a for a, b in turns if a not in tops and b not in tops] + [t for t in ripples if t not in tops]

    def _may_hide_peak_at_zero(self, profile: Profile, sample: RowObjective) -> bool:
        """Where the profile is nearly level around rho = 0, a low peak can lie there unseen. Other programs find it."""
        middle = {-GRID[0], GRID[0]}
        if not middle <= profile.keys() or not middle.isdisjoint(self._tops(profile)):
            return False
        return abs(profile[GRID[0]].value - profile[-GRID[0]].value) < NEGLIGIBLE * self.unit * sample.factor

    # The edge

    def edge_beside(self, top: Maximum) -> NoMaximum | None:
        """The nearer edge, unless the profile falls clearly on the way."""
        sign, floor = np.sign(self.t(top.theta)), top.value - CLEAR_FALL * self.unit
        ts = sign * np.arange(abs(self.t(top.theta)) + STRIDE, EDGE, STRIDE)
        walk = self._walk(self.objective, self._with_rho_held(EDGE_TOLERANCE), top.theta, ts)
        way = [top, *takewhile(lambda found: found.value >= floor, walk)]
        if len(way) <= len(ts):
            return None
        return NoMaximum(Reason.EDGE, np.where(self._held, sign * EDGE, way[-1].theta), way[-1].value)

    # Profile intervals

    def branches(self, top: Maximum, floor: float) -> list[Branch]:
        """The profile where it is above `floor`, in the order of rho."""
        search = self._with_rho_held(EDGE_TOLERANCE)
        found: list[Maximum] = []
        sample = self.pilot or self.objective
        height = top.value if self.pilot is None else self.pilot(top.theta, False).value
        too_deep = max(DEEP * search.size, 2 * PLAUSIBLE * self.unit * sample.factor)
        lowest = min(floor, height - too_deep)
        for sign in (1, -1):
            ts = sorted(side * t for t in FINE_GRID for side in (1, -1) if side * t > sign * self.t(top.theta))
            walk = self._walk(sample, search, top.theta, [sign * t for t in ts])
            found += takewhile(lambda each: each.value > lowest, walk)
        if self.pilot is not None:  # all rows are asked only about plausible values on another hill
            plausible = height - PLAUSIBLE * self.unit * sample.factor
            others = [each for each in found if each.value > plausible]
            others = [each for each in others if abs(self.t(each.theta - top.theta)) > STRIDE / 2]
            ends = [search.attempt(self.objective, each.theta) for each in others]
            found = [end for end in ends if isinstance(end, Maximum)]
        found.sort(key=lambda each: self.t(each.theta))
        return [Branch(each, self._held, abs(self.t(each.theta)) == EDGE) for each in found if each.value > floor]
