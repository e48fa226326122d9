"""The result of fitting any model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentreg.docstrings import documented
from latentreg.errors import warn
from latentreg.families.limited import Seed
from latentreg.fitting.specify import Request
from latentreg.inference import (
    absorbed,
    imputation,
    likelihood_ratio,
    new_values,
    prediction,
    profile,
    ratios,
    residuals,
    statistics,
    wald,
)
from latentreg.inference.averages import margins
from latentreg.inference.averages.margins import Averaging
from latentreg.inference.comparison import compare_distributions
from latentreg.inference.diagnosis import Diagnosis, diagnose
from latentreg.inference.fitted import Fitted
from latentreg.inference.prediction import Target
from latentreg.inference.summaries import uncapped
from latentreg.inference.wald import TestResult
from latentreg.io.output import FilePath, write_text
from latentreg.report import saving, summary
from latentreg.tables.groups import names_of
from latentreg.tables.table import Table
from latentreg.text import Text

if TYPE_CHECKING:
    from latentreg.report.plots import Plots

Names = str | Sequence[str] | None


@documented
class Fit:
    """An immutable fit. It prints as its summary.

    With a Dask DataFrame, results that have a value for each row are lazy.
    """

    _fitted: Fitted

    def __init__(self, fitted: Fitted, tests: Sequence[TestResult] | None = None) -> None:
        self.__dict__.update({"_fitted": fitted} | ({} if tests is None else {"_tests": tuple(tests)}))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A fit is immutable.")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("A fit is immutable.")

    def __reduce__(self) -> tuple[Any, ...]:
        fitted, source = self._fitted, self._fitted.own_source
        if isinstance(source, Table):  # only the columns that the model uses travel with it
            source = source.detached(fitted.model.encoder.columns)
        return Fit, (replace(fitted, own_source=source), self.__dict__.get("_tests"))

    # Estimates

    @property
    def params(self) -> pd.Series:
        """The outcome equation's coefficients."""
        parameters = self._fitted.parameters
        return parameters.series(parameters.estimates, "estimate")

    @property
    def std_errors(self) -> pd.Series:
        """The standard errors of `params`."""
        parameters = self._fitted.parameters
        return parameters.series(parameters.std_errors, "std_error")

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-values of `params`."""
        parameters = self._fitted.parameters
        return parameters.series(parameters.columns(0.95)["p_value"], "p_value")

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """Confidence intervals for `params`.

        Returns
        -------
        DataFrame
            `conf_low` and `conf_high`, indexed by term.
        """
        parameters = self._fitted.parameters
        columns = parameters.columns(level)
        return pd.DataFrame({name: parameters.series(columns[name], name) for name in ("conf_low", "conf_high")})

    def ratios(self, level: float = 0.95) -> pd.DataFrame:
        """For a model of the outcome's logarithm: the factor by which one more unit of each term multiplies it.

        Returns
        -------
        DataFrame
            `ratio`, `conf_low`, `conf_high` and `p_value`, indexed by term.
        """
        return ratios.ratios(self._fitted, level)

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """All parameters, of every equation.

        Returns
        -------
        DataFrame
            A row for each, with `equation`, `term`, `estimate`, `std_error`, `statistic`, `p_value`, `conf_low` and
            `conf_high`.
        """
        return pd.DataFrame(self._fitted.parameters.columns(level))

    def covariance(self) -> pd.DataFrame:
        """The covariance matrix of the rows of `tidy()`.

        Returns
        -------
        DataFrame
            Labelled with the names that `wald_test` reads.
        """
        parameters = self._fitted.parameters
        return pd.DataFrame(parameters.covariance(), parameters.labels, parameters.labels, copy=False)

    @property
    def degrees_of_freedom(self) -> pd.Series:
        """Those of the t distribution behind each row of `tidy()`. They are infinite for z tests."""
        parameters = self._fitted.parameters
        return pd.Series(parameters.df, parameters.labels, float, "df")

    @property
    def sigma(self) -> float:
        """The error's scale. With `scale=`, its root mean square over the fitted rows."""
        return statistics.sigma(self._fitted)

    @property
    def loglik(self) -> float:
        """The log-likelihood, or NaN for an estimator that maximises none."""
        return float(self._fitted.estimate.loglik)

    @property
    def objective(self) -> float:
        """What the estimator minimised: Powell's sum for a quantile, and otherwise minus the log-likelihood."""
        return -self.loglik if self._fitted.estimate.objective is None else float(self._fitted.estimate.objective)

    @property
    def aic(self) -> float:
        """Akaike's information criterion. Lower is better."""
        return float(statistics.information_criteria(self._fitted)[0])

    @property
    def bic(self) -> float:
        """Schwarz's information criterion. Lower is better."""
        return float(statistics.information_criteria(self._fitted)[1])

    @property
    def r_squared(self) -> float:
        """Of the latent outcome: var(x'b) / (var(x'b) + var(error))."""
        return statistics.r_squared(self._fitted)

    @property
    def nobs(self) -> int:
        """The number of rows used, counting frequency weights."""
        return self._fitted.estimate.counts.total

    @property
    def n_left(self) -> int:
        """The number of rows censored from below."""
        return self._fitted.estimate.counts.left

    @property
    def n_right(self) -> int:
        """The number of rows censored from above."""
        return self._fitted.estimate.counts.right

    @property
    def left_out(self) -> dict[str, int]:
        """The number of rows left out, by reason."""
        return dict(self._fitted.estimate.counts.left_out)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was issued as warnings."""
        return tuple(self._fitted.estimate.notes)

    @property
    def outcome(self) -> str:
        """The outcome's name."""
        return self._fitted.model.encoder.rule.name

    @property
    def request(self) -> Request:
        """The model's name, formula and options."""
        return replace(self._fitted.request, options=dict(self._fitted.request.options))

    @property
    def default_effect(self) -> str:
        """The kind of prediction that `margins` and `average_prediction` describe unless told otherwise."""
        return self._fitted.default_kind

    def fixed_effects(self) -> pd.DataFrame:
        """The absorbed effects. A row's linear predictor is x'b plus the effects of its levels.

        The factor with the most levels carries the constant, and each other has one level at 0 in each connected part.

        Returns
        -------
        DataFrame
            `factor`, `level` and `estimate`. A level that is wholly at a limit has no estimate, and no row.
        """
        return absorbed.fixed_effects(self._fitted)

    def with_covariance(self, **options: Any) -> "Fit":
        """The same estimates with other standard errors, without fitting again.

        Parameters
        ----------
        **options : dict
            Any of `vcov`, `cluster`, `strata`, `replicate_weights`, `replicate_multiplier`, `replications`, `seed`
            and `small_sample`, as a model takes them. The fit's other choices stay, and None removes one.

        Returns
        -------
        Fit
            A copy, whose tests, effects and intervals all use the new covariance.
        """
        fitted = self._fitted.with_covariance(options)
        for note in fitted.estimate.variance_notes:
            warn(note)
        return Fit(fitted)

    # Reports

    def summary(self, level: float = 0.95, notes: bool = True, *, ratios: bool = False) -> Text:
        """What the fit prints: its counts, coefficients and tests.

        Parameters
        ----------
        level : float
            The confidence level of intervals, between 0 and 1.
        notes : bool
            Whether to end with the fit's notes.
        ratios : bool
            For a model of the outcome's logarithm: whether to show the coefficients as ratios.

        Returns
        -------
        str
            Text, which a notebook shows as it would be printed.
        """
        return summary.summary(self._fitted, self._tests, level, notes, ratios)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def compare_ols(self) -> pd.DataFrame:
        """The coefficients beside those of least squares on the same rows, with each censored row at its limit.

        Returns
        -------
        DataFrame
            `estimate`, `std_error`, `ols`, their `difference` (ols - estimate), and `percent`, which is negative
            where least squares is nearer to zero.
        """
        return statistics.compare_ols(self._fitted)

    @property
    def plot(self) -> "Plots":
        """Plots, such as `fit.plot.data("age")`. They need matplotlib."""
        from latentreg.report.plots import Plots

        return Plots(self._fitted)

    def report(self, path: FilePath, *, reword: Callable[[str], str] | None = None) -> None:
        """Write one self-contained HTML page about the fit."""
        from latentreg.report.page import report

        write_text(path, report(self._fitted, self._tests, reword))

    def save(self, path: FilePath) -> None:
        """Write the model, without its data, as JSON for `lr.load`."""
        saving.save(self._fitted, self._tests, path)

    # Predictions and effects

    def predict(
        self,
        data: Any = None,
        kind: str = "latent",
        *,
        left: Any = None,
        right: Any = None,
        q: float | None = None,
        value: float | None = None,
    ) -> Any:
        """Predict one value for each row.

        Returns
        -------
        Series
            Under the rows' own index, with NaN where an input is missing.
        """
        return prediction.predict(self._fitted, data, Target.of(self._fitted.model, kind, q, value), left, right, None)

    def predict_interval(
        self,
        data: Any = None,
        kind: str = "latent",
        *,
        level: float = 0.95,
        new_value: bool = False,
        left: Any = None,
        right: Any = None,
        q: float | None = None,
        value: float | None = None,
    ) -> Any:
        """Predict for each row, with a confidence interval for that mean or chance, or an interval for a new value.

        Returns
        -------
        DataFrame
            `estimate`, `std_error`, `conf_low` and `conf_high`. The interval stays within the prediction's range.
            With `new_value`: `median`, `pred_low` and `pred_high`.
        """
        target = Target.of(self._fitted.model, kind, q, value)
        if new_value:
            return new_values.prediction_intervals(self._fitted, data, target, left, right, level)
        return prediction.predict(self._fitted, data, target, left, right, level)

    def distribution(self, data: Any = None, *, left: Any = None, right: Any = None) -> Any:
        """The rows' predictive distribution.

        Returns
        -------
        Censored, Truncated, Selected or the like
            With one element for each row.
        """
        return prediction.distribution(self._fitted, data, left, right)

    def margins(
        self,
        kind: str | None = None,
        *,
        variables: Names = None,
        slope: str = "dydx",
        at: Any = None,
        by: Names = None,
        data: Any = None,
        weights: Any = None,
        level: float = 0.95,
        left: Any = None,
        right: Any = None,
        q: float | None = None,
        value: float | None = None,
    ) -> pd.DataFrame:
        """Average marginal effects on a prediction: slopes for numbers, and changes from the base level for factors.

        `kind` is `default_effect` unless given.

        Returns
        -------
        DataFrame
            A row for each effect, and each value of `at` and `by`, with `estimate`, `std_error`, `statistic`,
            `p_value`, `conf_low` and `conf_high`.
        """
        target = Target.of(self._fitted.model, kind or self._fitted.default_kind_with(left, right), q, value)
        over = Averaging(data, at, by, left, right, weights)
        return margins.marginal_effects(self._fitted, target, over, names_of(variables) or None, level, slope=slope)

    def average_prediction(
        self,
        kind: str | None = None,
        *,
        at: Any = None,
        by: Names = None,
        data: Any = None,
        weights: Any = None,
        level: float = 0.95,
        left: Any = None,
        right: Any = None,
        q: float | None = None,
        value: float | None = None,
    ) -> pd.DataFrame:
        """The mean of a prediction over the rows, with its standard error.

        `kind` is `default_effect` unless given.

        Returns
        -------
        DataFrame
            A row for each value of `at` and `by`, with `estimate`, `std_error`, `statistic`, `p_value`, `conf_low`
            and `conf_high`.
        """
        target = Target.of(self._fitted.model, kind or self._fitted.default_kind_with(left, right), q, value)
        return margins.average_predictions(self._fitted, target, Averaging(data, at, by, left, right, weights), level)

    def decompose(
        self,
        *,
        variables: Names = None,
        at: Any = None,
        by: Names = None,
        data: Any = None,
        weights: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """McDonald and Moffitt's split of each effect on the recorded mean into probability and amount parts.

        Returns
        -------
        DataFrame
            As for `margins`, with rows for each part of each effect.
        """
        over = Averaging(data, at, by, weights=weights)
        return margins.split_effects(self._fitted, over, names_of(variables) or None, level)

    def forecast_scores(self, data: Any = None) -> Any:
        """How well the fit forecasts each row's outcome. Lower is better.

        Returns
        -------
        DataFrame
            `log_score` (minus the row's log-likelihood) and, where it is defined, `crps`.
        """
        return residuals.forecast_scores(self._fitted, data)

    # The outcome without its limits

    def impute(
        self,
        seed: Seed = None,
        *,
        method: str = "draw",
        data: Any = None,
        flag: bool = False,
        mean_above: Any = None,
        upper: Any = None,
    ) -> Any:
        """Replace each censored value of the outcome by one from beyond its limit.

        Returns
        -------
        Series or DataFrame
            The completed outcome, under the rows' own index. It is a DataFrame with `flag`.
        """
        return imputation.impute(self._fitted, data, method, [seed], flag, mean_above, upper)[0]

    def imputations(
        self, count: int, seed: Seed = None, *, data: Any = None, mean_above: Any = None, upper: Any = None
    ) -> list[Any]:
        """Completed outcomes for multiple imputation, each under its own draw of the parameters. See `lr.pool`.

        Returns
        -------
        list of Series
            Each is like a result of `impute`.
        """
        seeds = imputation.seeds_for(count, seed)
        return imputation.impute(self._fitted, data, "draw", seeds, False, mean_above, upper, redraw=True)

    def describe(
        self,
        statistics: Names = None,
        *,
        by: Names = None,
        mean_above: Any = None,
        upper: Any = None,
        level: float = 0.95,
        seed: Seed = None,
        data: Any = None,
    ) -> pd.DataFrame:
        """Statistics of the outcome without its limits: exact rows as recorded, and the others as the fit imputes them.

        The intervals allow for the sampling design and for the imputation. Nothing is random, and `seed` is not
        needed, except with `data`, group effects or a two-step estimator.

        Returns
        -------
        DataFrame
            A row for each group and `statistic`, with `estimate`, `std_error`, `conf_low` and `conf_high`. `tail_low`
            and `tail_high` are the range of the estimate under lighter and heavier tails than the model's.
        """
        return uncapped.describe(self._fitted, statistics, names_of(by), data, level, mean_above, upper, seed)

    # Tests

    @cached_property
    def _tests(self) -> tuple[TestResult, ...]:
        with np.errstate(all="ignore"):
            return tuple(likelihood_ratio.model_tests(self._fitted))

    @property
    def tests(self) -> dict[str, TestResult]:
        """The tests in the summary, by name."""
        return {test.name: test for test in self._tests}

    def wald_test(self, hypothesis: str | Sequence[str]) -> TestResult:
        """Test restrictions on the parameters.

        Parameters
        ----------
        hypothesis : str or list of str
            Equations such as `"educ = 2 * exper, age = 0"`, or a term such as `"C(year)"` for all its columns.

        Returns
        -------
        TestResult
            The joint test.
        """
        return wald.wald_test(self._fitted, hypothesis)

    def combination(self, expressions: str | Sequence[str], level: float = 0.95) -> pd.DataFrame:
        """Estimate functions of the parameters, with delta-method standard errors.

        Parameters
        ----------
        expressions : str or list of str
            Such as `"-age / (2 * I(age**2))"`.
        level : float
            The confidence level of intervals, between 0 and 1.

        Returns
        -------
        DataFrame
            A row for each, with `estimate`, `std_error`, `statistic`, `p_value`, `conf_low` and `conf_high`.
        """
        return wald.combination(self._fitted, expressions, level)

    def lr_test(self, other: "Fit") -> TestResult:
        """The likelihood-ratio test between this fit and another.

        Parameters
        ----------
        other : Fit
            A fit to the same rows. One of the two must be a special case of the other.

        Returns
        -------
        TestResult
            Its null is that the smaller model holds.
        """
        return likelihood_ratio.likelihood_ratio_test(self._fitted, other._fitted)

    def profile_interval(self, terms: Names = None, level: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals.

        Parameters
        ----------
        terms : str or list of str, optional
            By default, those of the outcome equation.
        level : float
            The confidence level, between 0 and 1.

        Returns
        -------
        DataFrame
            A row for each term, with `conf_low` and `conf_high`.
        """
        return profile.profile_intervals(self._fitted, terms, level)

    def diagnose(self, method: str = "expected") -> Diagnosis:
        """Test the fit's assumptions, and say what to try next.

        Parameters
        ----------
        method : str
            "expected", or "opg" for the classical tests, which reject too often.

        Returns
        -------
        Diagnosis
            It prints as a short report.
        """
        return diagnose(self._fitted, method)

    def compare_distributions(
        self, dists: Names = None, *, quantiles: Any = 0.95, value: float | None = None, variables: Names = None
    ) -> pd.DataFrame:
        """The same model under other distributions: how well each fits, and how far the answers move.

        Parameters
        ----------
        dists : str or list of str, optional
            The candidates beside the fit's own. By default, all that the model and the data allow.
        quantiles : float or list of float
            The quantiles to show beside the mean and the median.
        value : float, optional
            Also show the chance of exceeding this.
        variables : str or list of str, optional
            Those whose effects on the median to show. By default all, unless the design is wide.

        Returns
        -------
        DataFrame
            One row for each distribution, the best first: `dist`, `loglik`, `parameters`, `aic`, `bic`, `delta_aic`,
            the average predictions and effects without the limits, and `note`.
        """
        return compare_distributions(self._fitted, dists, quantiles, value, variables)

    def residuals(self, kind: str = "generalised", *, data: Any = None, seed: Seed = None) -> Any:
        """A residual for each row, censored or not.

        Parameters
        ----------
        kind : str
            "generalised" is sigma^2 times the score in the mean. "quantile" is standard normal if the model holds.
        data : DataFrame or path, optional
            Other rows. By default, those that the fit was given.
        seed : int or numpy.random.Generator, optional
            For quantile residuals, which are random in censored rows.

        Returns
        -------
        Series
            Under the rows' own index.
        """
        return residuals.residuals(self._fitted, kind, data, seed)

    # The plug-in hooks of maketables

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        columns = {
            "estimate": "b",
            "std_error": "se",
            "statistic": "t",
            "p_value": "p",
            "conf_low": "ci95l",
            "conf_high": "ci95u",
        }
        return self.tidy().set_axis(self._fitted.parameters.labels)[list(columns)].rename(columns=columns)

    @property
    def __maketables_depvar__(self) -> str:
        return self.outcome

    def __maketables_stat__(self, key: str) -> Any:
        member = {"N": "nobs", "ll": "loglik", "r2": "r_squared"}.get(key, key)
        return (
            getattr(self, member)
            if member in ("nobs", "loglik", "r_squared", "aic", "bic", "sigma", "n_left", "n_right")
            else None
        )

    __maketables_default_stat_keys__ = ["N", "ll"]  # noqa: RUF012
