"""The one-step jackknife, which replaces the sandwich where rows or clusters are few.

A fit leans toward each unit, so the unit's score s understates its error. Leaving the unit out would move the
estimates by about (A - A_g)^-1 s, where A is the information and A_g the unit's part of it. For least squares, the
variances of those moves are known as HC3 and CR3.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from latentreg.arrays import Array, DenseOrSparse
from latentreg.errors import EstimationError
from latentreg.fitting.model import Model
from latentreg.fitting.solution import Solution
from latentreg.fitting.uncertainty.resampling import refit
from latentreg.fitting.uncertainty.small_sample import outcome_curvatures
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.selection import INDEX
from latentreg.sample.batch import Batch, Piece, whole_groups
from latentreg.sample.first_pass import FirstPass, parts_of
from latentreg.solve.blocks import Blocks, LocalBlocks, add
from latentreg.solve.linalg import Cholesky, as_dense, ascent_solver, submatrix
from latentreg.solve.objective import Evaluation
from latentreg.solve.scores import Scored, scored
from latentreg.solve.two_step import TwoStepBread, evaluate_steps

# A trace of the unit's information stays in, so that a fixed effect of its own remains determined.
LEFT_OUT = 1 - 1e-8
LEAST_KEPT = 0.7  # of the information on sigma that the other clusters' share of the rows would give them
MOST_CLUSTERS = 500  # with more, the jackknife differs from the sandwich by too little to pay for its solves


def cluster_jackknife(model: Model, first_pass: FirstPass, solution: Solution, key: str) -> Array:
    batches = whole_groups(first_pass.batches) if model.encoder.sampling.group else first_pass.batches
    is_two_step = isinstance(solution.bread, TwoStepBread)
    clusters = batches.sum(partial(_by_cluster, model, solution.theta, is_two_step, key))
    if model.random is not None:
        moves = _moves_of_mixed_model(solution, model.layout.mask(MEAN), [steps for _, steps in clusters.values()])
    elif isinstance(solution.bread, TwoStepBread):
        moves = np.array([_move_of_two_steps(solution.bread, solution.free, steps) for _, steps in clusters.values()])
    else:
        moves = np.array([_move(model, first_pass, solution, key, *cluster) for cluster in clusters.items()])
    return np.asarray(moves.T @ moves * ((len(moves) - 1) / len(moves)))


def _by_cluster(model: Model, theta: Array, is_two_step: bool, key: str, batch: Batch) -> dict[int, Any]:
    """Each cluster's weight; and its value, score and information, for each step of the estimator."""
    clusters: dict[int, Batch] = {}
    for piece in batch.pieces:
        keys = piece.rows.keys[key]
        for cluster, rows in pd.Series(keys).groupby(keys, sort=False).indices.items():
            clusters.setdefault(cluster, Batch([], {})).pieces.append(piece._replace(rows=piece.rows.take(rows)))
    found = {}
    for cluster, own in clusters.items():
        count = sum(piece.rows.count for piece in own.pieces)
        size = sum(piece.rows.row_weights.sum() for piece in own.pieces)
        steps: tuple[Evaluation, ...]
        if is_two_step:
            steps = evaluate_steps(model.layout, parts_of(model.parts, own), theta)
        else:
            steps = (model.objective(LocalBlocks([own], count), theta, size)(theta, True),)
        found[cluster] = size, tuple(map(tuple, steps))
    return found


def _move_of_two_steps(bread: TwoStepBread, free: Array, steps: Any) -> Array:
    (_, first_score, first), (_, second_score, second) = steps
    without = bread.less(LEFT_OUT * first, LEFT_OUT * second)
    return without.solve(np.where(bread.early, first_score, second_score)[free])


def _move(model: Model, first_pass: FirstPass, solution: Solution, key: str, cluster: int, sums: Any) -> Array:
    """One step overshoots where a cluster holds most of the curvature in sigma. The others are then fitted anew."""
    (size, ((_, score, information),)), free, spreads = sums, solution.free, model.layout.mask(*model.scalars)
    if model.has_sigma:
        spreads[model.layout[SCALE].start] = True
    whole, rest = (submatrix(m, free) for m in (solution.information, solution.information - LEFT_OUT * information))
    lacking = _lacking_curvature(rest, whole, spreads[free], LEAST_KEPT * (1 - size / first_pass.size))
    if lacking is not None:
        with suppress(EstimationError):  # without the cluster, there may be no maximum
            others = partial(_weights_without, key, cluster)
            return -refit(model, first_pass.batches, model.independent(first_pass), solution, others)
        rest = rest + lacking
    return ascent_solver(rest)[0].solve(score[free])


def _weights_without(key: str, cluster: int, piece: Piece) -> Array:
    return np.asarray(piece.rows.row_weights * (piece.rows.keys[key] != cluster))


def _lacking_curvature(rest: DenseOrSparse, whole: DenseOrSparse, spreads: Array, least: float) -> DenseOrSparse:
    """What `rest` lacks of this share of the whole's information on the `spreads`, or None if it lacks nothing."""
    if not spreads.any() or spreads.all():
        return None
    shares, axes = linalg.eigh(_profiled(rest, spreads), of_whole := _profiled(whole, spreads))
    if shares[0] >= least:
        return None
    directions = np.zeros((len(spreads), len(shares)))
    directions[spreads] = of_whole @ axes * np.sqrt(np.maximum(least - shares, 0))
    return sparse.csr_array(directions) @ sparse.csr_array(directions.T)


def _profiled(information: DenseOrSparse, kept: Array) -> Array:
    """The information on a few parameters, when all the others are estimated too."""
    own = as_dense(information[np.flatnonzero(kept)])
    others = ascent_solver(submatrix(information, ~kept))[0]
    return np.asarray(own[:, kept] - own[:, ~kept] @ others.solve(own[:, ~kept].T))


def _moves_of_mixed_model(solution: Solution, of_mean: Array, clusters: list[Any]) -> Array:
    """A cluster takes away its own information on the coefficients, but an even share of that on the variances.

    Among few groups, the most extreme one holds nearly all the observed curvature in their variance. Without it, one
    step would have almost no bound.
    """
    free, coefficients, kept = solution.free, solution.free & of_mean, 1 - 1 / len(clusters)
    whole, block = (
        ascent_solver(submatrix(solution.information, free))[0],
        submatrix(solution.information, coefficients),
    )
    given_variances, moves = ascent_solver(block)[0], []
    for ((_, score, information),) in clusters:
        move, own = whole.solve(score[free]) / kept, score[coefficients]
        without = ascent_solver(block - LEFT_OUT * submatrix(information, coefficients))[0]
        move[of_mean[free]] += without.solve(own) - given_variances.solve(own) / kept
        moves.append(move)
    return np.array(moves)


def leveraged_scores(model: Model, first_pass: FirstPass, solution: Solution) -> Blocks[Scored]:
    """Each row's scores over 1 - h, where h is its leverage in the outcome equation."""
    columns = solution.free[model.layout[MEAN]]
    gram = first_pass.batches.sum(partial(_weighted_gram, model, solution.theta))
    inverse = np.zeros((len(columns),) * 2)
    inverse[np.ix_(columns, columns)] = Cholesky(submatrix(gram, columns)).inverse()
    treated = first_pass.counts.treated / first_pass.counts.total
    return first_pass.batches.map(partial(_leveraged, model, solution.theta, inverse, treated))


def _weighted_gram(model: Model, theta: Array, batch: Batch) -> DenseOrSparse:
    total = None
    for piece in batch.pieces:
        for rows, weights in outcome_curvatures(model, theta, piece.rows) if MEAN in piece.equations else ():
            total = add(total, rows.designs[MEAN].cross(rows.designs[MEAN], weights))
    return total


def _leveraged(model: Model, theta: Array, inverse: Array, treated: float, batch: Batch) -> Scored:
    found: Scored = []
    for piece in batch.pieces:
        if MEAN not in piece.equations:
            found += scored(model.layout, theta, model.parts(piece.rows))
            continue
        for rows, weights in outcome_curvatures(model, theta, piece.rows):
            leverage = weights * rows.designs[MEAN].bilinear(inverse, rows.designs[MEAN])
            if model.encoder.sampling.frequency:  # one of the row's copies is left out
                leverage = leverage / rows.weights
            if len(model.outcome_equations) > 1:  # a row leans on its own regime, which has only a share of the rows
                leverage = leverage / np.where(rows.recorded.regressors[INDEX] > 0, treated, 1 - treated)
            growth = 1 / (1 - LEFT_OUT * np.minimum(leverage, 1))
            for part, first in scored(model.layout, theta, model.parts(rows.numbered())):
                own = first.keys() & model.outcome_equations
                found.append((part, first | {name: first[name] * growth[part.place_numbers] for name in own}))
    return found
