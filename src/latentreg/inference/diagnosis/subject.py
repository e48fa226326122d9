"""The fit that the diagnosis examines."""

from dataclasses import dataclass

from latentreg.arrays import Array
from latentreg.errors import DataError, EstimationError
from latentreg.fitting.estimate import Estimate
from latentreg.fitting.model import Model
from latentreg.fitting.steps import estimate
from latentreg.fitting.variance_options import VarianceChoice
from latentreg.inference.fitted import Fitted
from latentreg.sample.limits import LEFT, RIGHT
from latentreg.sample.recording import Censoring, Hurdle, Intervals
from latentreg.sample.selection import Selection
from latentreg.tables.table import Source


@dataclass(frozen=True)
class Subject:
    """A likelihood with one term for each row, at its maximum. That is what a score test needs."""

    model: Model
    estimate: Estimate

    @classmethod
    def of(cls, fitted: Fitted) -> "Subject":
        model = fitted.model
        if not model.assumes_error_law:
            raise DataError(
                f"{model.title} assumes neither normal errors nor constant variance, which is what diagnose() tests."
            )
        if isinstance(rule := model.encoder.rule, Selection) and (rule.hides_values or not _is_plain_heckman(model)):
            raise DataError(
                "Among the selection and treatment models, diagnose() tests only lr.heckman with an exact outcome. "
                'Look at residuals(kind="quantile"), which are standard normal if the model is right.'
            )
        testable = model.row_by_row()
        if testable is model:
            return cls(model, fitted.estimate)
        try:
            return cls.fit(testable, fitted.source())
        except EstimationError as error:
            raise EstimationError(
                f"diagnose() tests the maximum-likelihood form of this model, which could not be fitted. {error}"
            ) from None

    @classmethod
    def fit(cls, model: Model, source: Source) -> "Subject":
        return cls(*estimate(model, source, VarianceChoice("none")))

    @property
    def theta(self) -> Array:
        return self.estimate.maximum

    @property
    def rows(self) -> int:
        return int(self.estimate.rows)


def _is_plain_heckman(model: Model) -> bool:
    return model.treatment is None and isinstance(model.encoder.rule.of_outcome, Censoring)


def is_censored(model: Model) -> bool:
    """Whether an outcome beyond a limit is recorded at that limit."""
    return isinstance(model.encoder.rule, Censoring)


def censored_sides(model: Model) -> tuple[int, ...]:
    """Those on which a limit would censor. A two-part model's top code does, and its hurdle does not."""
    if isinstance(model.encoder.rule, Hurdle):
        return (RIGHT,) if model.encoder.rule.hides_values else ()
    return (LEFT, RIGHT) if is_censored(model) else ()


def has_brackets(model: Model) -> bool:
    return isinstance(model.encoder.rule, Intervals)
