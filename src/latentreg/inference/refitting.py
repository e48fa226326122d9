"""What it takes to fit a changed request to a fit's own rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentreg.fitting.specify import Request
from latentreg.formula.expression import SavedNames
from latentreg.inference.fitted import Fitted


def changed(request: Request, command: str | None = None, without: Sequence[str] = (), **options: Any) -> Request:
    kept = {name: value for name, value in request.options.items() if name not in without}
    return replace(request, command=command or request.command, options=kept | options)


def names_in_scope(fitted: Fitted) -> SavedNames:
    """The columns, with the constants and functions that the formulas took from the program when it fitted."""
    encoder = fitted.model.encoder
    of_designs = [expression for design in encoder.designs.values() for expression in design.expressions.values()]
    scope = {name: value for each in (*encoder.rule.outcomes, *of_designs) for name, value in each.scope.items()}
    return SavedNames(fitted.source().names, scope)
