"""What a selection model says when its likelihood has several maxima, or is highest at rho = 1 or -1."""

from dataclasses import dataclass

import numpy as np

from latentreg.fitting.maxima.peaks import distinct, loglik_of
from latentreg.models.selection.rho_scan import GRID, NEAR_EDGE
from latentreg.sample.first_pass import FirstPass
from latentreg.solve.newton import Maximum, NoMaximum, Reason

SAME_HEIGHT = 1e-4  # in log-likelihood
LEVEL = (Reason.LEVELS_OFF, Reason.FLAT)  # without exact rows, the likelihood turns level well short of the edge


@dataclass(frozen=True)
class RhoReport:
    """Words for the places where the climbs ended."""

    nearest: bool  # the user asked for the maximum nearest to the usual start
    usual_start: str
    places: dict[str, int]  # of each atanh(rho) among the parameters
    first_pass: FirstPass
    ends: list[Maximum | NoMaximum]
    distant: list[Maximum]  # of a subsample, and too low to be worth passes over all rows

    @property
    def _offer(self) -> str:
        return f'maximum="nearest" climbs from {self.usual_start}, as other programs do.'

    def _edges(self, end: Maximum | NoMaximum) -> tuple[tuple[str, int], ...]:
        """Each rho that has run to its edge, with that edge."""
        if not isinstance(end, NoMaximum):
            return ()
        far = NEAR_EDGE if end.reason in LEVEL else GRID[-1]
        return tuple(
            (name, int(np.sign(end.theta[at]))) for name, at in self.places.items() if abs(end.theta[at]) > far
        )

    def at_edge(self, end: Maximum | NoMaximum) -> bool:
        return bool(self._edges(end))

    @property
    def is_level(self) -> bool:
        """Whether a climb found a ridge well inside the range of rho, and none found anything clearly higher."""
        ridges = [
            end for end in self.ends if isinstance(end, NoMaximum) and end.reason in LEVEL and not self.at_edge(end)
        ]
        highest = max(loglik_of(end, self.first_pass) for end in self.ends)
        return any(loglik_of(ridge, self.first_pass) > highest - SAME_HEIGHT for ridge in ridges)

    def _named(self, end: Maximum | NoMaximum) -> str:
        loglik, edges, rhos = loglik_of(end, self.first_pass), dict(self._edges(end)), []
        for name, at in self.places.items():
            t = end.theta[at]
            rhos.append(f"{name} = {edges.get(name) or format(np.tanh(t), '.5f' if abs(t) > GRID[-1] else '.3f')}")
        if edges:  # the search stops just short of the edge
            return f"the edge {', '.join(rhos)} (log-likelihood about {loglik:.1f})"
        return f"{', '.join(rhos)} (log-likelihood {loglik:.3f})"

    def _roughly(self, end: Maximum) -> str:
        rhos = (f"{name} near {np.tanh(end.theta[at]):.2f}" for name, at in self.places.items())
        return f"{', '.join(rhos)} (far lower, in a subsample)"

    @property
    def _maxima(self) -> list[Maximum]:
        return distinct([end for end in self.ends if isinstance(end, Maximum)], self.first_pass)

    def _others(self, chosen: Maximum) -> list[str]:
        """Every other maximum, and each edge that is higher than the chosen one."""
        edges = {self._edges(end): end for end in self.ends if self.at_edge(end)}
        others: list[Maximum | NoMaximum] = [edge for edge in edges.values() if edge.value > chosen.value]
        others += [other for other in self._maxima if other is not chosen]
        return [*map(self._named, others), *map(self._roughly, self.distant)]

    def notes(self, chosen: Maximum) -> list[str]:
        others = self._others(chosen)
        if not others:
            return []
        if self.nearest:
            which = f"the one nearest to {self.usual_start}"
        elif chosen is self._maxima[0]:
            which = "the highest with rho inside (-1, 1)"
        else:
            which = "the highest that is well clear of the edge"
        note = (
            f"The likelihood has several maxima. This fit is at {self._named(chosen)}, {which}. It also peaks at "
            f"{' and at '.join(others)}, so rho is less certain than its standard error suggests."
        )
        if self.nearest or (len(self._maxima) == 1 and not self.distant):
            return [note]
        return [f"{note} {self._offer}"]

    def refusal(self, edge: NoMaximum) -> str:
        opening = f"No maximum was reached from {self.usual_start}" if self.nearest else "No maximum exists"
        name, end = self._edges(edge)[0]
        text = (
            f"{opening}: {name} runs to {end}, as if both equations had the same error. "
            f"The search ends at {self._named(edge)}."
        )
        if self._maxima:
            way = 'maximum="highest" compares them with the edge.' if self.nearest else self._offer
            text += f" Inside (-1, 1) the likelihood peaks at {' and at '.join(map(self._named, self._maxima))}. {way}"
        return text
