"""Prediction intervals for a new value."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import base, fit_named, quietly, world

import latentreg as lr

DATA, NEW = world(3_000), world(12_000, seed=1)


def ends_of(fit, *arguments, **options):
    return fit.predict_interval(*arguments, new_value=True, **options)


@pytest.mark.parametrize("rows", [7, 30, 150])
@pytest.mark.parametrize("small_sample", [None, True])
def test_without_censoring_it_is_the_textbook_interval(rows, small_sample):
    data, new = base(rows).assign(pay=lambda d: np.exp(d.latent)), pd.DataFrame({"x": [-1, 0, 8]})
    expected = smf.ols("latent ~ x", data).fit().get_prediction(new).conf_int(obs=True, alpha=0.1)
    with quietly():
        plain = lr.tobit("latent ~ x", data, left=-50, small_sample=small_sample)
        logged = lr.tobit("pay ~ x", data, left=1e-9, dist="lognormal", small_sample=small_sample)
    np.testing.assert_allclose(ends_of(plain, new, level=0.9).iloc[:, 1:], expected, atol=1e-5)
    np.testing.assert_allclose(np.log(ends_of(logged, new, level=0.9).iloc[:, 1:]), expected, atol=1e-5)


def test_it_covers_in_small_censored_samples():
    misses, new = [], base(500, seed=999)
    for seed in range(150):
        with quietly():
            ends = ends_of(lr.tobit("y ~ x", base(15, seed), left=0), new)
        misses.append([(new.latent < ends.pred_low).mean(), (new.latent > ends.pred_high).mean()])
    assert np.mean(misses, axis=0) == pytest.approx([0.025, 0.025], abs=0.012)


@pytest.mark.parametrize(
    ("name", "kind", "column"),
    [
        ("tobit", "latent", "latent"),
        ("intreg", "latent", "latent"),
        ("heckman", "latent", "latent"),
        ("t", "observed", "heavy"),
        ("hurdle", "observed", "instrumented"),
        ("ivtobit", "observed", "instrumented"),
        ("panel", "observed", "panel"),
        ("truncreg", "observed", "latent"),
    ],
)
def test_one_new_value_in_twenty_lies_above_a_ninety_percent_interval(name, kind, column):
    new = NEW[NEW.latent.between(-0.5, 3)] if name == "truncreg" else NEW
    ends = ends_of(fit_named(name, DATA), new, kind, level=0.9)
    assert (new[column] > ends.pred_high).mean() == pytest.approx(0.05, abs=0.01)
    assert (new[column] < ends.pred_low).mean() < 0.06


@pytest.mark.parametrize("model", ["truncated", "two-part"])
def test_it_covers_what_is_recorded_between_a_threshold_and_a_cap(model):
    data, new = (rows.assign(y=rows.latent.clip(0, 3)) for rows in (world(20_000, seed=2), NEW))
    if model == "truncated":
        fit, new = lr.tobit("y ~ x + g", data, right=3, truncate_below=0), new[new.y > 0]
    else:
        fit = lr.hurdle("y ~ x + g", data, left=0, right=3)
    ends = ends_of(fit, new, "observed", level=0.8)
    assert ends.pred_low.min() >= 0 and ends.pred_high.max() == 3
    assert (new.y > ends.pred_high)[ends.pred_high < 3].mean() == pytest.approx(0.1, abs=0.015)
    assert (new.y < ends.pred_low)[ends.pred_low > 0].mean() == pytest.approx(0.1, abs=0.015)


def test_a_recorded_value_stays_within_its_limits():
    fit = fit_named("tobit", DATA)
    pd.testing.assert_frame_equal(ends_of(fit, NEW, "observed", right=2), ends_of(fit, NEW).clip(0, 2))


def test_a_loaded_fit_gives_the_same_and_a_gap_gives_nan(tmp_path):
    fit, new = fit_named("lognormal", DATA.head(40)), NEW.head(3).assign(x=[0, np.nan, 1])
    fit.save(tmp_path / "fit.json")
    ends = ends_of(lr.load(tmp_path / "fit.json"), new)
    pd.testing.assert_frame_equal(ends, ends_of(fit, new))
    assert ends.isna().all(axis=1).tolist() == [False, True, False]
    np.testing.assert_allclose(ends["median"], fit.predict(new, "median"))


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("tobit", "probability", "A new value is"),
        ("heckman", "observed", "selection"),
        ("quantile", "latent", "no dist"),
    ],
)
def test_what_has_no_such_interval_is_refused(name, kind, message):
    with pytest.raises(lr.DataError, match=message):
        ends_of(fit_named(name, DATA.head(300)), NEW, kind)


@pytest.mark.parametrize("dist", ["normal", "lognormal"])
def test_a_mean_within_rounding_of_its_limit_has_a_narrow_interval(dist):
    x, error = np.random.default_rng(0).normal(size=(2, 20_000))
    pay, cap = (np.exp((x + error) / 3), 1.7) if dist == "lognormal" else (x + error, 1.7)
    fit = lr.tobit("pay ~ x", {"x": x, "pay": np.minimum(pay, cap)}, right=cap, dist=dist)
    found = fit.predict_interval({"x": np.linspace(8, 12, 3_000)}, kind="observed")
    assert (found.conf_high - found.conf_low).max() < 1e-8  # even at x = 8, under 1e-9 of the rows are below the cap


@pytest.mark.parametrize(("kind", "options"), [("latent", {}), ("median", {}), ("quantile", {"q": 0.9})])
def test_a_pareto_tails_top_code_does_not_bound_the_intervals_of_uncapped_pay(kind, options):
    pay = 100 * np.random.default_rng(0).uniform(size=20_000) ** -0.5
    fit = lr.pareto_tail("pay ~ 1", {"pay": pay}, threshold=100, right=150)
    for found in (fit.predict_interval(kind=kind, **options).iloc[0], fit.average_prediction(kind, **options).iloc[0]):
        assert found.conf_high - found.conf_low == pytest.approx(2 * 1.96 * found.std_error, rel=0.01)


def test_a_two_part_medians_interval_covers_where_it_leaps_from_the_hurdle():
    at = np.array([0.02, 0.1, 1.0])
    passing = stats.norm.cdf(at)
    truth, covered = np.exp(1 + 0.5 * at + 0.6 * stats.norm.ppf(1 - 0.5 / passing)), []
    for seed in range(100):
        x, u, e = np.random.default_rng(seed).normal(size=(3, 150))
        fit = lr.hurdle("y ~ x", {"x": x, "y": (x + u > 0) * np.exp(1 + 0.5 * x + 0.6 * e)}, left=0, dist="lognormal")
        found = fit.predict_interval(pd.DataFrame({"x": at}), "median")
        covered.append((found.conf_low <= truth) & (truth <= found.conf_high))
        assert found.conf_low.min() >= 0 and found.conf_high.max() < 10
    assert (np.mean(covered, axis=0) >= 0.9).all()
