"""The check of claimed limits against the data: what it refuses, what it mends, and what it leaves alone."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import assert_same_fit, base, quietly, real, world

import latentreg as lr
from latentreg.sklearn import TobitRegressor


def payroll(n=3000):
    """The cap is 1,500 for four years, and then 2,500."""
    random = np.random.default_rng(3)
    data = pd.DataFrame({"x": random.normal(size=n), "year": random.integers(2016, 2024, n)})
    data["true"] = np.exp(7 + 0.5 * data.x + random.normal(0, 0.5, n))
    data["cap"] = np.where(data.year < 2020, 1500.0, 2500.0)
    return data.assign(pay=np.minimum(data.true, data.cap), one_cap=np.minimum(data.true, 2500))


def laboratory():
    conc = np.random.default_rng(1).lognormal(size=400).round(2)
    return pd.DataFrame({"true": conc, "conc": np.where(conc < 0.6, np.nan, conc), "below": conc < 0.6})


SOURCES = pytest.mark.parametrize(
    "source", [lambda d: d, lambda d: dd.from_pandas(d, npartitions=7)], ids=["pandas", "dask"]
)


@SOURCES
@pytest.mark.parametrize("early", [np.nan, 15_000])
@pytest.mark.parametrize("decimals", [9, -1])
def test_a_cap_that_is_missing_or_wrong_in_some_rows(source, early, decimals):
    data = payroll().assign(pay=lambda d: d.pay.round(decimals), cap=lambda d: d.cap.mask(d.year < 2020, early))
    with pytest.raises(lr.DataError, match=f"{(data.pay[data.year < 2020] == 1500).sum()} rows pile up at 1500"):
        lr.tobit("pay ~ x", source(data), right="cap")


@SOURCES
@pytest.mark.parametrize("term", ["C(year)", "year", "x:C(year)"])
def test_a_pile_within_levels(source, term):
    data = payroll()
    data.loc[data.year.idxmin(), "pay"] = 1700  # a stray hides nothing
    with pytest.raises(lr.DataError, match=r"is 201\d, \d+ rows pile up at 1500"):
        lr.tobit(f"pay ~ x + {term}", source(data), right=2500)


def test_a_pile_that_no_regressor_explains_is_noted():
    with pytest.warns(lr.LatentRegWarning, match="pile up at 1500"):
        lr.tobit("pay ~ x", payroll(), right=2500)


def test_an_infinite_limit_says_that_a_pile_is_exact(tmp_path):
    data = payroll().assign(cap=lambda d: d.cap.mask(d.year < 2020, np.inf))
    expected = lr.intreg("pay + upper ~ C(year)", data.assign(upper=data.pay.where(data.pay < 2500)))
    assert_same_fit(lr.tobit("pay ~ C(year)", data, right="cap"), expected)
    data = base(500).assign(y=lambda d: d.y.clip(upper=2))
    fit = lr.tobit("y ~ x", data, left=-np.inf, right=2)
    assert_same_fit(fit, lr.intreg("y + upper ~ x", data.assign(upper=data.y.where(data.y < 2))))
    fit.save(tmp_path / "fit.json")
    pd.testing.assert_series_equal(
        lr.load(tmp_path / "fit.json").predict(data, kind="observed"), fit.predict(kind="observed")
    )


OTHER_END = {
    "tobit": lambda d, **more: lr.tobit("y ~ x", d, left=0, **more),
    "flag": lambda d, **more: lr.tobit("y ~ x", d, left_censored=d.y == 0, **more),
    "truncreg": lambda d, **more: lr.truncreg("y ~ x", d, left=0, **more),
    "ivtobit": lambda d, **more: lr.ivtobit("y ~ x", d, left=0, endogenous="x", instruments="z", **more),
    "quantile": lambda d, **more: lr.censored_quantile("y ~ x", d, left=0, vcov="none", **more),
    "pareto": lambda d, **more: lr.pareto_tail("y ~ 1", d, threshold=1.5, **more),
    "sklearn": lambda d, **more: TobitRegressor(left=0, **more).fit(d[["x"]], d.y),
}


@pytest.mark.parametrize("model", OTHER_END)
def test_every_model_looks_at_the_end_without_a_limit(model):
    data = base(600).assign(y=lambda d: d.y.clip(upper=2.5), z=lambda d: d.x + np.sin(d.index))
    with pytest.raises(lr.DataError, match=rf"{(data.y == 2.5).sum()} rows pile up at 2.5.*right=2.5.*right=inf"):
        OTHER_END[model](data)
    with quietly():
        OTHER_END[model](data, right=np.inf)


WITHOUT_TOP_CODES = {
    "hurdle": lambda d, **more: lr.hurdle("y ~ x", d.fillna({"y": 0}), left=0, dist="lognormal", **more),
    "heckman": lambda d, **more: lr.heckman("log(y) ~ x", d, selection="~ x + z", **more),
    "twostep": lambda d, **more: lr.heckman("y ~ x", d, selection="works ~ x + z", method="twostep", **more),
}


@pytest.mark.parametrize("model", WITHOUT_TOP_CODES)
def test_a_two_equation_model_refuses_a_top_code_that_it_was_not_told_of(model):
    data = world().assign(y=lambda d: np.exp(d.wage).clip(upper=8))
    advice = "pass right=2.079" if model == "heckman" else "pass right=8"
    with pytest.raises(lr.DataError, match=f"{(data.y == 8).sum()} rows pile up.*{advice}.*right=inf"):
        WITHOUT_TOP_CODES[model](data)
    with quietly():
        assert WITHOUT_TOP_CODES[model](data, right=np.inf).nobs == len(data)


def test_a_selection_model_checks_only_the_selected_rows():
    data = world()
    fit = lr.heckman("wage ~ x", data, selection="works ~ x + z")
    assert_same_fit(lr.heckman("wage ~ x", data.fillna({"wage": -999}), selection="works ~ x + z"), fit)
    with pytest.raises(lr.DataError, match="holds -999"):
        lr.heckman("wage ~ x", data.fillna({"wage": -999}), selection="~ x + z")
    with pytest.raises(lr.DataError, match='needs method="ml"'):
        lr.heckman("wage ~ x", data, selection="~ x + z", right=3, method="twostep")


def test_frequency_weights_count_towards_a_pile():
    rows = base(2000).assign(y=lambda d: d.y.clip(upper=2.5).round(1))
    with pytest.raises(lr.DataError, match=f"{(rows.y == 2.5).sum()} rows pile up at 2.5"):
        lr.tobit("y ~ 1", rows.y.value_counts().reset_index(), left=0, frequency_weights="count")


def test_rows_that_are_left_out_neither_show_nor_hide_a_pile():
    data = payroll()
    with pytest.raises(lr.DataError, match="pile up at 1500"):
        lr.tobit("pay ~ x", data.assign(x=data.x.where(data.year < 2020)), right=2500)
    late = lr.tobit("pay ~ x + C(year)", data.assign(x=data.x.where(data.year >= 2020)), right=2500)
    assert late.n_right == (data.pay == 2500).sum()


def test_large_data_are_screened_and_then_counted():
    data = base(200_000).assign(y=lambda d: d.y.clip(upper=4.5))
    with pytest.raises(lr.DataError, match=f"{(data.y == 4.5).sum():,} rows pile up at 4.5"):
        lr.tobit("y ~ x", data, left=0)
    data.loc[100, "y"] = 999_999
    with pytest.raises(lr.DataError, match="999999 in 1 row"):
        lr.tobit("y ~ x", data, left=0, right=4.5)
    data.loc[100, "y"] = 1.25
    with pytest.raises(lr.DataError, match=r"holds 1\.25"):
        lr.tobit("y ~ x", data, left=0, right=4.5, right_censored=(data.y == 4.5) | (data.index == 100))


def test_groups_fitted_together_are_checked_as_they_are_alone():
    data = base(2400).assign(group=lambda d: d.index % 8, y=lambda d: d.y.round(2))
    data["y"] = data.y.mask(data.group == 1, data.y.clip(upper=2))
    data.loc[[2, 10], "y"] = -9
    data.loc[(data.group == 3) & (data.y == 0), "y"] = 1e-16
    with quietly():
        groups = lr.by_group(lr.tobit, "y ~ x", data, by="group", left=0)
    assert list(groups.status.ok) == [True, False, False, *[True] * 5]
    assert groups[3].n_left == (data.y[data.group == 3] < 1e-9).sum()


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: random.poisson(0.4, 3000),
        lambda random: random.negative_binomial(0.5, 0.2, 3000),
        lambda random: random.choice(5, 3000, p=[0.6, 0.1, 0.1, 0.1, 0.1]),
        lambda random: (
            (random.lognormal(6, 0.6, 3000) / (unit := random.choice([1, 10, 50, 100], 3000))).round() * unit
        ),
    ],
)
def test_counts_scales_and_heaps_are_no_piles(draw):
    random = np.random.default_rng(0)
    y = draw(random)
    cap = np.sort(y)[-60]
    fit = lr.tobit("y ~ C(g)", {"y": y, "g": random.integers(0, 20, len(y))}, right=cap)
    assert (fit.n_left, fit.n_right) == (0, (y >= cap).sum())


def test_a_real_top_code_is_found_among_larger_heaps():
    with pytest.raises(lr.DataError, match="64 rows pile up at 1923"):
        lr.tobit("earnings ~ educ", real("cps91"), right=19230)


@SOURCES
@pytest.mark.parametrize(("outcome", "limit"), [("pay", "cap"), ("log(pay)", "log_cap")])
def test_rounded_values_reach_limits_that_were_not_rounded(source, outcome, limit):
    data = payroll()
    prices = np.random.default_rng(0).uniform(1, 1.3, len(data))
    data = data.assign(pay=(data.pay / prices).round(2), cap=data.cap / prices, capped=data.true >= data.cap)
    data["log_cap"] = np.log(data.cap)
    expected = lr.tobit(f"{outcome} ~ x", data, right=limit, right_censored="capped")
    assert_same_fit(lr.tobit(f"{outcome} ~ x", source(data), right=limit), expected)


def test_rows_that_crowd_short_of_their_own_limits():
    data = payroll().assign(cap=np.random.default_rng(0).uniform(1500, 2500, 3000))
    with pytest.raises(lr.DataError, match="just short of their right limits"):
        lr.tobit("pay ~ x", data.assign(pay=np.minimum(data.true, data.cap - 1).round()), right="cap")


def test_a_count_of_one_has_not_reached_a_limit_below_it():
    counts = np.random.default_rng(0).zipf(2, 2000).clip(max=np.arange(2000) + 100)
    for limit in (0.5, 0.9):
        assert lr.tobit("y ~ 1", {"y": np.append(counts, [0] * 500)}, left=limit, dist="lognormal").n_left == 500


@SOURCES
@pytest.mark.parametrize("unit", [1, 1e-15])
def test_noise_at_zero_is_judged_by_the_size_of_the_outcome(source, unit, tmp_path):
    data = base(300)
    noisy = data.assign(y=unit * (data.y + np.resize([0, 6e-17, 3e-14], 300)))
    fit = lr.tobit("y ~ x", source(noisy), left=0)
    assert fit.n_left == (data.y == 0).sum()
    fit.save(tmp_path / "fit.json")
    assert ((lr.load(tmp_path / "fit.json").impute(data=noisy, method="mean") < 0) == (data.y == 0)).all()


def test_which_rows_reach_a_limit_does_not_depend_on_the_partitions():
    data = base(300).assign(y=lambda d: 1e6 + np.minimum(d.latent, 1)).sort_values("y", ignore_index=True)
    for partitions in (1, 60):
        fit = lr.tobit("y ~ x", dd.from_pandas(data, npartitions=partitions), right=1e6 + 1)
        assert fit.n_right == (data.latent >= 1).sum()


@pytest.mark.parametrize("outcome", ["pay", "log(pay)"])
@pytest.mark.parametrize("code", [99_999_999, 9998])
def test_a_code_for_missing_beyond_the_cap(outcome, code):
    data = payroll().assign(pay=lambda d: d.one_cap.mask(d.index % 40 == 0, code))
    with pytest.raises(lr.DataError, match=f"holds {code} in 75 rows.*--missing {code}"):
        lr.tobit(f"{outcome} ~ x", data, right=2500 if outcome == "pay" else np.log(2500))


def test_codes_next_to_the_limit_or_at_an_end_without_one():
    age = np.random.default_rng(0).normal(70, 12, 2000).round().clip(max=90)
    with pytest.raises(lr.DataError, match="holds 99 in 20 rows"):
        lr.tobit("age ~ 1", {"age": np.where(np.arange(2000) < 20, 99, age)}, right=90)
    with pytest.raises(lr.DataError, match="holds -9 in 3 rows"):
        lr.tobit("age ~ 1", {"age": np.where(np.arange(2000) < 3, -9, age)}, right=90)


def test_flags_that_contradict_their_limit():
    data = payroll().assign(capped=lambda d: d.true >= 2500)
    for formula, limit, flag, message in (
        ("log(one_cap) ~ x", 2500, data.capped, r"holds 7\.824.*limit of 2500"),
        ("one_cap ~ x", np.log(2500), data.capped, r"beyond 7\.824"),
        ("one_cap ~ x", 1500, data.capped, "beyond 1500"),
        ("one_cap ~ x", 2500, ~data.capped, "does not reach"),
        ("one_cap ~ x", None, data.capped & (data.year > 2019), "pile up at 2500.*not flagged"),
    ):
        with pytest.raises(lr.DataError, match=message):
            lr.tobit(formula, data, right=limit, right_censored=flag)


@pytest.mark.parametrize("held", [0, 0.3, np.nan, -9])
def test_a_flagged_row_may_hold_a_substitute(held):
    data = laboratory()
    expected = lr.tobit("conc ~ 1", data.assign(conc=data.conc.fillna(0.6)), left_censored="below")
    assert_same_fit(
        lr.tobit("conc ~ 1", data.assign(conc=data.conc.fillna(held)), left_censored="below", left=0.6), expected
    )


@SOURCES
def test_blanks_where_the_non_detects_should_be(source):
    data = laboratory().assign(limit=0.6, limit_if_blank=lambda d: np.where(d.below, 0.6, np.nan))
    for options in ({"left": 0.6}, {"left": "limit"}, {"left": "limit_if_blank"}, {"left_censored": "below"}):
        with pytest.raises(lr.DataError, match=f"{data.below.sum()} .*left"):
            lr.tobit("conc ~ 1", source(data), dist="lognormal", **options)


def test_one_laboratory_of_two_leaves_blanks():
    one = laboratory().assign(limit=0.6)
    data = pd.concat([one, one.assign(limit=1.0, conc=one.true.clip(lower=1))], ignore_index=True)
    with pytest.raises(lr.DataError, match=r"blank in \d+ rows.*limit of 0\.6"):
        lr.tobit("conc ~ 1", data, left="limit", dist="lognormal")


def test_values_that_are_missing_at_random_are_left_out():
    data = payroll().assign(pay=lambda d: d.true.clip(upper=d.true.nlargest(3).min()).mask(d.index % 4 == 0))
    assert lr.tobit("pay ~ x", data, right=data.pay.max(), dist="lognormal").nobs == 2250
    flagged = data.assign(pay=data.one_cap.mask(data.index % 4 == 0), capped=data.true >= 2500)
    assert lr.tobit("pay ~ x", flagged, right_censored="capped").nobs == 2250


EXACT = ["1.9", "0.7 J", "2.6", "4", "1.1J"]
BELOW = ["BLQ", "bql", "<LLOQ", "< RL", "n.d.", "0.5 U", "0,5UJ", "<0.5 U", "ND (0.5)", "ND<0.5", "<LOQ (0.5)"]


@pytest.mark.parametrize("cell", [*BELOW, ">ULOQ", "ALQ", "TNTC", ">ULOQ (5)"])
def test_marks_as_laboratories_write_them(cell):
    exact, (low, high) = [1.9, 0.7, 2.6, 4, 1.1], (np.nan, 0.5) if cell in BELOW else (5, np.nan)
    expected = lr.intreg("low + high ~ 1", {"low": [*exact, low, low], "high": [*exact, high, high]})
    limits = {} if "5" in cell else {"left": 0.5, "right": 5}
    assert_same_fit(lr.tobit("conc ~ 1", {"conc": [*EXACT, cell, cell]}, **limits), expected)


def test_marks_for_different_limits_do_not_share_one():
    assert lr.tobit("conc ~ 1", {"conc": [*EXACT, "ND", "<LOD"]}, left=0.1).n_left == 2
    data = {"conc": [*EXACT, "<LOD", "<LOQ"]}
    for limit in (0.1, [0.1] * 7):
        with pytest.raises(lr.DataError, match="'<LOD' and '<LOQ'"):
            lr.tobit("conc ~ 1", data, left=limit)
    assert lr.tobit("conc ~ 1", data, left=[0.1] * 6 + [0.3]).n_left == 2


@SOURCES
def test_one_marked_cell_does_not_switch_the_limit_off(source):
    data = payroll(600)
    marked = data.assign(one_cap=data.one_cap.astype(str).mask(data.index == data.true.idxmax(), ">2500"))
    assert_same_fit(lr.tobit("one_cap ~ x", source(marked), right=2500), lr.tobit("one_cap ~ x", data, right=2500))
    with pytest.raises(lr.DataError, match="pile up at 2500"):
        lr.tobit("one_cap ~ x", source(marked))


def test_cells_that_spell_infinity_are_open_ends():
    texts = {"low": ["-Inf", "1", "2", "0", "3"], "high": ["1", "2", "inf", "1", "+Infinity"]}
    assert_same_fit(lr.intreg("low + high ~ 1", texts), lr.intreg("low + high ~ 1", pd.DataFrame(texts).astype(float)))
