"""The shape of the distribution of one factor's effects, which decides how far beyond a limit the unseen ones lie.

An effect is g(z), where the score z is normal, with a variance of about 1. The logarithm of g's slope is a sum of
curves in z. A constant makes the effects normal, a line makes them lognormal (skewed either way), a parabola changes
both tails' weight, and bumps follow whatever else the data show. Bumps die away beyond a limit, so that only the line
and the parabola are extrapolated. The marginal likelihood chooses which curves are needed.

What is known of a level enters in one of two ways, between which the likelihood chooses too: it moves the score, or it
is added to g(z). It moves the score only by its rank, since g would magnify a skewed regressor without bound.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from latentreg.arrays import Array

SPACING, REACH = 0.025, 4.0  # of the scores at which g is tabulated
STRAIGHT = 3.5  # g is straight beyond this score, so that even the exponential of an effect has a mean
BUMP_WIDTH = 0.4
_SCORES = np.linspace(-REACH, REACH, round(2 * REACH / SPACING) + 1)
_BENT = np.clip(_SCORES[:-1] + SPACING / 2, -STRAIGHT, STRAIGHT)
_BUMPS = np.exp(-(((_BENT[:, None] - np.arange(-2.5, 2.6, 0.5)) / BUMP_WIDTH) ** 2) / 2)
_CURVES = np.column_stack((np.ones(len(_BENT)), _BENT, _BENT**2, _BUMPS))
_OWN = 1 + _CURVES.shape[1]  # g's parameters


class _Prior(NamedTuple):
    """Standard deviations of the curves' coefficients. A skewness of 1.75 has a line of 0.5."""

    line: float
    parabola: float
    bumps: float
    handicap: float  # in log-likelihood, so that chance seldom bends normal effects


PRIORS = (
    _Prior(0.0, 0.0, 0.0, 0.0),
    _Prior(0.4, 0.0, 0.0, 0.5),
    _Prior(0.4, 0.06, 0.0, 1.5),
    _Prior(0.4, 0.06, 0.1, 6.0),
    _Prior(0.2, 0.03, 0.5, 8.0),
)
VAGUE = 10.0  # the prior standard deviation of the other parameters, all of which are of order 1
CELLS, OUTERMOST = 40, 3.5  # of the grid on which levels' likelihoods are taken, and the score of its ends
STRAY = 1e-7  # is added to each level's likelihood, so that a wild one cannot decide the shape
SETTLED, MOST_STEPS, MOST_HALVINGS = 0.5, 25, 6  # a step that promises so little log-likelihood is the last
# In the logarithm of g's slope: the longest step of the search, and the farthest that a draw strays from the fitted
# shape. A few levels cannot rule out tails so heavy that one draw of them would outweigh all the others.
LONGEST_STEP, FARTHEST_DRAW = 1.0, 0.4


@dataclass(frozen=True)
class Shape:
    """g, which is straight between the tabulated scores and beyond them."""

    values: Array
    slopes: Array
    added: Array | float = 0.0  # to each level's g(z)

    @classmethod
    def of(cls, parameters: Array) -> "Shape":
        """From g(0) and the curves' coefficients."""
        slopes = np.exp(_CURVES @ parameters[1:_OWN])
        return cls(parameters[0] + _integral(slopes), slopes)

    def at(self, scores: Array) -> tuple[Array, Array]:
        """The effects, and g's slopes there."""
        pieces = np.clip((scores + REACH) / SPACING, 0, len(self.slopes) - 1).astype(np.intp)
        slopes = self.slopes.take(pieces)
        return (self.values[:-1] - self.slopes * _SCORES[:-1]).take(pieces) + slopes * scores + self.added, slopes

    def pieces_of(self, effects: Array) -> Array:
        return np.searchsorted(self.values[1:-1], effects - self.added)

    def scores_of(self, effects: Array) -> Array:
        pieces = self.pieces_of(effects)
        return np.asarray(_SCORES[pieces] + (effects - self.added - self.values[pieces]) / self.slopes[pieces])


def _integral(slopes: Array) -> Array:
    """From a score of 0 to each tabulated one."""
    sums = SPACING * np.cumsum(np.concatenate((np.zeros_like(slopes[:1]), slopes)), axis=0)
    return np.asarray(sums - sums[len(sums) // 2])


def _shortened(change: Array, longest: float) -> Array:
    """A change of the parameters, cut back until it moves the logarithm of g's slope no farther than so."""
    return np.asarray(change / max(np.abs(_CURVES @ change[1:_OWN]).max() / longest, 1))


@dataclass(frozen=True)
class FittedShape:
    added: Array
    spread: float  # the unit of g
    ranks: Array  # as normal scores, in which the mean of each level's own score is linear
    parameters: Array
    root: Array  # of their covariance
    evidence: float  # the logarithm of the marginal likelihood
    is_normal: bool

    def draw(self, random: np.random.Generator) -> Shape:
        error = _shortened(self.root @ random.normal(size=self.root.shape[1]), FARTHEST_DRAW)
        standard = Shape.of(self.parameters + error)
        return Shape(self.spread * standard.values, self.spread * standard.slopes, self.added)


class NormalFit(NamedTuple):
    """A draw of a factor's effects when they are taken to be normal, with their means and the variance around those."""

    effects: Array
    means: Array
    variance: float


def _grid(effects: Array) -> Array:
    """Values that span the effects, and lie closer where those are many."""
    quantiles = np.quantile(effects, ndtr(np.linspace(-OUTERMOST, OUTERMOST, CELLS)))
    return np.asarray((quantiles + np.linspace(quantiles[0], quantiles[-1], CELLS)) / 2)


def _normal_scores(values: Array) -> Array:
    """Those of the values' ranks. Ties share one."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(ndtri((np.cumsum(counts) - counts / 2) / len(values))[kinds])


class _Evaluation(NamedTuple):
    value: float
    gradient: Array
    information: Array  # the outer product of the levels' gradients


@dataclass(frozen=True)
class _Likelihood:
    """Of g(0), the curves' coefficients, and then that of the ranks. Each effect is summed over the grid's cells."""

    edges: Array  # between the cells; the first and the last cell are open
    falls: Array  # (levels, edges): of each level's likelihood, from one cell to the next
    last: Array  # its likelihood in the last cell
    ranks: Array
    noise: float  # the scores' standard deviation, given the ranks

    def __call__(self, parameters: Array) -> _Evaluation:
        shape = Shape.of(parameters)
        scores, pieces = shape.scores_of(self.edges), shape.pieces_of(self.edges)
        gaps = scores / self.noise - (self.ranks * parameters[-1] / self.noise)[:, None]
        likelihoods = np.einsum("le,le->l", self.falls, ndtr(gaps)) + self.last + STRAY
        in_scores = self.falls * np.exp(-0.5 * gaps * gaps)
        # An edge's score moves against g, by g's change over its slope.
        of_slopes = _CURVES * shape.slopes[:, None]
        of_values = _integral(of_slopes)[pieces] + of_slopes[pieces] * (scores - _SCORES[pieces])[:, None]
        moves = np.column_stack((np.ones(len(scores)), of_values)) / shape.slopes[pieces, None]
        gradients = np.column_stack((in_scores @ moves, in_scores.sum(axis=1) * self.ranks))
        gradients /= -(np.sqrt(2 * np.pi) * self.noise * likelihoods)[:, None]
        return _Evaluation(float(np.log(likelihoods).sum()), gradients.sum(axis=0), gradients.T @ gradients)


class _Posterior(NamedTuple):
    """Under one prior, were the log-likelihood a parabola."""

    prior: _Prior
    evidence: float
    mode: Array
    root: Array
    precisions: Array  # of the prior, and 0 for the parameters that it holds at 0

    @classmethod
    def of(cls, prior: _Prior, parameters: Array, at: _Evaluation) -> "_Posterior":
        spreads = np.full(len(parameters), VAGUE)
        spreads[2:_OWN] = [prior.line, prior.parabola, *[prior.bumps] * _BUMPS.shape[1]]
        lower = np.linalg.cholesky(np.eye(len(spreads)) + at.information * np.outer(spreads, spreads))
        root = spreads[:, None] * np.linalg.inv(lower).T
        pull = (at.gradient + at.information @ parameters) @ root
        at_zero = at.value - parameters @ (at.gradient + at.information @ parameters / 2)
        evidence = at_zero + pull @ pull / 2 - np.log(lower.diagonal()).sum() - prior.handicap
        return cls(prior, evidence, root @ pull, root, np.where(spreads > 0, spreads, np.inf) ** -2.0)

    def height(self, parameters: Array, at: _Evaluation) -> float:
        return float(at.value - self.precisions @ parameters**2 / 2)


def _climb(likelihood: _Likelihood, parameters: Array) -> tuple[Array, _Posterior]:
    """Each step goes toward the mode under the prior that then has the most evidence."""
    at = likelihood(parameters)
    for _ in range(MOST_STEPS):
        best = max((_Posterior.of(prior, parameters, at) for prior in PRIORS), key=lambda found: found.evidence)
        step = best.mode - parameters
        if step @ (at.information @ step + best.precisions * step) / 2 < SETTLED:
            return best.mode, best
        if parameters[best.precisions == 0].any():  # a simpler prior has taken over, whose heights are not comparable
            parameters, at = best.mode, likelihood(best.mode)
            continue
        step = _shortened(step, LONGEST_STEP)
        for _ in range(MOST_HALVINGS):
            there = likelihood(parameters + step)
            if best.height(parameters + step, there) > best.height(parameters, at):
                parameters, at = parameters + step, there
                break
            step /= 2
        else:
            break
    return parameters, best


def fit_shape(
    normal: NormalFit, chosen: Array, is_sharp: Array, logliks: Callable[[Array], Array]
) -> FittedShape | None:
    """The shape that the rows of the `chosen` levels support, or None if that is the normal.

    `logliks` gives those levels' log-likelihoods, each up to a constant, at effects that are (levels, cells).
    `is_sharp` marks those whose likelihoods are peaks that could fall between the cells' middles.
    """
    ranks = _normal_scores(normal.means)

    def fitted(added: Array) -> FittedShape:
        left = (normal.means - added)[chosen]
        spread, grid = float(np.sqrt(left.var() + normal.variance)), _grid((normal.effects - added)[chosen])
        heights = logliks(added[chosen, None] + grid)
        peaks = heights.max(axis=1)
        heights = np.exp(heights - peaks[:, None])
        # A sharp peak gets an area of 1, so that its scale does not depend on where the cells fall.
        heights /= np.where(is_sharp, heights @ np.gradient(grid) / np.sqrt(normal.variance), 1)[:, None]
        edges, noise = (grid[1:] + grid[:-1]) / (2 * spread), np.sqrt(normal.variance) / spread
        likelihood = _Likelihood(edges, -np.diff(heights), heights[:, -1], ranks[chosen], noise)
        parameters, found = _climb(likelihood, np.append(np.zeros(_OWN), np.mean(left * ranks[chosen]) / spread))
        evidence, is_normal = found.evidence + peaks[~is_sharp].sum(), found.prior is PRIORS[0]
        return FittedShape(added, spread, ranks, parameters[:_OWN], found.root[:_OWN], evidence, is_normal)

    best = fitted(normal.means)
    if ranks.any():
        best = max(best, fitted(np.full(len(ranks), normal.means[chosen].mean())), key=lambda found: found.evidence)
    return None if best.is_normal else best
