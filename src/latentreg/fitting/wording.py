"""The words in which summaries, reports and plots speak of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Wording:
    """Each count's name is None where the model has no such rows."""

    # For the report. {y} is the outcome, and {share} the share of rows that are not exact. {extent} is "up to a
    # limit" or "down to a limit", and {meaning} is a sentence, without its full stop, on how such rows count.
    story: str = "{y} is not recorded exactly in {share} of the rows, and the fit allows for that."
    exact: str | None = "exact"
    left: str | None = "left-censored"
    right: str | None = "right-censored"
    bracketed: str | None = None
    unselected: str | None = None
    chance: str = "chance of being inside the limits"  # what the "probability" prediction is
    left_limit: str = "left"
    logarithm_of: str = "{y}"  # what the coefficients of a logged model are logarithms of
    # What the outcome's coefficients describe, if that is nothing that least squares estimates.
    unlike_least_squares: str | None = None


CENSORED = Wording(
    "{y} is recorded only {extent} in {share} of the rows. {meaning}, not as exact values, so the estimates describe "
    "{y} as it would be without any limit."
)
BRACKETED = Wording(
    "{y} is known only to lie in a range in {share} of the rows. Each counts as “somewhere in this range”, so "
    "the estimates describe the underlying value.",
    bracketed="bracketed",
)
