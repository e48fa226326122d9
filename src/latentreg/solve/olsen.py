"""Censored regression with one sigma, in Olsen's parameters phi = (beta, -1) / sigma.

A row's standardised residual is z = -phi' v, with v = (x, y). If g is its log density or the log of its tail, then

    log L = n log(1 / sigma) + sum over rows of g(z),

where n rows are exact. For a log-concave law this is concave, and its derivatives need only g' and g''.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from latentreg.arrays import Array, DenseOrSparse
from latentreg.families.law import Law
from latentreg.likelihoods.location_scale import density_or_tail
from latentreg.likelihoods.outcome import Outcome
from latentreg.solve.linalg import is_dense
from latentreg.solve.matrix import Matrix
from latentreg.solve.newton import Maximum, Search
from latentreg.solve.objective import Evaluation, Objective


@dataclass
class OlsenLikelihood:
    """For rows that are few enough to be one block."""

    law: Law
    columns: Matrix  # v
    recorded: Outcome
    weights: Array | None
    exact_weight: float

    def __call__(self, phi: Array, hessian: bool) -> Evaluation:
        columns, weights = self.columns, self.weights
        logs, slope, curvature = density_or_tail(self.law, self.recorded, columns.dot(-phi), hessian)
        value = np.add.reduce(logs) if weights is None else logs.dot(weights)
        gradient = -columns.total(slope if weights is None else slope * weights)
        information = None
        if curvature is not None:
            information = columns.cross(columns, -curvature if weights is None else -curvature * weights)
        return with_jacobian(self.exact_weight, phi, value, gradient, information)


def with_jacobian(
    exact_weight: float, phi: Array, value: float, gradient: Array, information: DenseOrSparse
) -> Evaluation:
    """Add n log(1 / sigma), and its derivatives in place."""
    precision = -phi.item(-1)
    if not precision > 0:
        return Evaluation(-np.inf, phi, None)
    gradient[-1] -= exact_weight / precision
    if information is not None:
        information[-1, -1] += exact_weight / precision / precision
    return Evaluation(value + exact_weight * math.log(precision), gradient, information)


def maximise_in_olsens(search: Search, objective: Objective, pilot: Objective | None, start: Array) -> Maximum:
    """The maximum in the usual parameters, (beta, log sigma), from a start in the same."""
    precision = np.exp(-start[-1])
    phi = start * precision
    phi[-1] = -precision
    found = search.maximise_from_pilot(objective, pilot, phi)
    precision = -found.theta[-1]
    theta = found.theta / precision
    theta[-1] = -math.log(precision)
    return Maximum(theta, found.value, _usual_information(found.theta, found.information), found.gradient)


def _usual_information(phi: Array, information: DenseOrSparse) -> DenseOrSparse:
    """J' I J, where d phi / d beta = 1 / sigma and d phi / d log sigma = -phi. A zero gradient adds nothing."""
    precision, pull = -phi[-1], information.dot(phi)
    usual = information * (precision * precision)
    usual = usual if is_dense(usual) else usual.tolil()
    usual[-1, :] = usual[:, -1] = pull * -precision
    usual[-1, -1] = phi.dot(pull)
    return usual if is_dense(usual) else sparse.csr_array(usual)
