"""Bringing a subsample's maximum closer to that of all rows, through the cross-products of all rows.

A row's score in its mean is nearly proportional to its residual e, and its score in log sigma is nearly linear in e^2.
The totals of X'e and e^2 are known for all rows, so most of the subsample's sampling error can be taken out, as in a
survey's regression estimator. Likewise the information is nearly proportional to X'X. That saves a pass or two.
"""

from dataclasses import replace

import numpy as np

from latentreg.arrays import Array, DenseOrSparse
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.solve.linalg import Cholesky, is_dense, submatrix
from latentreg.solve.newton import Maximum
from latentreg.solve.objective import RowObjective, per_row, row_terms


def sharpened(products: DenseOrSparse, origin: float, pilot: RowObjective, rough: Maximum, free: Array) -> Maximum:
    """`products` are those of [X, y - origin] over all rows. The first column of X must be an intercept."""
    layout, place = pilot.layout, pilot.layout[MEAN]
    if not is_dense(products) or not is_dense(rough.information):
        return rough
    to_residual = np.append(-rough.theta[place], 1.0)
    to_residual[0] += origin
    missed, found = products.copy(), []
    for part in (part for parts in pilot.parts.collect() for part in parts):
        rows, terms = part.rows, row_terms(part, layout, rough.theta, hessian=True)
        columns = rows.designs[MEAN].with_column(rows.recorded.point, origin)
        missed -= pilot.factor * columns.cross(columns, rows.weights)
        by_row = (terms.first[MEAN], terms.first[SCALE], terms.second[MEAN, MEAN])
        weights = per_row(1.0, rows.weights, rows.count)
        found.append([columns.dot(to_residual), weights, *(per_row(term, None, rows.count) for term in by_row)])
    residuals, weights, of_mean, of_scale, curvatures = np.concatenate(found, axis=1)
    powers = np.array([np.ones(len(residuals)), residuals, residuals**2])
    # The columns of each are what the subsample misses of the totals of x, and of x e.
    with_columns = np.column_stack((missed[:-1, 0], missed[:-1] @ to_residual))
    gradient, information = np.zeros(layout.size), rough.information.copy()
    information[place, place] -= np.average(curvatures, weights=weights) * missed[:-1, :-1]
    try:
        gradient[place] = with_columns @ _regression(of_mean, powers[:2], weights)
        moments = [*with_columns[0], to_residual @ missed @ to_residual]
        gradient[layout[SCALE].start] = moments @ _regression(of_scale, powers, weights)
        theta = rough.theta.copy()
        theta[free] += Cholesky(submatrix(information, free)).solve(gradient[free])
    except np.linalg.LinAlgError:
        return rough
    return replace(rough, theta=theta, information=information)


def _regression(values: Array, terms: Array, weights: Array) -> Array:
    weighted = terms * weights
    return Cholesky(np.dot(weighted, terms.T)).solve(np.dot(weighted, values))
