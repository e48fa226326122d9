"""`NormalTobit` on the same rows under many sets of weights at once, as replicates need.

One matrix product, of the weights with each row's own cross-products, gives those of every set. All sets start at the
full sample's maximum, so they share the first step's derivatives too. As in `many_tobits`, only the routine case is
handled.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from latentreg.arrays import Array
from latentreg.likelihoods.outcome import Outcome
from latentreg.likelihoods.selection import INDEX, probit
from latentreg.solve.blocks import add
from latentreg.solve.many_tobits import MOST_STEPS, ManyTobits, from_olsen
from latentreg.solve.threads import each

CHUNK_CELLS = 150_000  # of weights, or of products: so many stay in the cache
SHARES = 8  # into which the chunks are dealt, however many threads there are, so that those change no sum
LAST_STEP = 1e-8  # Newton's step from this decrement leaves one of about 1e-16


class Reweighted(NamedTuple):
    """A block of rows."""

    columns: Array  # [X, y], transposed
    sides: Array
    weights: Callable[[slice], Array]  # of some rows, as (sets, rows)


class _Censored(NamedTuple):
    columns: Array
    recorded: Outcome
    weights: Array


def _pair_products(columns: Array) -> Array:
    """The product of each two columns, in the order of `np.triu_indices`."""
    products, at = np.empty((len(columns) * (len(columns) + 1) // 2, columns.shape[1])), 0
    for first, column in enumerate(columns):
        np.multiply(columns[first:], column, out=products[at : at + len(columns) - first])
        at += len(columns) - first
    return products


def _symmetric(pairs: Array, size: int) -> Array:
    matrices, (down, across) = np.empty((len(pairs), size, size)), np.triu_indices(size)
    matrices[:, down, across] = matrices[:, across, down] = pairs
    return matrices


def _first_sums(block: Reweighted, rows: slice, phi: Array) -> tuple[Any, ...]:
    """Cross-products of all rows and of the censored, the exact weight, the two derivatives, and the censored rows."""
    columns, sides, weights = block.columns[:, rows], block.sides[rows], block.weights(rows)
    chosen, products = np.flatnonzero(sides), _pair_products(columns)
    censored = _Censored(
        columns[:, chosen], Outcome(columns[-1, chosen], passed=sides[chosen] * 1.0), weights[:, chosen]
    )
    terms, of_censored = probit({INDEX: np.dot(phi, censored.columns)}, censored.recorded, True), products[:, chosen]
    return (
        np.dot(weights, products.T),
        np.dot(censored.weights, of_censored.T),
        np.dot(weights, (sides == 0) * 1.0),
        np.dot(censored.weights, (censored.columns * terms.first[INDEX]).T),
        np.dot(censored.weights, (of_censored * -terms.second[INDEX, INDEX]).T),
        [censored],
    )


def _later_sums(rows: _Censored, phi: Array) -> tuple[Array, Array]:
    terms = probit({INDEX: np.dot(phi, rows.columns)}, rows.recorded, True)
    gradient = np.dot(rows.weights * terms.first[INDEX], rows.columns.T)
    return gradient, -np.dot(rows.weights * terms.second[INDEX, INDEX], _pair_products(rows.columns).T)


def maximise_reweighted(blocks: Sequence[Reweighted], sets: int, start: Array) -> tuple[Array, Array]:
    """Each set's (beta, log sigma), from a start in the same, and a mask of the sets that were solved."""
    size, count = len(start), sum(len(block.sides) for block in blocks)
    step = max(CHUNK_CELLS // max(sets, size * size // 2), 256)
    chunks = [(block, slice(at, at + step)) for block in blocks for at in range(0, len(block.sides), step)]
    phi = np.append(start[:-1], -1.0) * np.exp(-start[-1])
    shares = [chunks[at::SHARES] for at in range(min(SHARES, len(chunks)))]
    found = each(lambda own: reduce(add, (_first_sums(*chunk, phi) for chunk in own)), shares, count)
    whole, of_censored, exact_weight, gradient, information, censored = reduce(add, found)
    tobits = ManyTobits(_symmetric(whole, size), _symmetric(whole - of_censored, size), exact_weight)
    censored, phis = _rechunked(censored, step), np.tile(phi, (sets, 1))
    for _ in range(MOST_STEPS):
        phis, gain, _ = tobits.step(phis, gradient, _symmetric(information, size))
        converged = np.abs(gain) < LAST_STEP * exact_weight
        if (converged | ~tobits.routine).all():
            break
        gradient, information = reduce(add, each(partial(_later_sums, phi=phis), censored, count))
    return from_olsen(phis), tobits.routine & converged


def _rechunked(pieces: list[_Censored], rows: int) -> list[_Censored]:
    """Fewer and longer pieces."""
    together = max(len(pieces) * rows // max(sum(piece.weights.shape[1] for piece in pieces), 1) // 3, 1)
    groups = (zip(*pieces[at : at + together], strict=True) for at in range(0, len(pieces), together))
    return [
        _Censored(np.hstack(columns), Outcome.concatenate(recorded), np.hstack(weights))
        for columns, recorded, weights in groups
    ]
