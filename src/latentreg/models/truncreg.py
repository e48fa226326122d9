"""Truncated regression: a row whose outcome is beyond a limit is not in the sample at all."""

from dataclasses import dataclass

import numpy as np

from latentreg.arrays import Array
from latentreg.families.limited import Truncated
from latentreg.fitting.failures import log_spread
from latentreg.fitting.location import Location
from latentreg.fitting.model import Model
from latentreg.fitting.predictive import RowLimits
from latentreg.fitting.solution import Solution
from latentreg.fitting.specification import Specification
from latentreg.fitting.wording import Wording
from latentreg.likelihoods.derivatives import Predictors
from latentreg.likelihoods.location_scale import MEAN
from latentreg.sample.first_pass import FirstPass
from latentreg.sample.recording import Truncation

IDLE = 50.0  # in units of the outcome's spread: a limit so far from the data is probably in other units


@dataclass(frozen=True)
class TruncatedRegression(Location):
    title = "Truncated regression"
    wording = Wording(
        "Only rows with {y} inside the limits are in the sample. The fit allows for the rows that could not be seen, "
        "so the estimates describe the whole population.",
        exact=None,
        left=None,
        right=None,
    )
    has_rows_at_limit = False
    can_absorb = True

    @property
    def _truncated(self) -> bool:
        return True

    @classmethod
    def specified(cls, spec: Specification) -> Model:
        return cls(spec.encoder(Truncation(spec.outcomes, spec.required_limits, spec.family.logged)), spec.family)

    def solve(self, first_pass: FirstPass, free: Array, start: Array | None = None) -> Solution:
        solution, rule = super().solve(first_pass, free, start), self.encoder.rule
        if rule.logged or self.encoder.designs[MEAN].offset is not None:  # then the spread is not in the limits' terms
            return solution
        solution.notes += [
            f"The limit {limit:g} is so far from every value of {rule.name} that it has no effect. Is it in the same "
            "units?"
            for limit in (rule.limits.left, rule.limits.right)
            if isinstance(limit, float)
            and abs(limit - self.encoder.outcome_origin) > IDLE * np.exp(log_spread(first_pass))
        ]
        return solution

    def distribution(self, predictors: Predictors, limits: RowLimits) -> Truncated:
        return self.censored(predictors, limits).inside()
