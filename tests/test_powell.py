"""The search for a censored quantile, against SciPy's linear programs."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import linprog
from support import quietly

import latentreg as lr
from latentreg.solve.kinks import lowest_in_box
from latentreg.solve.powell import Powell
from latentreg.solve.powell_search import replicate_minimum


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("pull_size", [1, 100])
def test_the_lowest_point_in_a_box_is_the_linear_programs(has_ties, pull_size):
    random, rows, k = np.random.default_rng(0), 80, 4
    for _ in range(5):
        x, places = random.normal(size=(rows, k)), random.normal(size=rows)
        x, places = (x.round(), places.round()) if has_ties else (x, places)
        changes, pull = random.integers(0, 3, rows) * 1.0, pull_size * random.normal(size=k)
        program = linprog(
            np.concatenate((pull, changes / 2, changes / 2)),
            A_eq=np.hstack((x, np.eye(rows), -np.eye(rows))),
            b_eq=places,
            bounds=[(-1, 1)] * k + [(0, None)] * (2 * rows),
        )
        found = lowest_in_box(x, places, changes, pull)
        assert pull @ found + changes @ np.abs(x @ found - places) / 2 == pytest.approx(program.fun, abs=1e-9)


def least_check_loss(x, y, weights, quantile):
    """By the dual program."""
    bounds = np.outer(weights, [quantile - 1, quantile])
    return -linprog(-y, A_eq=sparse.csr_array(x.T), b_eq=np.zeros(x.shape[1]), bounds=bounds, method="highs-ipm").fun


def test_many_rows_with_a_rare_level_reach_the_linear_programs_minimum():
    random, rows = np.random.default_rng(1), 15_000
    data = pd.DataFrame({"x": random.normal(size=rows), "rare": 1.0 * (np.arange(rows) < 15)})
    data["y"] = data.x + 2 * data.rare + random.standard_t(4, rows)
    with quietly():  # no row reaches the limit
        fit = lr.censored_quantile("y ~ x + rare", data, quantile=0.3, left=-50, vcov="none")
    x = np.column_stack((np.ones(rows), data.x, data.rare))
    assert fit.objective == pytest.approx(least_check_loss(x, data.y, np.ones(rows), 0.3), rel=1e-9)


@pytest.mark.parametrize("distance", [0.0, 0.3])
def test_a_replicate_reaches_that_minimum_from_near_or_far(distance):
    random, rows = np.random.default_rng(2), 5_000
    x, y, weights = random.normal(size=(rows, 3)), random.normal(size=rows), random.poisson(size=rows) * 1.0
    problem = Powell(x, y, np.full(rows, -np.inf), np.full(rows, np.inf), weights, 0.5)
    found = replicate_minimum(problem, np.full(3, distance))
    assert problem.loss(found) == pytest.approx(least_check_loss(x, y, weights, 0.5), rel=1e-9)
