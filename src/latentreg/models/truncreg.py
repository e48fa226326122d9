"""Truncated regression: a row whose outcome is beyond a limit is not in the sample at all."""

from dataclasses import dataclass

import numpy as np

from latentreg.arrays import Array
from latentreg.errors import EstimationError
from latentreg.families.limited import Truncated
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
from latentreg.solve.newton import NoMaximum

# In units of the outcome's spread
DRIFTED = 3.0  # a failed search that moved the mean this far from least squares was following it to infinity
IDLE = 50.0  # a limit this far from the data has no effect, and is probably in other units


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

    _widest = 4.0  # a sigma 50 times the spread of the data leaves them a sliver of a remote tail
    _truncated = True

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
            and abs(limit - self.encoder.outcome_origin) > IDLE * np.exp(self.log_spread(first_pass))
        ]
        return solution

    def distribution(self, predictors: Predictors, limits: RowLimits) -> Truncated:
        return self.censored(predictors, limits).inside()

    def explain(self, failure: NoMaximum, start: Array, first_pass: FirstPass) -> EstimationError:
        drift = (failure.theta - start)[self.layout[MEAN].start] / np.exp(self.log_spread(first_pass))
        if not abs(drift) > DRIFTED:
            return super().explain(failure, start, first_pass)
        end = "minus infinity" if drift < 0 else "infinity"
        mean = "log of the outcome's level" if self.family.logged else "mean"
        other = "loglogistic" if self.family.name == "lognormal" else "lognormal"
        return EstimationError(
            f"No maximum exists: the {mean} runs to {end}, because the data are more "
            f'skewed than any truncated form of this distribution. Try dist="{other}".'
        )
