import re

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from support import assert_same_fit, base, quietly, world

import latentreg as lr

DATA = world(900).assign(h=lambda d: d.firm % 11, k=lambda d: np.where(d.z > 0, "u", "v"), flag=lambda d: d.w > 0)
DATA["my col"] = DATA.z**3
SIDES = [
    "x * z",
    "0 + g + x",
    "g * k",
    "g:k",
    "x:g",
    "g:k:x + z",
    "C(h) * x",
    "C(h):k",
    "k:C(h) + x",
    "0 + C(h):x",
    "(x + z + g)**2",
    "C(g, contr.treatment('b'))",
    "C(h, contr.treatment(4)) * k",
    "C(g, contr.sum) * x",
    "C(g, contr.poly)",
    "C(g, contr.helmert):k",
    "C(g, levels=['c', 'a', 'b'])",
    "bs(x, df=5)",
    "poly(x, 3) * g",
    "bs(x, df=3):C(h)",
    "0 + cr(x, df=4)",
    "scale(x) + center(z)",
    "np.log(weight) + I(x > 0) + flag",
    "`my col` + I(`my col`**2)",
    "Q('my col')",
    "C(h // 3)",
    "{x + z} + C(flag)",
    "I(g == 'a')",
    "g / x",
]


@pytest.mark.parametrize("side", SIDES)
def test_columns_and_names_are_those_of_formulaic(side):
    matrix = formulaic.model_matrix(side, DATA)
    with quietly():
        fit = lr.tobit(f"latent ~ {side}", DATA, right=99)
    assert list(fit.params.index) == list(matrix.columns)
    x = matrix.to_numpy(float)
    coefficients = np.linalg.lstsq(x, DATA.latent)[0]
    np.testing.assert_allclose(fit.params, coefficients, atol=1e-7)
    np.testing.assert_allclose(fit.std_errors, fit.sigma * np.sqrt(np.linalg.inv(x.T @ x).diagonal()), 1e-6)
    np.testing.assert_allclose(fit.predict(DATA[5:9]), x[5:9] @ coefficients, atol=1e-7)


def gappy():
    data = world(300)[["y", "x", "g", "region", "works"]]
    return data.assign(
        x=data.x.mask(data.index % 17 == 0),
        g=data.g.mask(data.index % 19 == 0),
        region=data.region.astype("Int64").mask(data.index % 23 == 0),
    )


CONVERSIONS = {
    "polars": pl.from_pandas,
    "polars nan": lambda d: pl.from_pandas(d).with_columns(
        pl.col("x").fill_null(float("nan")), pl.col("g").cast(pl.Categorical)
    ),
    "polars chunks": lambda d: pl.concat([pl.from_pandas(d[:100]), pl.from_pandas(d[100:])], rechunk=False),
    "polars enum": lambda d: pl.from_pandas(d).with_columns(pl.col("g").cast(pl.Enum(["unused", "a", "b", "c"]))),
    "arrow": pa.table,
    "dict": lambda d: {name: [None if pd.isna(v) else v for v in d[name].tolist()] for name in d},
    "nullable": lambda d: d.convert_dtypes(),
    "arrow-backed": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda d: d.astype(object),
    "category": lambda d: d.assign(g=pd.Categorical(d.g, ["unused", "a", "b", "c"])),
}


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_every_kind_of_table_gives_the_same_fit(kind):
    data, formula = gappy(), "y ~ scale(x) + g + C(region) + works"
    fit, complete = (
        lr.tobit(formula, CONVERSIONS[kind](data), left=0, right=np.inf),
        data.dropna().astype({"region": int}),
    )
    assert_same_fit(fit, lr.tobit(formula, complete, left=0, right=np.inf))
    assert fit.left_out == {"missing values": len(data) - len(complete)}
    assert fit.predict().isna().tolist() == data.isna().any(axis=1).tolist()


@pytest.mark.parametrize("term", ["x^2", "x**2", "I(x^2)", "(x)^2"])
def test_a_power_outside_i_is_refused(term):
    with pytest.raises(lr.DataError, match=r"I\(x\*\*2\)"):
        lr.tobit(f"y ~ x + {term}", base(), left=0)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ xx", "no column 'xx'. Did you mean 'x'"),
        ("y ~ log(latnt)", "Did you mean 'latent'"),
        ("y ~ lgo(x)", "unknown function"),
        ("y ~ x +", "Cannot read"),
        ("y ~ x | log(latent)", "Cannot absorb"),
        ("y | x ~ latent", "Cannot absorb"),
        ("y ~ x * (1 | latent)", "a term of their own"),
        ("x", "y ~ x"),
        ("y + x ~ 1", "y ~ x"),
        ("y ~ 0", "no terms"),
        ("y ~ np.cumsum(x)", "other rows"),
        ("y ~ x.rank()", "other rows"),
        ("y ~ log(y)", r"log\(y\) is -inf in row \d"),
        ("y / 2 ~ x", r"I\("),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises(lr.DataError, match=message):
        lr.tobit(formula, base(), left=0)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ I(x**2)", "y ~ bs(x, df=4)", "x ~ y"])
def test_a_stray_text_cell_is_named(formula):
    data = base().astype({"x": object})
    data.loc[17, "x"] = "oops"
    with pytest.raises(lr.DataError, match="'x' holds 'oops' in row 17"):
        lr.tobit(formula, data, left=0)


def test_text_in_a_row_that_is_left_out_does_not_make_a_factor():
    data = base().astype({"x": object})
    data.loc[0, ["x", "y"]] = ["years", np.nan]
    assert_same_fit(lr.tobit("y ~ x", data, left=0), lr.tobit("y ~ x", base()[1:], left=0))
    with pytest.raises(lr.DataError, match="years"):
        lr.tobit("y ~ I(x**2)", data, left=0)


@pytest.mark.parametrize("slip", ["A", "a ", "a."])
@pytest.mark.parametrize("kind", [object, "category"])
def test_labels_that_look_alike_are_two_categories_only_inside_c(slip, kind):
    data = DATA.assign(g=DATA.g.mask((DATA.index < 90) & (DATA.g == "a"), slip).astype(kind))
    for formula, options in (("y ~ g", {}), ("y ~ x:Q('g')", {}), ("y ~ x", {"scale": "~ g"})):
        with pytest.raises(lr.DataError, match=f"labels .*'{slip}'.*If they differ, write C"):
            lr.tobit(formula, data, left=0, right=np.inf, **options)
    with pytest.warns(lr.LatentRegWarning, match="separate categories"):
        assert len(lr.tobit("y ~ C(g)", data, left=0, right=np.inf).params) == 4


def test_the_advice_for_labels_that_look_alike_works_in_a_saved_model(tmp_path):
    data = DATA.assign(g=DATA.g.mask(DATA.index < 90, DATA.g.str.upper() + " "))
    lr.tobit("y ~ C(g.str.strip().str.lower())", data, left=0, right=np.inf).save(tmp_path / "m.json")
    np.testing.assert_allclose(
        lr.load(tmp_path / "m.json").predict(data), lr.tobit("y ~ g", DATA, left=0, right=np.inf).predict()
    )


def test_infinity_and_numbers_stored_as_text():
    data = base()
    with pytest.raises(lr.DataError, match="x is inf in row 3"):
        lr.tobit("y ~ x", data.assign(x=data.x.mask(data.index == 3, np.inf)), left=0)
    with pytest.raises(lr.DataError, match="stored as text"):
        lr.tobit("y ~ x", data.astype({"x": str}), left=0)
    with pytest.raises(lr.DataError, match="with a unit"):
        lr.tobit("y ~ x", data.assign(x=data.x.round(2).astype(str) + "%"), left=0)


def test_categories_at_prediction():
    data = world().assign(code=lambda d: d.region.astype(str))
    fit = lr.tobit("y ~ g + code", data, left=0, right=np.inf)
    with pytest.raises(lr.DataError, match="'new' in row 1"):
        fit.predict({"g": ["a", "new"], "code": ["1", "1"]})
    assert fit.predict({"g": ["a"], "code": [3]})[0] == pytest.approx(fit.params["Intercept"] + fit.params["code[T.3]"])


def test_a_level_seen_only_in_rows_that_are_left_out():
    data = world().assign(g=lambda d: d.g.mask(d.index < 5, "0"), y=lambda d: d.y.mask(d.index < 5))
    fit = lr.tobit("y ~ g", data, left=0, right=np.inf)
    assert_same_fit(fit, lr.tobit("y ~ g", data[5:], left=0, right=np.inf))
    assert fit.predict().isna().sum() == 5


def test_arithmetic_means_what_it_says():
    data = world().assign(
        small=lambda d: (d.firm % 100).astype("int8"), a=lambda d: d.x > 0, b=lambda d: d.z > 0, log=lambda d: d.weight
    )
    formulas = {
        "I(small**2)": data.small.astype(float) ** 2,
        "exp10(x)": 10**data.x,
        "sqrt(weight)": data.weight**0.5,
        "I(a + b)": data.a * 1 + data.b,
        "log(log)": np.log(data.log),
    }
    for term, values in formulas.items():
        assert lr.tobit(f"y ~ {term}", data, left=0, right=np.inf).loglik == pytest.approx(
            lr.tobit("y ~ v", data.assign(v=values), left=0, right=np.inf).loglik
        )


def test_summaries_and_the_callers_names_are_fixed_at_the_fit():
    data, cut = base(), 0.3

    def hinge(values):
        return np.maximum(values - cut, 0)

    fit = lr.tobit("y ~ I(x - x.mean()) + hinge(x) + I(x > cut)", data, left=0)
    assert list(fit.predict(data[:3])) == pytest.approx(list(fit.predict()[:3]))


def test_a_dot_is_every_column_without_another_role():
    data = world()[["y", "x", "g", "firm"]].assign(floor=0)
    assert_same_fit(
        lr.tobit("y ~ .", data, left="floor", right=np.inf, cluster="firm"),
        lr.tobit("y ~ x + g", data, left=0, right=np.inf, cluster="firm"),
    )


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_fit_is_immutable_and_ignores_later_changes_to_the_data(as_dict):
    data = {name: column.to_numpy(copy=True) for name, column in base().items()} if as_dict else base()
    fit = lr.tobit("y ~ x", data, left=0)
    before, slope = fit.predict().tolist(), fit.params["x"]
    if as_dict:
        data["x"][:] = 0
    else:
        data.loc[:, "x"] = 0.0
    params = fit.params
    params["x"] = 9
    assert fit.predict().tolist() == before and fit.params["x"] == slope
    with pytest.raises(AttributeError):
        fit.sigma = 1


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lr.tobit, {"left": 0, "weights": "count"}),
        (lr.tobit, {"left": 0, "df": 3}),
        (lr.tobit, {"left": 0, "seed": 1}),
        (lr.tobit, {"left": np.nan}),
        (lr.truncreg, {"left": 0, "random_intercept": "firm"}),
        (lr.truncreg, {"left_censored": "works"}),
        (lr.tobit, {"left": 0, "clusters": "firm"}),
        (lr.heckman, {"selection": "~ z", "dist": "t"}),
        (lr.heckman, {"selection": "~ z", "left": 0}),
        (lr.heckman, {}),
        (lr.tobit, {"left": 0, "random_intercept": "firm", "dist": "logistic"}),
        (lr.censored_quantile, {"left": 0, "vcov": "robust"}),
        (lr.tobit, {"left": 0, "vcov": "hessian", "cluster": "firm"}),
        (lr.hurdle, {"left": 0, "random_intercept": "firm"}),
        (lr.tobit, {"left": 0, "scale": "y ~ x"}),
    ],
)
def test_an_option_without_a_meaning_is_refused(model, options):
    with pytest.raises(lr.DataError):
        model("y ~ x", world(), **options)


def test_pi_is_a_column_if_there_is_one():
    data = base().assign(wave=lambda d: np.sin(np.pi * d.x), pi=lambda d: d.index % 3)
    assert lr.tobit("y ~ sin(pi * x)", data[["y", "x"]], left=0).loglik == lr.tobit("y ~ wave", data, left=0).loglik
    assert lr.tobit("y ~ I(pi * x)", data, left=0).loglik == lr.tobit("y ~ pi:x", data, left=0).loglik


def test_a_term_that_gives_dates_counts_their_days():
    data = base().assign(written=lambda d: [f"{row % 28 + 1}/01/1970" for row in d.index], t=lambda d: d.index % 28)
    fit = lr.tobit("y ~ pd.to_datetime(written, dayfirst=True)", data, left=0)
    np.testing.assert_allclose(fit.params, lr.tobit("y ~ t", data, left=0).params)


CODED = base().assign(grade=lambda d: d.index % 3 + 1, sex=lambda d: np.where(d.index % 4, "m", "f"))
GRADES = {1: "low", 2: "middle", 3: "high"}


@pytest.fixture
def labelled(tmp_path):
    pyreadstat.write_dta(CODED, tmp_path / "a.dta", variable_value_labels={"grade": GRADES})
    return tmp_path / "a.dta"


@pytest.mark.parametrize(
    ("term", "by_code"),
    [
        ("I((grade == 3) | (sex == 'f'))", None),
        ("I(grade * (sex == 'f'))", None),
        ("np.where(sex == 'f', grade, 0)", None),
        ("I(grade.isin([1, 3]) & sex.isin(['m']))", None),
        ("I((grade == 1) | (grade == 'high'))", "I(grade != 2)"),
        ("I(grade >= 'middle')", "I(grade >= 2)"),
        ("grade.isin(['low', 'high'])", "I(grade != 2)"),
        ("I(grade == best)", "I(grade == 3)"),
        ("C(grade, contr.treatment(2))", None),
        ("C(grade, levels=[3, 1, 2])", None),
    ],
)
def test_labelled_codes_compare_as_codes_and_as_labels(term, by_code, labelled):
    best = "high"  # noqa: F841 (a formula uses it)
    expected = lr.tobit(f"y ~ {by_code or term}", CODED, left=0).params
    np.testing.assert_allclose(lr.tobit(f"y ~ {term}", labelled, left=0).params, expected)


def test_new_data_may_have_the_codes_or_the_labels_alone(labelled, tmp_path):
    lr.tobit("y ~ grade + x:I(grade == 3)", labelled, left=0).save(tmp_path / "m.json")
    loaded, expected = lr.load(tmp_path / "m.json"), lr.tobit("y ~ C(grade) + x:I(grade == 3)", CODED, left=0)
    for new in (CODED, CODED.assign(grade=CODED.grade.map(GRADES))):
        np.testing.assert_allclose(loaded.predict(new), expected.predict())
    np.testing.assert_allclose(loaded.margins(data=labelled).estimate, expected.margins().estimate, 1e-6)


def test_a_level_is_known_by_its_number_unless_it_is_spelled_otherwise():
    padded = lr.tobit("y ~ C(grade)", CODED.assign(grade=CODED.grade.map("{:02}".format)), left=0)
    np.testing.assert_allclose(padded.predict(CODED), padded.predict())
    with pytest.raises(lr.DataError, match="'001' in row 0"):
        padded.predict({"grade": ["001"]})


def test_text_and_numbers_are_never_just_unequal():
    expected = lr.tobit("y ~ I(grade == 3)", CODED, left=0)
    assert_same_fit(lr.tobit("y ~ I(grade == 3)", CODED.astype({"grade": str}), left=0), expected)
    with pytest.raises(lr.DataError, match="compared with text"):
        lr.tobit("y ~ I((grade == 'high') | (x > 0))", CODED, left=0)
    with pytest.raises(lr.DataError, match="'f' in row 0, which is not a number"):
        lr.tobit("y ~ I((sex == 1) | (x > 0))", CODED, left=0)


@pytest.mark.parametrize(
    ("side", "ours"),
    [
        ("i.g", "C(g)"),
        ("ib2.h + x", "C(h, contr.treatment(2))"),
        ("2.h", "I(h == 2)"),
        ("c.x", "For c.x, write x."),
        ("g#k", "a:b"),
        ("i.g##c.x", "a * b"),
        ("x + c.x#c.x", "I(x**2)"),
        ("L.x", "['x'].shift(1)"),
        ("log(L2.weight)", "['weight'].shift(1)"),
        ("D.x", "diff()"),
        ("lag(x)", "shift(1)"),
        ("ln(weight)", "write log(x)"),
        ("factor(h)", "C(x)"),
        ("as.factor(h)", "C(x)"),
        ("relevel(g, 'b')", "contr.treatment"),
        ("ifelse(x > 0, 1, 0)", "np.where"),
        ("is.na(x)", "isna()"),
        ("poly(x, 2, raw=TRUE)", "True and False"),
        ("I(h %in% c(1, 2))", "isin([1, 2])"),
        ("d$x", "write x."),
        ("I(x > 0 & z < 1)", "parentheses"),
        ("I(x > 0 and z < 1)", "parentheses"),
        ("x + offset(z)", "offset="),
        ("x if g == 'a'", "subset=\"g == 'a'\""),
        ("x if z > 0 [pw=weight], ul(3)", 'subset="z > 0"'),
        ("x [pweight=weight]", 'sampling_weights="weight"'),
        ("x[fweight = count]", 'frequency_weights="count"'),
        ("x, ul(3) vce(robust)", "right= for ul()"),
        ("x1-x5", "range of columns"),
    ],
)
def test_stata_and_r_habits_get_our_spelling(side, ours):
    with pytest.raises(lr.DataError, match=re.escape(ours)):
        lr.tobit(f"y ~ {side}", DATA, left=0)


def test_a_habit_is_no_error_where_the_name_exists():
    ln = np.log  # noqa: F841 (the formula uses it)
    fit = lr.tobit("y ~ c.x + ln(weight)", DATA.rename(columns={"x": "c.x"}), left=0, right=np.inf)
    assert fit.loglik == lr.tobit("y ~ x + log(weight)", DATA, left=0, right=np.inf).loglik


MANY = [f"v{number}" for number in range(20)]


@pytest.mark.parametrize(
    ("side", "message"),
    [
        (" * ".join(MANY), "more than 10,000 terms"),
        (f"({' + '.join(MANY)})**20", "more than 10,000 terms"),
        (":".join(f"C({name})" for name in MANY), "crosses 20 categorical"),
        ("poly(x, 1000000)", "at most 1,000 columns"),
        ("bs(x, df=10**8)", "at most 1,000 columns"),
        ("I(x * 9**9**9)", "Cannot evaluate"),
        (f"I({' + '.join(['x'] * 5000)})", "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_formula_that_expands_without_bound(side, message):
    with pytest.raises(lr.DataError, match=message):
        lr.tobit(f"y ~ {side}", base().assign(**dict.fromkeys(MANY, np.arange(200) % 2)), left=0)


def test_a_high_power_of_few_terms_is_their_full_crossing():
    assert_same_fit(
        lr.tobit("y ~ (x + z + w)**99", DATA, left=0, right=np.inf),
        lr.tobit("y ~ x * z * w", DATA, left=0, right=np.inf),
    )


def test_an_empty_column_serves_as_text():
    fit = lr.tobit("y ~ I(sex.fillna('f').str.upper() == 'F')", CODED, left=0)
    assert fit.predict({"sex": [None]})[0] == fit.predict({"sex": ["f"]})[0]
