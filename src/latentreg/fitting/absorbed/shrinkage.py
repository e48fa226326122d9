"""How much more than normal errors another law's sigma shrinks, when each few rows get an effect of their own."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from latentreg.arrays import Array
from latentreg.families.family import Family
from latentreg.likelihoods.gamma import likelihood_of
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.outcome import Outcome
from latentreg.solve.absorbed.elimination import Elimination
from latentreg.solve.absorbed.levels import Levels
from latentreg.solve.absorbed.newton import ROUGH, Climb
from latentreg.solve.absorbed.objectives import AbsorbedRows
from latentreg.solve.matrix import Matrix
from latentreg.solve.objective import Layout, Part, Rows

ROWS = 5_040 * 2  # which most lengths of a level divide


@lru_cache(maxsize=64)
def exponent_for_length(family: Family, log_sigma: float, length: int) -> float:
    """`shrinkage_exponent` for one factor, whose levels have so many rows each."""
    count = ROWS // length
    return shrinkage_exponent(family, log_sigma, Levels.of([np.repeat(np.arange(count), length)], (count,)))


def shrinkage_exponent(family: Family, log_sigma: float, levels: Levels) -> float:
    """The c for which, with k effects for n rows, the fitted sigma is ((n - k) / n)^(c / 2) of the truth.

    It is 1 for normal errors, and has no closed form for others. So the law's quantiles are dealt into these levels,
    and are fitted beside the normal's, dealt alike. `log_sigma` matters only to the gamma.
    """
    if (copies := ROWS // len(levels)) > 1:  # a small design is repeated, so that the deal matters little
        counts, shifts = levels.pattern.counts, np.arange(copies)[:, None]
        codes = [(own + count * shifts).ravel() for own, count in zip(levels.codes, counts, strict=True)]
        levels = Levels.of(codes, tuple(count * copies for count in counts))
    rows, sigma = len(levels), np.exp(log_sigma)
    chances = np.random.default_rng(0).permutation((np.arange(rows) + 0.5) / rows)
    errors = sigma * family.law_at(sigma).quantile(np.log(chances), np.log1p(-chances))
    normal = ndtri(chances)
    of_normal = np.log((normal - levels.spread(_least_squares(normal, levels))).var() / normal.var()) / 2
    pooled = Levels.of([np.zeros(rows, np.intp)], (1,))
    with_effects, without = (_log_sigma(family, errors, own, log_sigma) for own in (levels, pooled))
    return float((with_effects - without) / of_normal)


def _least_squares(values: Array, levels: Levels) -> Array:
    return Elimination(levels.gram(np.ones(len(values)))).solve(levels.totals(values), ROUGH**2)


def _log_sigma(family: Family, errors: Array, levels: Levels, start: float) -> float:
    """Its estimate, beside an effect for each level."""
    rows, layout = len(errors), Layout({MEAN: 1}, [SCALE])
    parts = [Part(likelihood_of(family), Rows(rows, {}, Outcome(errors)).numbered())]
    likelihood = AbsorbedRows(layout, MEAN, {MEAN: Matrix(np.ones((1, rows)), 1)}, levels, np.ones(rows), parts)
    climb = Climb(layout.mask(SCALE), rows, lambda theta: np.exp(theta[1]), lambda _: False, layout.mask(SCALE))
    return float(climb.maximise(likelihood, np.array([0.0, start]), _least_squares(errors, levels)).theta[1])
