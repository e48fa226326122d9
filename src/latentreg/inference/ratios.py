"""Coefficients of a logarithm, read as the factors by which they multiply the outcome."""

import math
import re

import numpy as np
import pandas as pd

from latentreg.errors import DataError
from latentreg.fitting.model import Model
from latentreg.inference.fitted import Fitted

_LOGARITHM = re.compile(r"(?:np\.|numpy\.)?(?P<function>log|log2|log10)\((?:[^(),]|\([^()]*\))*\)")
_LOG_OF_BASE = {"log": 1.0, "log2": math.log(2), "log10": math.log(10)}


def log_of_base_in_formula(model: Model) -> float | None:
    """The natural logarithm of the base, if the formula's left side is a logarithm such as log10(y)."""
    matches = [_LOGARITHM.fullmatch(outcome.text) for outcome in model.encoder.rule.outcomes]
    return None if matches[0] is None else _LOG_OF_BASE[matches[0]["function"]]


def log_of_base(model: Model) -> float:
    """What turns a coefficient into the natural logarithm of a ratio."""
    found = 1.0 if model.encoder.rule.logged else log_of_base_in_formula(model)
    if found is None:
        raise DataError(
            f"These coefficients are differences in {model.encoder.rule.name}, not logarithms, so they give no ratios. "
            'For a model of ratios, use dist="lognormal".'
        )
    return found


def ratios(fitted: Fitted, level: float) -> pd.DataFrame:
    parameters, unit = fitted.parameters, log_of_base(fitted.model)
    columns = parameters.columns(level)
    names = {"ratio": "estimate", "conf_low": "conf_low", "conf_high": "conf_high"}
    with np.errstate(over="ignore"):
        table = {name: parameters.series(np.exp(unit * columns[of]), name) for name, of in names.items()}
    return pd.DataFrame(table).assign(p_value=columns["p_value"][parameters.outcome])
