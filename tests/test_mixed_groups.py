"""What a mixed model says of its groups: their effects, predictions and imputed values, against a known truth."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from growth import SLOPES, growth
from matplotlib.figure import Figure
from scipy import stats

import latentreg as lr
from latentreg.cli import main

NESTED = "y ~ t + x + (1 | school) + (t | school:pupil)"


@pytest.fixture(scope="module")
def many():
    data = growth(900)
    return data, lr.tobit(SLOPES, data, left=0)


@pytest.fixture(scope="module")
def schools():
    data = growth(150, (3, 6), schools=30)
    return data, lr.tobit(NESTED, data, left=0)


def test_random_effects_have_honest_errors(many):
    data, fit = many
    effects, truth = fit.random_effects(), data.groupby("id")[["level", "slope"]].first()
    assert list(effects) == ["factor", "level", "term", "estimate", "std_error"]
    assert list(effects.level) == 2 * list(truth.index)
    scores = ((effects.estimate - truth.to_numpy().T.ravel()) / effects.std_error).groupby(effects.term)
    assert [*scores.mean(), *scores.std()] == pytest.approx([0, 0, 1, 1], abs=0.12)


def test_with_few_long_groups_the_errors_include_that_of_their_mean():
    data = growth(6, (300, 301), spreads=(1, 0))
    effects = lr.tobit("y ~ t + x + (1 | id)", data, left=0).random_effects()
    assert list(effects.std_error) == pytest.approx([effects.estimate.std() / np.sqrt(6)] * 6, rel=0.05)


def test_predictions_for_the_population_allow_for_the_spread_at_each_time(many):
    at, new = many[1].tidy().set_index("term").estimate, pd.DataFrame({"t": [0.0, 3.0], "x": 0.0})
    level, slope = at["sd(Intercept)"], at["sd(t)"] * new.t
    spread = np.sqrt(at["sigma"] ** 2 + level**2 + slope**2 + 2 * at["cor(Intercept, t)"] * level * slope)
    expected = stats.norm.cdf((at["Intercept"] + at["t"] * new.t) / spread)
    assert list(many[1].predict(new, "probability")) == pytest.approx(expected)
    ahead, behind = (many[1].predict(many[0].assign(t=many[0].t + step), "observed") for step in (1e-4, -1e-4))
    assert many[1].margins(variables="t").estimate[0] == pytest.approx((ahead - behind).mean() / 2e-4, rel=1e-4)
    explained = many[1].predict().var(ddof=0)
    assert many[1].r_squared == pytest.approx(explained / many[0].latent.var(), rel=0.1)


@pytest.mark.parametrize("study", ["many", "schools"])
def test_intervals_for_a_known_group_cover(study, request):
    data, fit = request.getfixturevalue(study)
    means, values = (fit.predict_interval(given_group=True, new_value=new) for new in (False, True))
    again = data["mean"] + 0.7 * np.random.default_rng(1).normal(size=len(data))
    assert data["mean"].between(means.conf_low, means.conf_high).mean() == pytest.approx(0.95, abs=0.025)
    assert again.between(values.pred_low, values.pred_high).mean() == pytest.approx(0.95, abs=0.025)
    chances = fit.predict(kind="probability", given_group=True)
    assert (again > 0)[chances < 0.3].mean() == pytest.approx(chances[chances < 0.3].mean(), abs=0.03)


def test_a_prediction_for_a_group_adds_its_effects(schools):
    data, fit = schools
    effects = fit.random_effects().set_index(["term", "level"]).estimate
    pupils = data.school.astype(str) + ":" + data.pupil.astype(str)
    in_school = fit.predict() + data.school.map(effects["Intercept"])
    np.testing.assert_allclose(fit.predict(data.assign(pupil=-1), given_group="school"), in_school)
    own = pupils.map(effects["Intercept"]) + pupils.map(effects["t"]) * data.t
    np.testing.assert_allclose(fit.predict(data, given_group=True), in_school + own)
    with pytest.raises(lr.DataError, match="never saw"):
        fit.predict(data.assign(pupil=-1), given_group=True)
    assert fit.predict(data.assign(pupil=-1), given_group=True, unseen="nan").isna().all()
    with pytest.raises(lr.DataError, match="no random effects"):
        lr.tobit("y ~ t", data, left=0).predict(given_group=True)


@pytest.mark.parametrize("study", ["many", "schools"])
def test_imputed_values_are_like_the_hidden_ones(study, request):
    data, fit = request.getfixturevalue(study)
    hidden, drawn, means = data.y == 0, fit.impute(1), fit.impute(method="mean")
    assert (drawn[hidden] < 0).all()
    slope = np.polyfit(means[hidden], data.latent[hidden], 1)[0]
    assert (drawn.mean(), drawn.std(), slope) == pytest.approx((data.latent.mean(), data.latent.std(), 1), abs=0.13)
    assert drawn.groupby(data.id).mean().std() == pytest.approx(data.latent.groupby(data.id).mean().std(), rel=0.07)
    scores = (drawn - means)[hidden].groupby(data.id).sum()
    assert abs(scores.sum()) < 3 * np.sqrt((scores**2).sum())


def test_the_mean_of_a_row_alone_in_its_group_is_that_of_a_truncated_law():
    data = pd.concat([growth(30), pd.DataFrame({"id": [-1], "t": 2.0, "x": 1.0, "y": 0.0})], ignore_index=True)
    fit = lr.tobit(SLOPES, data.assign(y=np.exp(-data.y)), right=1, dist="lognormal")
    law = fit.distribution(data.tail(1), right=np.inf)
    expected = stats.lognorm(law.sigma[0], scale=np.exp(law.mu[0])).expect(lb=1, conditional=True)
    assert fit.impute(method="mean").iloc[-1] == pytest.approx(expected, rel=1e-4)


def test_partitions_change_neither_effects_nor_draws():
    data = growth(30)
    with dask.config.set(scheduler="sync"):
        one, other = (lr.tobit(SLOPES, rows, left=0) for rows in (data, dd.from_pandas(data, 3)))
        np.testing.assert_allclose(other.impute(1).compute(), one.impute(1), atol=1e-4)
        pd.testing.assert_frame_equal(other.random_effects(), one.random_effects(), atol=1e-4)


def test_a_saved_model_keeps_its_groups(tmp_path):
    data = growth(40, schools=8).astype({"school": str})
    fit = lr.tobit("y ~ t + (t | id) + (1 | school)", data, left=0)
    fit.save(tmp_path / "model.json")
    loaded = lr.load(tmp_path / "model.json")
    assert str(loaded) == str(fit)
    pd.testing.assert_frame_equal(loaded.random_effects(), fit.random_effects())
    for given_group in (False, True, "school"):
        one, other = (each.predict_interval(data, "observed", given_group=given_group) for each in (loaded, fit))
        pd.testing.assert_frame_equal(one, other)


def test_the_plot_shows_each_group_in_order(schools):
    ax = schools[1].plot.random_effects("t", ax=Figure().subplots())
    np.testing.assert_allclose(
        ax.lines[-1].get_ydata(), np.sort(schools[1].random_effects().query("term == 't'").estimate)
    )
    with pytest.raises(lr.DataError, match="term"):
        schools[1].plot.random_effects("t", "school")


def test_the_command_line(tmp_path, capsys):
    growth().to_csv(tmp_path / "rows.csv", index=False)
    main(["tobit", str(tmp_path / "rows.csv"), SLOPES, "--left", "0"])
    assert "cor(Intercept, t)" in capsys.readouterr().out


def test_a_variance_on_its_boundary_does_not_make_effects_certain():
    data = growth(20, spreads=(1, 0), seed=1).assign(t=lambda rows: rows.t + 2010)
    with pytest.warns(lr.LatentRegWarning, match="valid answer"):
        fit = lr.tobit("y ~ t + x + (t || id)", data, left=0)
    assert (fit.random_effects().std_error > 0).all()
    assert 0.2 < fit.predict_interval(given_group=True).std_error.mean() < 0.7  # a mean of five rows has 0.3


def test_the_interval_of_a_chance_between_two_limits_reaches_its_peak():
    random = np.random.default_rng(0)
    group = np.repeat(np.arange(60), 3)
    data = pd.DataFrame({"id": group, "y": random.normal(size=60)[group] + random.normal(size=180)})
    fit = lr.tobit("y ~ 1 + (1 | id)", data, left=-1.5, right=1.5)
    latent = fit.predict_interval(kind="latent", given_group=True)
    chance = fit.predict_interval(kind="probability", given_group=True)
    spans_middle = (latent.conf_low < 0) & (latent.conf_high > 0)
    assert spans_middle.any()
    np.testing.assert_allclose(chance.conf_high[spans_middle], 2 * stats.norm.cdf(1.5 / fit.sigma) - 1)


def test_robust_errors_of_spreads_from_a_few_groups_are_at_least_the_models():
    random = np.random.default_rng(0)
    group = np.repeat(np.arange(8), 20)  # effects of two values have the lightest tails, and the least sandwich
    data = pd.DataFrame({"id": group, "y": 2.0 * (group % 2) + random.normal(size=160)})
    plain, robust = (lr.tobit("y ~ 1 + (1 | id)", data, left=0, vcov=kind).tidy() for kind in ("hessian", "robust"))
    is_spread = plain.term == "sd(Intercept)"
    assert robust.std_error[is_spread].item() == pytest.approx(plain.std_error[is_spread].item(), rel=0.02)
