"""A probit's log-likelihood and derivatives, summed over rows. The fast routes spend most of their time here."""

from typing import Any

import numpy as np

from latentreg.arrays import Array, PerRow
from latentreg.families.laws import NORMAL
from latentreg.solve.matrix import Matrix

ProbitSums = tuple[float, Array, Any]  # the value, the gradient, and any information


def probit_sums(design: Matrix, sign: PerRow, weights: Array | None, phi: Array, hessian: bool) -> ProbitSums:
    """Of log Phi(sign x' phi). A row's slope is the hazard h at z = -sign x' phi, and its curvature h (h - z)."""
    is_per_row = isinstance(sign, np.ndarray)
    against = design.dot(-phi) * sign if is_per_row else design.dot(phi * -sign)
    logs, hazard = NORMAL.tail(against)
    value, slope = (np.add.reduce(logs), hazard) if weights is None else (logs.dot(weights), hazard * weights)
    gradient = design.total(slope * sign) if is_per_row else design.total(slope) * sign
    return value, gradient, design.cross(design, slope * (hazard - against)) if hessian else None
