"""Top-coded rows that hold their cell's mean, as in census files."""

import numpy as np
import pandas as pd
import pytest
from support import quietly

import latentreg as lr
from latentreg.sample.cell_means import find_cell_means
from latentreg.sample.piles import Ties


def census(cells, step=1, rows=4000, seed=0, caps=(150_000,)):
    random = np.random.default_rng(seed)
    x, year = random.normal(size=rows), np.arange(rows) % len(caps)
    pay = np.maximum((np.exp(10.9 + 0.4 * x + 0.5 * random.normal(size=rows)) / step).round(), 1) * step
    data = pd.DataFrame({"x": x, "year": year, "cap": np.array(caps)[year], "pay": pay})
    data["top"] = data.pay >= data.cap
    means = data.pay.groupby([data.top, year, random.integers(cells, size=rows)]).transform("mean").round()
    return data.assign(pay=data.pay.mask(data.top, means))


@pytest.mark.parametrize(("cells", "step"), [(1, 1), (12, 1), (1, 1000), (4, 5000)])
def test_cell_means_are_recognised_and_not_taken_for_limits(cells, step):
    data = census(cells, step)
    found = find_cell_means(Ties.of(data.pay.to_numpy()))
    assert (found.rows, len(found.values), found.likely_limit) == (data.top.sum(), cells, 150_000)
    with pytest.raises(lr.DataError, match=r"mean of the top-coded values.*right=150000"):
        lr.tobit("pay ~ x", data, right_censored="top", dist="lognormal")
    fit = lr.tobit("pay ~ x", data, right_censored="top", right=150_000, dist="lognormal")
    assert fit.describe("mean", mean_above="recorded").estimate[0] == pytest.approx(data.pay.mean())


def test_one_years_cell_mean_is_found_inside_another_years_range():
    data = census(1, caps=(90_000, 250_000))
    data["pay"] = data.pay.mask(data.top & (data.year == 1), 250_000)
    with pytest.raises(lr.DataError, match=r"Where C\(year\) is 0"):
        lr.tobit("pay ~ x + C(year)", data, right_censored="top", dist="lognormal")


@pytest.mark.parametrize(("rows", "step"), [(60, 1), (300, 1), (4000, 1), (4000, 10_000), (300, 25_000)])
def test_flagged_rows_at_their_true_limits_pass(rows, step):
    for seed in range(10):
        data = census(1, step, rows, seed, caps=(100_000, 150_000))
        data["pay"] = np.minimum(data.pay, data.cap)
        assert find_cell_means(Ties.of(data.pay.to_numpy())) is None
        with quietly():
            assert lr.tobit("pay ~ x + C(year)", data, right_censored="top").n_right == data.top.sum()
