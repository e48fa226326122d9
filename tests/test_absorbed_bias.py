"""With a few rows to each absorbed effect, the default figures recover a known truth."""

from itertools import permutations

import numpy as np
import pytest
from panels import SLOPES, short_panel, variance_parts, workers_and_firms
from scipy.special import ndtr, stdtrit

import latentreg as lr
from latentreg.fitting.absorbed import corrections

pytestmark = pytest.mark.filterwarnings("ignore::latentreg.LatentRegWarning")
FORMULA = "y ~ x + treated | id"


def misses(fit, sigma=1.0):
    """In standard errors."""
    table = fit.tidy()
    return np.abs((table.estimate - [*SLOPES.values(), sigma]) / table.std_error)


@pytest.mark.parametrize("length", [2, 4])
def test_slopes_and_sigma_hold_where_maximum_likelihood_fails(length):
    data = short_panel(np.random.default_rng(length), 240_000 // length, length)
    cap = data.y.quantile(0.4)
    fit, plain = (lr.tobit(FORMULA, data, right=cap, small_sample=choice) for choice in (None, False))
    assert "slopes from trimmed pairs" in str(fit)
    assert misses(fit).max() < 3
    assert fit.sigma == pytest.approx(1, abs=0.05)
    assert misses(plain)[:2].max() > 3


def test_trimmed_residuals_are_the_pairs_censored_alike(monkeypatch):
    """Against a loop over every pair, with two limits that vary by row, and weights."""
    random, seen = np.random.default_rng(0), []
    data = short_panel(random, 60, 4).assign(low=random.uniform(-1.5, -0.5, 240), w=random.uniform(1, 3, 240))
    data["high"] = data.low + 1.5
    trim = corrections.Trimming.trimmed
    monkeypatch.setattr(
        corrections.Trimming, "trimmed", lambda self: seen.append((self.rows, trim(self))) or seen[-1][1]
    )
    lr.tobit(FORMULA, data, left="low", right="high", sampling_weights="w")
    ((rows, trimmed),) = seen
    y, low, high, w = data.y.clip(data.low, data.high).to_numpy(), *data[["low", "high", "w"]].to_numpy().T

    def residuals(means):
        found = np.zeros(len(data))
        for members in np.flatnonzero(rows.weights).reshape(-1, 4):
            for one, other in permutations(members, 2):
                pair = [one, other]
                floor, ceiling = (low - means)[pair].max(), (high - means)[pair].min()
                first, second = np.clip((y - means)[pair], floor, ceiling)
                found[one] += (first - second) * w[other] / w[members].sum()
        return found

    means, columns = rows.predictors["outcome"], rows.columns[:, 1:]
    np.testing.assert_allclose(trimmed.residuals * (rows.weights > 0), residuals(means), atol=1e-12)
    slopes = [(residuals(means - 1e-7 * x) - residuals(means + 1e-7 * x)) * w @ columns / 2e-7 for x in columns.T]
    np.testing.assert_allclose(trimmed.jacobian[1:, 1:], slopes, rtol=1e-5)


def test_intervals_cover_in_small_short_panels():
    random, covered = np.random.default_rng(1), []
    for _ in range(200):
        data = short_panel(random, 150, 2)
        covered.append(misses(lr.tobit(FORMULA, data, right=1.0)) < 1.98)
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.035)


def test_truncation_is_corrected():
    fit, plain = (
        lr.truncreg(FORMULA, short_panel(np.random.default_rng(0), 20_000, 3), right=1, small_sample=choice)
        for choice in (None, False)
    )
    assert misses(fit).max() < 2.5
    assert misses(plain)[:2].max() > 5


def test_brackets_are_corrected_or_refused():
    data = short_panel(np.random.default_rng(0), 10_000, 2)

    def fit(width, **options):
        lower = np.floor(data.y / width) * width
        return lr.intreg("lower + upper ~ x + treated | id", data.assign(lower=lower, upper=lower + width), **options)

    assert misses(fit(1.5)).max() < 2.5
    with pytest.raises(lr.EstimationError, match="brackets are so wide"):
        fit(4)
    assert fit(4, small_sample=False).sigma < 0.6


def test_sigma_of_a_skewed_law_is_corrected_by_its_own_factor():
    random = np.random.default_rng(0)
    data = short_panel(random, 10_000, 2, errors=-random.gumbel(size=20_000))
    assert lr.tobit(FORMULA, data.assign(y=np.exp(data.y)), right=5, dist="weibull").sigma == pytest.approx(1, abs=0.04)
    with pytest.raises(lr.EstimationError, match="Fix it, as with df=5"):
        lr.tobit(FORMULA, short_panel(random, 100, 8), right=2, dist="t")


def test_a_scale_equation_is_not_exaggerated():
    random = np.random.default_rng(0)
    z = random.normal(size=20_000)
    data = short_panel(random, 5_000, 4, errors=np.exp(0.3 * z) * random.normal(size=20_000)).assign(z=z)
    default, plain = (
        lr.tobit(FORMULA, data, right=2, scale="~ z", small_sample=choice).tidy().estimate[2:]
        for choice in (None, False)
    )
    assert default.tolist() == pytest.approx([0, 0.3], abs=0.025)
    assert plain.iloc[1] > 0.4


@pytest.mark.parametrize("skewed", [False, True])
def test_average_effects_cover_levels_that_are_always_capped(skewed):
    random = np.random.default_rng(0)
    data = short_panel(random, 10_000, 2, effects=2 * random.exponential(size=10_000) if skewed else None)
    cap = data.y.quantile(0.6)
    fit, inside = lr.tobit(FORMULA, data, right=cap), ndtr(cap - data["mean"]).mean()
    assert fit.margins().estimate[0] / fit.params.x == pytest.approx(inside, rel=0.01)
    chance = fit.average_prediction("probability")
    assert abs(chance.estimate[0] - inside) < 3 * chance.std_error[0] < 0.015


def test_imputed_pay_keeps_the_variances_of_worker_and_firm_effects():
    data = workers_and_firms(np.random.default_rng(0), 16_000, 1_200, 6)
    cap = data.y.quantile(0.75)
    fit = lr.tobit("y ~ x | worker + firm + year", data.assign(y=np.minimum(data.y, cap)), right=cap)
    first, second = fit.imputations(2, seed=1)
    is_capped = data.y >= cap
    assert fit.left_out["predicted perfectly"] > 4_000
    assert (first[is_capped] > cap).all()
    assert (first[is_capped] != second[is_capped]).all()
    assert first[~is_capped].equals(data.y[~is_capped])
    np.testing.assert_allclose(variance_parts(data, first), variance_parts(data, data.y), rtol=0.03)
    assert fit.impute(method="mean").mean() == pytest.approx(data.y.mean(), abs=0.005)


@pytest.mark.parametrize(
    "effects",
    [lambda ability: (np.exp(0.5 * ability) - 1.133) / 0.604, lambda ability: stdtrit(5, ndtr(ability)) / 1.291],
    ids=["lognormal", "t"],
)
def test_imputed_pay_follows_the_shape_of_the_worker_effects(effects):
    """Normal draws lose over a quarter of the lognormal effects' variance."""
    data = workers_and_firms(np.random.default_rng(0), 16_000, 300, 5, effects)
    fit = lr.tobit("y ~ x | worker + firm", data, right=data.y.quantile(0.75))
    assert np.mean([pay.var() for pay in fit.imputations(4, seed=1)]) == pytest.approx(data.y.var(), rel=0.05)


def test_a_skewed_regressor_is_not_magnified_by_skewed_effects():
    random = np.random.default_rng(0)
    data = short_panel(random, 4_000, 6, 0.5 * random.normal(size=24_000), random.lognormal(0, 0.5, 4_000) / 0.604)
    size = random.lognormal(0, 0.8, 4_000)[data.id]
    data = data.assign(x=size + random.normal(size=24_000), y=data.y - 0.4 * data.x + 0.4 * size)
    fit = lr.tobit(FORMULA, data, right=data.y.quantile(0.8))
    assert fit.impute(1).var() == pytest.approx(data.y.var(), rel=0.15)


def test_top_share_intervals_are_within_twice_those_of_the_same_model_with_dummies():
    """That model's come from influence functions. Rubin's rules alone give over three times the error."""
    random = np.random.default_rng(0)
    data = short_panel(random, 40, 50, effects=0.3 * random.normal(size=40))
    options = {"data": data.assign(pay=np.exp(data.y / 2)), "right": 2.0, "dist": "lognormal"}
    absorbed = lr.tobit("pay ~ x + treated | id", **options).describe(["top1"], seed=1)
    dummies = lr.tobit("pay ~ x + treated + C(id)", **options).describe(["top1"])
    assert 0.9 < absorbed.std_error[0] / dummies.std_error[0] < 2


def test_t_errors_with_small_crossed_levels_reach_the_right_sigma():
    random = np.random.default_rng(1)
    data = workers_and_firms(random, 3_000, 1_000, 3, moving=0.6)
    data["y"] = data["mean"] + 0.25 * random.standard_t(3, len(data))
    fit = lr.tobit("y ~ x | worker + firm + year", data, right=data.y.quantile(0.8), dist="t", df=3)
    assert fit.sigma == pytest.approx(0.25, rel=0.05)


def test_the_always_capped_are_imputed_where_sigma_is_tiny_beside_the_effects():
    random = np.random.default_rng(1)
    data = short_panel(random, 3_000, 5, 0.005 * random.normal(size=15_000))
    pay = lr.tobit(FORMULA, data, right=data.y.quantile(0.75)).impute(1)
    assert pay.var() == pytest.approx(data.y.var(), rel=0.05)
