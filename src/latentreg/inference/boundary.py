"""The null distribution of a likelihood ratio where variances may be zero: a mixture of chi-squared laws.

Weights are by degrees of freedom, from 0 up to the number of parameters on the boundary. They are exact where the
tested variances' estimates are independent (Self and Liang 1987, Stram and Lee 1994).
"""

from functools import reduce

import numpy as np
from scipy import special

from latentreg.arrays import Array
from latentreg.fitting.mixed.structure import Block
from latentreg.fitting.model import Model
from latentreg.formula.random_terms import Grouping

ONE_PARAMETER = np.array([0.5, 0.5])
_ROOT = np.sqrt(2)
_TWO, _THREE = [0.5 - _ROOT / 4, _ROOT / 4], [0.25 - _ROOT / (2 * np.pi), (_ROOT - 1) / 4, _ROOT / (2 * np.pi)]
# For the whole covariance matrix of so many new terms: the chance that a random symmetric matrix is nearest to each
# face of the cone of covariances.
_NEW_TERMS = (
    np.ones(1),
    ONE_PARAMETER,
    np.array([*_TWO, *_TWO[::-1]]),
    np.array([*_THREE, 1 - _ROOT / 2, *_THREE[::-1]]),
)


def mixture_tail(statistic: float, df: int, weights: Array) -> float:
    """`df` counts all the tested parameters, whether or not they are on the boundary."""
    if statistic <= 0:
        return 1.0
    degrees = np.arange(df - len(weights) + 1, df + 1)
    return float(weights[degrees > 0] @ special.chdtrc(degrees[degrees > 0], statistic))


def weights_between(small: Model, large: Model, same: dict[Grouping, Grouping]) -> Array | None:
    """None if the smaller model's random effects are no special case of the larger one's.

    `same` gives the larger model's grouping for each of the smaller one's.
    """
    if large.random is None:
        return np.ones(1) if small.random is None else None
    new: dict[Block, set[str]] = {block: set(large.random.terms(block)) for block in large.random.blocks}
    for block in () if small.random is None else small.random.blocks:
        assert small.random is not None
        terms = set(small.random.terms(block))
        homes = [each for each, left in new.items() if each.grouping == same.get(block.grouping) and terms <= left]
        if not homes:
            return None
        new[homes[0]] -= terms
    return np.asarray(reduce(np.convolve, (_NEW_TERMS[len(terms)] for terms in new.values())))
