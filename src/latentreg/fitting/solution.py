"""What a model's search returns."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from latentreg.arrays import Array, DenseOrSparse
from latentreg.solve.separation import Separation


class Solver(Protocol):
    def solve(self, right: Array) -> Array: ...


class Integration(NamedTuple):
    """How random effects were integrated out."""

    counts: tuple[int, ...]  # of the groups at each level, the outer one first
    nodes: int  # the most that any group's quadrature took
    slope_variance: float = 0.0  # what the blocks with a slope add to a row's variance, on average


@dataclass
class Solution:
    theta: Array
    value: float  # the log-likelihood, in the data's own weights; NaN if the estimator has none
    information: DenseOrSparse
    free: Array  # the parameters that have a variance
    notes: list[str] = field(default_factory=list)
    # For a two-step estimator: the Jacobian of its equations, and their variance if the model is right.
    bread: Solver | None = None
    meat: DenseOrSparse = None
    objective: float | None = None  # what was minimised, if it is not minus a log-likelihood
    integration: Integration | None = None


class Separated(Exception):
    """Raised by `solve` to have the rows that an equation predicts perfectly set aside."""

    def __init__(self, equation: str, separation: Separation) -> None:
        super().__init__(equation)
        self.equation, self.separation = equation, separation
