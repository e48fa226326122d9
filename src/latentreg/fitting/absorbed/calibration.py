"""Making drawn effects agree with the share of rows that are censored.

The rows do not show how far beyond its limit a level lies that never leaves it, so the draws take that from a fitted
distribution. If that or the errors' law is wrong, the draws imply too few or too many censored rows, and average
effects inherit the error. Moving those levels until the count agrees removes it.
"""

import numpy as np

from latentreg.arrays import Array
from latentreg.fitting.absorbed.sample import AbsorbedSample
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.sample.limits import LEFT, RIGHT

SIGNIFICANT = 2.0  # standard errors: a smaller miss in the count is left, and a larger one is closed more and more
SHIFTS = np.linspace(-1, 3, 17)  # outwards, in sigmas


def calibrated(draws: Array, sample: AbsorbedSample, theta: Array, copies: Array) -> Array:
    """`copies` counts each row's observations."""
    if sample.limits is None:
        return draws
    model, levels = sample.model, sample.levels
    predictors = model.layout.predictors(theta, sample.designs)
    sigmas, widest = np.broadcast_to(np.exp(predictors[SCALE]), len(copies)), levels.pattern.widest
    family, codes, count = model.family_at(predictors), levels.codes[widest], levels.pattern.counts[widest]
    for side, limit in zip((LEFT, RIGHT), sample.limits, strict=True):
        is_beyond = sample.sides == side
        never_leaves = np.bincount(codes, copies * ~is_beyond, count) == 0
        moving = np.flatnonzero(never_leaves[codes] & (copies > 0))
        if not len(moving):
            continue

        def chances(gaps: Array, sigma: Array, side: int = side) -> Array:
            law = family.law_at(sigma)
            return np.asarray(np.exp((law.log_tail if side == RIGHT else law.log_cdf)(gaps / sigma)))

        miss, variance, gaps_of_moving = copies @ is_beyond, 0.0, []
        for draw in draws.T:
            gaps = limit - predictors[MEAN] - levels.spread(draw.astype(float))
            implied = chances(gaps, sigmas)
            miss -= copies @ implied / draws.shape[1]
            variance += copies @ (implied * (1 - implied)) / draws.shape[1]
            gaps_of_moving.append(gaps[moving])
        if miss**2 <= SIGNIFICANT**2 * variance:
            continue
        sigma, gaps = float(sigmas.mean()), np.array(gaps_of_moving[::4])
        counts = np.array(
            [chances(gaps - side * shift * sigma, sigmas[moving]).mean(axis=0) @ copies[moving] for shift in SHIFTS]
        )
        wanted = counts[SHIFTS == 0] + miss * (1 - SIGNIFICANT**2 * variance / miss**2)
        draws[levels.pattern.places[widest]][never_leaves] += side * sigma * np.interp(wanted, counts, SHIFTS)
    return draws
