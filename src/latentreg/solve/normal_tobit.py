"""The fast route for censored regression with normal errors and one sigma.

In Olsen's parameters, phi = (beta, -1) / sigma, a row's standardised residual is -phi' v, with v = (x, y). So

    log L = n log(1 / sigma) - phi' G phi / 2 - n log sqrt(2 pi) + sum over censored rows of log Phi(+-phi' v),

where the n exact rows enter only through G, the sum of their v v'. The rest is a probit on the censored rows, and
the whole is concave.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from latentreg.arrays import Array, DenseOrSparse
from latentreg.families.laws import LOG_ROOT_TWO_PI
from latentreg.likelihoods.selection import INDEX
from latentreg.solve.blocks import add
from latentreg.solve.linalg import is_dense
from latentreg.solve.newton import Maximum, Search, pilot_of
from latentreg.solve.objective import Evaluation, Part, RowObjective
from latentreg.solve.probit_sums import ProbitSums, probit_sums


def _censored_sums(phi: Array, hessian: bool, parts: list[Part]) -> ProbitSums | None:
    total = None
    for _, rows in parts:
        total = add(total, probit_sums(rows.designs[INDEX], rows.recorded.passed, rows.weights, phi, hessian))
    return total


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
        information: DenseOrSparse = self.exact_gram if hessian else None
        if (censored := self.censored.parts.sum(partial(_censored_sums, phi, hessian))) is not None:
            (own, slopes, bends), factor = censored, self.censored.factor
            value, gradient = value + factor * own, gradient + factor * slopes
            information = information + factor * bends if hessian else None
        elif hessian:
            information = information.copy()
        gradient[-1] -= self.exact_weight / precision
        if hessian:
            information[-1, -1] += self.exact_weight / precision**2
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
