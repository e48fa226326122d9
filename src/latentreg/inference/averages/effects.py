"""Marginal effects in a block of rows, with their gradients for the delta method.

A prediction f depends on a variable only through the linear predictors. So its effect is the sum over equations of
f'(predictor) times the predictor's own slope, and only terms that contain the variable are ever evaluated again.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from latentreg.arrays import Array, PerRow
from latentreg.errors import DataError
from latentreg.fitting.predictive import TREATED
from latentreg.formula.design import Design, Values
from latentreg.inference.prediction import Target
from latentreg.inference.predictor import BLIND, Encoded, Predictor, constant
from latentreg.likelihoods.derivatives import Derivatives
from latentreg.likelihoods.location_scale import MEAN
from latentreg.solve.matrix import Matrix
from latentreg.solve.objective import per_row
from latentreg.tables.columns import Labels
from latentreg.tables.table import Table

AMOUNT = "amount"  # McDonald and Moffitt's part of an effect: P(inside) times the change in E[y | inside]
DRIFT = 1e-6  # along a blind spot, for one spread of a variable: more than a numerical slope's error
STEP = 1e-5  # of a central difference: about the cube root of rounding error, where its two errors balance
NEAR_ZERO = 1e-6  # of a variable's spread: nearer to zero, a step in proportion to the value would drown in rounding
JUMP = 1e-3  # a term that moves by this share of its range within one step is not smooth there


class Effect(NamedTuple):
    """The slope in a variable or, given `levels`, the changes from the first of them to each other."""

    name: str
    levels: tuple[Any, ...] = ()
    of_term: bool = False  # `name` is a derived factor, such as I(age > 65), which is set directly


@dataclass(frozen=True)
class Measure:
    """Whether an effect relates proportional changes: of the prediction, and of the variable."""

    of_prediction: bool = False
    of_variable: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.of_prediction or self.of_variable)

    @property
    def slope_name(self) -> str:
        if self.of_prediction:
            return "elasticity" if self.of_variable else "semi-elasticity"
        return "slope in log" if self.of_variable else "slope"

    def contrast_name(self, level: Any, base: Any) -> str:
        return f"log({level} / {base})" if self.of_prediction else f"{level} - {base}"


PLAIN = Measure()
# Stata's names, in which e stands for a proportional change.
MEASURES = {"dydx": PLAIN, "eyex": Measure(True, True), "eydx": Measure(True, False), "dyex": Measure(False, True)}


def logarithm(terms: Derivatives, kind: str) -> Derivatives:
    """The logarithm of a prediction, by the chain rule."""
    if np.any(terms.value <= 0):
        raise DataError(
            f"The {kind} prediction is {np.nanmin(terms.value):.4g} in some rows, but a proportional change needs a "
            'positive one. Choose another kind=, or at="means", or use slope="dyex".'
        )
    first = {name: slope / terms.value for name, slope in terms.first.items()}
    second = {(one, other): h / terms.value - first[one] * first[other] for (one, other), h in terms.second.items()}
    return Derivatives(np.log(terms.value), first, second)


@dataclass(frozen=True)
class RowEffects:
    """One effect in each row, and the weighted sum of its gradients in the parameters."""

    values: PerRow  # NaN where the fit does not determine the effect
    gradient: Array

    def __add__(self, other: "RowEffects") -> "RowEffects":
        return RowEffects(self.values + other.values, self.gradient + other.gradient)

    def __sub__(self, other: "RowEffects") -> "RowEffects":
        return RowEffects(self.values - other.values, self.gradient - other.gradient)


def smooth_factors(design: Design, values: Values, variable: str) -> list[str]:
    """The factors that vary continuously with a variable."""
    return [
        name
        for name, expression in design.expressions.items()
        if variable in expression.variables
        and name not in design.categories
        and getattr(values[name], "dtype", None) != np.bool_
    ]


def _slope(design: Design, name: str, value: Any, table: Table, variable: str, unit: float) -> Any:
    """A factor's derivative in a variable."""
    if design.expressions[name].is_column:
        return np.ones(len(table))
    x = np.asarray(design.continuous(table, variable), dtype=float)
    step = STEP * np.clip(np.abs(x), NEAR_ZERO * unit, unit)  # small beside the variable's spread, and beside x itself
    step = np.where(x == 0, STEP * unit, step)
    above, below = (design.evaluate(name, table.with_columns({variable: x + s}), extend=True) for s in (step, -step))

    def difference(up: Any, middle: Array, down: Any) -> Array:
        forward, backward = (up - middle) / step, (middle - down) / step
        slope: Array = (forward + backward) / 2
        # On a jump, or at the edge of a function's domain, only one side shows the slope.
        odd = np.flatnonzero(~(np.abs(forward - backward) <= np.abs(slope)))
        forward, backward = forward[odd], backward[odd]
        broken = ~(np.abs(forward - backward) * step[odd] <= JUMP * (np.ptp(middle) or np.abs(middle[0]) or unit))
        gentler = np.where(np.isnan(backward) | (np.abs(forward) < np.abs(backward)), forward, backward)
        slope[odd[broken]] = gentler[broken]
        return slope

    if isinstance(above, dict) and isinstance(below, dict):
        return {field: difference(above[field], value[field], below[field]) for field in above}
    return difference(above, value, below)


@dataclass
class BlockEffects:
    """Effects in the encoded rows."""

    predictor: Predictor
    target: Target
    encoded: Encoded
    weights: Array | None
    measure: Measure = PLAIN

    def _derivatives(self, kind: str, predictors: dict[str, PerRow], twice: bool = False) -> Derivatives:
        function = self.encoded.over_draws(
            Target(kind, self.target.at).function(self.predictor.model, self.encoded.limits)
        )
        terms = self.predictor.derivatives(function, predictors, self.predictor.equations if twice else ())
        return logarithm(terms, kind) if self.measure.of_prediction else terms

    def _weighted(self, term: PerRow) -> Array:
        return per_row(term, self.weights, len(self.encoded.table))

    def _gradient(self, first: dict[str, PerRow]) -> Array:
        """The chain rule, from derivatives in the predictors."""
        layout, designs = self.predictor.model.layout, self.encoded.designs
        sums = {
            name: designs[name].total(self._weighted(d)) if name in designs else self._weighted(d).sum()
            for name, d in first.items()
        }
        if MEAN not in designs or designs[MEAN].absorbed is None:
            return layout.vector(sums)
        return np.concatenate((layout.vector(sums), self._weighted(first.get(MEAN, 0.0)) @ designs[MEAN].absorbed))

    def _through(self, equation: str, columns: Matrix, term: PerRow) -> Array:
        """The gradient of term * (columns b) in one equation's coefficients."""
        gradient = np.zeros(self.predictor.gradient_size)
        gradient[self.predictor.model.layout[equation]] = columns.total(self._weighted(term))
        return gradient

    def level(self) -> RowEffects:
        terms = self._derivatives(self.target.kind, self.encoded.predictors)
        blind = (
            self.predictor.blind(self.encoded.designs, self.encoded.predictors.get(TREATED))
            if self.predictor.keeps_blind or self.predictor.switch
            else None
        )
        return RowEffects(
            terms.value if blind is None else np.where(blind, np.nan, terms.value), self._gradient(terms.first)
        )

    def _slopes_in_predictors(self) -> Derivatives:
        at = self.encoded.predictors
        if self.target.kind != AMOUNT:
            return self._derivatives(self.target.kind, at, twice=True)
        chance, inside = self._derivatives("probability", at), self._derivatives("truncated", at, twice=True)
        equations = [name for name in self.predictor.equations if name in inside.first]
        second = {
            (one, other): chance.value * inside.second.get((one, other), 0.0)
            + chance.first.get(other, 0.0) * inside.first[one]
            for one in equations
            for other in inside.first | chance.first
        }
        return Derivatives(np.nan, {name: chance.value * inside.first[name] for name in equations}, second)

    def slopes(self, units: dict[str, float]) -> dict[str, RowEffects]:
        """The effect of each variable in `units`, which holds their spreads."""
        if not units:
            return {}
        terms = self._slopes_in_predictors()
        if not self.measure.of_variable:
            return self._slopes(terms, units)
        return {name: self._slopes(self._times(name, terms), {name: unit})[name] for name, unit in units.items()}

    def _times(self, variable: str, terms: Derivatives) -> Derivatives:
        """A slope in log x is x times the slope in x."""
        if isinstance(column := self.encoded.table[variable], Labels):
            raise DataError(f"{variable!r} has no natural zero, and so no elasticity. Leave it out of variables=.")
        first = {name: column * slope for name, slope in terms.first.items()}
        return Derivatives(terms.value, first, {pair: column * bend for pair, bend in terms.second.items()})

    def _slopes(self, terms: Derivatives, units: dict[str, float]) -> dict[str, RowEffects]:
        model = self.predictor.model
        effects = dict.fromkeys(units, RowEffects(0.0, np.zeros(self.predictor.gradient_size)))
        for name in (name for name in self.predictor.equations if name in terms.first):
            design = model.encoder.designs[name]
            bends = {other: h for (one, other), h in terms.second.items() if one == name}
            # Variables that enter linearly all share these sums.
            shared = (self._weighted(terms.first[name]).sum(), self._gradient(bends))
            for variable, unit in units.items():
                drifts: list[PerRow] = [0.0 for _ in self.predictor.spots(name)]
                for factor in smooth_factors(design, self.encoded.values[name], variable):
                    if (column := design.own_column(factor)) is not None:
                        effects[variable] += self._through_column(name, column, terms.first[name], *shared)
                        moves = [spot[column] for spot in self.predictor.spots(name)]
                    else:
                        columns = self._column_slopes(name, factor, variable, unit)
                        effects[variable] += self._through_columns(name, columns, terms.first[name], bends)
                        moves = [columns.dot(spot) for spot in self.predictor.spots(name)]
                    drifts = [drift + move for drift, move in zip(drifts, moves, strict=True)]
                for drift in drifts:
                    effects[variable] += RowEffects(np.where(np.abs(drift) * unit > DRIFT, np.nan, 0.0), np.zeros(1))
        return effects

    def _through_column(self, equation: str, column: int, first: PerRow, total: float, bend: Array) -> RowEffects:
        """The effect through one plain column, whose slope in the variable is 1."""
        at = self.predictor.model.layout[equation].start + column
        gradient = self.predictor.theta[at] * bend
        gradient[at] += total
        return RowEffects(self.predictor.theta[at] * first, gradient)

    def _column_slopes(self, equation: str, factor: str, variable: str, unit: float) -> Matrix:
        """The derivatives in a variable of the columns that one factor is part of."""
        design, values = self.predictor.model.encoder.designs[equation], self.encoded.values[equation]
        slope = _slope(design, factor, values[factor], self.encoded.table, variable, unit)
        return design.assemble(values | {factor: slope}, len(self.encoded.table), [factor])

    def _through_columns(self, equation: str, columns: Matrix, first: PerRow, bends: dict[str, PerRow]) -> RowEffects:
        speed = columns.predictor(self.predictor.theta[self.predictor.model.layout[equation]])
        through_predictors = self._gradient({other: h * speed for other, h in bends.items()})
        return RowEffects(first * speed, through_predictors + self._through(equation, columns, first))

    def _set(self, effect: Effect, level: Any) -> dict[str, tuple[Matrix, Matrix]]:
        """For each equation that the effect touches, the columns involved: as they are, and at this level."""
        table, rows, changes = self.encoded.table, len(self.encoded.table), {}
        for name, values in self.encoded.values.items():
            design = self.predictor.model.encoder.designs[name]
            if not effect.of_term:
                factors = [f for f, e in design.expressions.items() if effect.name in e.variables]
                new = design.values(table.with_columns({effect.name: constant(level, rows)}), factors, extend=True)
            elif effect.name in design.expressions:
                new = {effect.name: design.checked(effect.name, constant(level, rows), table)}
            else:
                continue
            if new:
                changes[name] = (
                    design.assemble(values, rows, list(new)),
                    design.assemble(values | new, rows, list(new)),
                )
        return changes

    def _at(self, changes: dict[str, tuple[Matrix, Matrix]]) -> list[Derivatives]:
        theta, layout = self.predictor.theta, self.predictor.model.layout
        moved = {
            name: new.predictor(theta[layout[name]]) - old.predictor(theta[layout[name]])
            for name, (old, new) in changes.items()
        }
        predictors = {
            name: value + moved[name] if name in moved else value for name, value in self.encoded.predictors.items()
        }
        kinds = ("truncated", "probability") if self.target.kind == AMOUNT else (self.target.kind,)
        return [self._derivatives(kind, predictors) for kind in kinds]

    def _in_regime(self, treated: float) -> RowEffects:
        predictors = self.encoded.predictors | {TREATED: np.full(len(self.encoded.table), treated)}
        return replace(self, encoded=self.encoded._replace(predictors=predictors)).level()

    def changes(self, effect: Effect) -> list[RowEffects]:
        """The change from the first level to each other."""
        if effect.name == self.predictor.switch:
            return [self._in_regime(1.0) - self._in_regime(0.0)]
        base_columns = self._set(effect, effect.levels[0])
        base, results = self._at(base_columns), []
        for level in effect.levels[1:]:
            columns = self._set(effect, level)
            here = self._at(columns)
            gap = here[0].value - base[0].value
            # The amount part weighs the change by the mean of the two chances, so that the two parts add up.
            chance = (here[1].value + base[1].value) / 2 if self.target.kind == AMOUNT else 1.0
            gradient = np.zeros(self.predictor.gradient_size)
            for sign, terms, changed in ((1, here, columns), (-1, base, base_columns)):
                first = Derivatives(0.0, {name: sign * chance * d for name, d in terms[0].first.items()})
                for of_chance in terms[1:]:
                    first.add(Derivatives(0.0, {name: gap * d / 2 for name, d in of_chance.first.items()}))
                gradient += self._gradient(first.first)
                for name in changed.keys() & first.first.keys():
                    old, new = (self._through(name, side, first.first[name]) for side in changed[name])
                    gradient += new - old
            results.append(RowEffects(np.where(self._is_blind(base_columns, columns), np.nan, chance * gap), gradient))
        return results

    def _is_blind(self, base: dict[str, tuple[Matrix, Matrix]], other: dict[str, tuple[Matrix, Matrix]]) -> PerRow:
        """Where the change is not determined. Unless the prediction is additive, that takes both of its ends."""
        blind: PerRow = False
        for name in other:
            (old, one), (_, two) = base[name], other[name]
            for spot in self.predictor.spots(name):
                blind = blind | (np.abs(two.dot(spot) - one.dot(spot)) > BLIND)
                if not self.predictor.keeps_blind:
                    blind = blind | (np.abs(one.dot(spot) - old.dot(spot)) > BLIND)
        return blind
