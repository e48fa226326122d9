"""The minimum of a convex function with kinks: pull'b + the sum over rows of change * |x'b - place| / 2.

This is the simplex method in Barrodale and Roberts's form. At a corner, k rows sit on their kinks. One of them leaves,
and the point moves along that edge past every kink, for as long as the function falls. A general solver of linear
programs takes longer to set up than this takes to finish.
"""

from functools import cache

import numpy as np

from latentreg.arrays import Array

JITTER = 1e-9  # of the box, added to the places so that no corner has more than k rows, and the walk cannot cycle
LEVEL = 1e-10  # a gentler fall along an edge, beside the mean change of slope, is rounding error
STILL = 1e-9  # a row that moves this slowly along a line, beside the fastest, stays put
MOST_PIVOTS = 50  # for each coefficient; about 3 are usual


@cache
def _jitter(count: int) -> Array:
    return JITTER * np.random.default_rng(0).uniform(-1, 1, count)


def lowest_in_box(x: Array, places: Array, changes: Array, pull: Array) -> Array:
    """The minimum with every coefficient between -1 and 1. The walk starts at 0."""
    k, level = len(pull), LEVEL * changes.mean()
    # The walls are kinks too steep to pass. Before them stand k rows without a kink, which make 0 a corner.
    wall = 2 * (np.abs(pull) + changes @ np.abs(x) + 1)
    x = np.vstack((np.eye(k), np.eye(k), np.eye(k), x))
    places = np.concatenate((np.zeros(k), -np.ones(k), np.ones(k), places))
    halves = np.concatenate((np.zeros(k), wall, wall, changes)) / 2
    gaps = places + _jitter(len(places))
    gaps[:k] = 0
    corner, edges = np.arange(k), np.eye(k)  # each edge moves one of the corner's rows at unit speed
    for _ in range(MOST_PIVOTS * k):
        slopes = edges @ (pull - (halves * np.sign(gaps)) @ x)
        falls = np.abs(slopes) - halves[corner]
        leaving = (falls / np.sqrt((edges * edges).sum(axis=1))).argmax()
        speeds = x @ edges[leaving] if slopes[leaving] < 0 else x @ -edges[leaving]
        sizes = np.abs(speeds)
        if falls[leaving] <= level * (fastest := sizes.max()):
            break
        speeds[corner] = 0  # they stay put, but for the one that leaves
        (ahead,) = ((gaps * speeds > 0) & (sizes > STILL * fastest)).nonzero()
        ahead = ahead[(gaps[ahead] / speeds[ahead]).argsort()]
        entering = ahead[(halves[ahead] * sizes[ahead]).cumsum()[:-1].searchsorted(falls[leaving] / 2)]
        length = gaps[entering] / speeds[entering]
        gaps -= length * speeds
        gaps[corner[leaving]], gaps[entering] = length * np.sign(slopes[leaving]), 0
        along = edges @ x[entering]
        own = edges[leaving] / along[leaving]
        edges -= along[:, None] * own
        edges[leaving], corner[leaving] = own, entering
    return np.linalg.solve(x[corner], places[corner])
