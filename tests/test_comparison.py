"""`compare_distributions` against fits that are made one at a time."""

import numpy as np
import pytest
from support import base, fit_named, real, world

import latentreg as lr

PAY = lr.example()[:600]


def test_each_row_is_that_of_its_own_fit():
    table = lr.tobit("earnings ~ educ", PAY, right=1000).compare_distributions(quantiles=[0.1, 0.9], value=1500)
    assert len(table) == 8 and table.aic.is_monotonic_increasing and table.delta_aic[0] == 0
    for row in table.query("dist in ['normal', 'gamma', 'weibull']").to_dict("records"):
        fit = lr.tobit("earnings ~ educ", PAY, right=1000, dist=row["dist"])
        assert [row["loglik"], row["aic"], row["bic"]] == pytest.approx([fit.loglik, fit.aic, fit.bic])
        assert row["mean"] == pytest.approx(fit.predict(kind="latent").mean())
        assert row["p90"] == pytest.approx(fit.predict(kind="quantile", q=0.9).mean())
        assert row["exceed"] == pytest.approx(fit.predict(kind="exceed", value=1500).mean())
        per_unit = 1 if row["dist"] == "normal" else fit.predict(kind="median").mean()
        assert row["effect: educ"] == pytest.approx(fit.params["educ"] * per_unit, rel=1e-6)
    assert table.set_index("dist")["mean"]["logt"] == np.inf


def test_the_true_distribution_wins_in_any_units():
    y = np.random.default_rng(0).gamma(3, size=4000)
    small, large = (
        lr.tobit("y ~ 1", {"y": unit * y}, left=0.5 * unit).compare_distributions(["gamma", "weibull", "lognormal"])
        for unit in (1e-3, 1e3)
    )
    assert small.dist[0] == "gamma"
    assert small.delta_aic.tolist() == pytest.approx(large.delta_aic.tolist())


def test_only_sensible_candidates_are_tried():
    def tried(fit):
        return set(fit.compare_distributions().dist)

    plain = {"normal", "logistic", "t"}
    assert tried(lr.tobit("y ~ x", base(), left=0)) == plain
    assert tried(lr.tobit("log(earnings) ~ educ", PAY, right=np.log(1000))) == plain
    assert tried(lr.tobit("earnings ~ educ", PAY, right=1000, offset="age")) == plain
    assert tried(lr.tobit("pay ~ x", world(120), right=8, random_intercept="firm")) == {"normal", "lognormal"}
    with pytest.raises(lr.DataError, match="outcome is positive"):
        lr.tobit("y ~ x", base(), left=0).compare_distributions("gamma")
    with pytest.raises(lr.DataError, match="offset"):
        lr.tobit("earnings ~ educ", PAY, right=1000, offset="age").compare_distributions("gamma")
    for name in ("twostep", "pareto"):
        with pytest.raises(lr.DataError, match="compare"):
            fit_named(name, world()).compare_distributions()


def test_a_candidate_without_a_maximum_says_why():
    y = np.random.default_rng(0).lognormal(0, 1.2, 200)
    last = lr.truncreg("y ~ 1", {"y": y}, left=0, dist="lognormal").compare_distributions("normal").iloc[-1]
    assert last.dist == "normal" and np.isnan(last.aic) and "No maximum" in last.note


def test_a_two_part_models_mean_keeps_its_hurdle_and_loses_its_top_code():
    fit = lr.hurdle("hours ~ educ", real("mroz"), left=0, right=2000)
    own = fit.compare_distributions("gamma").set_index("dist").loc["normal"]
    assert own["mean"] == pytest.approx(fit.predict(kind="observed", right=np.inf).mean())
