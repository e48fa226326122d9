"""The fast route for the selection family: rows whose outcome is exact, under one sigma, or is unseen.

Let v hold each distinct column of the two equations, and then the outcome. An exact row's standardised residual is
linear in it, z = v' psi, and so is the index of its side given the outcome, q = v' phi. So

    log L = sum of log Phi(sign v' phi) - psi' G psi / 2 - n log sigma - n log sqrt(2 pi),

where G is the sum of v v'. A pass over the rows is then one probit, however many columns the equations share.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from latentreg.arrays import Array
from latentreg.families.laws import LOG_ROOT_TWO_PI, NORMAL
from latentreg.likelihoods.derivatives import Derivatives, Predictors
from latentreg.likelihoods.joint import Regime
from latentreg.likelihoods.outcome import Outcome
from latentreg.likelihoods.selection import INDEX, selection_sign
from latentreg.solve.blocks import add
from latentreg.solve.matrix import Matrix
from latentreg.solve.objective import Evaluation, Layout, Part, RowObjective, Sums, chain_rule, row_terms

COLUMNS = "columns"  # the name of the design that holds v


@dataclass(frozen=True)
class Linear:
    """The chance of a row's side, as a probit in its columns. Without a regime, those are the selection's alone."""

    regime: Regime | None

    def __call__(self, predictors: Predictors, recorded: Outcome, hessian: bool) -> Derivatives:
        sign = selection_sign(recorded)
        against = predictors[COLUMNS] * -sign
        value, hazard = NORMAL.tail(against)
        second = {(COLUMNS, COLUMNS): hazard * (against - hazard)} if hessian else {}
        return Derivatives(value, {COLUMNS: sign * hazard}, second)


UNSEEN = Linear(None)


def _dense_places(design: Matrix) -> Array:
    return np.arange(design.width) if design.positions is None else design.positions


@dataclass(frozen=True)
class SharedColumns:
    """The layout of v: the selection's columns, the outcome's others, and the outcome measured from its origin."""

    selection_width: int
    places: Array  # of the outcome equation's columns
    outcome_origin: float

    @cached_property
    def width(self) -> int:
        return self.selection_width + int(np.count_nonzero(self.places >= self.selection_width)) + 1

    def merged(self, selection: Matrix, outcome: Matrix, y: Array) -> Matrix:
        y, own = outcome.less_offset(y), self.places >= self.selection_width
        if not own.any():
            return selection.with_column(y, self.outcome_origin)
        (extra,) = own[_dense_places(outcome)].nonzero()
        dense = np.concatenate((selection.dense, outcome.dense[extra], [y - self.outcome_origin]))
        coded = [replace(each, start=int(self.places[each.start])) for each in outcome.indicators if own[each.start]]
        indicators = (*selection.indicators, *coded)
        positions = np.concatenate(
            (_dense_places(selection), self.places[_dense_places(outcome)[extra]], [self.width - 1])
        )
        return Matrix(dense, self.width, positions if indicators else None, indicators)

    def of_selection(self, merged: Matrix) -> Matrix:
        """The selection's design, as a view."""
        width = self.selection_width
        if merged.positions is None:
            return Matrix(merged.dense[:width], width)
        count = np.count_nonzero(merged.positions < width)
        indicators = tuple(each for each in merged.indicators if each.start < width)
        return Matrix(merged.dense[:count], width, merged.positions[:count], indicators)


def _block_sums(
    layout: Layout, theta: Array, phis: dict[Linear, Array], hessian: bool, parts: Sequence[Part]
) -> tuple[dict[Linear, Any], Sums | None]:
    """The probits' values, gradients and Hessians; and the usual sums over any other rows."""
    probits, others = {}, None
    for part in parts:
        likelihood, rows = part
        if not isinstance(likelihood, Linear):
            terms = row_terms(part, layout, theta, hessian)
            others = add(others, chain_rule(terms, rows.designs, rows.weights, rows.count))
            continue
        design, weights = rows.designs[COLUMNS], rows.weights
        terms = likelihood({COLUMNS: design.dot(phis[likelihood])}, rows.recorded, hessian)
        slope, curvature = terms.first[COLUMNS], terms.second.get((COLUMNS, COLUMNS))
        if weights is not None:
            slope, curvature = slope * weights, None if curvature is None else curvature * weights
        value = terms.value.sum() if weights is None else np.dot(terms.value, weights)
        sums = value, design.total(slope), None if curvature is None else design.cross(design, curvature)
        probits[likelihood] = add(probits.get(likelihood), sums)
    return probits, others


def _exact_sums(parts: Sequence[Part]) -> dict[Regime, tuple[Array, float]]:
    total: dict[Regime, tuple[Array, float]] = {}
    for likelihood, rows in parts:
        if isinstance(likelihood, Linear) and likelihood.regime is not None:
            design, weight = rows.designs[COLUMNS], rows.count if rows.weights is None else rows.weights.sum()
            total = add(total, {likelihood.regime: (design.cross(design, rows.weights), weight)})
    return total


@dataclass
class SelectedRows(RowObjective):
    """The log-likelihood of `Linear` parts, and of any others beside them."""

    columns: SharedColumns = field(kw_only=True)
    exact: dict[Regime, tuple[Array, float]] = field(kw_only=True)  # G and n

    def thinned(self, every: int) -> "SelectedRows":
        few = super().thinned(every)
        return replace(self, parts=few.parts, factor=few.factor, exact=few.parts.sum(_exact_sums))

    @cached_property
    def _embeddings(self) -> dict[str, Array]:
        """For each equation, the matrix that takes all parameters to its coefficients' places in v."""
        layout, columns, embeddings = self.layout, self.columns, {}
        places = {INDEX: np.arange(columns.selection_width)} | {regime.mean: columns.places for regime in self.exact}
        for name, rows in places.items():
            embeddings[name] = np.zeros((columns.width, layout.size))
            embeddings[name][rows, np.arange(layout.size)[layout[name]]] = 1
        return embeddings

    def _psi(self, regime: Regime, theta: Array) -> Array:
        assert regime.scale is not None
        minus_psi = np.dot(self._embeddings[regime.mean], theta)
        minus_psi[self.columns.places[0]] -= self.columns.outcome_origin
        minus_psi[-1] = -1
        return np.asarray(minus_psi * -np.exp(-theta[self.layout[regime.scale].start]))

    def __call__(self, theta: Array, hessian: bool) -> Evaluation:
        layout, gamma = self.layout, np.dot(self._embeddings[INDEX], theta)
        psis = {regime: self._psi(regime, theta) for regime in self.exact}
        phis = {UNSEEN: theta[layout[INDEX]]}
        for regime, psi in psis.items():
            t = theta[layout[regime.rho].start]
            phis[Linear(regime)] = np.cosh(t) * gamma + np.sinh(t) * psi
        probits, others = self.parts.sum(partial(_block_sums, layout, theta, phis, hessian))
        if others is None:
            value, gradient, second = 0.0, np.zeros(layout.size), np.zeros((layout.size,) * 2) if hessian else None
        else:
            value, gradient, second = others["value"], layout.vector(others), layout.matrix(others) if hessian else None
        for linear, (own, slopes, bends) in probits.items():
            value += own
            if linear.regime is None:
                gradient[layout[INDEX]] += slopes
                if second is not None:
                    second[layout[INDEX], layout[INDEX]] += bends
            else:
                vectors = gamma, psis[linear.regime], phis[linear]
                value += self._add_regime(linear.regime, theta, vectors, slopes, bends, gradient, second)
        return Evaluation(
            value * self.factor, gradient * self.factor, None if second is None else second * -self.factor
        )

    def _add_regime(
        self,
        regime: Regime,
        theta: Array,
        vectors: tuple[Array, Array, Array],
        slopes: Array,
        bends: Array,
        gradient: Array,
        second: Array | None,
    ) -> float:
        """Add the derivatives of a regime's probit, by the chain rule, and of its density. Return that density."""
        assert regime.scale is not None
        (gamma, psi, phi), (gram, weight), of_gamma = vectors, self.exact[regime], self._embeddings[INDEX]
        scale, rho = self.layout[regime.scale].start, self.layout[regime.rho].start
        cosh, sinh, pull = np.cosh(theta[rho]), np.sinh(theta[rho]), np.dot(gram, psi)
        of_psi = self._embeddings[regime.mean] * -np.exp(-theta[scale])  # Jacobians in the parameters
        of_psi[:, scale] = -psi
        of_phi = cosh * of_gamma + sinh * of_psi
        of_phi[:, rho] = sinh * gamma + cosh * psi
        gradient += np.dot(slopes, of_phi) - np.dot(pull, of_psi)
        gradient[scale] -= weight
        if second is not None:
            second += np.dot(of_phi.T, np.dot(bends, of_phi)) - np.dot(of_psi.T, np.dot(gram, of_psi))
            # psi and phi curve only in pairs of parameters that include log sigma or t.
            with_scale = np.dot(pull - sinh * slopes, of_psi)
            with_t = cosh * np.dot(slopes, of_psi) + sinh * np.dot(slopes, of_gamma)
            for at, row in ((scale, with_scale), (rho, with_t)):
                second[at] += row
                second[:, at] += row
            second[scale, scale] -= with_scale[scale]
            second[rho, rho] += np.dot(slopes, phi)
        return float(-np.dot(psi, pull) / 2 - weight * (theta[scale] + LOG_ROOT_TWO_PI))
