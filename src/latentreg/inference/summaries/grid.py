"""The quantile levels at which a censored or bracketed row is spread over its distribution."""

import numpy as np

from latentreg.arrays import Array
from latentreg.inference.summaries.rows import DescribedRows, Points, ranks_within

FEWEST_POINTS, MOST_POINTS = 4, 32_768  # of one row
GROUP_POINTS, ALL_GROUPS_POINTS = 8_192, 262_144  # what small groups get: each at most, and together
GOLDEN = (5**0.5 - 1) / 2  # its multiples fill (0, 1) evenly
EDGE = 1e-15  # a level that rounds to 1 would have an infinite quantile


def _point_counts(rows: DescribedRows) -> Array:
    """Heavy rows, and the rows of small groups, get more points, so that the grid adds little error to any group."""
    counts, least = np.empty(len(rows.hidden), np.intp), min(GROUP_POINTS, ALL_GROUPS_POINTS // len(rows.groups))
    for group in (group for group in rows.groups if len(group.hidden)):
        weights = rows.hidden_weights[group.hidden]
        wanted = np.clip(FEWEST_POINTS * rows.observations(rows.hidden[group.hidden]), least, ALL_GROUPS_POINTS)
        counts[group.hidden] = np.clip(wanted * weights / weights.sum(), FEWEST_POINTS, MOST_POINTS)
    return counts


def grid(rows: DescribedRows, centres: Array) -> tuple[Points, Array]:
    """One point in each slice of a row's probability, with its level. Similar rows take unlike places in the slices."""
    counts, offsets = _point_counts(rows), np.empty(len(centres))
    order = np.concatenate([group.hidden[np.argsort(centres[group.hidden])] for group in rows.groups])
    offsets[order] = (0.5 + GOLDEN * np.arange(len(centres))) % 1
    owners, ranks = np.repeat(np.arange(len(counts)), counts), ranks_within(counts)
    is_top, is_open = (rows.sides > 0)[owners], (rows.sides != 0)[owners]
    # The slices narrow towards an open end, where a small chance can hold much of the total.
    near, far = (
        np.where(is_open, edge * edge * edge, edge) for edge in (np.array([ranks, ranks + 1]) / counts[owners])
    )
    from_end = np.maximum(near + offsets[owners] * (far - near), EDGE)
    return Points(counts, owners, far - near), np.where(is_top, 1 - from_end, from_end)
