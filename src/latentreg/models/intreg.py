"""Interval regression: each row records two ends between which its outcome lies."""

from dataclasses import dataclass

from latentreg.errors import DataError
from latentreg.fitting.location import CensoredLocation
from latentreg.fitting.model import Model
from latentreg.fitting.specification import Specification
from latentreg.fitting.truncation import with_truncation
from latentreg.fitting.wording import BRACKETED
from latentreg.models.grouping import with_any_random_effects
from latentreg.sample.brackets import Brackets, given_brackets
from latentreg.sample.recording import Intervals


def interval_rule(spec: Specification) -> Intervals:
    option, (first, *others) = spec.options.get("brackets"), spec.outcomes
    if others:
        if option is not None:
            raise DataError('brackets= explains one column of codes or labels, as in "income ~ x", and not two ends.')
        return Intervals(spec.outcomes, logged=spec.family.logged)
    if not first.is_column:
        raise DataError(
            f"{first.text} is not a column of brackets. Name the column as it stands, with "
            'dist="lognormal" for its logarithm, or give two ends, as in "lower + upper ~ x".'
        )
    return Brackets(spec.outcomes, logged=spec.family.logged, given={} if option is None else given_brackets(option))


@dataclass(frozen=True)
class IntervalRegression(CensoredLocation):
    title = "Interval regression"
    wording = BRACKETED
    can_absorb = True
    can_have_random_effects = True
    outcome_names = ("lower", "upper")

    @classmethod
    def specified(cls, spec: Specification) -> Model:
        encoder = spec.encoder(with_truncation(interval_rule(spec), spec))
        return with_any_random_effects(cls, encoder, spec)

    def facts(self) -> dict[str, str]:
        rule = self.encoder.rule
        return super().facts() | ({"Brackets": rule.description} if isinstance(rule, Brackets) else {})
