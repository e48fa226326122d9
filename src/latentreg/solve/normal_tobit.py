"""The fast route for censored regression with normal errors and one sigma.

In the terms of `solve.olsen`, where phi = (beta, -1) / sigma and v = (x, y),

    log L = n log(1 / sigma) - phi' G phi / 2 - n log sqrt(2 pi) + sum over censored rows of log Phi(+-phi' v),

where the n exact rows enter only through G, the sum of their v v'. The rest is a probit on the censored rows, and
the whole is concave.
"""

from dataclasses import dataclass, replace
from functools import partial

from latentreg.arrays import Array, DenseOrSparse
from latentreg.families.laws import LOG_ROOT_TWO_PI
from latentreg.likelihoods.selection import INDEX
from latentreg.solve.blocks import add
from latentreg.solve.newton import pilot_of
from latentreg.solve.objective import Evaluation, Part, RowObjective
from latentreg.solve.olsen import with_jacobian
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
        pull = self.exact_gram.dot(phi)
        value, gradient = -self.exact_weight * LOG_ROOT_TWO_PI - phi.dot(pull) / 2, -pull
        if (censored := self.censored.parts.sum(partial(_censored_sums, phi, hessian))) is None:
            information = self.exact_gram.copy() if hessian else None
        else:
            own, slopes, bends = censored
            if (factor := self.censored.factor) != 1:
                own, slopes, bends = factor * own, factor * slopes, factor * bends if hessian else None
            value, gradient, information = value + own, gradient + slopes, self.exact_gram + bends if hessian else None
        return with_jacobian(self.exact_weight, phi, value, gradient, information)

    def pilot(self, censored_rows: float) -> "NormalTobit | None":
        """The same from a subsample of the censored rows, if they are many."""
        thinned = pilot_of(self.censored, censored_rows, wanted=6_000)
        return None if thinned is None else replace(self, censored=thinned)
