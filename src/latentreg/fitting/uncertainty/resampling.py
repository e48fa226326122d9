"""Variances from refits under new weights: the bootstrap, and a survey's replicate weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from latentreg.arrays import Array
from latentreg.errors import DataError, EstimationError
from latentreg.fitting.model import Model
from latentreg.fitting.solution import Separated, Solution
from latentreg.fitting.variance_options import VarianceChoice
from latentreg.progress import tracked
from latentreg.sample.batch import Batch, Piece
from latentreg.sample.first_pass import FirstPass
from latentreg.sample.sampling import Sampling
from latentreg.solve.blocks import Blocks, LocalBlocks
from latentreg.solve.linalg import independent_columns
from latentreg.solve.objective import Rows
from latentreg.solve.scores import combined_key
from latentreg.tables.numeric import cell, numbers
from latentreg.variance.sandwich import Census, design_df

Reweighting = Callable[[Piece], Array]
REPEATED = 1e-9  # weights that the others explain but for this share add no degree of freedom


def _reweighted(weights: Reweighting, frequency: bool, batch: Batch) -> Batch:
    pieces = []
    for piece in batch.pieces:
        copies = piece.rows.weights if frequency else 1.0
        pieces.append(piece._replace(rows=replace(piece.rows, weights=weights(piece), copies=copies)))
    return Batch(pieces, batch.left_out)


def _replicate_column(name: str, piece: Piece) -> Array:
    weights = numbers(piece.table, name).astype(float)
    if (bad := ~np.isfinite(weights)).any():
        raise DataError(f"{cell(piece.table, name, bad)}, but a replicate weight must be a finite number.")
    return weights


def _by_position(weights: Array, piece: Piece) -> Array:
    return np.asarray(weights[piece.table.positions])


def _replicate_products(names: tuple[str, ...], batch: Batch) -> Array:
    total = np.zeros((len(names),) * 2)
    for piece in batch.pieces:
        weights = np.array([_replicate_column(name, piece) for name in names])
        total += weights @ weights.T
    return total


class _Bootstrap:
    """Draws rows, or clusters, with replacement. Within strata, it draws one fewer and scales up (Rao and Wu)."""

    def __init__(self, sampling: Sampling, batches: Blocks[Batch], census: Census) -> None:
        if not isinstance(batches, LocalBlocks):
            raise DataError(
                'The bootstrap needs the rows in memory. With Dask, use vcov="robust", cluster= or replicate weights.'
            )
        pieces = [piece for batch in batches.collect() for piece in batch.pieces]
        positions = np.concatenate([piece.table.positions for piece in pieces])
        order = np.argsort(positions, kind="stable")  # draws follow the rows' own order, however they were cut up

        rows = Rows.concatenate([replace(piece.rows, designs={}) for piece in pieces]).take(order)
        self._positions, self._stratified = positions[order], bool(sampling.strata)
        self._weights = np.ones(rows.count) if rows.weights is None else rows.weights
        strata, way = rows.keys.get(str(sampling.strata), np.zeros(rows.count, np.uint64)), sampling.units
        self._units = pd.factorize(combined_key([strata, rows.keys[way[0]]]))[0] if way else np.arange(rows.count)
        stratum_of = np.empty(self._units.max() + 1, dtype=np.uint64)
        stratum_of[self._units] = strata
        # A row with a frequency weight is that many observations, each of which can be drawn.
        self._copies = self._weights if sampling.frequency and not way else np.ones(len(stratum_of))
        self._members = pd.Series(stratum_of).groupby(stratum_of, sort=False).indices
        used = np.array([self._copies[members].sum() for members in self._members.values()])
        self._sampled = census[way].loc[list(self._members)].to_numpy() if way in census else used
        if self._sampled.min() < 2 or used.sum() < 2:
            raise DataError("The bootstrap needs at least two rows, or two clusters, in every stratum.")
        self.df = design_df(self._sampled, used)

    def reweightings(self, count: int, seed: int | None) -> Iterator[Reweighting]:
        random = np.random.default_rng(seed)
        for _ in range(count):
            drawn = np.empty(len(self._copies))
            for members, sampled in zip(self._members.values(), self._sampled, strict=True):
                chances, draws = self._copies[members] / sampled, round(sampled) - self._stratified
                if self._copies[members].sum() < sampled:  # units without usable rows can be drawn too
                    chances = np.append(chances, 1 - chances.sum())
                drawn[members] = random.multinomial(draws, chances)[: len(members)] * sampled / draws
            by_position = np.zeros(self._positions.max() + 1)
            by_position[self._positions] = (drawn / self._copies)[self._units] * self._weights
            yield partial(_by_position, by_position)


@dataclass(frozen=True)
class Refits:
    matrix: Array  # of the free parameters
    description: str
    df: float
    notes: list[str]
    deviations: Array | None = None  # from the full sample's estimates, under each replicate weight
    failures: int = 0


def _refit(model: Model, batches: Blocks[Batch], weights: Reweighting, estimated: Array, start: Array) -> Array:
    replicate = model.first_pass(batches.map(partial(_reweighted, weights, model.encoder.sampling.frequency)))
    if not replicate.size > 0 or (estimated & ~model.independent(replicate)).any():
        raise EstimationError("A term has no rows, or is collinear with others.")
    try:
        return model.solve(replicate, estimated, start).theta
    except (Separated, np.linalg.LinAlgError):
        raise EstimationError("A term is unbounded, or is collinear with others.") from None


def from_refits(
    model: Model, first_pass: FirstPass, solution: Solution, choice: VarianceChoice, census: Census
) -> Refits:
    batches, estimated = first_pass.batches, model.independent(first_pass)
    if batches.worth_keeping(8 * model.encoder.row_width):
        batches = batches.cached()  # every replicate reuses the design

    def refit(weights: Reweighting) -> Array:
        theta = _refit(model, batches, weights, estimated, solution.theta)[solution.free]
        if not np.isfinite(theta).all():
            raise EstimationError("A parameter is infinite.")
        return np.asarray(theta - solution.theta[solution.free])

    return resampled(refit, model.encoder.sampling, batches, choice, census)


def resampled(
    refit: Callable[[Reweighting], Array],
    sampling: Sampling,
    batches: Blocks[Batch],
    choice: VarianceChoice,
    census: Census,
) -> Refits:
    """`refit` gives the free parameters' deviations from their estimates, under other weights."""
    if choice.kind == "bootstrap":
        return _from_bootstrap(refit, sampling, batches, choice, census)
    return _from_replicates(refit, sampling.replicates, batches, choice)


def _from_replicates(
    refit: Callable[[Reweighting], Array], names: tuple[str, ...], batches: Blocks[Batch], choice: VarianceChoice
) -> Refits:
    found = []
    for name in tracked(names, len(names), "Replicates"):
        try:
            found.append(refit(partial(_replicate_column, name)))
        except EstimationError as error:  # the multiplier holds only for the full set
            raise EstimationError(f"The fit under replicate weight {name!r} failed. {error}") from None
    deviations = np.array(found)
    # As in R's survey, the degrees of freedom are one less than the rank of the weights.
    rank = np.count_nonzero(independent_columns(batches.sum(partial(_replicate_products, names)), tolerance=REPEATED))
    description = f"{len(names)} replicate weights, multiplier {choice.multiplier:.4g}"
    return Refits(deviations.T @ deviations * choice.multiplier, description, max(int(rank) - 1, 1), [], deviations)


def _from_bootstrap(
    refit: Callable[[Reweighting], Array],
    sampling: Sampling,
    batches: Blocks[Batch],
    choice: VarianceChoice,
    census: Census,
) -> Refits:
    bootstrap, count = _Bootstrap(sampling, batches, census), choice.replications
    draws, failures = [], []
    for weights in tracked(bootstrap.reweightings(count, choice.seed), count, "Replicates"):
        try:
            draws.append(refit(weights))
        except EstimationError as error:
            failures.append(str(error))
    if len(draws) < max(count / 2, 2):
        raise EstimationError(f"{len(failures)} of {count} bootstrap replicates failed. The first: {failures[0]}")
    notes = []
    if failures:
        notes.append(
            f"{len(failures)} of {count} bootstrap replicates failed and were left out. The first: {failures[0]}"
        )
    unit = f" of {sampling.units[0]}" if sampling.units else ""
    matrix = np.atleast_2d(np.cov(np.array(draws).T))
    return Refits(
        matrix, f"bootstrap{unit}, {len(draws)} of {count} replicates", bootstrap.df, notes, failures=len(failures)
    )
