"""Heckman's second step: least squares with the inverse Mills ratio as one more regressor."""

from functools import partial
from typing import NamedTuple

import numpy as np

from latentreg.arrays import Array, DenseOrSparse
from latentreg.errors import EstimationError
from latentreg.likelihoods.derivatives import Derivatives
from latentreg.likelihoods.location_scale import MEAN
from latentreg.likelihoods.selection import INDEX, LAMBDA, mills_regression
from latentreg.models.selection.family import EXACT_FIT, SIGMA_VANISHES
from latentreg.sample.first_pass import FirstPass
from latentreg.solve.blocks import Blocks, add
from latentreg.solve.linalg import Cholesky, independent_columns, submatrix
from latentreg.solve.objective import Layout, Part, RowObjective, Sums, chain_rule
from latentreg.solve.scores import products


class MillsStep(NamedTuple):
    theta: Array
    slope: float  # lambda, the coefficient of the inverse Mills ratio
    variance: float  # sigma^2
    information: DenseOrSparse  # without the first step's own block
    shrinkage: DenseOrSparse  # X' diag(delta) X, where X includes the ratio


def mills_step(
    layout: Layout, parts: Blocks[list[Part]], first_pass: FirstPass, free: Array, theta: Array
) -> MillsStep:
    """Least squares on the selected rows, with the inverse Mills ratio of the probit in `theta` as a regressor."""
    late = free & layout.mask(MEAN, LAMBDA)
    linear = RowObjective(layout, parts.map(_second_step), only=frozenset((MEAN, LAMBDA)))(theta, True)
    if not independent_columns(gram := submatrix(linear.information, late)).all():
        raise EstimationError(
            "The inverse Mills ratio is collinear with the outcome's regressors. Add a regressor that affects "
            "selection alone."
        )
    theta = theta.copy()
    theta[late] += Cholesky(gram).solve(linear.gradient[late])
    coupling, shrinkage = parts.sum(partial(_sums_at_solution, layout, theta))
    slope, residual_squares, weight = theta[layout[LAMBDA].start], -2 * coupling["value"], shrinkage["weight"]
    # Among selected rows, Var(error) = sigma^2 - lambda^2 delta, where delta = mills * (mills + index).
    variance = (residual_squares + slope**2 * shrinkage["delta"]) / weight
    if not variance > EXACT_FIT * first_pass.products[MEAN][-1, -1] / weight:
        raise EstimationError(SIGMA_VANISHES)
    return MillsStep(theta, slope, variance, linear.information - layout.matrix(coupling), layout.matrix(shrinkage))


def _second_step(parts: list[Part]) -> list[Part]:
    return [Part(mills_regression, rows) for _, rows in parts if MEAN in rows.designs]


def _sums_at_solution(layout: Layout, theta: Array, parts: list[Part]) -> tuple[Sums, Sums]:
    """The step's value and its derivatives across the two steps; and delta times its regressors' cross-products."""
    total: tuple[Sums, Sums] = {}, {}
    for _, rows in _second_step(parts):
        predictors = layout.predictors(theta, rows.designs)
        terms = mills_regression(predictors, rows.recorded, True)
        across = Derivatives(terms.value, {}, {pair: h for pair, h in terms.second.items() if pair.count(INDEX) == 1})
        mills = -terms.second[LAMBDA, MEAN]
        weights = rows.row_weights
        delta = weights * mills * (mills + predictors[INDEX])
        shrinkage = chain_rule(products({MEAN: np.ones(rows.count), LAMBDA: mills}), rows.designs, delta, rows.count)
        shrinkage |= {"weight": weights.sum(), "delta": delta.sum()}
        total = add(total, (chain_rule(across, rows.designs, rows.weights, rows.count), shrinkage))
    return total
