"""Top-coded rows that hold the mean of their cell, as in census files, and so stand apart from all other values."""

from dataclasses import dataclass

import numpy as np

from latentreg.arrays import Array
from latentreg.sample.piles import MANY_VALUES, NEARBY, SMALLEST_PILE, Ties

TOP_ROWS = 30  # the highest exact values, whose spacing shows how soon the next one should come
BY_CHANCE = 1e-6  # a gap that is less likely than this is no accident
WIDER_THAN_STEPS = 3  # rounded values leave gaps too, so this one must be several times as wide as theirs
LEAST_GAP = 0.06  # of the way from the median to the top: a heap can empty a narrower stretch below it
MOST_CELLS = 200


@dataclass(frozen=True)
class CellMeans:
    values: Array
    rows: int
    highest_exact: float
    likely_limit: float  # the roundest number just above that

    def __str__(self) -> str:
        least, most = self.values[0], self.values[-1]
        held = f"{least:.12g}" if least == most else f"{len(self.values)} values from {least:.12g} to {most:.12g}"
        return f"{self.rows:,} rows hold {held}, though the other values stop at {self.highest_exact:.12g}"


def _roundest_above(value: float, reach: float) -> float:
    unit = 10.0 ** np.ceil(np.log10(abs(value) + reach))
    while (rounded := (np.floor(value / unit) + 1) * unit) > value + reach or rounded <= value:
        unit /= 10
    return float(f"{rounded:.12g}")


def standing_apart(exact: Ties, high: Ties) -> CellMeans | None:
    """The `high` values, if they cannot be limits: rows with such limits would have filled the gap below them."""
    if len(exact.values) < MANY_VALUES or not len(high.values) or high.total < max(SMALLEST_PILE, 2 * len(high.values)):
        return None
    highest, steps = float(exact.values[-1]), np.diff(exact.values[-TOP_ROWS:])
    if high.counts @ (high.values - highest) / high.total < WIDER_THAN_STEPS * steps.max():
        return None
    taken = min(max(int(exact.counts[::-1].cumsum().searchsorted(TOP_ROWS)) + 1, NEARBY), len(exact.values) - 1)
    middle = exact.values[exact.counts.cumsum().searchsorted(exact.total / 2)]
    scale = np.log if min(middle, exact.values[-taken - 1]) > 0 else np.asarray  # on it, a Pareto tail thins steadily
    top, counts = scale(exact.values[-taken - 1 :]), exact.counts[-taken:]
    crossed = counts @ (top[1:] - top[0]) + high.total * (top[-1] - top[0])
    empty = high.counts @ (scale(high.values) - top[-1])
    # Under an exponential tail whose rate is estimated from the top rows, this is the chance of so much empty room.
    is_unlikely = -counts.sum() * np.log1p(empty / crossed) < np.log(BY_CHANCE)
    if not is_unlikely or empty / high.total < LEAST_GAP * (top[-1] - scale(middle)):
        return None
    limit = _roundest_above(highest, WIDER_THAN_STEPS * float(steps[-NEARBY:].max()))
    return CellMeans(high.values, int(high.total), highest, limit)


def find_cell_means(ties: Ties) -> CellMeans | None:
    """Among values without flags: the highest few, if they are repeated, and even the lowest of them stands apart."""
    for cells in range(min(MOST_CELLS, len(ties.values) - MANY_VALUES), 0, -1):
        exact = Ties(ties.values[:-cells], ties.counts[:-cells])
        high = Ties(ties.values[-cells:], ties.counts[-cells:])
        all_at_lowest = Ties(high.values[:1], np.array([high.total]))
        if (
            np.median(high.counts) > 1
            and standing_apart(exact, all_at_lowest)
            and (found := standing_apart(exact, high))
        ):
            return found
    return None
