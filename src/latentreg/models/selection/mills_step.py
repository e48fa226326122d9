"""Heckman's second step: least squares with the inverse Mills ratio as one more regressor."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentreg.arrays import Array, DenseOrSparse
from latentreg.errors import EstimationError
from latentreg.families.laws import NORMAL
from latentreg.likelihoods.location_scale import MEAN
from latentreg.likelihoods.selection import INDEX, LAMBDA, mills_regression
from latentreg.models.selection.family import EXACT_FIT, SIGMA_VANISHES
from latentreg.sample.first_pass import FirstPass
from latentreg.solve.blocks import Blocks, add
from latentreg.solve.linalg import independent_columns, submatrix
from latentreg.solve.newton import Search
from latentreg.solve.objective import Layout, Part, RowObjective, chain_rule
from latentreg.solve.scores import products


class MillsStep(NamedTuple):
    theta: Array
    slope: float  # lambda, the coefficient of the inverse Mills ratio
    variance: float  # sigma^2
    information: DenseOrSparse
    shrinkage: DenseOrSparse  # X' diag(delta) X, where X includes the ratio


def mills_step(
    layout: Layout, parts: Blocks[list[Part]], first_pass: FirstPass, free: Array, theta: Array
) -> MillsStep:
    """Least squares on the selected rows, with the inverse Mills ratio of the probit in `theta` as a regressor."""
    regression = RowObjective(layout, parts.map(_second_step))
    linear, late = replace(regression, only=frozenset((MEAN, LAMBDA))), free & layout.mask(MEAN, LAMBDA)
    if not independent_columns(submatrix(linear(theta, True).information, late)).all():
        raise EstimationError(
            "The inverse Mills ratio is collinear with the outcome's regressors. Add a regressor that affects "
            "selection alone."
        )
    theta = Search(late, first_pass.size, tolerance=np.inf).maximise(linear, theta).theta  # one step is exact
    at = regression(theta, True)
    # Among selected rows, Var(error) = sigma^2 - lambda^2 delta, where delta = mills * (mills + index).
    sums = parts.sum(partial(_shrinkage_sums, layout, theta))
    slope, residual_squares = theta[layout[LAMBDA].start], -2 * at.value
    variance = (residual_squares + slope**2 * sums["delta"]) / sums["weight"]
    if not variance > EXACT_FIT * first_pass.products[MEAN][-1, -1] / sums["weight"]:
        raise EstimationError(SIGMA_VANISHES)
    return MillsStep(theta, slope, variance, at.information, layout.matrix(sums))


def _second_step(parts: list[Part]) -> list[Part]:
    return [Part(mills_regression, rows) for _, rows in parts if MEAN in rows.designs]


def _shrinkage_sums(layout: Layout, theta: Array, parts: list[Part]) -> dict[Any, Any]:
    """Sums of the weights, of delta, and of delta times the second step's regressors' cross-products."""
    total: dict[Any, Any] = {}
    for _, rows in _second_step(parts):
        index = rows.designs[INDEX].predictor(theta[layout[INDEX]])
        mills = NORMAL.tail(-index)[1]
        weights = np.ones(rows.count) if rows.weights is None else rows.weights
        delta = weights * mills * (mills + index)
        sums = chain_rule(products({MEAN: np.ones(rows.count), LAMBDA: mills}), rows.designs, delta, rows.count)
        total = add(total, sums | {"weight": weights.sum(), "delta": delta.sum()})
    return total
