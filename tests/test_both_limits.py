"""Censoring with truncation, and a two-part model with a top code."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from support import assert_same_fit, differences

import latentreg as lr
from latentreg.cli import main


def population(rows=1500, seed=0):
    random = np.random.default_rng(seed)
    x, e, u = random.normal(size=(3, rows))
    data = pd.DataFrame({"x": x, "latent": 3 + 0.8 * x + e, "entry": random.uniform(0, 3, rows)})
    spent = stats.truncnorm.rvs(-(1 + x), np.inf, 1 + x, random_state=random) * (0.4 + 0.5 * x > u)
    return data.assign(y=data.latent.clip(2, 4), lower=np.floor(data.latent), spent=np.minimum(spent, 2.5))


DATA = population().assign(upper=lambda d: d.lower + 1, half=np.arange(1500) % 2)
SAMPLE = DATA.query("1 < latent < 5")
BOTH = {"left": 2, "right": 4, "truncate_below": 1, "truncate_above": 5}


def law_at(dist, theta, x):
    mu = theta[0] + theta[1] * np.asarray(x)
    if dist == "normal":
        return stats.norm(mu, theta[2])
    if dist == "gamma":
        return stats.gamma(theta[2], scale=np.exp(mu) / theta[2])
    return stats.weibull_min(1 / theta[2], scale=np.exp(mu))


def assert_maximum(fit, loglik):
    theta = fit.tidy().estimate.to_numpy()
    assert fit.loglik == pytest.approx(loglik(theta), abs=1e-8)
    assert_allclose(differences(loglik, theta), 0, atol=1e-4)


@pytest.mark.parametrize("dist", ["normal", "gamma", "weibull"])
def test_a_censored_row_lies_between_its_limit_and_the_truncation(dist):
    def loglik(theta):
        law, y = law_at(dist, theta, SAMPLE.x), SAMPLE.y
        chances = np.select([y == 2, y == 4], [law.cdf(2) - law.cdf(1), law.cdf(5) - law.cdf(4)], law.pdf(y))
        return np.log(chances / (law.cdf(5) - law.cdf(1))).sum()

    fit = lr.tobit("y ~ x", SAMPLE, dist=dist, **BOTH)
    assert_maximum(fit, loglik)
    assert (fit.n_left, fit.n_right) == ((SAMPLE.y == 2).sum(), (SAMPLE.y == 4).sum())
    from_everyone = lr.tobit("latent ~ x", DATA, dist=dist, **BOTH)
    assert_same_fit(fit, from_everyone)
    assert from_everyone.left_out == {"outside the limits": len(DATA) - len(SAMPLE)}


def test_delayed_entry_with_flags():
    data = DATA.assign(time=np.minimum(DATA.latent, DATA.entry + 2), running=DATA.latent > DATA.entry + 2)
    seen = data.query("time > entry")

    def loglik(theta):
        law = law_at("weibull", theta, seen.x)
        return (np.where(seen.running, law.logsf(seen.time), law.logpdf(seen.time)) - law.logsf(seen.entry)).sum()

    fit = lr.tobit("time ~ x", data, right_censored="running", truncate_below="entry", dist="weibull")
    assert_maximum(fit, loglik)
    assert_same_fit(fit, lr.tobit("time ~ x", data, right="entry + 2", truncate_below=data.entry, dist="weibull"))


def test_a_bracket_counts_as_its_part_inside_the_sample():
    seen = DATA.query("latent > 1.5")

    def loglik(theta):
        law = law_at("normal", theta, seen.x)
        return np.log((law.cdf(seen.upper) - law.cdf(np.maximum(seen.lower, 1.5))) / law.sf(1.5)).sum()

    fit = lr.intreg("lower + upper ~ x", seen, truncate_below=1.5)
    assert_maximum(fit, loglik)
    assert fit.impute(seed=0).between(np.maximum(seen.lower, 1.5), seen.upper).all()
    assert min(test.p_value for test in fit.diagnose().tests) > 0.01
    with pytest.raises(lr.DataError, match="was not truncated there"):
        lr.intreg("lower + upper ~ x", DATA, truncate_below=1.5)
    at_an_end = lr.intreg("lower + upper ~ x", DATA, truncate_below=2)
    assert_same_fit(at_an_end, lr.intreg("lower + upper ~ x", DATA.query("latent > 2"), truncate_below=2))


def test_predictions_describe_a_sampled_row():
    fit, new = lr.tobit("y ~ x", SAMPLE, **BOTH), pd.DataFrame({"x": [-1.0, 2.0]})
    theta = fit.tidy().estimate.to_numpy()

    def between(low, high, x):
        mu = theta[0] + theta[1] * np.asarray(x)
        return stats.truncnorm((low - mu) / theta[2], (high - mu) / theta[2], mu, theta[2])

    def observed(x):
        return 2 + integrate.simpson(between(1, 5, x).sf(np.linspace(2, 4, 101)[:, None]), dx=0.02, axis=0)

    sampled = between(1, 5, new.x)
    assert_allclose(fit.predict(new, "observed"), observed(new.x), rtol=1e-8)
    assert_allclose(fit.predict(new, "probability"), sampled.cdf(4) - sampled.cdf(2), rtol=1e-10)
    assert_allclose(fit.predict(new, "truncated"), between(2, 4, new.x).mean(), rtol=1e-10)
    assert_allclose(fit.predict(new, "observed", left=-np.inf, right=np.inf), sampled.mean(), rtol=1e-10)
    assert_allclose(fit.predict(new, "quantile", q=0.99), law_at("normal", theta, new.x).ppf(0.99), rtol=1e-10)
    effect = (observed(new.x + 1e-4) - observed(new.x - 1e-4)).mean() / 2e-4
    assert fit.margins(data=new).estimate.item() == pytest.approx(effect, rel=1e-5)
    draws = np.clip(sampled.rvs((40_000, 2), random_state=0), 2, 4)
    assert_allclose(fit.distribution(new).var(), draws.var(axis=0), rtol=0.05)

    capped = SAMPLE.query("y == 4")
    assert_allclose(fit.impute(method="mean")[capped.index], between(4, 5, capped.x).mean(), rtol=1e-10)
    assert stats.ks_2samp(fit.impute(seed=0), SAMPLE.latent).pvalue > 0.5
    assert stats.kstest(fit.residuals("quantile", seed=0), "norm").pvalue > 0.01
    assert fit.forecast_scores().log_score.sum() == pytest.approx(-fit.loglik)
    assert min(test.p_value for test in fit.diagnose().tests) > 0.01


def test_other_tables_groups_saving_and_the_command_line(tmp_path, capsys):
    options = {"right": 4, "truncate_below": "entry"}
    fit = lr.tobit("latent ~ x", DATA, **options)
    for table in (pl.from_pandas(DATA), dd.from_pandas(DATA, 3)):
        assert_same_fit(fit, lr.tobit("latent ~ x", table, **options))
    halves = lr.by_group(lr.tobit, "latent ~ x", DATA, by="half", **options)
    assert_same_fit(halves[1], lr.tobit("latent ~ x", DATA, subset="half == 1", **options))
    fit.save(tmp_path / "model.json")
    assert_allclose(lr.load(tmp_path / "model.json").predict(DATA, "observed"), fit.predict(kind="observed"))
    DATA.to_csv(tmp_path / "data.csv", index=False)
    assert main(["tobit", str(tmp_path / "data.csv"), "latent ~ x", "--right", "4", "--truncate-below", "1"]) == 0
    assert "no rows at or below 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"right": 4, "truncate_below": 4}, "every row in the sample would be censored"),
        ({"right": 4, "truncate_below": [1, 2]}, "truncate_below"),
        ({"right": 4, "truncate_below": 1, "random_intercept": "half"}, "cannot allow for truncation"),
        ({"left": 2, "right": 40, "truncate_below": 1}, "pile up at 4"),
        ({"right": 4, "truncate_below": 1}, "pile up at 2"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(lr.DataError, match=message):
        lr.tobit("y ~ x", SAMPLE, **options)


def test_data_more_skewed_than_any_truncated_normal_have_no_maximum():
    y = np.random.default_rng(0).lognormal(0, 1.5, 300)
    with pytest.raises(lr.EstimationError, match="lognormal"):
        lr.tobit("y ~ 1", {"y": y}, right=20, truncate_below=0)


def test_a_top_coded_two_part_model():
    fit = lr.hurdle("spent ~ x", DATA, left=0, right=2.5)
    amount = lr.tobit("spent ~ x", DATA, right=2.5, truncate_below=0)
    assert_allclose(fit.params, amount.params, rtol=1e-7)
    assert (fit.nobs, fit.n_right) == (len(DATA), (DATA.spent == 2.5).sum())

    a, b, c, d, sigma = fit.tidy().estimate
    new = pd.DataFrame({"x": [-1.0, 1.5]})
    mu, passing = a + b * new.x.to_numpy(), stats.norm.cdf(c + d * new.x)
    law = stats.truncnorm(-mu / sigma, np.inf, mu, sigma)
    capped_mean = integrate.simpson(law.sf(np.linspace(0, 2.5, 251)[:, None]), dx=0.01, axis=0)
    assert_allclose(fit.predict(new, "truncated"), capped_mean, rtol=1e-8)
    assert_allclose(fit.predict(new, "observed"), passing * capped_mean, rtol=1e-8)
    assert_allclose(fit.predict(new, "observed", right=np.inf), passing * law.mean(), rtol=1e-10)
    assert_allclose(fit.predict(new, "exceed", value=3), passing * law.sf(3), rtol=1e-10)
    high = fit.predict_interval(new, "quantile", q=0.95)
    assert_allclose(high.estimate, law.isf(0.05 / passing), rtol=1e-9)
    assert ((high.conf_low < high.estimate) & (high.estimate < high.conf_high)).all()
    assert_allclose(fit.impute(method="mean"), amount.impute(method="mean"), rtol=1e-7)
    assert min(test.p_value for test in fit.diagnose().tests) > 0.01

    tobit = lr.tobit("spent ~ x", DATA, left=0, right=2.5)
    gain = 2 * (fit.loglik - tobit.loglik)
    assert fit.tests["Tobit against two-part"].statistic == pytest.approx(fit.lr_test(tobit).statistic)
    assert f"{gain:.3f}" in str(fit.lr_test(tobit))


def test_a_two_part_model_checks_its_top_code():
    with pytest.raises(lr.DataError, match=r"pass right=2\.5"):
        lr.hurdle("spent ~ x", DATA, left=0)
    with pytest.raises(lr.DataError, match=r"pile up at 2\.5"):
        lr.hurdle("spent ~ x", DATA, left=0, right=25)
    rich = DATA.spent.isin([0, 2.5]) & (DATA.index < 100)
    with pytest.raises(lr.EstimationError, match=r"rich.* all top-coded"):
        lr.hurdle("spent ~ x + rich", DATA.assign(rich=rich * 1), left=0, right=2.5)
