"""What a fit for each group gives: tests across many analytes, averages, summaries, imputations, and saving."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from support import quietly, world

import latentreg as lr
from latentreg.cli import main

DATA = world(600)
PAY = {"right": 8, "dist": "lognormal"}


def analytes(count, changes=0.0, seed=0):
    random, treated = np.random.default_rng(seed), np.arange(12) // 6
    logs = random.normal(size=(count, 12)) + random.normal(0.5, 1, (count, 1)) + np.outer(changes, treated)
    return pd.DataFrame({"analyte": np.arange(logs.size) // 12, "treated": np.tile(treated, count), "y": logs.ravel()})


def screened(data, **options):
    with quietly():
        return lr.by_group(lr.tobit, "y ~ treated", data, by="analyte", left=0, **options)


def slopes(groups, **options):
    table = groups.tidy(**options)
    return table[table.term == "treated"].set_index("analyte")


def test_adjusted_p_values_are_those_of_each_term_alone():
    groups = screened(analytes(40, np.linspace(0, 4, 40)))
    table = slopes(groups, adjust="fdr")
    np.testing.assert_allclose(table.p_adjusted, stats.false_discovery_control(table.p_value))
    count, ordered = len(table), np.sort(table.p_value)
    holm = [min(max(ordered[j] * (count - j) for j in range(i + 1)), 1) for i in range(count)]
    np.testing.assert_allclose(np.sort(slopes(groups, adjust="holm").p_adjusted), holm)
    np.testing.assert_allclose(slopes(groups, adjust="bonferroni").p_adjusted, np.minimum(table.p_value * count, 1))
    assert "p_adjusted" not in groups.tidy()
    with pytest.raises(lr.DataError, match="adjust='bh'"):
        groups.tidy(adjust="bh")


def test_a_screen_keeps_its_false_discovery_rate():
    table = slopes(screened(analytes(800, 4.0 * (np.arange(800) < 200))), adjust="fdr")
    found = table.index[table.p_adjusted < 0.05]
    assert len(found) > 180 and np.mean(found >= 200) <= 0.05
    assert table.p_value.notna().all()


@pytest.mark.parametrize("arm", [0, 1])
def test_an_analyte_detected_in_one_arm_gets_the_likelihood_ratios_p_value(arm):
    seen = np.array([1.2, 0.7, 2.1, 1.6, 0.9, 1.4])
    data = pd.DataFrame({"analyte": 0, "treated": np.repeat([arm, 1 - arm], 6), "y": np.append(seen, np.zeros(6))})

    def deviance(theta):
        law = stats.norm(theta[0], np.exp(theta[1]))
        return -2 * (law.logpdf(seen).sum() + 6 * law.logcdf(0))

    ratio = optimize.minimize(deviance, [0, 0]).fun + 2 * stats.norm(seen.mean(), seen.std()).logpdf(seen).sum()
    row = slopes(screened(data)).iloc[0]
    assert np.isnan(row.estimate) and row.p_value == pytest.approx(
        stats.f.sf(10 * np.expm1(ratio / 12), 1, 10), rel=1e-5
    )
    assert slopes(screened(data, small_sample=False)).p_value.item() == pytest.approx(stats.chi2.sf(ratio, 1), rel=1e-5)
    with quietly():
        logged = lr.by_group(
            lr.tobit, "y ~ treated", data.assign(y=np.exp(data.y)), by="analyte", left=1, dist="lognormal"
        )
    assert slopes(logged).p_value.item() == pytest.approx(row.p_value, rel=1e-5)


@pytest.mark.parametrize(("formula", "options"), [("y ~ treated | batch", {}), ("y ~ treated", {"cluster": "batch"})])
def test_no_likelihood_ratio_is_given_where_it_would_not_hold(formula, options):
    data = DATA.assign(analyte=0, treated=DATA.works * 1, batch=DATA.region, y=DATA.latent.mask(DATA.works, 0))
    with quietly():
        groups = lr.by_group(lr.tobit, formula, data, by="analyte", left=0, **options)
    assert np.isnan(slopes(groups).p_value.item())


def test_a_column_or_group_without_non_detects_fits(tmp_path):
    data = DATA.assign(zinc=np.exp(DATA.latent).round(4))
    data["lead"] = data.zinc.astype(str).mask((data.zinc < 0.5) & (data.g != "a"), "<0.5")
    data.to_csv(tmp_path / "wide.csv")
    assert lr.by_group(lr.tobit, "lead ~ x", data, by="g", dist="lognormal").status.ok.all()  # and without a warning
    for column, table, rows in (
        ("zinc", data, data),
        ("zinc", tmp_path / "wide.csv", data),
        ("lead", *[data[data.g == "a"]] * 2),
    ):
        with pytest.warns(lr.LatentRegWarning, match="No row is censored"):
            fit = lr.tobit(f"{column} ~ x", table, dist="lognormal")
        np.testing.assert_allclose(fit.params, np.polyfit(rows.x, np.log(rows.zinc), 1)[::-1])
    with pytest.raises(lr.DataError, match="pile up at"):
        lr.tobit("y ~ x", data)
    with pytest.raises(lr.DataError, match="no default limit"):
        lr.tobit("zinc ~ x", data.drop(columns="lead"))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("margins", {}),
        ("margins", {"kind": "probability", "right": "2 + weight", "by": "works", "weights": "count"}),
        ("average_prediction", {"kind": "median", "at": {"x": [0, 1]}}),
        ("describe", {"statistics": ["mean", "gini"], "upper": 200}),
    ],
)
def test_tables_are_those_of_the_separate_fits(method, options):
    fits = {key: lr.tobit("pay ~ x", rows, **PAY) for key, rows in DATA.groupby("g")}
    expected = pd.concat([getattr(fit, method)(**options) for fit in fits.values()], ignore_index=True)
    for data in (DATA, dd.from_pandas(DATA, 2)):
        table = getattr(lr.by_group(lr.tobit, "pay ~ x", data, by="g", **PAY), method)(**options)
        assert table.g.tolist() == np.repeat(list(fits), len(table) // 3).tolist()
        pd.testing.assert_frame_equal(table.drop(columns="g"), expected, rtol=1e-6)


def test_averages_take_arrays_and_other_rows_and_one_kind_for_all():
    data = DATA.assign(lod=np.where(DATA.g == "a", DATA["count"] / 4, 0.5))
    data = data.assign(v=data.latent.clip(data.lod), nd=data.latent < data.lod)
    groups = lr.by_group(lr.tobit, "v ~ x", data, by="g", left_censored="nd")
    np.testing.assert_allclose(groups.margins().estimate, [fit.params["x"] for fit in groups.fits.values()])
    by_array = groups.average_prediction(weights=data.weight.to_numpy())
    pd.testing.assert_frame_equal(by_array, groups.average_prediction(weights="weight"))
    rows = data[data.g == "b"].head(20)
    assert groups.average_prediction(data=rows).estimate.item() == pytest.approx(groups["b"].predict(rows).mean())
    with pytest.raises(lr.DataError, match="'z'"):
        groups.margins(variables="z")


def test_a_known_mean_above_the_cap_holds_for_its_own_rows():
    groups, capped = lr.by_group(lr.tobit, "pay ~ x", DATA, by="g", **PAY), DATA.pay == 8
    means = DATA.g.map({"a": 12, "b": 20, "c": 15})
    filled = groups.impute(1, mean_above=means, upper=60)
    np.testing.assert_allclose(filled[capped].groupby(DATA.g).mean(), [12, 20, 15])
    assert filled.max() <= 60
    np.testing.assert_allclose(groups.describe("mean", mean_above=means).estimate, filled.groupby(DATA.g).mean(), 1e-6)
    for each in groups.imputations(2, 1, mean_above=18):
        assert each[capped].mean() == pytest.approx(18)
    with pytest.warns(lr.LatentRegWarning, match="several groups"):
        shared = groups.describe("mean", mean_above=18).set_index("g").estimate
    sizes = DATA.g.value_counts()
    assert shared @ sizes == pytest.approx(DATA.pay.mask(capped, 18).sum())
    above = (shared * sizes - DATA.pay.mask(capped, 0).groupby(DATA.g).sum()) / capped.groupby(DATA.g).sum()
    assert np.ptp(above) > 0.5


@pytest.mark.parametrize(
    "labels",
    [["a", "b", "c"], [1, 2.5, np.inf], pd.date_range("2020", periods=3), pd.date_range("2020", periods=3).date],
    ids=["text", "numbers", "times", "dates"],
)
def test_saved_groups_come_back_whole(labels, tmp_path):
    data = DATA.assign(key=DATA.g.map(dict(zip("abc", labels, strict=True))), arm=DATA.z > 1)
    data.loc[(data.g == "a") & data.works, "y"] = 0  # no fit
    data.loc[(data.g == "b") & data.arm, "y"] = 0  # unbounded
    with quietly():
        groups = lr.by_group(lr.tobit, "y ~ x + arm", data, by=["key", "works"], left=0, right=2.5)
        groups.save(tmp_path / "groups.json")
        lr.load(tmp_path / "groups.json").save(tmp_path / "again.json")
        loaded = lr.load(tmp_path / "again.json")
        assert not groups.status.ok.all() and groups.tidy().query("term != 'sigma'").p_value.notna().all()
        pd.testing.assert_frame_equal(loaded.status, groups.status)
        pd.testing.assert_frame_equal(loaded.tidy(adjust="fdr"), groups.tidy(adjust="fdr"))
        pd.testing.assert_series_equal(loaded.predict(data, "observed"), groups.predict(kind="observed"))
        pd.testing.assert_series_equal(loaded.impute(1, data=data), groups.impute(1))
    assert loaded[labels[2], True].summary() == groups[labels[2], True].summary()
    with pytest.raises(lr.DataError, match="holds no data rows"):
        loaded.margins()


def test_the_command_line(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    def table(name, *arguments):
        return pd.DataFrame(json.loads(run(*arguments, "--json"))[name])

    monkeypatch.chdir(tmp_path)
    DATA.assign(known=10 + DATA.region).to_csv("d.csv", index=False)
    model = ("d.csv", "pay ~ x", "--right", "8", "--dist", "lognormal")
    fit, groups = lr.tobit("pay ~ x", DATA, **PAY), lr.by_group(lr.tobit, "pay ~ x", DATA, by="region", **PAY)
    printed = table("parameters", "tobit", *model, "--by", "region", "--adjust", "fdr", "--save", "g.json")
    np.testing.assert_allclose(printed.p_adjusted.astype(float), groups.tidy(adjust="fdr").p_adjusted)
    run("predict", "g.json", "d.csv", "--output", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, groups.predict())
    np.testing.assert_allclose(table("margins", "margins", "g.json", "d.csv").estimate, groups.margins().estimate)
    asked = ("describe", *model, "--statistics", "gini,top1", "--by", "region", "--mean-above", "known")
    known = {"statistics": ["gini", "top1"], "mean_above": 10 + DATA.region}
    np.testing.assert_allclose(table("statistics", *asked).conf_high, fit.describe(by="region", **known).conf_high)
    np.testing.assert_allclose(
        table("statistics", *asked, "--separately").conf_high, groups.describe(**known).conf_high
    )
    for source, result in ((model, fit), (("g.json", "d.csv"), groups)):
        run("impute", *source, "--imputations", "3", "--seed", "1", "--upper", "50", "--output", "m.csv")
        written = pd.read_csv("m.csv")
        np.testing.assert_allclose(written.filter(like="pay_imputed_").T, result.imputations(3, 1, upper=50))
        assert written.is_imputed.equals(DATA.pay == 8)


@pytest.mark.parametrize("small_sample", [None, True, False])
@pytest.mark.parametrize("terms", ["x", "x + C(kind)"])
def test_the_table_of_all_groups_holds_each_separate_fits_own(small_sample, terms):
    random, rows = np.random.default_rng(0), 360
    data = pd.DataFrame({"x": random.normal(50, 1, rows), "kind": np.arange(rows) % 12, "g": np.arange(rows) // 60})
    data["y"] = np.minimum(data.x + random.normal(size=rows) - 10 * (data.g == 2), 51.3)  # one group is not censored
    options = {"right": 51.3, "small_sample": small_sample}
    with quietly():
        table = lr.by_group(lr.tobit, f"y ~ {terms}", data, by="g", **options).tidy(0.9)
        separate = [lr.tobit(f"y ~ {terms}", rows, **options).tidy(0.9) for _, rows in data.groupby("g")]
    pd.testing.assert_frame_equal(table.drop(columns="g"), pd.concat(separate, ignore_index=True), rtol=1e-6)
