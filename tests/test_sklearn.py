import doctest

import numpy as np
import pytest
import sklearn
from scipy import optimize, stats
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import quietly, world

import latentreg as lr
from latentreg.sklearn import TobitRegressor, TruncatedRegressor, boosted, linear, log_likelihood_scorer, scorer

DATA = world()
X = DATA[["x", "z", "w"]]


@pytest.mark.parametrize(
    "estimator",
    [
        TobitRegressor(),
        TobitRegressor(left=0),
        TobitRegressor(left=0, alpha=0.1),
        TobitRegressor(left=0, alpha=1, l1_ratio=0.5),
        TruncatedRegressor(),
        TruncatedRegressor(left=-1e3, alpha=0.1),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator(estimator):
    with quietly():
        results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(("estimator", "model"), [(TobitRegressor, lr.tobit), (TruncatedRegressor, lr.truncreg)])
def test_the_same_core_with_weights_and_row_limits(estimator, model):
    caps = np.where(DATA.z > 0, 2, 3)
    fitted = estimator(left=-1, kind="observed").fit(X, DATA.latent, DATA["count"], right=caps)
    fit = model("latent ~ x + z + w", DATA, left=-1, right=caps, frequency_weights="count")
    assert [fitted.intercept_, *fitted.coef_, fitted.sigma_] == pytest.approx([*fit.params, fit.sigma])
    np.testing.assert_allclose(fitted.predict(X, right=caps), fit.predict(kind="observed"))
    assert fitted.log_likelihood(X, DATA.latent, DATA["count"], right=caps) == pytest.approx(fit.loglik / fit.nobs)
    with pytest.raises(lr.DataError, match="per-row limits"):
        log_likelihood_scorer(fitted, X, DATA.latent)


@pytest.mark.parametrize("estimator", [TobitRegressor, TruncatedRegressor])
@pytest.mark.parametrize("intercept", [True, False])
def test_without_limits_the_penalty_is_ridge(estimator, intercept):
    ours, theirs = (kind(alpha=50, fit_intercept=intercept).fit(X, DATA.latent) for kind in (estimator, Ridge))
    assert [ours.intercept_, *ours.coef_] == pytest.approx([theirs.intercept_, *theirs.coef_])
    with quietly():  # the likelihood gives the same, where a limit never binds
        limited = estimator(right=50, alpha=50, fit_intercept=intercept).fit(X, DATA.latent)
    assert [*limited.coef_, limited.sigma_] == pytest.approx([*theirs.coef_, ours.sigma_])


@pytest.mark.parametrize("estimator", [TobitRegressor, TruncatedRegressor])
def test_the_penalised_maximum(estimator):
    y, x = np.maximum(DATA.latent.to_numpy(), 0), X.to_numpy()

    def loss(p):
        law = stats.norm(p[0] + x @ p[1:4], np.exp(p[4]))
        rows = (
            np.where(y > 0, law.logpdf(y), law.logcdf(0))
            if estimator is TobitRegressor
            else (law.logpdf(y) - law.logsf(0))[y > 0]
        )
        return 30 * p[1:4] @ p[1:4] / (2 * np.exp(2 * p[4])) - rows.sum()

    fitted = estimator(left=0, alpha=30).fit(x, y)
    assert [fitted.intercept_, *fitted.coef_, np.log(fitted.sigma_)] == pytest.approx(
        optimize.minimize(loss, np.zeros(5)).x, abs=1e-5
    )


def test_a_search_over_a_pipeline():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), TobitRegressor(0, 2.5)),
        {"tobitregressor__alpha": [0, 1e4]},
        scoring=log_likelihood_scorer,
    )
    assert search.fit(X, DATA.y).best_params_ == {"tobitregressor__alpha": 0}


def test_a_search_with_row_limits():
    caps = np.where(DATA.z > 0, 1.0, 2.0)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = TobitRegressor(score_by="log_likelihood").set_fit_request(right=True).set_score_request(right=True)
        search = GridSearchCV(estimator, {"alpha": [0, 1e4]}, error_score="raise").fit(
            X, np.minimum(DATA.latent, caps), right=caps
        )
    assert search.best_estimator_.coef_[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("estimator", [TobitRegressor, TruncatedRegressor])
@pytest.mark.parametrize(("bounds", "hint"), [((0, None), "left=0"), ((None, 1), "right=1")])
def test_without_limits_a_piled_outcome_gets_least_squares_and_a_warning(estimator, bounds, hint):
    x, y = X.assign(copy=X.x), DATA.latent.clip(*bounds)
    with pytest.warns(lr.LatentRegWarning, match=hint):
        ours = estimator().fit(x, y)
    theirs = LinearRegression().fit(x, y)
    assert [*ours.coef_, ours.sigma_] == pytest.approx([*theirs.coef_, np.std(y - theirs.predict(x))])
    assert ours.score(x, y) == pytest.approx(theirs.score(x, y))


@pytest.mark.parametrize("kind", ["latent", "observed", "truncated", "probability"])
@pytest.mark.parametrize("estimator", [TobitRegressor, TruncatedRegressor])
def test_the_default_score_is_the_r2_of_the_recorded_mean(estimator, kind):
    floors, weights = np.where(DATA.z > 0, 0.0, 0.5), DATA["count"].to_numpy()
    fitted = estimator(kind=kind).fit(X, DATA.latent, left=floors)
    mu, sigma = X.to_numpy() @ fitted.coef_ + fitted.intercept_, fitted.sigma_
    mean = stats.truncnorm.mean((floors - mu) / sigma, np.inf, mu, sigma)
    if estimator is TobitRegressor:
        mean = floors + stats.norm.sf(floors, mu, sigma) * (mean - floors)
    counted = weights if estimator is TobitRegressor else weights * (DATA.latent > floors)
    y = np.maximum(DATA.latent, floors)
    r2 = 1 - counted @ (y - mean) ** 2 / (counted @ (y - np.average(y, weights=counted)) ** 2)
    assert fitted.score(X, DATA.latent, weights, left=floors) == pytest.approx(r2)
    with pytest.raises(lr.DataError, match="enable_metadata_routing"):
        fitted.score(X, DATA.latent)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("estimator", [TobitRegressor, TruncatedRegressor])
def test_a_default_search_finds_the_true_slope(estimator, by_row):
    data = world(4000)
    floors = np.where(data.z > 0, 0.0, 1.0) if by_row else np.full(len(data), 0.5)
    kept = (data.latent > floors) | (estimator is TobitRegressor)
    model, limits = (estimator(), {"left": floors[kept]}) if by_row else (estimator(left=0.5), {})
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(model, {"alpha": [3000, 1000, 300, 0]}, cv=3, error_score="raise")
        search.fit(data[["x"]][kept], np.maximum(data.latent, floors)[kept], **limits)
    assert search.best_estimator_.coef_[0] == pytest.approx(1, abs=0.07)


def held_out(y, weights, limits):
    """Each fold's weighted log-likelihood, by hand."""
    scores = []
    for train, test in KFold(3).split(X):
        fitted = TobitRegressor().fit(X.iloc[train], y[train], weights[train], left=limits[train])
        law = stats.norm(fitted.predict(X.iloc[test]), fitted.sigma_)
        rows = np.where(y[test] > limits[test], law.logpdf(y[test]), law.logcdf(limits[test]))
        scores.append(np.average(rows, weights=weights[test]))
    return scores


@pytest.mark.parametrize("several", [False, True])
def test_the_likelihood_scorer_takes_a_searchs_weights(several):
    y, weights = DATA.latent.clip(0).to_numpy(), np.exp(DATA.z.to_numpy())
    scoring = {"score": log_likelihood_scorer, "r2": "r2"} if several else log_likelihood_scorer
    search = GridSearchCV(TobitRegressor(left=0), {"alpha": [0]}, scoring=scoring, cv=3, refit=False)
    found = search.fit(X, y, sample_weight=weights).cv_results_["mean_test_score"]
    assert found == pytest.approx([np.mean(held_out(y, weights, np.zeros(len(y))))])


def test_routing_brings_weights_and_limits_through_a_pipeline_to_the_likelihood_scorer():
    floors, weights = np.where(DATA.z > 0, 0.0, 0.5), np.exp(DATA.z.to_numpy())
    y = np.maximum(DATA.latent.to_numpy(), floors)
    scoring = {"score": log_likelihood_scorer, "plain": log_likelihood_scorer.set_score_request(sample_weight=False)}
    with sklearn.config_context(enable_metadata_routing=True):
        steps = (
            StandardScaler().set_fit_request(sample_weight=False),
            TobitRegressor().set_fit_request(sample_weight=True),
        )
        found = cross_validate(
            make_pipeline(*steps), X, y, cv=3, scoring=scoring, params={"sample_weight": weights, "left": floors}
        )
    assert found["test_score"] == pytest.approx(held_out(y, weights, floors))
    assert (np.abs(found["test_plain"] - found["test_score"]) > 1e-3).all()


@pytest.mark.parametrize("module", [linear, boosted, scorer])
def test_the_docstrings_examples_run(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > 5 and not failed
