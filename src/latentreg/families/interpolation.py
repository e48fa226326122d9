"""A costly function of many rows, read from a table of polynomials where it is smooth in the one input that varies.

Each piece of the table is checked, and rows in a piece that fails, or beyond the table, are computed directly. The
results agree with the function's own to about eleven digits.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev

from latentreg.arrays import Array, PerRow

Named = Mapping[Any, PerRow]

PIECES, DEGREE = 256, 5
LEAST_SAVING = 3  # rows for each node: with fewer, the table costs about what it saves
SMOOTH = 1e-7  # of a piece's rise. If its last Chebyshev term is smaller, the terms left out are near 1e-10 of that
GLANCE = 1_000  # about so many rows show the usual range
MARGIN = 1.0  # of that range. The table reaches no further on each side, so that an outlier cannot make it coarse

_NODES = (chebyshev.chebpts2(DEGREE + 1) + 1) / 2  # from 0 to 1, both included
_TO_POWERS = np.linalg.inv(np.vander(_NODES))  # from the values at the nodes to coefficients, the highest first
_LAST_TERM = 2.0 ** (1 - 2 * DEGREE)  # the size of the last Chebyshev term, for a highest coefficient of 1
_TABLE_ROWS = PIECES * len(_NODES)
FEWEST_ROWS = LEAST_SAVING * _TABLE_ROWS  # for each table


def interpolated(function: Callable[[Named], Named], inputs: Named, along: Any) -> Named:
    """`function(inputs)`, for a function that works row by row. Its first result must be the least smooth.

    The inputs other than `along` may be numbers, or arrays with a few distinct values, such as each year's limit.
    """
    x = inputs[along]
    if np.ndim(x) != 1 or len(x) < FEWEST_ROWS:
        return function(inputs)
    with np.errstate(invalid="ignore"):
        usual = np.quantile(x[:: len(x) // GLANCE], [0.01, 0.99])
        margin = MARGIN * np.ptp(usual)
        low, high = np.maximum(x.min(), usual[0] - margin), np.minimum(x.max(), usual[1] + margin)
    others = {name: values for name, values in inputs.items() if name != along and np.ndim(values)}
    if not -np.inf < low < high < np.inf or (found := _cells(others, len(x))) is None:
        return function(inputs)
    cells, examples = found
    width = (high - low) / (PIECES - 1)  # so that both ends lie inside a piece
    start = low - width / 2
    nodes = start + width * (np.arange(PIECES)[:, None] + _NODES).ravel()
    of_cells = {name: np.repeat(values[examples], _TABLE_ROWS) for name, values in others.items()}
    at_nodes = function({**inputs, **of_cells, along: np.tile(nodes, len(examples))})
    with np.errstate(all="ignore"):
        results, is_read = _read(at_nodes, (x - start) / width, cells, len(examples))
    if len(rest := np.flatnonzero(~is_read)):
        direct = function({name: values[rest] if np.ndim(values) else values for name, values in inputs.items()})
        for name, values in results.items():
            values[rest] = direct[name]
    return results


def _cells(inputs: Named, rows: int) -> tuple[PerRow, Array] | None:
    """Each row's combination of the inputs' values, and a row with each. None if there are too many for tables."""
    most = rows // FEWEST_ROWS
    if not inputs:
        return 0, np.zeros(1, np.intp)
    if any(values.shape != (rows,) or len(pd.unique(values[:GLANCE])) > most for values in inputs.values()):
        return None
    cells: PerRow = 0
    for values in inputs.values():
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        cells, combinations = pd.factorize(cells * len(distinct) + codes)
        if len(combinations) > most:
            return None
    examples = np.empty(len(combinations), np.intp)
    examples[cells] = np.arange(rows)
    return cells, examples


def _read(at_nodes: Named, places: Array, cells: PerRow, cell_count: int) -> tuple[dict[Any, Array], Array]:
    """The results at places that are counted in pieces, and a mask of the rows in which they can be trusted."""
    whole = np.floor(places)
    within, is_read = places - whole, (whole >= 0) & (whole < PIECES)
    pieces = whole.astype(np.intp) + cells * PIECES
    results: dict[Any, Array] = {}
    is_smooth = np.ones(cell_count * PIECES, dtype=bool)
    for name, values in at_nodes.items():
        values = np.broadcast_to(values, cell_count * _TABLE_ROWS).reshape(-1, len(_NODES)).T
        powers = _TO_POWERS @ (values - values[0])  # differences keep the digits of a small rise
        powers[-1] = values[0]
        is_smooth &= np.isfinite(powers).all(axis=0)
        if not results:  # a level piece fails too, since it could hide a narrow bump between its nodes
            is_smooth &= np.abs(powers[0]) * _LAST_TERM < SMOOTH * np.ptp(values, axis=0)
        total, term = powers[0].take(pieces, mode="clip"), np.empty(len(places))
        for coefficients in powers[1:]:
            total *= within
            total += coefficients.take(pieces, mode="clip", out=term)
        results[name] = total
    return results, is_read & is_smooth.take(pieces, mode="clip")
