import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from support import assert_same_fit, base, real

import latentreg as lr

CAP = np.log(2884.61)


def log_pay():
    data = base(400)
    return data.assign(y=np.minimum(7.4 + 0.4 * data.latent, CAP))


def test_a_right_limit_alone_leaves_negative_values_exact():
    data = base().assign(y=lambda d: np.minimum(d.latent, 1))

    def deviance(p):
        mu, sigma = p[0] + p[1] * data.x, np.exp(p[2])
        return -np.where(data.y < 1, stats.norm.logpdf(data.y, mu, sigma), stats.norm.logsf(1, mu, sigma)).sum()

    direct, fit = optimize.minimize(deviance, np.zeros(3)), lr.tobit("y ~ x", data, right=1)
    assert fit.n_left == 0
    assert [*fit.params, np.log(fit.sigma)] == pytest.approx(direct.x, abs=1e-5)
    assert (fit.aic, fit.bic) == pytest.approx((2 * direct.fun + 6, 2 * direct.fun + 3 * np.log(200)))


@pytest.mark.parametrize("model", [lr.tobit, lr.truncreg, lr.hurdle, lr.censored_quantile])
def test_there_is_no_default_limit(model):
    with pytest.raises(lr.DataError, match="left="):
        model("y ~ x", base())


@pytest.mark.parametrize(
    "stored",
    [
        lambda y: y.astype("float32"),
        lambda y: y.map(lambda v: float(f"{v:.7g}")),
        lambda y: y.astype("float32").astype(float),
    ],
)
@pytest.mark.parametrize("shift", [0, 1.3e-7, 2.9e-7, 4.4e-7, 6.1e-7])
def test_rounded_caps_are_still_caps(stored, shift):
    data = log_pay().assign(y=lambda d: d.y + shift)
    capped = (data.y == CAP + shift).sum()
    rounded = data.assign(y=stored(data.y), cap=CAP + shift)
    assert (
        lr.tobit("y ~ x", rounded, right=CAP + shift).n_right
        == lr.tobit("y ~ x", rounded, right="cap").n_right
        == capped
    )
    assert lr.tobit("I(-y) ~ x", rounded, left=-CAP - shift).n_left == capped
    assert lr.truncreg("y ~ x", rounded, right=CAP + shift).nobs == 400 - capped
    assert lr.tobit("y ~ x", data.assign(cap=stored(rounded.cap)), right="cap").n_right == capped


def test_the_logarithm_of_a_float32_cap():
    data = log_pay()
    assert (
        lr.tobit("log(pay) ~ x", data.assign(pay=np.exp(data.y).astype("float32")), right=CAP).n_right
        == (data.y == CAP).sum()
    )


def test_a_value_that_is_merely_near_the_limit_is_exact():
    data = base().assign(y=lambda d: 1e9 + np.minimum(d.latent, 1))
    fit = lr.tobit("y ~ x", data, right=1e9 + 1)
    assert fit.n_right == (data.latent >= 1).sum()
    assert fit.params["x"] == pytest.approx(lr.tobit("latent ~ x", data, right=1).params["x"], rel=1e-6)


@pytest.mark.parametrize("model", [lr.tobit, lr.truncreg, lr.hurdle])
@pytest.mark.parametrize(
    ("formula", "top", "pile"), [("pay ~ x", 99_999, "99999"), ("log(pay) ~ x", 100_000, "11.5129")]
)
def test_a_pile_short_of_the_limit(model, formula, top, pile):
    data = base().assign(pay=lambda d: np.minimum(np.round(60_000 * np.exp(d.latent / 3)), top))
    with pytest.raises(lr.DataError, match=f"pile up at {pile}.*right={pile}"):
        model(formula, data, right=100_000)


def test_a_pile_is_found_on_one_side_or_under_one_of_several_limits():
    data = base(600).assign(y=lambda d: np.clip(d.latent, 0, 1.999))
    with pytest.raises(lr.DataError, match=r"1\.999"):
        lr.tobit("y ~ x", data, left=0, right=2)
    with pytest.raises(lr.DataError, match=r"1\.999"):
        lr.tobit("y ~ x", data, left=0, right=np.where(data.index < 300, 1.5, 2))


def test_a_stray_value_beyond_the_limit_does_not_hide_the_pile():
    data = base().assign(pay=lambda d: np.minimum(np.round(70_000 * np.exp(d.latent / 3)), 99_999))
    data.loc[0, "pay"] = 150_000
    with pytest.raises(lr.DataError, match=r"Hardly any row.*pile up at 99999"):
        lr.tobit("pay ~ x", data, right=100_000)


def test_rows_truncated_on_one_side_do_not_hide_a_pile_on_the_other():
    data = base(600).assign(y=lambda d: np.clip(d.latent, 0, 1.999))
    with pytest.raises(lr.DataError, match=r"right limit of 2.*pile up at 1\.999"):
        lr.truncreg("y ~ x", data, left=0, right=2)
    assert lr.truncreg("y ~ x", data, left=0, right=1.999).nobs == data.y.between(0, 1.999, "neither").sum()


def test_nothing_censored_is_least_squares_with_a_warning():
    data = base()
    with pytest.warns(lr.LatentRegWarning, match="No row is censored"):
        fit = lr.tobit("latent ~ x", data, right=50)
    line = np.polyfit(data.x, data.latent, 1)
    assert list(fit.params) == pytest.approx(line[::-1])
    assert fit.sigma == pytest.approx(np.std(data.latent - np.polyval(line, data.x)))
    assert not lr.tobit("latent ~ x", data, left=-np.inf).notes  # the user has said that nothing is censored


def test_a_value_beyond_the_limit_is_censored_at_the_limit():
    data = base()
    assert_same_fit(
        lr.tobit("y ~ x", data.assign(y=data.latent.where(data.latent < 1, 5.4)), right=1),
        lr.tobit("latent ~ x", data, right=1),
    )


def test_the_flag_alone_decides():
    data = base().assign(flag=lambda d: (d.latent < 0.5) & (d.index % 2 == 0))
    data["y"] = data.latent.where(~data.flag, 0.5)
    data.loc[1, "y"] = 0.5
    expected = lr.intreg("low + y ~ x", data.assign(low=data.y.where(~data.flag)))
    assert_same_fit(lr.tobit("y ~ x", data, left_censored="flag"), expected)
    assert_same_fit(
        lr.tobit("y ~ x", data.assign(flag=np.where(data.flag, "Yes", "no")), left_censored="flag"), expected
    )
    for stored in (0, np.nan):
        assert_same_fit(
            lr.tobit("y ~ x", data.assign(y=data.y.where(~data.flag, stored)), left_censored="flag", left=0.5), expected
        )
    with pytest.raises(lr.DataError, match="holds 2 in row 0"):
        lr.tobit("y ~ x", data.assign(flag=2), left_censored="flag")


def test_limits_as_number_column_array_or_series():
    data = base().assign(floor=0.0)
    for limit in ("floor", np.zeros(200), [0] * 200, data.floor, np.float32(0)):
        assert_same_fit(lr.tobit("y ~ x", data, left=limit), lr.tobit("y ~ x", data, left=0))
    varied = pd.Series(np.where(data.index % 2, 0.2, np.nan))
    fit = lr.tobit("latent ~ x", data, left=varied[::-1])
    assert fit.nobs == 200 and fit.n_left == (data.latent <= varied).sum()
    with pytest.raises(lr.DataError, match="199 values"):
        lr.tobit("y ~ x", data, left=np.zeros(199))


def test_truncation_leaves_out_and_counts_rows_at_the_limit():
    data = base()
    fit = lr.truncreg("y ~ x", data, left=0)
    assert_same_fit(fit, lr.truncreg("y ~ x", data[data.y > 0], left=0))
    assert f"{(data.y == 0).sum()} outside the limits" in fit.summary()


def test_crossed_ends_and_limits_name_the_first_row():
    data = base().assign(low=lambda d: d.y - 1, cap=9.0).set_axis(range(100, 300))
    data.loc[[107, 150], ["low", "cap"]] = [50, -1]
    with pytest.raises(lr.DataError, match="row 107"):
        lr.intreg("low + y ~ x", data)
    for model in (lr.tobit, lr.truncreg):
        with pytest.raises(lr.DataError, match="row 107"):
            model("y ~ x", data, left=0, right="cap")
        with pytest.raises(lr.DataError, match="below"):
            model("y ~ x", data, left=1, right=1)


def test_lognormal_is_the_normal_model_of_the_logarithm():
    park = real("park").assign(lower=lambda d: d.lower.fillna(0))
    assert_same_fit(
        lr.intreg("lower + upper ~ age", park, dist="lognormal"), lr.intreg("log(lower) + log(upper) ~ age", park)
    )
    with pytest.raises(lr.DataError, match="is 0 in row"):
        lr.tobit("y ~ x", base(), left=0, dist="lognormal")


def test_a_sliver_of_an_interval_is_an_exact_value():
    data = base().assign(low=lambda d: d.latent.where(d.latent > 0), high=lambda d: d.y + 1e-9 * (d.y > 0))
    assert list(lr.intreg("low + high ~ x", data).std_errors) == pytest.approx(
        list(lr.tobit("y ~ x", data, left=0).std_errors)
    )


@pytest.mark.parametrize("side", [-1, 1])
def test_a_censored_row_forty_sigma_from_its_prediction(side):
    data = base(20_000).assign(flag=lambda d: d.index == 0)
    data.loc[0, "latent"] = 42 * side
    fit = lr.tobit("latent ~ x", data, **{"left_censored" if side < 0 else "right_censored": "flag"})
    mu = fit.predict()
    expected = stats.norm.logpdf(data.latent[1:], mu[1:], fit.sigma).sum() + stats.norm.logsf(
        side * (42 * side - mu[0]) / fit.sigma
    )
    assert fit.loglik == pytest.approx(expected)


def test_small_p_values_keep_their_digits():
    row = lr.tobit("y ~ x", base(700), left=0, small_sample=False).tidy().iloc[1]
    assert row.statistic > 18
    assert row.p_value == pytest.approx(2 * stats.norm.sf(row.statistic), rel=1e-9, abs=0)
