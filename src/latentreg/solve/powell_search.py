"""The search for the least of Powell's objective: restarts on few rows, and on many, only the rows that matter.

Near a good start, most rows stay on one side of their kinks, and so enter as one linear term. That idea is Portnoy
and Koenker's (1997).
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from latentreg.arrays import Array
from latentreg.solve.newton import NoMaximum
from latentreg.solve.powell import Powell

# Widths of the first smoothing, in typical residuals: narrower from a start that is closer
FIRST_WIDTH, REPLICATE_WIDTH, RIVAL_WIDTH = 0.5, 0.1, 0.3
RESTART_WIDTH = 0.4  # in corner spacings
NEAR_WIDTH = 0.15  # of the distance to a kink within which rows are kept
MOST_RESTARTS, RESTART_BUDGET, RESTARTED_ROWS = 24, 60_000, 10_000  # the budget is rows times restarts
NEAR_ROWS = 6  # times rows * sqrt(k / rows behind the start): those within about five standard errors of a kink
RARE_ROWS, RARE_LEVERAGE = 200, 4  # a level with fewer rows, and that many times the mean leverage, keeps them all
MOST_NEAR = 0.4  # with a larger share of the rows, leaving out the others saves nothing


def first_minimum(problem: Powell, start: Array) -> Array:
    rows, k = problem.x.shape
    if rows <= RESTARTED_ROWS:
        return _with_restarts(problem, start)
    piloted = (NEAR_ROWS * rows) ** (2 / 3) * k ** (1 / 3)  # the pilot and the near rows are then as many
    if piloted < MOST_NEAR * rows:
        rough = _pilot(problem, piloted).smooth(start, FIRST_WIDTH)
        if (found := _among_near_rows(problem, rough, piloted)) is not None:
            return found
    return problem.descend(problem.smooth(start, FIRST_WIDTH))


def replicate_minimum(problem: Powell, start: Array) -> Array:
    """From the full sample's minimum."""
    found = _among_near_rows(problem, start, NEAR_ROWS * np.sqrt(problem.x.size))
    return problem.descend(problem.smooth(start, REPLICATE_WIDTH)) if found is None else found


def _with_restarts(problem: Powell, start: Array) -> Array:
    """In small data, local minima lie far apart."""
    rows, best = len(problem.x), problem.descend(problem.smooth(start, FIRST_WIDTH))
    random, ends = np.random.default_rng(0), [best]
    for restart in range(min(RESTART_BUDGET // rows, MOST_RESTARTS)):
        # The minimum under random weights is a plausible rival, on the scale of the sampling error.
        rival = replace(problem, weights=problem.weights * random.exponential(size=rows) ** (1 + restart % 2))
        rough = rival.smooth(best if restart % 3 else start, RIVAL_WIDTH)
        found = problem.descend(problem.smooth(rough, RESTART_WIDTH * problem.corner_spacing), ends)
        if not any(found is end for end in ends):
            best, ends = min(best, found, key=problem.loss), [*ends, found]
    return best


def _pilot(problem: Powell, count: float) -> Powell:
    """Rows are drawn by their influence, so that a rare level keeps all of its own."""
    influence = problem.weights * problem.sizes**2
    chances = np.minimum(influence * (count / influence.sum()), 1)
    rows = np.flatnonzero(np.random.default_rng(0).random(len(chances)) < chances)
    weights = problem.weights[rows] / chances[rows]
    return replace(problem.take(rows), weights=weights / weights.mean())


def _among_near_rows(problem: Powell, beta: Array, count: float) -> Array | None:
    """A minimum that holds for all rows, from about `count` of them. None if that would take too many."""
    (rows, k), width = problem.x.shape, NEAR_WIDTH
    is_rare = problem.sizes**2 > max(rows / RARE_ROWS, RARE_LEVERAGE * k)
    while count < MOST_NEAR * rows:
        fitted = problem.x @ beta
        distances = np.where(is_rare, 0, problem.distances_to_kinks(fitted))
        reach = np.partition(distances, int(count))[int(count)]
        near, band = problem.near(beta, distances <= reach), reach * np.sqrt(k)  # the reach, in a typical row's fit
        with suppress(NoMaximum):  # the linear term can lead far astray
            found = near.descend(near.smooth(beta, width * band), farthest=band)
            moved = problem.x @ found
            if not (problem.passes_a_kink(fitted, moved) & (distances > reach)).any():
                return found
            if problem.row_losses(moved).sum() < problem.row_losses(fitted).sum():
                beta, width = found, width / 4
        count *= 1.5
    return None
