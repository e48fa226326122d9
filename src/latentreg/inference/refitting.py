"""What it takes to fit a changed request to a fit's own rows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentreg.fitting.model import Model
from latentreg.fitting.specify import Request
from latentreg.formula.expression import SavedNames
from latentreg.inference.fitted import Fitted

_LOGARITHM = re.compile(r"(?<![a-z])(log|ln)(?![a-z])", re.IGNORECASE)  # as in log(pay), log1p(pay) or log_pay


def changed(request: Request, command: str | None = None, without: Sequence[str] = (), **options: Any) -> Request:
    kept = {name: value for name, value in request.options.items() if name not in without}
    return replace(request, command=command or request.command, options=kept | options)


def names_in_scope(fitted: Fitted) -> SavedNames:
    """The columns, with the constants and functions that the formulas took from the program when it fitted."""
    encoder = fitted.model.encoder
    of_designs = [expression for design in encoder.designs.values() for expression in design.expressions.values()]
    scope = {name: value for each in (*encoder.rule.outcomes, *of_designs) for name, value in each.scope.items()}
    return SavedNames(fitted.source().names, scope)


def could_be_logged(model: Model) -> bool:
    """Whether the outcome is not yet logged, by its distribution or by its name."""
    return not model.encoder.rule.logged and not _LOGARITHM.search(model.encoder.rule.name)
