"""Whether a formula's left side is a logarithm, and of what."""

import ast
import math
import re

from latentreg.formula.expression import Expression
from latentreg.sample.recording import Rule

_LOG_OF_BASE = {"log": 1.0, "log2": math.log(2), "log10": math.log(10)}
_LOG_WORD = re.compile(r"(?<![a-z])(log|ln)(?![a-z])", re.IGNORECASE)  # anywhere, as in I(100 * log(pay))
_LOG_CALL = re.compile(r"(np\.|numpy\.)?log(1p|2|10)?\(.*")
_LOG_NAME = re.compile(r"(.*[_. ])?(log|ln)([_. ].*)?|(log|ln|l)(wage|pay|inc|earn|sal|week|hour|hr|w$|y$).*", re.I)


def is_logarithm(rule: Rule) -> bool:
    """By its formula, as log(pay) is, or by its name, as log_pay and lwage are."""
    outcome = rule.outcomes[0]
    return (_LOG_NAME if outcome.is_column else _LOG_CALL).fullmatch(outcome.text) is not None


def could_be_logged(rule: Rule) -> bool:
    """Whether nothing suggests that the outcome is logged already: its distribution, its formula or its name."""
    return not (rule.logged or is_logarithm(rule) or _LOG_WORD.search(rule.name))


def syntax_of(outcome: Expression) -> ast.expr:
    if outcome.is_column:
        return ast.Name("column")
    return ast.parse(re.sub("`[^`]*`", "column", outcome.text.strip("{}")), mode="eval").body


def function_of(node: ast.AST) -> str | None:
    """The name of the function that is called, without NumPy's prefix."""
    return re.sub(r"^(np|numpy)\.", "", ast.unparse(node.func)) if isinstance(node, ast.Call) else None


def log_of_base_in_formula(rule: Rule) -> float | None:
    """The natural logarithm of the base, if the left side is a logarithm such as log10(y)."""
    return _LOG_OF_BASE.get(function_of(syntax_of(rule.outcomes[0])) or "")


def unit_of_amounts(rule: Rule) -> float | None:
    """The u for which exp(u y) is the amount, if the formula settles what that is.

    A column's name does not give the base, and log(pay + 1) may stand for pay or for pay + 1.
    """
    calls = [syntax_of(outcome) for outcome in rule.of_outcome.outcomes]
    is_shifted = any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Add | ast.Sub)
        and any(isinstance(side, ast.Constant) for side in (node.left, node.right))
        for call in calls
        for node in ast.walk(call)
    )
    if rule.logged or is_shifted or len(set(map(function_of, calls))) > 1:
        return None
    return log_of_base_in_formula(rule)
