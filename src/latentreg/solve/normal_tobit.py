"""The fast route for censored regression with normal errors and one sigma.

In Olsen's parameters, phi = (beta, -1) / sigma, a row's standardised residual is -phi' v, with v = (x, y). So

    log L = n log(1 / sigma) - phi' G phi / 2 - n log sqrt(2 pi) + sum over censored rows of log Phi(+-phi' v),

where the n exact rows enter only through G, the sum of their v v'. The rest is a probit on the censored rows, and
the whole is concave.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from latentreg.arrays import Array, DenseOrSparse
from latentreg.families.laws import LOG_ROOT_TWO_PI
from latentreg.likelihoods.selection import INDEX
from latentreg.solve.linalg import is_dense
from latentreg.solve.newton import Maximum, Search, pilot_of
from latentreg.solve.objective import Evaluation, RowObjective


@dataclass
class NormalTobit:
    exact_gram: DenseOrSparse
    exact_weight: float
    censored: RowObjective

    def __call__(self, phi: Array, hessian: bool) -> Evaluation:
        precision = -phi[-1]
        if not precision > 0:
            return Evaluation(-np.inf, phi, None)
        pull = self.exact_gram.dot(phi)
        value = self.exact_weight * (math.log(precision) - LOG_ROOT_TWO_PI) - phi.dot(pull) / 2
        gradient = -pull
        information: DenseOrSparse = self.exact_gram.copy() if hessian else None
        gradient[-1] -= self.exact_weight / precision
        if information is not None:
            information[-1, -1] += self.exact_weight / precision**2
        # With one predictor, the sums are already the whole gradient and Hessian.
        if sums := self.censored.sums(phi, hessian):
            factor = self.censored.factor
            value, gradient = value + factor * sums["value"], gradient + factor * sums[INDEX]
            information = information - factor * sums[INDEX, INDEX] if hessian else None
        return Evaluation(value, gradient, information)

    def maximise(self, start: Array, search: Search, censored_rows: float) -> Maximum:
        """The maximum in the usual parameters, (beta, log sigma), from a start in the same."""
        thinned = pilot_of(self.censored, censored_rows, wanted=6_000)
        pilot = None if thinned is None else replace(self, censored=thinned)
        found = search.maximise_from_pilot(self, pilot, np.concatenate((start[:-1], [-1.0])) * np.exp(-start[-1]))
        phi = found.theta
        precision = -phi[-1]
        # d phi / d (beta, log sigma). The gradient is zero, so the information transforms with this alone.
        size, theta = len(phi), phi / precision
        theta[-1] = -math.log(precision)
        jacobian: DenseOrSparse = precision * (
            np.eye(size) if is_dense(found.information) else sparse.eye_array(size).tolil()
        )
        jacobian[:, -1:] = -phi[:, None]
        return Maximum(theta, found.value, jacobian.T @ found.information @ jacobian, found.gradient)
