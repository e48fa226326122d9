"""Seeds, and the uniform draws that distributions make from them."""

import numpy as np

from latentreg.arrays import PerRow
from latentreg.errors import DataError

Seed = int | np.random.Generator | None


def check_seed(seed: object) -> None:
    if isinstance(seed, str | float) or (isinstance(seed, int | np.integer) and seed < 0):
        raise DataError(f"seed= must be a whole number, 0 or more, not {seed!r}.")


def generator(seed: Seed) -> np.random.Generator:
    check_seed(seed)
    return np.random.default_rng(seed)


def open_uniform(seed: Seed, size: int | tuple[int, ...]) -> PerRow:
    """Uniform draws that are never exactly 0 or 1, so that their quantiles are finite."""
    return np.maximum(generator(seed).random(size), 2.0**-54)
