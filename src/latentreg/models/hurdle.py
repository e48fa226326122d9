"""Cragg's two-part model: a probit for passing the limit, and a truncated amount for those that do."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from latentreg.arrays import Array, PerRow
from latentreg.errors import DataError
from latentreg.families.limited import Distribution
from latentreg.families.selected import TwoPart
from latentreg.fitting.model import Hypothesis, Model
from latentreg.fitting.predictive import RowLimits
from latentreg.fitting.probit import fit_probit
from latentreg.fitting.solution import Solution
from latentreg.fitting.specification import Specification
from latentreg.fitting.wording import Wording
from latentreg.likelihoods.derivatives import Predictors
from latentreg.likelihoods.gamma import likelihood_of
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.selection import INDEX, Passed, probit
from latentreg.models.tobit import Tobit
from latentreg.models.truncreg import TruncatedRegression
from latentreg.sample.first_pass import FirstPass
from latentreg.sample.limits import LEFT, RIGHT
from latentreg.sample.recording import Censoring, Hurdle
from latentreg.solve.newton import pilot_of
from latentreg.solve.objective import Part, RowObjective, Rows


@dataclass(frozen=True)
class TwoPartRegression(TruncatedRegression):
    title = "Two-part (hurdle) regression"
    wording = Wording(
        "{y} stays at its limit in {share} of the rows. One equation explains who passes the limit, and another "
        "explains the amount for those who do.",
        exact="past the limit",
        left=None,
        right=None,
        unselected="at the limit",
    )
    has_rows_at_limit = True
    can_absorb = False

    summarise = Model.summarise

    @classmethod
    def specified(cls, spec: Specification) -> Model:
        if (spec.limits.left is None) == (spec.limits.right is None):
            raise DataError("lr.hurdle needs exactly one of left= and right=, as in left=0.")
        passing = spec.design(spec.equation("selection") if "selection" in spec.options else spec.formula)
        rule = Hurdle(spec.outcomes, spec.limits, spec.family.logged)
        return cls(spec.encoder(rule, {INDEX: passing}, unconditional=(INDEX,)), spec.family)

    def can_nest(self, other: Model) -> bool:
        """Only a plain normal Tobit's chance of passing its limit is a probit."""
        return super().can_nest(other) or (isinstance(other, Tobit) and _is_plain_normal(other))

    def parts(self, rows: Rows) -> list[Part]:
        return [Part(Passed(likelihood_of(self.family)) if rows.recorded.passed > 0 else probit, rows)]

    def solve(self, first_pass: FirstPass, free: Array, start: Array | None = None) -> Solution:
        # The two parts share no parameter, so each is maximised alone.
        layout = self.layout
        of_probit = layout.mask(INDEX)
        whole = RowObjective(layout, first_pass.parts)
        theta = np.zeros(len(free)) if start is None else np.where(of_probit, start, 0)
        passing = fit_probit(whole, pilot_of(whole, first_pass.rows), first_pass, free, theta, rough=False)
        if start is not None:
            free = free & np.isfinite(start)  # an infinite df stays so
        amount = self.climb(RowObjective(layout, first_pass.parts.map(_amounts)), first_pass, free & ~of_probit, start)
        theta = np.where(of_probit, passing.theta, amount.theta)
        information = passing.information + amount.information
        return Solution(
            theta, passing.value + amount.value, information, amount.free | (free & of_probit), amount.notes
        )

    def hypotheses(self) -> list[Hypothesis]:
        """Tobit is the special case in which the probit's index is (mu - limit) / sigma."""
        encoder = self.encoder
        amount, passing = encoder.designs[MEAN], encoder.designs[INDEX]
        same_terms = amount.terms == passing.terms and amount.width == passing.width and amount.has_intercept
        same_rows_and_limit = not encoder.separations and not encoder.rule.limits.columns
        if not (_is_plain_normal(self) and same_terms and same_rows_and_limit):
            return []
        rule = Censoring(encoder.rule.outcomes, encoder.rule.limits)
        tobit = Tobit(replace(encoder, rule=rule, designs={MEAN: passing}, unconditional=None))
        return [Hypothesis("Tobit against two-part", "one equation governs both parts", None, True, tobit)]

    def distribution(self, predictors: Predictors, limits: RowLimits) -> TwoPart:  # type: ignore[override]
        if limits.keys() != {LEFT if self.encoder.rule.limits.left is not None else RIGHT}:
            raise DataError("A two-part model has exactly one limit, on the side where it was fitted.")
        ((side, limit),) = limits.items()
        return TwoPart(special.ndtr(predictors[INDEX]), self.censored(predictors, limits).inside(), limit, side == LEFT)

    def predict(self, kind: str, predictors: Predictors, limits: RowLimits, at: PerRow = None) -> PerRow:
        if kind == "probability":
            return special.ndtr(predictors[INDEX])
        return super().predict(kind, predictors, limits, at)

    def latent(self, predictors: Predictors, limits: RowLimits) -> Distribution:
        """Quantiles and chances describe the outcome itself: nothing is hidden behind this limit."""
        return self.distribution(predictors, limits)

    def needs_limits(self, kind: str) -> bool:
        return kind != "latent"

    def equations_for(self, kind: str) -> tuple[str, ...]:
        if kind in ("latent", "truncated"):
            return super().equations_for(kind)
        return (INDEX,) if kind == "probability" else tuple(self.encoder.designs)


def _is_plain_normal(model: Model) -> bool:
    designs = model.encoder.designs
    return model.family.name == "normal" and SCALE not in designs and designs[MEAN].offset is None


def _amounts(parts: list[Part]) -> list[Part]:
    return [Part(likelihood.amount, rows) for likelihood, rows in parts if isinstance(likelihood, Passed)]
