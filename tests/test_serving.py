"""Predictions as a service asks for them: for records, for several quantiles, and in spite of a few strange rows."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support import world

import latentreg as lr

DATA = world().assign(shop=lambda d: np.array(list("abcd"))[d.index % 4], week=lambda d: d.index % 7)
ROWS = DATA[["x", "z", "shop", "week"]].head(6)


@pytest.fixture(scope="module")
def fit():
    return lr.tobit("y ~ bs(x, df=4) + z + shop + C(week)", DATA, left=0, right=2.5)


def test_records_predict_as_their_table_does(fit):
    records, expected = ROWS.to_dict("records"), fit.predict(ROWS, "observed")
    pd.testing.assert_series_equal(fit.predict(records, "observed"), expected)
    assert fit.predict(records[2] | {"tags": ["new", "sale"]}, "observed").tolist() == pytest.approx([expected[2]])
    assert fit.predict(ROWS.iloc[2], "observed").tolist() == pytest.approx([expected[2]])
    assert fit.predict([], "observed").empty and fit.predict([], "quantile", q=[0.1, 0.9]).shape == (0, 2)
    pd.testing.assert_frame_equal(fit.predict_interval(records), fit.predict_interval(ROWS))


def test_a_record_without_a_value_gets_nan(fit):
    first, second, third = ROWS.head(3).to_dict("records")
    del first["z"]
    found = fit.predict([first, second | {"shop": None}, third])
    np.testing.assert_allclose(found, [np.nan, np.nan, fit.predict(ROWS)[2]])
    assert fit.predict(third | {"x": None}).isna().all()


def test_what_is_no_record_is_refused(fit):
    with pytest.raises(lr.DataError, match="item 1 is of type list"):
        fit.predict([{"x": 1}, [1, 2]])
    with pytest.raises(lr.DataError, match="no column 'x'"):
        fit.predict({"X": 0.0, "z": 0.0, "shop": "a", "week": 1})


@pytest.mark.parametrize("library", [lambda rows: rows, pl.from_pandas, lambda rows: dd.from_pandas(rows, 2)])
def test_several_quantiles_are_those_of_the_normal_law(fit, library):
    found = fit.predict(library(ROWS), "quantile", q=[0.9, 0.1])
    found = found.compute() if hasattr(found, "compute") else found
    assert found.columns.tolist() == [0.9, 0.1]
    np.testing.assert_allclose(found, stats.norm.ppf([0.9, 0.1], fit.predict(ROWS).to_numpy()[:, None], fit.sigma))


def test_several_values_to_exceed(fit):
    expected = stats.norm.sf([1, 3], fit.predict(ROWS).to_numpy()[:, None], fit.sigma)
    np.testing.assert_allclose(fit.predict(ROWS, "exceed", value=np.array([1, 3])), expected)


@pytest.mark.parametrize("q", [[], [0.5, 0.5], [0.5, 90], ["0.5"]])
def test_a_bad_list_of_levels_is_refused(fit, q):
    with pytest.raises(lr.DataError, match="q="):
        fit.predict(ROWS, "quantile", q=q)


@pytest.mark.parametrize(
    ("terms", "column", "strange"),
    [
        ("z + shop", "shop", "new"),
        ("z + C(week)", "week", 9),
        ("bs(x, df=4)", "x", 50.0),
        ("bs(x, df=4, degree=1):shop", "x", -50.0),
        ("cr(x, df=4, constraints='center', extrapolation='raise')", "x", 50.0),
        ("log(x + 9)", "x", -10.0),
        ("z | shop", "shop", "new"),
        ("z | shop^week", "week", 9),
    ],
)
def test_on_request_a_strange_row_gets_nan_and_spares_the_others(terms, column, strange, tmp_path):
    lr.tobit(f"y ~ {terms}", DATA, left=0, right=2.5).save(tmp_path / "model.json")
    saved, rows = lr.load(tmp_path / "model.json"), ROWS.copy()
    rows.loc[1, column], rows.loc[4, column] = strange, None
    with pytest.raises(lr.DataError):
        saved.predict(rows)
    for options in ({}, {"kind": "observed"}, {"kind": "quantile", "q": [0.2, 0.7]}):
        expected = saved.predict(ROWS, **options)
        expected.loc[[1, 4]] = np.nan
        np.testing.assert_allclose(saved.predict(rows, unseen="nan", **options), expected)
        assert np.isnan(saved.predict(rows.to_dict("records")[1], unseen="nan", **options).to_numpy()).all()


def test_strange_rows_in_intervals_and_partitions(fit):
    rows = ROWS.assign(shop=["a", "new", "new", "new", "a", "b"])
    expected = fit.predict_interval(ROWS).mask(rows.shop == "new")
    pd.testing.assert_frame_equal(fit.predict_interval(dd.from_pandas(rows, 3), unseen="nan").compute(), expected)


def test_strange_rows_in_intervals_for_new_values(fit):
    rows = ROWS.assign(x=[50, *ROWS.x[1:]])
    expected = fit.predict_interval(ROWS, new_value=True).mask(rows.x == 50)
    pd.testing.assert_frame_equal(fit.predict_interval(rows, new_value=True, unseen="nan"), expected)


def test_several_quantiles_and_a_new_group_under_random_effects():
    fit = lr.tobit("y ~ z + (1 | week)", DATA.assign(y=(DATA.latent + DATA.week / 3).clip(0)), left=0)
    found = fit.predict(ROWS.assign(week=[0, 9, 2, 3, 4, 5]), "quantile", q=[0.1, 0.9], given_group=True, unseen="nan")
    for level in (0.1, 0.9):
        expected = fit.predict(ROWS, "quantile", q=level, given_group=True).mask(ROWS.index == 1)
        np.testing.assert_allclose(found[level], expected)


def test_a_spline_that_may_extrapolate_still_does():
    fit = lr.tobit("y ~ bs(x, df=4, extrapolation='clip')", DATA, left=0, right=2.5)
    assert fit.predict({"x": 50}, unseen="nan")[0] == pytest.approx(fit.predict({"x": DATA.x.max()})[0])
