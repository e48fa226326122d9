"""The log-likelihood as a scorer for scikit-learn's searches."""

from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted

from latentreg.arrays import Array, PerRow
from latentreg.errors import DataError, check_choice
from latentreg.sklearn.base import PER_ROW, LimitedRegressor, by_name
from latentreg.sklearn.target import outcome_array

STEP = 1e-5  # of the transformed outcome's spread: central differences are then good to about ten digits


class _LogLikelihoodScorer:
    """A scorer for `scoring=`: the mean log-likelihood of held-out rows.

    It is an object, and not a function, because metadata routing passes nothing to a function.

    Parameters
    ----------
    estimator : estimator
        A fitted estimator of this package, or pipelines, searches and a `TransformedTargetRegressor` around one. With
        the last, limits are on the transformed scale, and the likelihood is still that of `y` in its own units.
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The features.
    y : array-like of shape (n_samples,) or (n_samples, 2)
        The recorded outcome, or the ends of its brackets.
    sample_weight : array-like of shape (n_samples,), optional
        Each row's weight.
    left, right : float or array-like of shape (n_samples,), optional
        Limits in place of the estimator's own. They are needed if `fit` was given them.
    left_censored, right_censored : array-like of shape (n_samples,), optional
        Flags. They are needed if `fit` was given them.

    Returns
    -------
    float
        The weighted mean over rows. Higher is better.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.model_selection import GridSearchCV
    >>> from latentreg.sklearn import TobitRegressor, log_likelihood_scorer
    >>> random = np.random.default_rng(0)
    >>> X = random.normal(size=(500, 1))
    >>> y = np.maximum(X[:, 0] + random.normal(size=500), 0)
    >>> search = GridSearchCV(TobitRegressor(left=0), {"alpha": [0, 1000]}, scoring=log_likelihood_scorer)
    >>> search.fit(X, y).best_params_
    {'alpha': 0}
    """

    __name__ = "log_likelihood_scorer"

    def __init__(self, **requests: bool | str | None) -> None:
        self._requests = dict.fromkeys(("sample_weight", *PER_ROW), True) | requests

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        left: Any = None,
        right: Any = None,
        left_censored: Any = None,
        right_censored: Any = None,
    ) -> float:
        log_jacobian: PerRow = 0.0
        while not isinstance(estimator, LimitedRegressor):
            if hasattr(estimator, "best_estimator_"):
                estimator = estimator.best_estimator_
            elif isinstance(estimator, Pipeline):
                X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
            elif isinstance(estimator, TransformedTargetRegressor):
                check_is_fitted(estimator)
                y, log_slopes = _transformed(estimator.transformer_, outcome_array(y))
                estimator, log_jacobian = estimator.regressor_, log_jacobian + log_slopes
            else:
                raise DataError(
                    "log_likelihood_scorer needs an estimator from latentreg.sklearn, or a pipeline, a fitted search "
                    f"or a TransformedTargetRegressor around one, not {type(estimator).__name__}."
                )
        given = by_name(left, right, left_censored, right_censored)
        return estimator._mean_log_likelihood(X, y, sample_weight, given, log_jacobian)

    def set_score_request(self, **requests: bool | str | None) -> "_LogLikelihoodScorer":
        """Choose what metadata routing passes. By default, that is the weights, limits and flags.

        Parameters
        ----------
        **requests : bool, str or None
            For `sample_weight`, a limit or a flag: whether to take it, or another name under which it comes.

        Returns
        -------
        scorer
            A new scorer. `log_likelihood_scorer` itself is shared, and so stays as it is.
        """
        for name in requests:
            check_choice("The metadata", name, tuple(self._requests))
        return _LogLikelihoodScorer(**self._requests | requests)

    def get_metadata_routing(self) -> Any:
        """Tell scikit-learn what to pass.

        Returns
        -------
        MetadataRequest
            The requests for the weights, limits and flags.
        """
        routing = MetadataRequest(owner=self.__name__)
        for name, alias in self._requests.items():
            routing.score.add_request(param=name, alias=alias)
        return routing

    def _accept_sample_weight(self) -> bool:
        """Without routing, a search with several scorers asks each one this."""
        return True

    def __repr__(self) -> str:
        return self.__name__


def _transformed(transformer: Any, y: Array) -> tuple[Array, Array]:
    """The transformed outcome, and the log of its slope in y, without which two transforms' scores cannot compare."""
    values = np.asarray(transformer.transform(y.reshape(len(y), -1)))
    precise = values.astype(float)
    step = STEP * (precise[np.isfinite(precise)].std() or 1.0)
    with np.errstate(all="ignore"):  # a censored row has no density, and its slope is not used
        above, below = (np.asarray(transformer.inverse_transform(precise + shift)) for shift in (step, -step))
        return values.reshape(y.shape), -np.log(np.abs(above - below)[:, 0] / (2 * step))


log_likelihood_scorer = _LogLikelihoodScorer()
