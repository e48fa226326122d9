"""Effects, potential outcomes and imputed values in the selection family, against a known truth."""

import json

import numpy as np
import pytest
from choices import CAP, choices, fit_choice
from support import assert_same_fit, estimate_of, quietly

import latentreg as lr
from latentreg.cli import main

DATA, LARGE = choices(), choices(20_000, seed=3)
GAIN, TREATED = LARGE.y1 - LARGE.y0, LARGE.d == 1


def near(table, truth):
    return (np.abs(table.estimate - truth) < 3 * table.std_error).all()


@pytest.mark.parametrize("name", ["switching", "switching, capped"])
def test_switching_recovers_the_gains_and_each_potential_outcome(name):
    fit = fit_choice(name, LARGE)
    effects = fit.treatment_effects()
    assert list(effects.effect) == ["average", "on the treated", "on the untreated"]
    assert near(effects, [GAIN.mean(), GAIN[TREATED].mean(), GAIN[~TREATED].mean()])
    assert near(fit.tidy().tail(4), [0.8, 1.2, -0.3, 0.5])
    for level in (0, 1):
        truth = LARGE[f"y{level}"]
        assert near(fit.average_prediction(f"outcome{level}", data=LARGE[["x", "g"]]), truth.mean())
        for suffix, rows in (("if_treated", TREATED), ("if_untreated", ~TREATED)):
            assert near(fit.average_prediction(f"outcome{level}_{suffix}", data=LARGE[rows]), truth[rows].mean())
    own = fit.predict(kind="outcome1").where(TREATED, fit.predict(kind="outcome0"))
    np.testing.assert_allclose(fit.predict(), own)


def test_effects_on_a_lognormal_outcome_are_in_its_own_units():
    fit = lr.switching(
        "pay ~ x + g", LARGE.assign(pay=np.exp(LARGE.switched / 2)), selection="d ~ x + z", dist="lognormal"
    )
    gain = np.exp(LARGE.y1 / 2) - np.exp(LARGE.y0 / 2)
    assert near(fit.treatment_effects(), [gain.mean(), gain[TREATED].mean(), gain[~TREATED].mean()])


def test_an_interacting_treatment_has_effects_that_are_combinations_of_its_coefficients():
    fit = fit_choice("etregress, capped", DATA)
    means = [DATA.x.mean(), DATA.x[DATA.d == 1].mean(), DATA.x[DATA.d == 0].mean()]
    expected = fit.combination([f"d + {float(mean)!r} * x:d" for mean in means])
    for column in ("estimate", "std_error"):
        assert list(fit.treatment_effects()[column]) == pytest.approx(list(expected[column]), rel=1e-5)
    assert len(fit.treatment_effects(by="g")) == 9
    gap = fit.predict(DATA[["x"]], "outcome1") - fit.predict(DATA[["x"]], "outcome0")
    assert list(gap) == pytest.approx(list(fit.params["d"] + fit.params["x:d"] * DATA.x))


def test_the_margin_of_a_treatment_on_a_capped_outcome_is_that_of_assigning_it():
    fit = fit_choice("etregress, capped", LARGE)
    untreated = LARGE.shifted - LARGE.d * (1 + 0.5 * LARGE.x)
    gain = np.minimum(untreated + 1 + 0.5 * LARGE.x, CAP) - np.minimum(untreated, CAP)
    assert near(fit.margins("observed", variables="d"), gain.mean())


@pytest.mark.parametrize("name", ["etregress", "switching, capped"])
def test_the_margin_of_a_treatment_is_its_average_effect(name):
    fit = fit_choice(name, DATA, sampling_weights="weight")
    for at in (None, "means"):
        margin, average = fit.margins(variables="d", at=at).iloc[0], fit.treatment_effects(at=at).iloc[0]
        assert margin.contrast == "1 - 0"
        assert [margin.estimate, margin.std_error] == pytest.approx([average.estimate, average.std_error])


@pytest.mark.parametrize("name", ["etregress", "switching"])
@pytest.mark.parametrize("values", [(False, True), ("no", "yes"), (0.0, 1.0)])
def test_a_treatment_may_be_written_in_any_usual_way(name, values, tmp_path):
    data, plain = DATA.assign(d=np.where(DATA.d, *values[::-1])), fit_choice(name, DATA)
    fit = fit_choice(name, data)
    fit.save(tmp_path / "fit.json")
    loaded, expected = lr.load(tmp_path / "fit.json"), plain.treatment_effects(level=0.9)
    for effects in (
        fit.treatment_effects(level=0.9),
        loaded.treatment_effects(level=0.9),
        loaded.treatment_effects(data=data, level=0.9),
    ):
        np.testing.assert_allclose(effects.iloc[:, 1:], expected.iloc[:, 1:], rtol=1e-6)
    assert list(loaded.predict(DATA[["x", "g"]], "outcome1")) == pytest.approx(list(plain.predict(kind="outcome1")))


def test_a_level_that_one_regime_lacks_leaves_only_its_counterfactual_unknown():
    data = DATA.assign(g=DATA.g.mask((DATA.d == 1) & (DATA.firm < 6), "only treated"))
    with quietly():
        fit = fit_choice("switching, capped", data)
        assert fit.predict().notna().all() and fit.impute(0).notna().all()
        assert (fit.predict(kind="outcome0").isna() == (data.g == "only treated")).all()
        assert list(fit.treatment_effects().estimate.isna()) == [True, True, False]


def test_switching_names_each_equation():
    fit = fit_choice("switching", DATA)
    assert fit.params["outcome 1.x"] == estimate_of(fit, "x", "outcome 1").estimate
    assert fit.tests["Overall"].df == 6
    assert fit.wald_test("x").statistic == pytest.approx(fit.wald_test("outcome 0.x = outcome 1.x = 0").statistic)
    assert fit.wald_test("outcome 1.x = outcome 0.x").p_value < 1e-6
    assert fit.distribution().mean() == pytest.approx(fit.predict().to_numpy())
    assert "on the treated" in str(fit) and f"{DATA.d.sum()} treated" in str(fit)


@pytest.mark.parametrize(
    ("name", "truth"),
    [("top code", "wage"), ("brackets", "wage"), ("etregress, capped", "shifted"), ("switching, capped", "switched")],
)
def test_imputed_values_and_summaries_recover_the_hidden_outcome(name, truth):
    fit, truth = fit_choice(name, LARGE), LARGE[truth]
    drawn, means = fit.impute(0, flag=True), fit.impute(method="mean")
    values, hidden = drawn.iloc[:, 0], drawn.imputed
    assert (values.isna() == truth.isna()).all() and (values == truth)[~hidden & truth.notna()].all()
    for rows in (hidden, hidden & (LARGE.z < 0)):  # a draw that ignored the selection would miss where it is strict
        assert [values[rows].mean(), means[rows].mean()] == pytest.approx([truth[rows].mean()] * 2, abs=0.06)
    assert values[hidden].std() == pytest.approx(truth[hidden].std(), rel=0.055)  # three standard errors
    assert near(fit.describe(["mean", "sd", "p95"]), [truth.mean(), truth.std(), truth.quantile(0.95)])


def test_the_mean_that_selected_rows_record():
    fit = fit_choice("top code", LARGE)
    assert near(fit.average_prediction("truncated", data=LARGE[TREATED]), LARGE.capped.mean())
    assert near(fit.average_prediction("truncated", data=LARGE[TREATED], right=np.inf), LARGE.wage.mean())
    assert near(fit.average_prediction("observed"), LARGE.capped.fillna(0).mean())
    assert near(fit.average_prediction("latent"), LARGE.y1.mean())


def test_groups_and_the_command_line(tmp_path, capsys):
    data = DATA.assign(half=DATA.firm % 2)
    groups = lr.by_group(lr.switching, "switched ~ x + g", data, by="half", selection="d ~ x + z")
    assert_same_fit(groups[1], fit_choice("switching", data[data.half == 1]))
    DATA.to_csv(path := tmp_path / "choices.csv", index=False)
    arguments = ["etregress", str(path), "shifted ~ x * d", "--selection", "d ~ x + z", "--json"]
    assert main(arguments) == 0
    printed = json.loads(capsys.readouterr().out)
    expected = fit_choice("etregress", DATA).treatment_effects()
    assert [row["estimate"] for row in printed["treatment_effects"]] == pytest.approx(list(expected.estimate))
