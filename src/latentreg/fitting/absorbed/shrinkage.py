"""How much more than normal errors another law's sigma shrinks, when each few rows get an effect of their own."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from latentreg.arrays import Array
from latentreg.families.family import Family
from latentreg.likelihoods.gamma import likelihood_of
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.outcome import Outcome
from latentreg.solve.absorbed.levels import Levels
from latentreg.solve.absorbed.newton import Climb
from latentreg.solve.absorbed.objectives import AbsorbedRows
from latentreg.solve.matrix import Matrix
from latentreg.solve.objective import Layout, Part, Rows

ROWS = 5_040 * 2  # which most lengths of a level divide


@lru_cache(maxsize=64)
def shrinkage_exponent(family: Family, log_sigma: float, length: int) -> float:
    """The c for which, in levels of this length, the fitted sigma is ((length - 1) / length)^(c / 2) of the truth.

    It is 1 for normal errors, and has no closed form for others. So the law's quantiles are dealt into levels, and
    are fitted beside the normal's, dealt alike. `log_sigma` matters only to the gamma.
    """
    count = ROWS // length
    chances = np.random.default_rng(0).permutation((np.arange(count * length) + 0.5) / (count * length))
    sigma = np.exp(log_sigma)
    errors = sigma * family.law_at(sigma).quantile(np.log(chances), np.log1p(-chances))
    normal = ndtri(chances).reshape(count, length)
    of_normal = np.log(normal.var(axis=1).mean() / normal.var()) / 2
    return float((_log_sigma(family, errors, count, log_sigma) - _log_sigma(family, errors, 1, log_sigma)) / of_normal)


def _log_sigma(family: Family, errors: Array, count: int, start: float) -> float:
    """Its estimate, when the errors are split into so many levels."""
    rows, layout = len(errors), Layout({MEAN: 1}, [SCALE])
    parts = [Part(likelihood_of(family), Rows(rows, {}, Outcome(errors)).numbered())]
    levels = Levels.of([np.arange(rows) * count // rows], (count,))
    likelihood = AbsorbedRows(layout, MEAN, {MEAN: Matrix(np.ones((1, rows)), 1)}, levels, np.ones(rows), parts)
    climb = Climb(layout.mask(SCALE), rows, lambda theta: np.exp(theta[1]), lambda _: False, layout.mask(SCALE))
    return float(
        climb.maximise(likelihood, np.array([0.0, start]), np.median(errors.reshape(count, -1), axis=1)).theta[1]
    )
