"""scikit-learn estimators for censored, bracketed and truncated outcomes."""

from latentreg.errors import require

require("sklearn", "sklearn")

from latentreg.sklearn.boosted import BoostedTobitRegressor  # noqa: E402
from latentreg.sklearn.linear import TobitRegressor, TruncatedRegressor  # noqa: E402
from latentreg.sklearn.scorer import log_likelihood_scorer  # noqa: E402

__all__ = ["BoostedTobitRegressor", "TobitRegressor", "TruncatedRegressor", "log_likelihood_scorer"]
