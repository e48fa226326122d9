"""The parameters as they are reported, with their standard errors."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from latentreg.arrays import Array, DenseOrSparse, PerRow
from latentreg.fitting.estimate import Estimate
from latentreg.fitting.model import AUXILIARY, Model
from latentreg.fitting.parameterised import Range
from latentreg.solve.linalg import as_dense
from latentreg.variance.covariance import critical_value, forms_of
from latentreg.variance.identification import Widening

COMPLEX_STEP = 1e-30  # a complex step: the imaginary part of f(x + ih) / h is f'(x), to the last digit


def inference(estimate: Array, std_error: Array, level: float, df: PerRow) -> dict[str, Array]:
    """The columns that every table of estimates shares."""
    with np.errstate(all="ignore"):
        statistic, margin = estimate / std_error, critical_value(level, df) * std_error
        return {
            "estimate": estimate.copy(),
            "std_error": std_error.copy(),
            "statistic": statistic,
            "p_value": 2 * special.stdtr(df, -np.abs(statistic)),
            "conf_low": estimate - margin,
            "conf_high": estimate + margin,
        }


def _bounded_interval(values: Range, estimate: float, ends: Array) -> PerRow:
    """An interval that is laid out on the scale where the parameter is unbounded, as Stata's are."""
    if values is Range.SHARE:
        return special.expit(special.logit(estimate) + ends / (estimate * (1 - estimate)))
    if values is Range.CORRELATION:
        return np.tanh(np.arctanh(estimate) + ends / (1 - estimate**2))
    return estimate * np.exp(ends / estimate) if values is Range.POSITIVE else estimate + ends


@lru_cache(maxsize=8)
def _term_index(terms: tuple[str, ...]) -> pd.Index:
    return pd.Index(terms, name="term")


class Parameters:
    """Coefficients for columns measured from zero, then auxiliary parameters. Omitted columns do not appear."""

    def __init__(self, model: Model, estimate: Estimate) -> None:
        self._model, self._estimate = model, estimate
        layout, covariance = model.layout, estimate.covariance
        self.equations: list[str] = []
        self.terms: list[str] = []
        positions: list[int] = []
        for name in model.reported_equations:
            design, place = model.encoder.designs[name], layout[name]
            shown = [at for at, is_omitted in enumerate(estimate.omitted[place].tolist()) if not is_omitted]
            self.equations += [model.label(name)] * len(shown)
            self.terms += [design.names[at] for at in shown]
            positions += [place.start + at for at in shown]
        self.positions = np.array(positions, dtype=int)
        auxiliary, self._auxiliary_gradients = self._auxiliary(estimate.theta)
        self.equations += [equation for equation, _ in auxiliary]
        self.terms += [term for _, term in auxiliary]
        self.outcome = slice(0, sum(self.equations.count(model.label(name)) for name in model.outcome_equations))
        # An unbounded coefficient has an arbitrary value here. It cancels from any combination that is determined.
        self.solution: Array = np.concatenate((model.natural(estimate.theta)[self.positions], list(auxiliary.values())))
        unbounded = np.concatenate((estimate.unbounded[self.positions], np.zeros(len(auxiliary), dtype=bool)))
        self.estimates: Array = np.where(unbounded, np.nan, self.solution)
        self.std_errors: Array = np.where(unbounded, np.nan, covariance.std_errors(self._forms))
        self.df: PerRow = covariance.degrees_of_freedom(self._forms)

    def _forms(self, matrix: Array) -> Array:
        """The diagonal of J M J', which usually needs no J: only the intercepts differ from the estimated terms."""
        designs, layout = self._model.encoder.designs, self._model.layout
        if any(design.basis is not None for design in designs.values()):
            return forms_of(self.jacobian)(matrix)
        diagonal = matrix.diagonal().copy()
        for name, design in designs.items():
            if design.origin is not None:
                intercept = -design.origin
                intercept[0] = 1
                diagonal[layout[name].start] = intercept @ matrix[layout[name], layout[name]] @ intercept
        return np.concatenate((diagonal[self.positions], forms_of(self._auxiliary_gradients)(matrix)))

    def _auxiliary(self, theta: Array) -> tuple[dict[tuple[str, str], float], Array]:
        model = self._model
        values = {name: float(value) for name, value in model.auxiliary_parameters(theta).items()}
        gradients, moved = np.zeros((len(values), len(theta))), theta.astype(complex)
        for at in model.auxiliary_places:
            if self._estimate.free[at]:
                moved.imag[at] = COMPLEX_STEP
                gradients[:, at] = [np.imag(each) / COMPLEX_STEP for each in model.auxiliary_parameters(moved).values()]
                moved.imag[at] = 0
        return values, gradients

    def value(self, term: str) -> float | None:
        """An auxiliary parameter, if the model has it."""
        terms = self.terms[len(self.positions) :]
        return float(self.estimates[len(self.positions) + terms.index(term)]) if term in terms else None

    @cached_property
    def jacobian(self) -> DenseOrSparse:
        """The derivatives of the reported parameters in the estimated ones."""
        pieces = (self._model.to_natural[self.positions], sparse.csr_array(self._auxiliary_gradients))
        return sparse.vstack(pieces, format="csr")

    def covariance(self, rows: Array | slice = slice(None)) -> Array:
        jacobian = self.jacobian[rows]
        matrix = jacobian @ (jacobian @ self._estimate.covariance.matrix).T
        unknown = np.isnan(self.std_errors[rows])
        matrix[unknown] = matrix[:, unknown] = np.nan
        return np.asarray(matrix)

    @cached_property
    def _endogenous(self) -> Array:
        """The rows of the coefficients that may be weakly identified."""
        assert self._estimate.identification is not None
        return np.searchsorted(self.positions, self._estimate.identification.positions)

    @cached_property
    def widening(self) -> Widening | None:
        """None where intervals are Wald's."""
        identification, matrix = self._estimate.identification, self._estimate.covariance.matrix
        if identification is None or not identification.is_applied:
            return None
        rows = self._endogenous
        return Widening(identification, self.solution[rows], as_dense(self.jacobian[rows]), matrix)

    def _is_dependent(self, gradients: DenseOrSparse) -> Array:
        assert self._estimate.identification is not None
        return np.asarray(abs(gradients) @ self._estimate.identification.dependent.astype(float) > 0)

    def critical_values(self, gradients: DenseOrSparse, errors: Array, level: float, df: PerRow) -> tuple[Any, Any]:
        """How many standard errors the intervals of some functions of the parameters reach down, and up."""
        plain = critical_value(level, df)
        if self.widening is None:
            return plain, plain
        down, up = self.widening.critical_values(gradients.dot, errors, level, df)
        is_dependent = self._is_dependent(gradients)
        return np.where(is_dependent, down, plain), np.where(is_dependent, up, plain)

    def widened(self, columns: dict[str, Array], gradients: DenseOrSparse, level: float) -> dict[str, Array]:
        """Those of the columns from `inference` that weak identification changes."""
        if self.widening is None:
            return {}
        estimates, errors, df = columns["estimate"], columns["std_error"], self._estimate.covariance.df
        down, up = self.critical_values(gradients, errors, level, df)
        p_values = self.widening.p_values(gradients.dot, estimates, errors, df)
        return {
            "p_value": np.where(self._is_dependent(gradients), p_values, columns["p_value"]),
            "conf_low": estimates - down * errors,
            "conf_high": estimates + up * errors,
        }

    def columns(self, level: float) -> dict[str, Any]:
        columns = inference(self.estimates, self.std_errors, level, self.df)
        covariance, first = self._estimate.covariance, len(self.positions)
        centres, errors = self.estimates[first:], self.std_errors[first:]
        if covariance.shortfalls:
            values, gradients = self._auxiliary(covariance.centre(self._estimate.theta))
            centres, errors = np.array(list(values.values())), covariance.std_errors(forms_of(gradients)) + 0 * errors
        down = up = np.broadcast_to(critical_value(level, self.df), len(self.terms))
        if self.widening is not None:
            columns |= self.widened(columns, self.jacobian, level)
            down, up = self.critical_values(self.jacobian, self.std_errors, level, self.df)
            for at, inversion in zip(self._endogenous, self.widening.inversions, strict=False):
                columns["p_value"][at] = inversion.p_value(-columns["statistic"][at])
        margins = np.column_stack((-down[first:] * errors, up[first:] * errors))
        with np.errstate(all="ignore"):
            for at, (centre, margin) in enumerate(zip(centres, margins, strict=True), start=first):
                columns["conf_low"][at], columns["conf_high"][at] = _bounded_interval(
                    self._model.range_of(self.terms[at]), centre, margin
                )
        return {"equation": self.equations, "term": self.terms, **columns}

    @property
    def outcome_terms(self) -> list[str]:
        """With two outcome equations, each name says which: `outcome 1.educ`."""
        return (self.terms if len(self._model.outcome_equations) == 1 else self.labels)[self.outcome]

    def series(self, values: Array, name: str) -> pd.Series:
        return pd.Series(
            values[self.outcome].copy(), _term_index(tuple(self.outcome_terms)).view(), name=name, copy=False
        )

    @cached_property
    def labels(self) -> list[str]:
        """Names that are unique over all equations: `educ`, `selection.educ`, `sigma`."""
        pairs, outcome = zip(self.equations, self.terms, strict=True), set(self.terms[self.outcome])
        return [t if e == "outcome" or (e == AUXILIARY and t not in outcome) else f"{e}.{t}" for e, t in pairs]
