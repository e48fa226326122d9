"""The posterior variance of each group's score, which is the information that its unknown effects cost."""

from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse

from latentreg.arrays import Array, DenseOrSparse, PerRow
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.solve.blocks import add
from latentreg.solve.linalg import is_dense
from latentreg.solve.matrix import Matrix
from latentreg.solve.mixed.panels import Runs, Side
from latentreg.solve.mixed.posterior import Grid, Posterior, weighted_covariance
from latentreg.solve.objective import per_row
from latentreg.solve.scores import stacked

MOST_DENSE_COLUMNS = 40  # a design with more, most of them dummies, stays sparse


def _design(side: Side, name: str) -> Matrix:
    return side.rows.designs[name] if name in side.rows.designs else Matrix(np.ones((1, side.rows.count)), 1)


def _powers(kind: str, linear: Array) -> Array:
    """Of the coordinates. An exact row's score in the mean is linear in them, and that in log sigma quadratic."""
    if kind == MEAN:
        return linear
    return np.array([one * other for one, other in combinations_with_replacement(linear, 2)][1:])


def _exact_polynomials(posterior: Posterior, kind: str) -> Array:
    """Each exact row's coefficients of those powers. A constant has no variance, and that of log sigma is left out."""
    gaps, slopes = posterior.exact_lines
    linear = np.vstack((gaps, -slopes))
    if kind == MEAN:
        return np.asarray(linear * posterior.integrand.exact.rates)
    twice = [1.0 if one == other else 2.0 for one, other in combinations_with_replacement(range(len(linear)), 2)]
    return np.asarray(_powers(SCALE, linear) * np.array(twice[1:])[:, None])


class _DenseScores:
    """One predictor's part of the groups' scores, before any effect multiplies it."""

    def __init__(self, posterior: Posterior, name: str, kind: str, polynomials: Array, factors: PerRow) -> None:
        exact, hidden = posterior.panel.sides
        columns = _design(exact, name).to_array().T
        self._kind, self._hidden = kind, _design(hidden, name).to_array().T * factors
        self._exact = np.stack([exact.total(columns * own) for own in polynomials], axis=-1)

    def at(self, grid: Grid, effects: Array | None) -> Array:
        """(columns, groups x nodes)."""
        totals = grid.totals(self._hidden[:, grid.rows], grid.scores[self._kind])
        coefficients = self._exact[:, grid.groups].reshape(-1, self._exact.shape[-1])
        totals += np.dot(coefficients, _powers(self._kind, grid.linear)).reshape(totals.shape)
        if effects is not None:
            totals *= effects
        return totals.reshape(len(totals), -1)


class _SparseScores:
    """The same for a wide design, which is never a loading's."""

    def __init__(self, posterior: Posterior, name: str, kind: str, polynomials: Array, factors: PerRow) -> None:
        exact, hidden = posterior.panel.sides
        self._kind, self._groups = kind, len(exact.counts)
        factors = sparse.diags_array(per_row(factors, None, hidden.rows.count))
        self._hidden = sparse.csr_array(factors @ _design(hidden, name).to_sparse())
        totals = [_design(exact, name).group_totals(exact.owners, self._groups, own) for own in polynomials]
        self._exact = sparse.vstack(list(map(sparse.csr_array, totals)), format="csr")

    def at(self, grid: Grid, effects: Array | None) -> DenseOrSparse:
        powers, count = _powers(self._kind, grid.linear), len(grid.groups)
        of_exact = self._exact[(self._groups * np.arange(len(powers))[:, None] + grid.groups).ravel()]
        values = np.vstack((grid.scores[self._kind], np.repeat(powers, count, axis=0)))
        owners, nodes = np.append(grid.members.owners, np.tile(np.arange(count), len(powers))), values.shape[1]
        cells = (
            values.ravel(),
            (nodes * owners[:, None] + np.arange(nodes)).ravel(),
            nodes * np.arange(len(owners) + 1),
        )
        operator = sparse.csr_array(cells, shape=(len(owners), count * nodes))
        return sparse.vstack((self._hidden[grid.rows], of_exact), format="csr").T @ operator


def score_variance(posterior: Posterior, weights: Array) -> DenseOrSparse:
    """Summed over the groups, with these weights."""
    integrand, (exact, hidden) = posterior.integrand, posterior.panel.sides
    point = integrand.point
    polynomials = {kind: exact.counted(_exact_polynomials(posterior, kind)) for kind in (MEAN, SCALE)}
    factors = {MEAN: hidden.counted(integrand.hidden.rates), SCALE: hidden.counted(1.0)}
    parts: dict[str, _DenseScores | _SparseScores] = {}
    for name in point.layout.slices:
        design, kind = _design(exact, name), SCALE if name == SCALE else MEAN
        is_wide = design.indicators and design.width > MOST_DENSE_COLUMNS
        parts[name] = (_SparseScores if is_wide else _DenseScores)(
            posterior, name, kind, polynomials[kind], factors[kind]
        )
    total = None
    for grid in posterior.grids():
        inner = integrand.centres[:, grid.groups, None] + integrand.axes[..., grid.groups].swapaxes(1, 2) @ grid.nodes
        effects = dict(zip(point.loadings, inner, strict=True))
        effects |= dict(zip(point.outer_loadings, integrand.given[:, grid.groups, None], strict=True))
        scores = [part.at(grid, effects.get(name)) for name, part in parts.items()]
        total = add(total, _covariance(scores, grid.chances, weights[grid.groups]))
    return total


def _covariance(parts: list[DenseOrSparse], chances: Array, weights: Array) -> DenseOrSparse:
    scores = stacked(parts)
    if not is_dense(scores):
        owners = Runs(np.full(len(weights), chances.shape[1]))
        return weighted_covariance(scores.T.tocsr(), chances.ravel(), owners, weights)
    means = np.einsum("kgn,gn->kg", scores.reshape(len(scores), *chances.shape), chances)
    return np.dot(scores * (chances * weights[:, None]).ravel(), scores.T) - np.dot(means * weights, means.T)
