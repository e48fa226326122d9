"""Proportional effects: elasticities, and coefficients as ratios."""

import numpy as np
import pytest
from scipy.stats import norm
from support import differences, world

import latentreg as lr

DATA = world().assign(size=lambda d: np.exp(d.x / 2))
LOGGED = lr.tobit("pay ~ log(size) + z + g", DATA, right=8, dist="lognormal")


def test_in_a_log_log_model_they_are_the_coefficients():
    expected = LOGGED.tidy().set_index("term")[["estimate", "std_error"]]
    elasticities, semi = (LOGGED.margins("latent", slope=slope) for slope in ("eyex", "eydx"))
    assert elasticities.contrast.tolist() == ["elasticity", "elasticity", "log(b / a)", "log(c / a)"]
    found = [elasticities.iloc[0], semi.iloc[1], elasticities.iloc[2]]
    for row, term in zip(found, ["log(size)", "z", "g[T.b]"], strict=True):
        assert [row.estimate, row.std_error] == pytest.approx(expected.loc[term].tolist(), rel=1e-5)


@pytest.mark.parametrize("slope", ["eyex", "eydx", "dyex"])
@pytest.mark.parametrize("at", [None, "means"])
def test_a_tobits_agree_with_the_closed_form_and_its_delta_method(slope, at):
    fit = lr.tobit("instrumented ~ size + I(size**2)", DATA, left=0, frequency_weights="count")
    x = DATA["size"].to_numpy() if at is None else np.full(len(DATA), np.average(DATA["size"], weights=DATA["count"]))

    def average(parameters):
        a, b, c, sigma = parameters
        z = (a + b * x + c * x**2) / sigma
        effect = norm.cdf(z) * (b + 2 * c * x)
        effect = effect / (sigma * (z * norm.cdf(z) + norm.pdf(z))) if slope.startswith("ey") else effect
        return np.average(effect * x if slope.endswith("ex") else effect, weights=DATA["count"])

    estimates = fit.tidy().estimate.to_numpy()
    gradient, found = differences(average, estimates), fit.margins(slope=slope, at=at).iloc[0]
    assert found.estimate == pytest.approx(average(estimates), rel=1e-5)
    assert found.std_error == pytest.approx(np.sqrt(gradient @ fit.covariance().to_numpy() @ gradient), rel=1e-4)


def test_an_elasticity_that_has_no_meaning_is_refused():
    with pytest.raises(lr.DataError, match="needs a positive one"):
        lr.tobit("y ~ size", DATA, left=0, right=2.5).margins("latent", slope="eyex")
    with pytest.raises(lr.DataError, match='slope="dyex"'):
        lr.tobit("log(pay) ~ size", DATA, right=np.log(8)).margins(slope="eyex")
    with pytest.raises(lr.DataError, match="eyex"):
        LOGGED.margins(slope="elastic")


def test_ratios_are_the_same_however_the_logarithm_was_taken():
    medians = LOGGED.predict(DATA.head(2).assign(size=1, z=0, g=["a", "b"]), "median")
    assert LOGGED.ratios().ratio["g[T.b]"] == pytest.approx(medians[1] / medians[0])
    by_hand = lr.tobit("np.log10(pay) ~ log(size) + z + g", DATA, right=np.log10(8))
    np.testing.assert_allclose(by_hand.ratios(0.9), LOGGED.ratios(0.9), rtol=1e-5)
    with pytest.raises(lr.DataError, match="not logarithms"):
        lr.tobit("y ~ x", DATA, left=0, right=2.5).ratios()


def test_the_summary_says_that_coefficients_are_logarithms_and_can_show_ratios():
    assert "logarithms" in repr(LOGGED) and "logarithms" not in repr(lr.tobit("y ~ x", DATA, left=0, right=2.5))
    row = next(line for line in LOGGED.summary(ratios=True).splitlines() if line.startswith("g[T.b]")).split()
    expected = np.exp([LOGGED.params["g[T.b]"], *LOGGED.conf_int().loc["g[T.b]"]])
    assert [float(row[at]) for at in (1, -2, -1)] == pytest.approx(expected, rel=1e-4)
    assert LOGGED.summary() == repr(LOGGED) and f"{LOGGED.params['z']:.4f}"[:-1] in repr(LOGGED)
