"""Heckman's two-step estimator of the sample-selection model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from latentreg.arrays import Array, PerRow
from latentreg.errors import DataError
from latentreg.fitting.model import Hypothesis, Model
from latentreg.fitting.probit import selection_alone
from latentreg.fitting.solution import Solution
from latentreg.likelihoods.derivatives import Predictors
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.outcome import Outcome
from latentreg.likelihoods.selection import INDEX, LAMBDA, RHO, mills_regression, probit
from latentreg.models.selection.heckman import Heckman
from latentreg.models.selection.mills_step import mills_step
from latentreg.sample.first_pass import FirstPass, Summary
from latentreg.solve.linalg import as_dense
from latentreg.solve.objective import Part, RowObjective, Rows
from latentreg.solve.two_step import BothSteps, TwoStepBread

LARGEST_RHO = 0.999999  # a two-step rho of 1 would give some new rows no chance at all


@dataclass(frozen=True)
class HeckmanTwoStep(Heckman):
    """A probit, then least squares on the selected rows with the inverse Mills ratio as one more regressor."""

    title = "Sample-selection (Heckman) regression, two-step"

    @property
    def is_maximum_likelihood(self) -> bool:
        return False

    def row_by_row(self) -> Model:
        return Heckman(self.encoder, self.family)

    @property
    def scalars(self) -> tuple[str, ...]:
        return (LAMBDA, SCALE)

    def rho(self, predictors: Predictors) -> PerRow:
        ratio = predictors[LAMBDA] / np.exp(predictors[SCALE])
        return np.clip(np.real(ratio), -1, 1)

    def auxiliary(self, scalars: Predictors) -> dict[str, Any]:
        return {"lambda": scalars[LAMBDA], "sigma": np.exp(scalars[SCALE]), "rho": self.rho(scalars)}

    def parts(self, rows: Rows) -> list[Part]:
        both = BothSteps(probit, mills_regression, frozenset((MEAN, LAMBDA)))
        return [Part(both if rows.recorded.passed > 0 else probit, rows)]

    def forecast_parts(self, rows: Rows) -> list[Part]:
        return Heckman.parts(self, rows)

    def forecast_predictors(self, predictors: Predictors, recorded: Outcome) -> Predictors:
        return {**predictors, RHO: np.arctanh(np.clip(self.rho(predictors), -LARGEST_RHO, LARGEST_RHO))}

    # It has no rho to keep from the edge, and no use for the likelihood's fast route.
    search, first_pass = Model.search, Model.first_pass

    def summarise(self, rows: Rows) -> tuple[Summary, list[Part]]:
        """Columns that both equations have are multiplied once."""
        return super().summarise(rows)[0], self.parts(rows)

    def checked(self) -> "HeckmanTwoStep":
        if self.rule.hides_values:
            raise DataError('An outcome with limits, flags, marks or brackets needs method="ml".')
        return self

    def solve(self, first_pass: FirstPass, free: Array, start: Array | None = None) -> Solution:
        self.checked().check_both_sides(first_pass)  # marks in the outcome's cells are known only now
        layout = self.layout
        objective = RowObjective(layout, first_pass.parts)
        first = selection_alone(self.encoder, objective, first_pass, free, start)
        early, late = free & layout.mask(INDEX), free & layout.mask(MEAN, LAMBDA)
        without_ratio = first.theta + self.least_squares_start(first_pass, free) * layout.mask(MEAN)
        second = mills_step(layout, self._columns, first_pass.parts, first_pass, free, without_ratio)
        theta, variance, notes = second.theta, second.variance, self.notes()
        if second.slope**2 > variance:
            notes.append(
                f"The two-step rho is {second.slope / np.sqrt(variance):.3f}, outside [-1, 1]. It is cut back to the "
                "bound, and sigma is |lambda|."
            )
            variance = second.slope**2
        theta[layout[SCALE]] = np.log(variance) / 2
        # The variance of each step's equations. The second's is sigma^2 X'X - lambda^2 X' diag(delta) X.
        meat = variance * as_dense(second.information) * np.outer(late, late)
        meat += as_dense(first.information) - second.slope**2 * as_dense(second.shrinkage)
        bread = TwoStepBread(first.information, second.information, early, late)
        return Solution(theta, np.nan, None, early | late, notes, bread, meat)

    def hypotheses(self) -> list[Hypothesis]:
        return [Hypothesis("Independence", "lambda = 0", self.layout.mask(LAMBDA))]
