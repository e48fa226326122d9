"""Draws of the absorbed effects, given the rows and the fitted parameters.

A fitted effect is noisy if its level has few rows, and infinite if they are all at a limit. Averages and imputed values
need the effects' distribution instead. So each factor's effects are taken to be normal, around a linear function of
their levels' mean regressors (Mundlak 1978), and are drawn in turn, factor by factor. That assumption has no part
in the slopes or in sigma, and `calibration.py` limits the harm where it fails.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentreg.arrays import Array
from latentreg.fitting.absorbed.sample import AbsorbedSample
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.solve.absorbed.elimination import Elimination
from latentreg.solve.absorbed.levels import LevelGram
from latentreg.solve.absorbed.newton import ROUGH
from latentreg.solve.absorbed.objectives import AbsorbedRows
from latentreg.solve.linalg import COLLINEAR

DRAWS = 16  # an average over them has 6% more of the effects' own variance than one over infinitely many
APPROACH = 5  # first sweeps, which go toward each level's peak by Newton's steps, and draw nothing
WARM_UP, SPACING = 60, 4  # sweeps before the first draw, and between draws
WELL_KNOWN = 1_000  # rows: a factor with levels so long, such as the year, is drawn only once between draws
LEVELS_PER_TERM = 10  # with fewer, a factor's effects have one common mean
LONGEST_STEP = 3.0  # in sigmas, while approaching


class _Terms(NamedTuple):
    """Of each row, or their totals in each level."""

    value: Array
    score: Array
    curvature: Array


@dataclass(frozen=True)
class _Prior:
    """The regression of one factor's effects on what is known of its levels."""

    basis: Array  # (levels, terms), with orthonormal columns
    least_variance: float  # counts as one more squared residual, so that a few levels cannot give a variance of 0

    @classmethod
    def of(cls, means: Array, sizes: Array, sigma: float) -> "_Prior":
        """`means` are each level's mean regressors, with the intercept first."""
        terms = np.column_stack((means, np.log(np.maximum(sizes, 1))))
        terms = terms if len(terms) >= LEVELS_PER_TERM * terms.shape[1] else np.ones((len(terms), 1))
        scaled = terms / np.maximum(np.abs(terms).max(axis=0), np.finfo(float).tiny)
        values, vectors = np.linalg.eigh(scaled.T @ scaled)
        kept = values > COLLINEAR * values[-1]
        return cls(scaled @ (vectors[:, kept] / np.sqrt(values[kept])), sigma**2)

    def draw(self, effects: Array, partners: Array | None, random: np.random.Generator) -> tuple[Array, float]:
        """Each level's mean, and the variance around it. `partners` is one more term, which changes with each sweep."""
        (levels, terms), coefficients = self.basis.shape, effects @ self.basis
        along, slope = np.zeros(levels), 0.0
        if partners is not None and levels >= LEVELS_PER_TERM * (terms + 1):
            own = partners - self.basis @ (partners @ self.basis)
            if own @ own > COLLINEAR * (partners @ partners):
                along = own / np.linalg.norm(own)
                slope = effects @ along
        squares = effects @ effects - coefficients @ coefficients - slope**2 + self.least_variance
        variance = squares / random.chisquare(levels - terms + 1)
        noise = np.sqrt(variance) * random.normal(size=terms + 1)
        return self.basis @ (coefficients + noise[1:]) + along * (slope + noise[0]), float(variance)


class Sampler:
    """Metropolis's method, with each level's proposal from the parabola that its likelihood and prior suggest.

    The exact rows of a normal model are that parabola. They enter only through their totals.
    """

    def __init__(self, sample: AbsorbedSample, theta: Array, copies: Array) -> None:
        """`copies` counts each row's observations, and is 0 to leave it out."""
        model, levels = sample.model, sample.levels
        predictors = model.layout.predictors(theta, sample.designs)
        self._sigma, self._places = float(np.exp(np.mean(predictors[SCALE]))), levels.pattern.places
        residuals = sample.rows.recorded.point - predictors[MEAN]
        self._meetings = levels.gram(copies)
        self._effects = Elimination(self._meetings).solve(levels.totals(residuals * copies), ROUGH**2)
        sizes = self._meetings.diagonal
        means = levels.totals(sample.columns[MEAN], copies) / np.where(sizes > 0, sizes, np.inf)[:, None]
        self._priors = [_Prior.of(means[place], sizes[place], self._sigma) for place in self._places]

        recorded = sample.rows.recorded
        is_parabola = (sample.sides == 0) & np.logical_not(recorded.is_bracketed)
        is_parabola &= model.family.is_normal and not recorded.is_truncated
        precisions = copies * is_parabola * np.exp(-2 * predictors[SCALE])
        self._gram: LevelGram = levels.gram(precisions)
        self._totals = levels.totals(precisions * residuals)
        others = np.flatnonzero(copies * ~is_parabola)
        self._rows: AbsorbedRows = sample.take(others).likelihood(copies[others])
        self._predictors = self._rows.predictors(theta, self._effects)
        self._terms = self._terms_at(self._predictors[MEAN])
        self._random = np.random.default_rng(0)

    def draws(self) -> Array:
        """(levels, draws), in single precision, which is how they are saved."""
        draws = np.empty((len(self._effects), DRAWS), dtype=np.float32)
        every = list(range(len(self._places)))
        unsettled = [f for f in every if np.median(self._meetings.diagonal[self._places[f]]) < WELL_KNOWN]
        for _ in range(APPROACH):
            self._sweep(every, is_approach=True)
        for rounds, draw in zip([WARM_UP // SPACING] + [1] * (DRAWS - 1), draws.T, strict=True):
            for factors in ([unsettled] * (SPACING - 1) + [every]) * rounds:
                self._sweep(factors, is_approach=False)
            draw[:] = self._effects
        return draws

    def _partners(self, factor: int) -> Array | None:
        """For the widest factor, each level's mean of the next one's effects: good workers sort into good firms."""
        widest, *others = self._meetings.pattern.by_width
        if factor != widest or not others:
            return None
        sizes = self._meetings.diagonal[self._places[widest]]
        totals = self._meetings.tables[widest, others[0]] @ self._effects[self._places[others[0]]]
        return np.asarray(totals / np.where(sizes > 0, sizes, np.inf))

    def _terms_at(self, means: Array) -> _Terms:
        if not len(means):
            return _Terms(means, means, means)
        terms, copies = self._rows.derivatives(self._predictors | {MEAN: means}, [(MEAN, MEAN)]), self._rows.weights
        return _Terms(
            terms.value * copies, terms.first[MEAN] * copies, np.maximum(-terms.second[MEAN, MEAN], 0) * copies
        )

    def _sweep(self, factors: list[int], is_approach: bool) -> None:
        for factor in factors:
            place = self._places[factor]
            codes, effects = self._rows.levels.codes[factor].astype(np.intp), self._effects[place]
            mean, variance = self._priors[factor].draw(effects, self._partners(factor), self._random)
            # The exact rows and the prior, together: a parabola in the step, with this slope and curvature.
            slope = self._totals[place] - self._gram.dot_for(factor, self._effects) - (effects - mean) / variance
            curvature = self._gram.diagonal[place] + 1 / variance
            here = _Terms(*(np.bincount(codes, term, len(effects)) for term in self._terms))
            precision = here.curvature + curvature
            step = (here.score + slope) / precision
            noise = self._random.normal(size=len(effects))
            if is_approach:
                step = np.clip(step, -LONGEST_STEP * self._sigma, LONGEST_STEP * self._sigma)
            else:
                step += noise / np.sqrt(precision)
            moved = self._predictors[MEAN] + step[codes]
            terms = self._terms_at(moved)
            there = _Terms(*(np.bincount(codes, term, len(effects)) for term in terms))
            gain = there.value - here.value + step * (slope - curvature * step / 2)
            if not is_approach:  # Hastings's ratio of the chances of proposing the way back, and the way there
                back_precision = there.curvature + curvature
                back_noise = step * back_precision + there.score + slope - curvature * step
                gain += (np.log(back_precision / precision) + noise**2 - back_noise**2 / back_precision) / 2
            is_accepted = gain > (0 if is_approach else -self._random.exponential(size=len(effects)))
            effects += step * is_accepted
            accepted_rows = is_accepted[codes]
            for old, new in zip((self._predictors[MEAN], *self._terms), (moved, *terms), strict=True):
                np.copyto(old, new, where=accepted_rows)
