"""Regression for top-coded, censored, truncated, bracketed and selected outcomes.

Names are imported on first use, so that the command line starts without NumPy or pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentreg.errors import DataError, EstimationError, LatentRegWarning

if TYPE_CHECKING:
    from latentreg.api import (
        censored_quantile,
        etregress,
        heckman,
        heckprobit,
        hurdle,
        intreg,
        ivtobit,
        pareto_tail,
        switching,
        tobit,
        truncreg,
    )
    from latentreg.examples import example
    from latentreg.families.laws import inverse_mills
    from latentreg.families.limited import Censored, Truncated
    from latentreg.families.selected import Selected
    from latentreg.fit import Fit
    from latentreg.grouped import GroupedFit, by_group, load
    from latentreg.inference.diagnosis import Diagnosis
    from latentreg.inference.pooling import pool
    from latentreg.inference.univariate.outcome import describe
    from latentreg.inference.univariate.ranks import rank_test
    from latentreg.inference.wald import TestResult
    from latentreg.io.files import File
    from latentreg.report.plots import Plots
    from latentreg.report.tables import table

__version__ = "0.1.0"

_HOMES = {
    "api": (
        "censored_quantile",
        "etregress",
        "heckman",
        "heckprobit",
        "hurdle",
        "intreg",
        "ivtobit",
        "pareto_tail",
        "switching",
        "tobit",
        "truncreg",
    ),
    "io.files": ("File",),
    "families.laws": ("inverse_mills",),
    "families.limited": ("Censored", "Truncated"),
    "families.selected": ("Selected",),
    "examples": ("example",),
    "grouped": ("GroupedFit", "by_group", "load"),
    "fit": ("Fit",),
    "inference.pooling": ("pool",),
    "inference.diagnosis": ("Diagnosis",),
    "inference.univariate.outcome": ("describe",),
    "inference.univariate.ranks": ("rank_test",),
    "inference.wald": ("TestResult",),
    "report.plots": ("Plots",),
    "report.tables": ("table",),
}

__all__ = [
    "Censored",
    "DataError",
    "Diagnosis",
    "EstimationError",
    "File",
    "Fit",
    "GroupedFit",
    "LatentRegWarning",
    "Plots",
    "Selected",
    "TestResult",
    "Truncated",
    "by_group",
    "censored_quantile",
    "describe",
    "etregress",
    "example",
    "heckman",
    "heckprobit",
    "hurdle",
    "intreg",
    "inverse_mills",
    "ivtobit",
    "load",
    "pareto_tail",
    "pool",
    "rank_test",
    "switching",
    "table",
    "tobit",
    "truncreg",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"latentreg.{module}"), name)
            return value
    raise AttributeError(f"module 'latentreg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
