"""`NormalTobit` for many groups at once. For a small group, Python's overhead is otherwise most of the cost.

Only the routine case is handled: full Newton steps, from well-conditioned cross-products. A group that needs
more care is marked as not solved, and goes through the general route.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from latentreg.arrays import Array
from latentreg.families.laws import LOG_ROOT_TWO_PI
from latentreg.likelihoods.outcome import Outcome
from latentreg.likelihoods.selection import INDEX, probit
from latentreg.solve.newton import CONVERGED

WELL_CONDITIONED = 1e-6  # the least eigenvalue of the exact rows' cross-products, scaled by those of all rows
MOST_STEPS = 10
FEW_PRODUCTS = 1_000  # in a group's cross-products: a call to BLAS for each group would then cost more than they do


class ManyMaxima(NamedTuple):
    """Each array has a first axis of groups."""

    solved: Array
    theta: Array  # (beta, log sigma)
    information: Array
    covariance: Array
    value: Array
    grams: Array
    least_squares: Array
    leverage: Array  # of the exact rows together


class ManyTobits:
    """The exact rows of several problems, by their cross-products. Each array has a first axis of problems."""

    def __init__(self, grams: Array, exact: Array, exact_weight: Array) -> None:
        self._exact, self._weight = exact, exact_weight
        spreads = np.sqrt(grams.diagonal(axis1=1, axis2=2))
        scaled = np.nan_to_num(exact / spreads[:, :, None] / spreads[:, None, :], posinf=0, neginf=0)
        self.routine: Array = np.linalg.eigvalsh(scaled)[:, 0] > WELL_CONDITIONED

    def solve(self, matrices: Array, right: Array) -> Array:
        return np.linalg.solve(np.where(self.routine[:, None, None], matrices, np.eye(matrices.shape[1])), right)

    def exact_value(self, phi: Array) -> Array:
        squares = np.einsum("gk,gk->g", phi, np.einsum("gjk,gk->gj", self._exact, phi))
        return np.asarray(self._weight * (np.log(-phi[:, -1]) - LOG_ROOT_TWO_PI) - squares / 2)

    def step(self, phi: Array, gradient: Array, information: Array) -> tuple[Array, Array, Array]:
        """From the censored rows' derivatives: the next point, twice the gain that it promises, and the information."""
        precision = -phi[:, -1]
        gradient, information = gradient - np.einsum("gjk,gk->gj", self._exact, phi), information + self._exact
        gradient[:, -1] -= self._weight / precision
        information[:, -1, -1] += self._weight / precision**2
        self.routine &= (precision > 0) & np.isfinite(information).all(axis=(1, 2))
        step = self.solve(information, gradient[..., None])[..., 0]
        return phi + step, np.einsum("gk,gk->g", step, gradient), information


def from_olsen(phi: Array) -> Array:
    """(beta, log sigma), along the last axis."""
    precision = -phi[..., -1:]
    return np.concatenate((phi[..., :-1] / precision, -np.log(precision)), axis=-1)


def _grams(columns: Array, starts: Array) -> Array:
    size, groups = len(columns), len(starts) - 1
    if size * columns.size < FEW_PRODUCTS * groups:
        grams = np.empty((groups, size, size))
        for at in range(size):
            grams[:, at, at:] = grams[:, at:, at] = sums_by_group(columns[at:] * columns[at], starts).T
        return grams
    return np.array([np.dot(part := columns[:, a:b], part.T) for a, b in pairwise(starts.tolist())])


def sums_by_group(values: Array, starts: Array) -> Array:
    """Sums along the last axis between consecutive `starts`, with zeros for empty groups."""
    filled = starts[:-1] < starts[1:]
    sums = np.zeros((*values.shape[:-1], len(filled)))
    sums[..., filled] = np.add.reduceat(values, starts[:-1][filled], axis=-1, dtype=float)
    return sums


def maximise_many(columns: Array, side: Array, starts: Array) -> ManyMaxima:
    """`columns` is [X, y] transposed, with rows sorted by group. Group g runs from starts[g] to starts[g + 1]."""
    chosen, sizes, size = np.flatnonzero(side), np.diff(starts), len(columns)
    censored, bounds, recorded = (
        columns.take(chosen, axis=1),
        np.searchsorted(chosen, starts),
        Outcome(columns[-1, chosen], passed=side[chosen] * 1.0),
    )
    grams, counts = _grams(columns, starts), np.diff(bounds)
    exact, exact_rows = grams - _grams(censored, bounds), sizes - counts
    tobits = ManyTobits(grams, exact, exact_rows)
    solve = tobits.solve
    least_squares = solve(grams[:, :-1, :-1], grams[:, :-1, -1:])[..., 0]
    variance = (grams[:, -1, -1] - np.einsum("gk,gk->g", least_squares, grams[:, -1, :-1])) / sizes
    phi = np.column_stack((least_squares, -np.ones(len(sizes)))) / np.sqrt(variance)[:, None]
    for _ in range(MOST_STEPS):
        terms = probit({INDEX: np.einsum("kn,kn->n", censored, np.repeat(phi.T, counts, axis=1))}, recorded, True)
        value = tobits.exact_value(phi)
        of_censored = _grams(censored * np.sqrt(-terms.second[INDEX, INDEX]), bounds)
        phi, gain, information = tobits.step(phi, sums_by_group(censored * terms.first[INDEX], bounds).T, of_censored)
        converged = gain < CONVERGED * sizes
        if (converged | ~tobits.routine).all():
            break
    jacobian = -phi[:, -1, None, None] * np.eye(size)
    jacobian[:, :, -1] = -phi
    tobits.routine &= converged
    in_theta = jacobian.transpose(0, 2, 1) @ information @ jacobian
    covariance = solve(in_theta, np.eye(size)[None])
    covariance = (covariance + covariance.transpose(0, 2, 1)) / 2
    leverage = np.trace(solve(information[:, :-1, :-1], exact[:, :-1, :-1]), axis1=1, axis2=2)
    value = value + sums_by_group(terms.value, bounds)
    return ManyMaxima(tobits.routine, from_olsen(phi), in_theta, covariance, value, grams, least_squares, leverage)
