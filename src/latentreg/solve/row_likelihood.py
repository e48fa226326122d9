"""Each row's log-likelihood and derivatives, in the rows' own order, for solvers that bring their own predictors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentreg.arrays import Array, PerRow
from latentreg.likelihoods.derivatives import Derivatives, Predictors
from latentreg.likelihoods.outcome import taken
from latentreg.solve.objective import Part, Rows
from latentreg.solve.threads import CHUNK_ROWS, each


class RowLikelihood:
    """`split` divides rows by the form of their likelihood, as `Model.parts` does. The rows need no designs."""

    def __init__(self, rows: Rows, split: Callable[[Rows], list[Part]]) -> None:
        self.rows, self._split = rows, split
        self.weights: Array = rows.row_weights
        self._parts: list[tuple[Part, Array | slice]] = []
        for start in range(0, rows.count, CHUNK_ROWS):
            places = np.arange(start, min(start + CHUNK_ROWS, rows.count))
            parts = split(rows.take(places).numbered(places))
            whole_chunk = slice(start, start + CHUNK_ROWS)
            self._parts += [(part, whole_chunk if len(parts) == 1 else part.rows.place_numbers) for part in parts]

    def __len__(self) -> int:
        return self.rows.count

    def take(self, places: Array) -> "RowLikelihood":
        return RowLikelihood(self.rows.take(places), self._split)

    def __call__(self, predictors: Predictors, hessian: bool = True) -> Derivatives:
        """Every term is an array with one value for each row, and is not yet weighted."""
        whole = Derivatives(np.empty(len(self)), {})

        def fill(placed: tuple[Part, Array | slice]) -> None:
            (likelihood, rows), places = placed
            own = {name: taken(values, places) for name, values in predictors.items()}
            terms = likelihood(own, rows.recorded, hessian)
            whole.value[places] = terms.value
            self._put(whole.first, terms.first, places)
            self._put(whole.second, terms.second, places)

        each(fill, self._parts, len(self))
        return whole

    def _put(self, whole: dict[Any, PerRow], terms: dict[Any, PerRow], places: Array | slice) -> None:
        for key, term in terms.items():
            if key not in whole:
                whole.setdefault(key, np.zeros(len(self)))  # another thread may just have made it
            whole[key][places] = term
