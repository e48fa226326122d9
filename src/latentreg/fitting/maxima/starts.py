"""Where else to look for the maximum of a censored or truncated regression.

With t errors, a line through some of the rows can treat the others as outliers. Under truncation, a line can also pass
far beyond the limit, and explain most rows as its tail. In a small sample either can beat the maximum that is nearest
to least squares.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from latentreg.arrays import Array
from latentreg.likelihoods.location_scale import DF, MEAN, SCALE, LocationScale
from latentreg.solve.multistart import StackedObjective, summits
from latentreg.solve.objective import Layout, Part

STARTS = 24  # of each kind
TRIAL_DFS = (1.0, 4.0, 50.0)  # where df is estimated, the starts are shared among these
SPIKE = 7.0  # a log sigma so far below the outcome's log spread fits a few rows exactly, and is no estimate
MUCH_NEARER = 0.7  # a ratio of median residuals that chance hardly gives, except in small samples
TRACE_OF_RIDGE = 1e-10  # on columns of size 1: it settles only what the chosen rows leave open
MOST_CONFIRMED = 4  # summits for each df: the real solver costs far more than the rough one


def rival_starts(
    layout: Layout, parts: list[Part], free: Array, per_weight: float, truncated: bool
) -> list[tuple[float, Array]]:
    """Points near the likelihood's highest maxima, each after its log-likelihood, and the highest first."""
    x, y, _ = _rows(layout, parts, free)
    random = np.random.default_rng(0)
    lines = _lines_through_few_rows(x, y, random)
    if truncated:
        lines = np.vstack((lines, _steep_lines(x, y, random)))
    log_spread = np.log(np.median(np.abs(y - y.mean())) or 1.0)
    starts = np.zeros((len(lines), layout.size))
    starts[:, free & layout.mask(MEAN)] = lines
    starts[:, layout[SCALE].start] = log_spread + random.uniform(-2.5, 0.5, len(lines))
    climbed = free & layout.mask(MEAN, SCALE)
    found = []
    for same_law, some in _by_law(layout, parts, starts):
        objective = StackedObjective(layout, same_law, per_weight)
        ends = summits(objective, some, climbed, layout[SCALE].start, log_spread - SPIKE)
        found += list(zip(ends.value.tolist(), ends.theta, strict=True))[:MOST_CONFIRMED]
    return sorted(found, key=lambda end: -end[0])


def is_beaten_by_a_line(layout: Layout, parts: list[Part], free: Array, theta: Array) -> bool:
    """A quick sign that outliers have captured a fit: another line passes much nearer to most rows."""
    x, y, side = _rows(layout, parts, free)
    uncensored = side == 0
    others = _lines_through_few_rows(x[uncensored], y[uncensored], np.random.default_rng(0))
    residuals = y - np.vstack((theta[free & layout.mask(MEAN)], others)) @ x.T
    # A censored row is missed only by a line on the wrong side of its limit.
    misses = np.where(uncensored, np.abs(residuals), np.maximum(side * residuals, 0))
    middle = len(y) - 1 - uncensored.sum() // 2  # the median uncensored row, if no censored row is missed
    typical = np.partition(misses, middle, axis=1)[:, middle]
    overall = np.sqrt(misses).sum(axis=1)  # a line just past the limit is near every row, but misses all censored ones
    return bool(((typical < MUCH_NEARER * typical[0]) & (overall < overall[0])).any())


def _rows(layout: Layout, parts: list[Part], free: Array) -> tuple[Array, Array, Array]:
    """The regressors, the recorded outcome and its side, sorted so that the order of the rows changes nothing."""
    x = np.vstack([rows.designs[MEAN].to_array() for _, rows in parts])[:, free[layout[MEAN]]]
    y = np.concatenate([rows.designs[MEAN].less_offset(rows.recorded.point) for _, rows in parts])
    side = np.concatenate([np.broadcast_to(rows.recorded.side, rows.count) for _, rows in parts])
    order = np.lexsort((*x.T, y))
    return x[order], y[order], side[order]


def _lines_through_few_rows(x: Array, y: Array, random: np.random.Generator) -> Array:
    """Each passes through as many random rows as it has coefficients."""
    chosen = random.integers(len(y), size=(STARTS, x.shape[1]))
    units = np.abs(x).max(axis=0)
    units[units == 0] = 1
    least_squares = np.linalg.lstsq(x / units, y, rcond=None)[0]
    residuals = y - x / units @ least_squares
    # Where the chosen rows leave a coefficient open, as of a dummy, it stays at least squares.
    few = (x[chosen] / units).mT
    changes = np.linalg.solve(few @ few.mT + TRACE_OF_RIDGE * np.eye(len(units)), few @ residuals[chosen, None])
    return np.asarray((least_squares + changes[..., 0]) / units)


def _steep_lines(x: Array, y: Array, random: np.random.Generator) -> Array:
    """Least squares, tilted in random directions by 2 to 20 times the outcome's spread."""
    basis, triangle = np.linalg.qr(x)
    tilts = random.normal(size=(x.shape[1], STARTS))
    tilts *= np.geomspace(2, 20, STARTS) * np.linalg.norm(y - y.mean()) / np.linalg.norm(tilts, axis=0)
    return np.asarray(np.linalg.solve(triangle, (basis.T @ y)[:, None] + tilts).T)


def _by_law(layout: Layout, parts: list[Part], starts: Array) -> Iterator[tuple[list[Part], Array]]:
    """The rows under a law with no free parameter, and the starts that go with it."""
    if DF not in layout.slices:
        yield parts, starts
        return
    for number, df in enumerate(TRIAL_DFS):
        some = starts[number :: len(TRIAL_DFS)].copy()
        some[:, layout[DF]] = np.log(df)
        forms = [(form, rows) for form, rows in parts if isinstance(form, LocationScale)]
        yield [Part(replace(form, family=form.family.with_shape(df)), rows) for form, rows in forms], some
