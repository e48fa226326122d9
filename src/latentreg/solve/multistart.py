"""Rough climbs from many starts at once, for small samples whose likelihood may have several maxima.

With few rows, a climb costs little but Python's overhead. So the starts are stacked along a first axis and share
every call. Their ends are only candidates, which the real solver must confirm.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from latentreg.arrays import Array
from latentreg.solve.newton import LONGEST_LOG_STEP
from latentreg.solve.objective import Layout, Part

MOST_STEPS = 30  # a climb that has not arrived by then is handed over where it stands
ARRIVED = 1e-4  # a gain in log-likelihood that cannot change which maximum is highest
SAME_HEIGHT = 2e-3  # climbs that end this near in log-likelihood have found one maximum
LEAST_CURVATURE = 1e-9  # relative to the diagonal: it bounds the step where the likelihood is flat
SHORTENING = 0.25  # of a step that did not gain


@dataclass
class Points:
    """Parameter vectors along the first axis, with the log-likelihood and its derivatives at each."""

    theta: Array
    value: Array
    gradient: Array
    information: Array

    def update(self, places: Array, other: "Points", chosen: Array) -> None:
        self.theta[places], self.value[places] = other.theta[chosen], other.value[chosen]
        self.gradient[places], self.information[places] = other.gradient[chosen], other.information[chosen]


class StackedObjective:
    """The log-likelihood of rows in memory, at many points in one call."""

    def __init__(self, layout: Layout, parts: Sequence[Part], per_weight: float) -> None:
        self.layout, self.parts, self.per_weight = layout, parts, per_weight
        self._designs = [
            {name: np.ones((rows.count, 1)) for name in layout.scalars}
            | {name: design.to_array() for name, design in rows.designs.items()}
            for _, rows in parts
        ]

    def __call__(self, theta: Array) -> Points:
        layout, (count, size) = self.layout, theta.shape
        value, gradient, information = np.zeros(count), np.zeros((count, size)), np.zeros((count, size, size))
        for (likelihood, rows), designs in zip(self.parts, self._designs, strict=True):
            weights = self.per_weight * rows.row_weights
            predictors = {name: theta[:, layout[name]] @ design.T for name, design in designs.items()}
            predictors |= {name: design.with_shifts(predictors[name]) for name, design in rows.designs.items()}
            terms = likelihood(predictors, rows.recorded, True)
            value += terms.value @ weights
            for name, term in terms.first.items():
                gradient[:, layout[name]] += (term * weights) @ designs[name]
            for (one, other), term in terms.second.items():
                block = (designs[one].T * (term * weights)[:, None, :]) @ designs[other]
                information[:, layout[one], layout[other]] -= block
                if one != other:
                    information[:, layout[other], layout[one]] -= block.transpose(0, 2, 1)
        usable = np.isfinite(value + gradient.sum(axis=1) + information.sum(axis=(1, 2)))
        return Points(theta, np.where(usable, value, -np.inf), gradient, information)


def _uphill_steps(gradient: Array, information: Array) -> Array:
    """Newton's steps, with each curvature replaced by its size so that every step leads uphill."""
    units = np.sqrt(np.abs(information.diagonal(axis1=1, axis2=2)))
    units[units == 0] = 1
    curvatures, axes = np.linalg.eigh(information / units[:, :, None] / units[:, None, :])
    along_axes = np.einsum("sij,si->sj", axes, gradient / units) / np.maximum(np.abs(curvatures), LEAST_CURVATURE)
    return np.asarray(np.einsum("sij,sj->si", axes, along_axes) / units)


def summits(objective: StackedObjective, starts: Array, free: Array, log_sigma: int, least: float) -> Points:
    """The distinct ends of the climbs from `starts`, highest first.

    `log_sigma` is that parameter's place. A climb that takes it below `least` is on a spike, and is dropped.
    """
    at = objective(starts.copy())
    lengths = np.ones(len(starts))
    climbing = np.flatnonzero(np.isfinite(at.value))
    for _ in range(MOST_STEPS):
        steps = np.zeros((len(climbing), len(free)))
        steps[:, free] = _uphill_steps(at.gradient[climbing][:, free], at.information[np.ix_(climbing, free, free)])
        promising = (steps * at.gradient[climbing]).sum(axis=1) > ARRIVED
        going_on = promising & (at.theta[climbing, log_sigma] > least)
        climbing, steps = climbing[going_on], steps[going_on]
        if not len(climbing):
            break
        allowed = LONGEST_LOG_STEP / np.maximum(np.abs(steps[:, log_sigma]), LONGEST_LOG_STEP)
        trial = objective(at.theta[climbing] + steps * (allowed * lengths[climbing])[:, None])
        gained = trial.value > at.value[climbing]
        at.update(climbing[gained], trial, gained)
        lengths[climbing] = np.where(gained, np.minimum(2 * lengths[climbing], 1), SHORTENING * lengths[climbing])
    order = np.argsort(-at.value)
    order = order[np.isfinite(at.value[order]) & (at.theta[order, log_sigma] > least)]
    order = order[-np.diff(at.value[order], prepend=np.inf) > SAME_HEIGHT]
    return Points(at.theta[order], at.value[order], at.gradient[order], at.information[order])
