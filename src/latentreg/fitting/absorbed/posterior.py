"""Draws of the absorbed effects, given the rows and the fitted parameters.

A fitted effect is noisy if its level has few rows, and infinite if they are all at a limit. Averages and imputed values
need the effects' distribution instead. So each effect is taken to be an increasing function (`shape.py`) of a score,
which is normal around a linear function of its level's mean regressors (Mundlak 1978). The scores are drawn in turn,
factor by factor. These assumptions have no part in the slopes or in sigma.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from latentreg.arrays import Array
from latentreg.fitting.absorbed.sample import AbsorbedSample
from latentreg.fitting.absorbed.shape import FittedShape, NormalFit, Shape, fit_shape
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.outcome import taken
from latentreg.sample.limits import LEFT, RIGHT
from latentreg.solve.absorbed.elimination import Elimination
from latentreg.solve.absorbed.levels import LevelGram
from latentreg.solve.absorbed.newton import ROUGH
from latentreg.solve.absorbed.objectives import AbsorbedRows
from latentreg.solve.linalg import COLLINEAR

DRAWS = 16  # an average over them has 6% more of the effects' own variance than one over infinitely many
APPROACH = 8  # first sweeps, which go toward each level's peak by Newton's steps, and draw nothing
SPACING = 3  # sweeps in a round, of which there is one between draws
WARM_UP = (6, 4)  # rounds before the effects' shape is fitted, and after that
WELL_KNOWN = 1_000  # rows: a factor with levels so long, such as the year, is drawn only once between draws
LEVELS_PER_TERM = 10  # with fewer, a factor's effects have one common mean
LONGEST_STEP = 3.0  # in standard deviations of the effects, while approaching
LEAST_OF_SCORES = 0.1  # their `least_variance`
SHAPE_LEVELS = 30  # fewer cannot show a shape
UNSEEN = 0.002  # the shape matters once this share of the rows are in levels that never leave a limit
SHARP = 4.0  # a likelihood is a sharp peak if it has so many times the prior's curvature
MOST_LEVELS = 25_000  # to which a shape is fitted
MOST_ROWS = 100_000  # in those levels, not counting the exact rows of a normal model


class _Terms(NamedTuple):
    """Of each row, or their totals in each level."""

    value: Array
    score: Array
    curvature: Array


def _orthonormal(terms: Array) -> Array:
    scaled = terms / np.maximum(np.abs(terms).max(axis=0), np.finfo(float).tiny)
    values, vectors = np.linalg.eigh(scaled.T @ scaled)
    kept = values > COLLINEAR * values[-1]
    return np.asfortranarray(scaled @ (vectors[:, kept] / np.sqrt(values[kept])))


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
        return cls(_orthonormal(terms), sigma**2)

    def on(self, term: Array) -> "_Prior":
        """For scores, whose variance is about 1, with one term in place of all."""
        return _Prior(_orthonormal(np.column_stack((np.ones(len(term)), term))), LEAST_OF_SCORES)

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
        self._others = sample.take(others)
        self._rows: AbsorbedRows = self._others.likelihood(copies[others])
        self._codes = [codes.astype(np.intp) for codes in self._rows.levels.codes]
        self._predictors = self._rows.predictors(theta, self._effects)
        self._terms = self._terms_at(self._predictors[MEAN])
        self._random = np.random.default_rng(0)
        self._scores = [self._effects[place].copy() for place in self._places]
        self._shapes: dict[int, Shape] = {}  # of the factors whose effects are not normal, and so are not their scores

    def draws(self) -> Array:
        """(levels, draws), in single precision, which is how they are saved."""
        draws = np.empty((len(self._effects), DRAWS), dtype=np.float32)
        every = list(range(len(self._places)))
        unsettled = [f for f in every if np.median(self._meetings.diagonal[self._places[f]]) < WELL_KNOWN]
        for _ in range(APPROACH):
            self._sweep(every, is_approach=True)
        one_round = [unsettled] * (SPACING - 1) + [every]
        for factors in one_round * WARM_UP[0]:
            self._sweep(factors)
        fitted = {factor: shape for factor in every if (shape := self._fitted_shape(factor))}
        for factor, shape in fitted.items():
            self._priors[factor] = self._priors[factor].on(shape.ranks)
        for rounds, draw in zip([WARM_UP[1]] + [1] * (DRAWS - 1), draws.T, strict=True):
            for factor, shape in fitted.items():
                self._reshape(factor, shape.draw(self._random))
            for factors in one_round * rounds:
                self._sweep(factors)
            draw[:] = self._effects
        return draws

    def _reshape(self, factor: int, shape: Shape) -> None:
        self._shapes[factor], self._scores[factor] = shape, shape.scores_of(self._effects[self._places[factor]])

    def _is_unseen(self, factor: int) -> Array:
        """A mask of the levels that never leave a limit."""
        sizes, sides = self._meetings.diagonal[self._places[factor]], self._others.sides
        beyond = [
            np.bincount(self._codes[factor], self._rows.weights * (sides == s), len(sizes)) for s in (LEFT, RIGHT)
        ]
        return np.isclose(np.maximum(*beyond), sizes)

    def _fitted_shape(self, factor: int) -> FittedShape | None:
        """Given the other factors' effects as they stand."""
        sizes, effects = self._meetings.diagonal[self._places[factor]], self._effects[self._places[factor]]
        used, is_unseen = np.flatnonzero(sizes), self._is_unseen(factor)
        if len(used) < SHAPE_LEVELS or sizes @ is_unseen < UNSEEN * sizes.sum():
            return None
        count = min(MOST_LEVELS, len(used) * MOST_ROWS // len(self._rows.levels))
        chosen = np.sort(self._random.permutation(used)[: max(count, SHAPE_LEVELS)])
        normal = NormalFit(effects, *self._priors[factor].draw(effects, self._partners(factor), self._random))
        curvatures = self._parabola(factor)[1] + np.bincount(self._codes[factor], self._terms.curvature, len(sizes))
        is_sharp = ~is_unseen & (curvatures * normal.variance > SHARP)
        return fit_shape(normal, chosen, is_sharp[chosen], partial(self._logliks, factor, chosen))

    def _logliks(self, factor: int, chosen: Array, effects: Array) -> Array:
        """Those of some levels, each up to a constant, at effects that are (levels, values)."""
        steps, (slope, curvature) = effects - self._effects[self._places[factor]][chosen, None], self._parabola(factor)
        logliks = steps * (slope[chosen, None] - curvature[chosen, None] * steps / 2)
        own = np.flatnonzero(np.isin(self._codes[factor], chosen))
        if len(own):
            rows = self._others.take(own).likelihood(self._rows.weights[own])
            codes = np.searchsorted(chosen, self._codes[factor][own])
            predictors = {name: taken(values, own) for name, values in self._predictors.items()}
            for step, column in zip(steps.T, logliks.T, strict=True):
                values = rows.values(predictors | {MEAN: predictors[MEAN] + step[codes]})
                column += np.bincount(codes, values * rows.weights, len(chosen))
        return np.asarray(logliks)

    def _parabola(self, factor: int) -> tuple[Array, Array]:
        """The slope and the curvature that the exact rows of a normal model give to each level."""
        place = self._places[factor]
        return self._totals[place] - self._gram.dot_for(factor, self._effects), self._gram.diagonal[place]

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

    def _shaped(self, factor: int, scores: Array) -> tuple[Array, Array | float]:
        """The effects, and their slopes in the scores."""
        return self._shapes[factor].at(scores) if factor in self._shapes else (scores, 1.0)

    def _sweep(self, factors: list[int], is_approach: bool = False) -> None:
        for factor in factors:
            self._move(factor, is_approach)

    def _move(self, factor: int, is_approach: bool) -> None:
        codes, scores, effects = self._codes[factor], self._scores[factor], self._effects[self._places[factor]]
        mean, variance = self._priors[factor].draw(scores, self._partners(factor), self._random)
        if is_approach:  # peaks vary less than draws, so the variance would shrink toward 0, and be slow to come back
            variance = max(variance, self._sigma**2)
        (slope, curvature), pull = self._parabola(factor), (mean - scores) / variance
        here = _Terms(*(np.bincount(codes, term, len(effects)) for term in self._terms))
        stretch = self._shaped(factor, scores)[1]
        precision = (here.curvature + curvature) * stretch**2 + 1 / variance
        step = ((here.score + slope) * stretch + pull) / precision
        noise = self._random.standard_normal(len(effects))
        if is_approach:
            step = np.clip(step, -LONGEST_STEP * np.sqrt(variance), LONGEST_STEP * np.sqrt(variance))
        else:
            step += noise / np.sqrt(precision)
        proposed, stretch = self._shaped(factor, scores + step)
        change = proposed - effects
        moved = self._predictors[MEAN] + change.take(codes)
        terms = self._terms_at(moved)
        there = _Terms(*(np.bincount(codes, term, len(effects)) for term in terms))
        gain = there.value - here.value + change * (slope - curvature * change / 2)
        gain += step * (pull - step / (2 * variance))
        if not is_approach:  # Hastings's ratio of the chances of proposing the way back, and the way there
            back_precision = (there.curvature + curvature) * stretch**2 + 1 / variance
            back_slope = (there.score + slope - curvature * change) * stretch + pull - step / variance
            back_noise = step * back_precision + back_slope
            gain += (np.log(back_precision / precision) + noise**2 - back_noise**2 / back_precision) / 2
        is_accepted = gain > (0 if is_approach else -self._random.standard_exponential(len(effects)))
        np.add(scores, step, out=scores, where=is_accepted)
        np.copyto(effects, proposed, where=is_accepted)
        # Most proposals are accepted, so it is quicker to put the others' rows back.
        rejected = np.flatnonzero(~is_accepted.take(codes))
        for old, new in zip((self._predictors[MEAN], *self._terms), (moved, *terms), strict=True):
            new[rejected] = old[rejected]
        self._predictors[MEAN], self._terms = moved, terms
