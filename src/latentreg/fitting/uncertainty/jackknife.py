"""The one-step jackknife, which replaces the sandwich where rows or clusters are few.

A fit leans toward each unit, so the unit's score s understates its error. Leaving the unit out would move the
estimates by about (A - A_g)^-1 s, where A is the information and A_g the unit's part of it. For least squares, the
variances of those moves are known as HC3 and CR3.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from latentreg.arrays import Array, DenseOrSparse
from latentreg.fitting.model import Model
from latentreg.fitting.solution import Solution
from latentreg.fitting.uncertainty.small_sample import outcome_curvatures
from latentreg.likelihoods.location_scale import MEAN
from latentreg.likelihoods.selection import INDEX
from latentreg.sample.batch import Batch, whole_groups
from latentreg.sample.first_pass import FirstPass, parts_of
from latentreg.solve.blocks import Blocks, LocalBlocks, add
from latentreg.solve.linalg import Cholesky, ascent_solver, submatrix
from latentreg.solve.objective import Evaluation
from latentreg.solve.scores import Scored, scored
from latentreg.solve.two_step import TwoStepBread, evaluate_steps

# A trace of the unit's information stays in, so that a fixed effect of its own remains determined.
LEFT_OUT = 1 - 1e-8
MOST_CLUSTERS = 500  # with more, the jackknife differs from the sandwich by too little to pay for its solves


def cluster_jackknife(model: Model, first_pass: FirstPass, solution: Solution, key: str) -> Array:
    batches = whole_groups(first_pass.batches) if model.encoder.sampling.group else first_pass.batches
    is_two_step = isinstance(solution.bread, TwoStepBread)
    clusters = batches.sum(partial(_by_cluster, model, solution.theta, is_two_step, key))
    if model.random is None:
        moves = np.array([_move(solution, steps) for steps in clusters.values()])
    else:
        moves = _moves_of_mixed_model(solution, model.layout.mask(MEAN), list(clusters.values()))
    return np.asarray(moves.T @ moves * ((len(moves) - 1) / len(moves)))


def _by_cluster(model: Model, theta: Array, is_two_step: bool, key: str, batch: Batch) -> dict[int, Any]:
    """Each cluster's value, score and information, for each step of the estimator."""
    clusters: dict[int, Batch] = {}
    for piece in batch.pieces:
        keys = piece.rows.keys[key]
        for cluster, rows in pd.Series(keys).groupby(keys, sort=False).indices.items():
            clusters.setdefault(cluster, Batch([], {})).pieces.append(piece._replace(rows=piece.rows.take(rows)))
    found = {}
    for cluster, own in clusters.items():
        count = sum(piece.rows.count for piece in own.pieces)
        steps: tuple[Evaluation, ...]
        if is_two_step:
            steps = evaluate_steps(model.layout, parts_of(model.parts, own), theta)
        else:
            size = sum(p.rows.count if p.rows.weights is None else p.rows.weights.sum() for p in own.pieces)
            steps = (model.objective(LocalBlocks([own], count), theta, size)(theta, True),)
        found[cluster] = tuple(map(tuple, steps))
    return found


def _move(solution: Solution, steps: tuple[tuple[float, Array, DenseOrSparse], ...]) -> Array:
    if isinstance(solution.bread, TwoStepBread):
        (_, first_score, first), (_, second_score, second) = steps
        bread = solution.bread.less(LEFT_OUT * first, LEFT_OUT * second)
        return bread.solve(np.where(bread.early, first_score, second_score)[solution.free])
    ((_, score, information),) = steps
    solver = ascent_solver(submatrix(solution.information - LEFT_OUT * information, solution.free))[0]
    return solver.solve(score[solution.free])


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
