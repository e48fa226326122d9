"""The minimum of a convex function with kinks: pull'b + the sum over rows of change * |x'b - place| / 2.

This is the simplex method in Barrodale and Roberts's form. At a corner, k rows sit on their kinks. One of them leaves,
and the point moves along that edge past every kink, for as long as the function falls. A walk is nearly all Python's
overhead, so many functions are stacked along a first axis and share every call.
"""

from functools import lru_cache

import numpy as np

from latentreg.arrays import Array

JITTER = 1e-9  # of the box, added to the places so that no corner has more than k rows, and the walk cannot cycle
LEVEL = 1e-10  # a gentler fall along an edge, beside the mean change of slope, is rounding error
STILL = 1e-9  # a row that moves this slowly along a line, beside the fastest, stays put
MOST_PIVOTS = 50  # for each coefficient; about 3 are usual


@lru_cache(maxsize=4)
def _jitter(count: int) -> Array:
    return JITTER * np.random.default_rng(0).uniform(-1, 1, count)


def times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.matmul(matrices, vectors[..., None])[..., 0])


def in_each_row(values: Array, places: Array) -> Array:
    """`take_along_axis` on the second of two axes, without its overhead."""
    return np.asarray(values.take(places + values.shape[1] * np.arange(len(values))[:, None]))


def lowest_in_box(x: Array, places: Array, changes: Array, pull: Array) -> tuple[Array, Array]:
    """Each function's minimum with every coefficient between -1 and 1, and the edges that meet there.

    `x` is (functions, rows, k). The walk starts at 0.
    """
    (count, k), level = pull.shape, LEVEL * changes.mean(axis=1)
    # The walls are kinks too steep to pass. Before them stand k rows without a kink, which make 0 a corner.
    wall = 2 * (np.abs(pull) + times(np.abs(x).mT, changes) + 1)
    identity, ones = np.broadcast_to(np.eye(k), (count, k, k)), np.ones((count, k))
    x = np.concatenate((identity, identity, identity, x), axis=1)
    places = np.hstack((0 * ones, -ones, ones, places))
    gaps = places + _jitter(places.shape[1])
    gaps[:, :k] = 0
    corners = _walk(x, gaps, np.hstack((0 * ones, wall, wall, changes)) / 2, pull, level)
    inverses = np.linalg.inv(x[np.arange(count)[:, None], corners])
    return times(inverses, in_each_row(places, corners)), inverses.mT


def _walk(x: Array, gaps: Array, halves: Array, pull: Array, level: Array) -> Array:
    """The rows of each function's lowest corner. `gaps` lead from the point to the kinks."""
    count, k = pull.shape
    corner, edges = np.tile(np.arange(k), (count, 1)), x[:, :k].copy()  # an edge moves one of its rows at unit speed
    ends, walking, each = corner.copy(), np.arange(count), np.arange(count)
    for _ in range(MOST_PIVOTS * k):
        slopes = times(edges, pull - times(x.mT, halves * np.sign(gaps)))
        falls = np.abs(slopes) - halves[each[:, None], corner]
        leaving = (falls / np.sqrt(np.einsum("fij,fij->fi", edges, edges))).argmax(axis=1)
        fall, way = falls[each, leaving], -np.sign(slopes[each, leaving])
        speeds = times(x, edges[each, leaving] * way[:, None])
        fastest = np.abs(speeds).max(axis=1)
        if not (goes_on := fall > level * fastest).all():
            walking = walking[goes_on]
            if not len(walking):
                break
            each = each[: len(walking)]
            x, gaps, halves, pull, level = (part[goes_on] for part in (x, gaps, halves, pull, level))
            corner, edges, leaving = corner[goes_on], edges[goes_on], leaving[goes_on]
            fall, way, speeds, fastest = fall[goes_on], way[goes_on], speeds[goes_on], fastest[goes_on]
        speeds[each[:, None], corner] = 0  # they stay put, but for the one that leaves
        entering = _last_kink(gaps, speeds, halves, fall, fastest)
        length = gaps[each, entering] / speeds[each, entering]
        gaps -= length[:, None] * speeds
        gaps[each, corner[each, leaving]], gaps[each, entering] = -length * way, 0
        along = times(edges, x[each, entering])
        own = edges[each, leaving] / along[each, leaving][:, None]
        edges -= along[:, :, None] * own[:, None]
        edges[each, leaving], corner[each, leaving] = own, entering
        ends[walking] = corner
    return ends


def _last_kink(gaps: Array, speeds: Array, halves: Array, fall: Array, fastest: Array) -> Array:
    """The row at whose kink each function stops falling. A wall is always ahead, and so there is one."""
    sizes = np.abs(speeds)
    is_ahead = (gaps * speeds > 0) & (sizes > STILL * fastest[:, None])
    order = (np.divide(gaps, speeds, out=np.full(gaps.shape, np.inf), where=is_ahead)).argsort(axis=1)
    risen = in_each_row(halves * sizes, order).cumsum(axis=1)
    return np.asarray(order[np.arange(len(order)), (risen >= fall[:, None] / 2).argmax(axis=1)])
