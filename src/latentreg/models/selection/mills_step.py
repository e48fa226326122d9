"""Heckman's second step: least squares with the inverse Mills ratio as one more regressor."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentreg.arrays import Array, DenseOrSparse
from latentreg.errors import EstimationError
from latentreg.families.laws import NORMAL
from latentreg.likelihoods.location_scale import MEAN
from latentreg.likelihoods.selection import INDEX, LAMBDA
from latentreg.models.selection.family import EXACT_FIT, SIGMA_VANISHES
from latentreg.sample.first_pass import FirstPass
from latentreg.solve.blocks import Blocks, add
from latentreg.solve.linalg import Cholesky, independent_columns, submatrix
from latentreg.solve.objective import Layout, Part, Rows
from latentreg.solve.selected_rows import SharedColumns


class MillsStep(NamedTuple):
    theta: Array
    slope: float  # lambda, the coefficient of the inverse Mills ratio
    variance: float  # sigma^2
    information: DenseOrSparse  # without the first step's own block
    shrinkage: DenseOrSparse  # X' diag(delta) X, where X includes the ratio


class _Sums(NamedTuple):
    """Weighted sums of products: v holds the columns, m is the ratio, e the residual, and delta = m (m + index)."""

    v_e: Array
    v_m: Array
    v_delta_m: Array
    v_delta_v: DenseOrSparse
    e_e: float
    e_m: float
    m_m: float
    m_delta_m: float
    delta: float
    weight: float


def mills_step(
    layout: Layout,
    columns: SharedColumns | None,
    parts: Blocks[list[Part]],
    first_pass: FirstPass,
    free: Array,
    theta: Array,
) -> MillsStep:
    """Least squares on the selected rows, with the inverse Mills ratio of the probit in `theta` as a regressor.

    It takes one pass, from the outcome's coefficients in `theta`. The matrices are those of `mills_regression`.
    """
    widths = [layout[name].stop - layout[name].start for name in (INDEX, MEAN)]
    columns = columns or SharedColumns(widths[0], widths[0] + np.arange(widths[1]), 0.0)
    sums = _Sums(*parts.sum(partial(_block_sums, layout, columns, theta)))
    x, z, late = columns.places, np.arange(widths[0]), free & layout.mask(MEAN, LAMBDA)
    gram = _with_ratio(layout, first_pass.gram(MEAN), sums.v_m[x], sums.m_m)
    if not independent_columns(submatrix(gram, late)).all():
        raise EstimationError(
            "The inverse Mills ratio is collinear with the outcome's regressors. Add a regressor that affects "
            "selection alone."
        )
    theta, moments = theta.copy(), layout.vector({MEAN: sums.v_e[x], LAMBDA: sums.e_m})[late]
    step = Cholesky(submatrix(gram, late)).solve(moments)
    theta[late] += step
    # Among selected rows, Var(error) = sigma^2 - lambda^2 delta.
    slope, residual_squares = theta[layout[LAMBDA].start], max(sums.e_e - step @ moments, 0.0)
    variance = (residual_squares + slope**2 * sums.delta) / sums.weight
    if not variance > EXACT_FIT * first_pass.products[MEAN][-1, -1] / sums.weight:
        raise EstimationError(SIGMA_VANISHES)
    x_delta_v = sums.v_delta_v[x]
    across = {(MEAN, INDEX): -slope * x_delta_v[:, z], (LAMBDA, INDEX): -slope * sums.v_delta_m[None, z]}
    shrinkage = _with_ratio(layout, x_delta_v[:, x], sums.v_delta_m[x], sums.m_delta_m)
    return MillsStep(theta, slope, variance, gram + layout.matrix(across), shrinkage)


def _with_ratio(layout: Layout, x_x: DenseOrSparse, x_m: Array, m_m: float) -> DenseOrSparse:
    """The cross-products of the outcome's columns and the ratio, among all parameters."""
    return layout.matrix({(MEAN, MEAN): x_x, (MEAN, LAMBDA): x_m[:, None], (LAMBDA, LAMBDA): np.full((1, 1), m_m)})


def _block_sums(layout: Layout, columns: SharedColumns, theta: Array, parts: list[Part]) -> Any:
    total = None
    for _, rows in parts:
        if MEAN in rows.designs:
            total = add(total, _sums(layout, columns, theta, rows))
    return total


def _sums(layout: Layout, columns: SharedColumns, theta: Array, rows: Rows) -> _Sums:
    selection, outcome, y = rows.designs[INDEX], rows.designs[MEAN], rows.recorded.point
    v, index = columns.merged(selection, outcome, y), selection.predictor(theta[layout[INDEX]])
    e, m, weights = y - outcome.predictor(theta[layout[MEAN]]), NORMAL.tail(-index)[1], rows.weights
    if outcome.certainty is not None:  # as in the first pass
        weights = rows.row_weights * (outcome.certainty == 0)
    weighted_e, weighted_m = (e, m) if weights is None else (weights * e, weights * m)
    delta = weighted_m * (m + index)
    delta_m = delta * m
    return _Sums(
        v_e=v.total(weighted_e),
        v_m=v.total(weighted_m),
        v_delta_m=v.total(delta_m),
        v_delta_v=v.cross(v, delta),
        e_e=weighted_e.dot(e),
        e_m=float(weighted_e.dot(m)),
        m_m=weighted_m.dot(m),
        m_delta_m=delta_m.dot(m),
        delta=delta.sum(),
        weight=rows.count if weights is None else weights.sum(),
    )
