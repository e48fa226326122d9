"""Newton's step among coefficients that must keep their signs, for the elastic net."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentreg.arrays import TINY, Array, DenseOrSparse
from latentreg.solve.absorbed.conjugate_gradients import conjugate_gradients
from latentreg.solve.linalg import ascent_solver, is_dense, submatrix, weighted_gram
from latentreg.solve.threads import by_chunks

WIDEST_FACTORISED = 1_000  # with more columns, conjugate gradients do without their cross-products
WIDEST_CHUNKED = 100  # with more, a chunk of rows no longer stays in the cache
DAMPING = 1e-12  # of the diagonal. Under the lasso, a face may hold columns that are collinear
SOLVED = 1e-8  # of the squared residual; Newton's next step removes what conjugate gradients leave
MOST_CONJUGATE_STEPS = 1_000  # an unfinished solution still leads uphill


@dataclass
class Curvature:
    """The information of some columns' coefficients, followed by a few scalar parameters."""

    columns: DenseOrSparse  # (columns, rows)
    ridge: Array  # for each column
    of_rows: Array  # in their index
    across: Array  # (rows, scalars)
    corner: Array  # (scalars, scalars)

    @property
    def is_small(self) -> bool:
        return len(self.ridge) <= WIDEST_FACTORISED

    @cached_property
    def _border(self) -> Array:
        return np.asarray(self.columns @ self.across)

    @cached_property
    def _matrix(self) -> Array:
        columns, weights = self.columns, self.of_rows
        if is_dense(columns) and len(columns) <= WIDEST_CHUNKED:
            gram = np.sum(by_chunks(lambda rows: weighted_gram(columns[:, rows], weights[rows]), len(weights)), axis=0)
        else:
            gram = weighted_gram(columns, weights)
        gram += np.diag(self.ridge)
        matrix = np.block([[gram, self._border], [self._border.T, self.corner]])
        matrix[np.diag_indices(len(matrix))] += DAMPING * np.abs(matrix.diagonal()) + TINY
        return matrix

    @cached_property
    def _diagonal(self) -> Array:
        if is_dense(self.columns):
            squares = np.einsum("kn,kn,n->k", self.columns, self.columns, np.abs(self.of_rows))
        else:
            squares = self.columns.power(2) @ np.abs(self.of_rows)
        return np.asarray(np.append(squares + self.ridge, np.abs(self.corner.diagonal())) + TINY)

    def times(self, vector: Array) -> Array:
        if self.is_small:
            return np.asarray(self._matrix @ vector)
        slopes, scalars = np.split(vector, [len(self.ridge)])
        of_slopes = self.columns @ (self.of_rows * (slopes @ self.columns)) + self.ridge * slopes
        return np.append(of_slopes + self._border @ scalars, slopes @ self._border + self.corner @ scalars)

    def solve(self, right: Array, free: Array) -> Array:
        """The solution among the `free` parameters, and 0 for the others. It always leads uphill."""
        solution = np.zeros(len(right))
        if self.is_small:
            solution[free] = ascent_solver(submatrix(self._matrix, free))[0].solve(right[free])
            return solution
        try:
            return self._iterate(right * free, free)
        except np.linalg.LinAlgError:  # the likelihood is not concave here
            corner = np.diag(np.abs(self.corner.diagonal()))
            concave = Curvature(self.columns, self.ridge, np.abs(self.of_rows), 0 * self.across, corner)
            return concave._iterate(right * free, free)

    def _iterate(self, right: Array, free: Array) -> Array:
        diagonal, solution = self._diagonal[:, None], np.zeros((len(right), 1))
        conjugate_gradients(
            lambda vector: (self.times(vector[:, 0]) * free)[:, None] + DAMPING * diagonal * vector,
            lambda residual: residual / diagonal,
            right[:, None],
            solution,
            SOLVED * (right**2 @ (1 / diagonal)),
            MOST_CONJUGATE_STEPS,
        )
        return solution[:, 0]


@dataclass(frozen=True)
class Face:
    values: Array
    signs: Array  # 0 for a parameter that may take either
    gradient: Array

    def step(self, curvature: Curvature) -> tuple[Array, bool]:
        """A step that changes no sign, and whether that is Newton's own."""
        free = np.ones(len(self.values), dtype=bool)
        newton = curvature.solve(self.gradient, free)
        while (backwards := free & (self.values == 0) & self._crosses(newton)).any():
            free &= ~backwards  # beside the others, these would rather stay at zero
            newton = curvature.solve(self.gradient, free)
        if not self._crosses(newton).any():
            return newton, True
        steps = (self._to_first_zero(newton), self._with_zeros_held(newton, free, curvature))
        return max(steps, key=lambda step: self._promise(step, curvature)), False

    def _crosses(self, step: Array) -> Array:
        return np.asarray(self.signs * (self.values + step) < 0)

    def _promise(self, step: Array, curvature: Curvature) -> float:
        """The gain by the quadratic model, which cannot be trusted to exceed the linear one."""
        return float(self.gradient @ step - max(float(step @ curvature.times(step)), 0) / 2)

    def _to_first_zero(self, newton: Array) -> Array:
        """This is sure to gain, but removes only one slope."""
        lengths = np.where(self._crosses(newton), -self.values / newton, np.inf)
        return np.where(lengths == lengths.min(), -self.values, lengths.min() * newton)

    def _with_zeros_held(self, step: Array, free: Array, curvature: Curvature) -> Array:
        """Every slope that crosses zero is held there, and the others adjust."""
        while (crossing := self._crosses(step)).any():
            free = free & ~crossing
            held = np.where(free, 0.0, -self.values)
            step = held + curvature.solve(self.gradient - curvature.times(held), free)
        return step
