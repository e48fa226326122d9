"""The peak of each group's posterior, with algebra on many small matrices: arrays have the groups on the last axis."""

from collections.abc import Callable

import numpy as np

from latentreg.arrays import Array

MOST_STEPS = 60
SLACK = 1e-3  # a smaller fall in a log density can be the error of a quadrature inside it

# From points, and a mask of the groups that still move, to the log-likelihood with its gradient and information
Terms = Callable[[Array, Array], tuple[Array, Array, Array]]


# Most models have one effect for each group. A plain product is then several times as quick.


def times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(matrices[:, 0] * vectors if len(vectors) == 1 else np.einsum("ijg,jg->ig", matrices, vectors))


def transposed_times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(matrices[0] * vectors if len(vectors) == 1 else np.einsum("ijg,ig->jg", matrices, vectors))


def product(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ijg,jkg->ikg", left, right))


def sandwiched(outer: Array, inner: Array) -> Array:
    """A B A'."""
    return np.asarray(np.einsum("ikg,lkg->ilg", product(outer, inner), outer))


def dot(one: Array, other: Array) -> Array:
    return np.asarray(one[0] * other[0] if len(one) == 1 else np.einsum("ig,ig->g", one, other))


def posterior_root(information: Array) -> Array:
    """The upper triangular R with R R' = (I + information)^-1."""
    if len(information) == 1:
        return np.asarray(1 / np.sqrt(1 + information))
    precision, root = information + np.eye(len(information))[:, :, None], np.zeros(information.shape)
    for column in range(len(precision)):
        shares = transposed_times(root[:, :column], precision[:, column])
        root[:, column] = -times(root[:, :column], shares)
        root[column, column] = 1
        root[:, column] /= np.sqrt(precision[column, column] - dot(shares, shares))
    return root


def find_modes(terms: Terms, start: Array, tolerance: float) -> tuple[Array, Array]:
    """The modes under a standard normal prior, and the information near them. Each log posterior is concave."""
    size, groups = start.shape
    point, step, information = start.copy(), np.zeros(start.shape), np.zeros((size, size, groups))
    best, moves = np.full(groups, -np.inf), np.ones(groups, dtype=bool)
    for _ in range(MOST_STEPS):
        value, slope, here = terms(point, moves)
        value, slope, root = value - dot(point, point) / 2, slope - point, posterior_root(here)
        fell, rose = moves & (value < best - SLACK), moves & (value >= best - SLACK)
        whitened = transposed_times(root, slope)
        step = np.where(fell, step / 2, np.where(rose, times(root, whitened), 0))
        point += np.where(fell, -step, step)
        best, information = np.where(rose, value, best), np.where(rose, here, information)
        moves = fell | (rose & (dot(whitened, whitened) > tolerance))
        if not moves.any():
            break
    return point, information


def principal_axes(information: Array) -> tuple[Array, Array]:
    """Axes as columns, the best known first, and the posterior's width along each. Later axes need fewer points."""
    size, _, groups = information.shape
    axes, curvatures = np.repeat(np.eye(size)[:, :, None], groups, axis=2), np.einsum("iig->ig", information).copy()
    if size > 1 and (is_known := np.isfinite(information).all(axis=(0, 1)) & information.any(axis=(0, 1))).any():
        values, vectors = np.linalg.eigh(information[..., is_known].transpose(2, 0, 1))
        vectors = vectors[:, :, ::-1] * np.where(vectors[:, :1, ::-1] < 0, -1, 1)  # a sign that rounding cannot flip
        curvatures[:, is_known], axes[..., is_known] = values.T[::-1], vectors.transpose(1, 2, 0)
    return axes, (1 + np.maximum(curvatures, 0)) ** -0.5
