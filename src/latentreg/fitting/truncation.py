"""`truncate_below=` and `truncate_above=`: a sample that is truncated, as well as censored or bracketed."""

from dataclasses import replace
from typing import TypeVar

from latentreg.errors import DataError
from latentreg.fitting.specification import Specification
from latentreg.sample.limits import LEFT, RIGHT, TRUNCATION_NAMES, Limits
from latentreg.sample.recording import Censoring, Intervals

AnyRule = TypeVar("AnyRule", bound=Censoring | Intervals)


def with_truncation(rule: AnyRule, spec: Specification) -> AnyRule:
    """The rule, for a sample that lacks the rows beyond the limits that the options give."""
    below, above = (spec.options.get(name) for name in TRUNCATION_NAMES.values())
    if below is None and above is None:
        return rule
    truncation = Limits.of(below, above, TRUNCATION_NAMES)
    if not truncation:
        return rule
    if spec.sampling.group:
        raise DataError(
            "A model with random effects cannot allow for truncation, which changes who is in each group. Leave the "
            "random effects out, and give the groups as cluster=."
        )
    for side, name in ((LEFT, "right"), (RIGHT, "left")):
        edge, limit = truncation[side], rule.limits[-side]
        if isinstance(edge, float) and isinstance(limit, float) and side * (limit - edge) >= 0:
            raise DataError(
                f"With {TRUNCATION_NAMES[side]}={edge:.10g}, every row in the sample would be censored at "
                f"{name}={limit:.10g}. Both are on the scale of the formula's left side."
            )
    return replace(rule, truncation=truncation)
