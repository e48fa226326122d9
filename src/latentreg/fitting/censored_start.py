"""A start for censored regression that usually saves a step of the search.

Censoring shrinks the least-squares slopes by the share of exact rows, if the regressors are normal (Greene 1981).
"""

import math

import numpy as np
from scipy import special

from latentreg.arrays import Array
from latentreg.families.laws import LOG_ROOT_TWO_PI
from latentreg.likelihoods.location_scale import MEAN
from latentreg.sample.first_pass import FirstPass
from latentreg.solve.linalg import as_dense

LEAST_EXACT = 0.4  # of the rows: with fewer, the correction leans too hard on normal regressors
LEAST_VARIANCE_KEPT = 0.8  # of the residuals': censoring seldom inflates it, so a smaller guess is not trusted


def censoring_correction(first_pass: FirstPass, free_columns: Array) -> Array:
    """What to add to the least-squares coefficients and log sigma. The design has an intercept."""
    counts, correction = first_pass.counts, np.zeros(len(free_columns) + 1)
    exact = counts.exact / counts.total
    if not LEAST_EXACT <= exact < 1:
        return correction
    fit, totals = first_pass.least_squares(MEAN, free_columns), as_dense(first_pass.products[MEAN][:1])[0]
    weight, mean = float(totals[0]), float(totals[-1] / totals[0])
    recorded, residual = float(fit.total_squares) / weight - mean * mean, float(fit.residual_squares) / weight
    shift, shrinkage = _clipped_moments(counts.left / counts.total, counts.right / counts.total)
    latent = recorded / shrinkage
    variance = latent - (recorded - residual) / exact**2
    if not (variance > LEAST_VARIANCE_KEPT * residual > 0 and latent > 0):
        return correction
    correction[1:-1] = fit.coefficients[1:] * (1 / exact - 1)
    correction[0] = -shift * math.sqrt(latent) - correction.dot(totals) / weight
    correction[-1] = math.log(variance / residual) / 2
    return correction


def _clipped_moments(left: float, right: float) -> tuple[float, float]:
    """The mean and variance of a standard normal variable, with these shares of it censored."""
    mean, square = 0.0, 1 - left - right
    for side, share in ((-1, left), (1, right)):
        if share:
            limit = -float(special.ndtri(share))  # measured outwards
            beyond = math.exp(-limit * limit / 2 - LOG_ROOT_TWO_PI) - limit * share
            mean, square = mean - side * beyond, square - limit * beyond
    return mean, square - mean * mean
