"""From the profiles over each rho to the likelihood's maxima, and the choice among them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from latentreg.arrays import Array
from latentreg.fitting.maxima.peaks import NEGLIGIBLE, Branch
from latentreg.likelihoods.joint import Regime
from latentreg.models.selection.rho_scan import DEEP, GRID, NEAR_EDGE, NEARLY_QUADRATIC, PLAUSIBLE, STRIDE, RhoScan
from latentreg.solve.newton import Maximum, NoMaximum, Search
from latentreg.solve.objective import RowObjective


class Peaks(NamedTuple):
    ends: list[Maximum | NoMaximum]  # of the climbs from the profile's plausible peaks, on all rows
    distant: list[Maximum]  # the pilot's maxima that it showed to be far lower


@dataclass(frozen=True)
class RhoSearch:
    objective: RowObjective
    pilot: RowObjective | None
    search: Search
    observations: int
    regimes: tuple[Regime, ...]

    @cached_property
    def _scans(self) -> list[RhoScan]:
        return [RhoScan(self.objective, self.pilot, self.search, self.observations, each.rho) for each in self.regimes]

    def peaks(self, start: Array) -> Peaks:
        """Climb, with every parameter free, from each peak of the profile."""
        has_one_rho = len(self.regimes) == 1
        plausible, ruled_out = self._scans[0].peaks_of_profile(start) if has_one_rho else self._pairs_of_peaks(start)
        ends = [self.search.attempt(self.objective, theta, self.pilot) for theta in plausible or [start]]
        distant: list[Maximum] = []
        for theta in ruled_out:
            found = self.search.rough.attempt(self.pilot or self.objective, theta)
            if isinstance(found, Maximum) and all(self._are_apart(found, end) for end in (*ends, *distant)):
                distant.append(found)
        return Peaks(ends, distant)

    def _are_apart(self, one: Maximum, other: Maximum | NoMaximum) -> bool:
        return any(abs(scan.t(one.theta - other.theta)) > STRIDE for scan in self._scans)

    def _pairs_of_peaks(self, start: Array) -> tuple[list[Array], list[Array]]:
        """Two regimes share only the probit, so each rho is scanned with the other held at one of its own peaks."""
        layout, beside = self.objective.layout, start
        found: dict[int, tuple[list[Array], list[Array]]] = {}
        for at in (0, 1, 0):
            scan, other = self._scans[at], self.regimes[1 - at]
            held = replace(self.search, free=self.search.free & ~layout.mask(other.rho))
            first = np.where(layout.mask(*other.names), beside, start)
            found[at] = replace(scan, search=held).peaks_of_profile(first)
            beside = min(found[at][0], key=lambda theta: abs(scan.t(theta)), default=first)
        of_second = layout.mask(*self.regimes[1].names)
        pairs = [np.where(of_second, other, one) for one in found[0][0] for other in found[1][0]]
        return pairs + self._peaks_of_diagonals(start, pairs), found[0][1] + found[1][1]

    def _peaks_of_diagonals(self, start: Array, pairs: list[Array]) -> list[Array]:
        """Strong correlations reshape the probit, so two of them together can make a peak that neither makes alone."""
        sample, layout = self.objective if self.pilot is None else self.pilot.thinned(4), self.objective.layout
        rhos, unit = layout.mask(*(regime.rho for regime in self.regimes)), self._scans[0].unit * sample.factor
        search = replace(self.search, free=self.search.free & ~rhos, tolerance=NEARLY_QUADRATIC, watched=None)
        best = max((sample(theta, False).value for theta in pairs), default=-np.inf)
        lowest, peaks = best - max(DEEP * search.size, 2 * PLAUSIBLE * unit), []
        for signs in product((1, -1), repeat=2):
            theta, way = start.copy(), list[Maximum]()
            for t in GRID[1:-1]:
                theta[rhos] = np.multiply(signs, t)
                found = search.attempt(sample, theta)
                if isinstance(found, NoMaximum) or found.value < lowest:
                    break
                theta, way = found.theta.copy(), [*way, found]
            rising = [
                after for before, after in pairwise(way) if after.value > max(before.value, best - NEGLIGIBLE * unit)
            ]
            peaks += [found.theta for found in rising[-1:]]
        return peaks

    def highest(self, ends: list[Maximum | NoMaximum]) -> Maximum | NoMaximum:
        """The highest end, where a negligible difference is a tie.

        In small samples the likelihood often rises a little toward the edge, whatever the true rho. So a maximum well
        inside wins a tie. One near the edge loses a tie with the edge itself: it is only a ripple on the way there.
        """
        margin = NEGLIGIBLE * self._scans[0].unit

        def near_edge(end: Maximum | NoMaximum) -> list[RhoScan]:
            return [scan for scan in self._scans if abs(scan.t(end.theta)) >= NEAR_EDGE]

        def height(end: Maximum | NoMaximum) -> float:
            handicaps = len(near_edge(end)) if isinstance(end, Maximum) else max(len(near_edge(end)), 1)
            return end.value - handicaps * margin

        best = max(ends, key=height)
        for scan in near_edge(best) if isinstance(best, Maximum) else ():
            assert isinstance(best, Maximum)
            edge = scan.edge_beside(best)
            if edge is not None and edge.value > best.value - margin:
                return edge
        return best

    def branches(self, top: Maximum, floor: float) -> list[Branch]:
        return [branch for scan in self._scans for branch in scan.branches(top, floor)]
