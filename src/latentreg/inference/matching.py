"""Imputed values with the known mean above the top code. One pass finds the stretches, and another applies them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentreg.arrays import Array
from latentreg.inference.top_codes import TopCode, cells_of
from latentreg.sample.recording import Rule
from latentreg.sample.sampling import Sampling
from latentreg.tables.table import PerRowFunction, Source, Table


class _Tops(NamedTuple):
    """The top-coded rows of a block."""

    places: Array
    values: Array
    limits: Array
    bounds: Array
    means: Array
    weights: Array


@dataclass(frozen=True)
class Matching:
    """A per-row function that stretches what another imputes."""

    impute: PerRowFunction
    rule: Rule
    top: TopCode
    sampling: Sampling  # only its weights are read
    factors: "pd.Series | None" = None  # by known mean

    def learned(self, source: Source, columns: list[str]) -> "Matching":
        blocks = source.blocks(columns).map(self._imputed_tops).collect()
        tops = _Tops(*map(np.concatenate, zip(*blocks, strict=True)))
        self.top.note_coverage(tops.means)
        cells, means = cells_of(tops.means)
        weights = np.where(np.bincount(cells, tops.weights)[cells] > 0, tops.weights, 1.0)
        factors = self.top.excess(tops.values, tops.limits, tops.bounds).factors_for(means, cells, weights)
        return replace(self, factors=pd.Series(factors, means))

    def _imputed_tops(self, table: Table) -> _Tops:
        return self._tops(table, self.impute(table)["value"])

    def _tops(self, table: Table, values: Array) -> _Tops:
        lower, upper = self.rule.record(table).outcome.ends
        places = np.flatnonzero((values > lower) & (values > upper) | (upper == np.inf) & np.isfinite(values))
        rows, limits = table.take(places), lower[places]
        weights = self.sampling.read_weights(rows)
        return _Tops(
            places,
            values[places],
            limits,
            np.broadcast_to(self.top.bounds(rows), limits.shape),
            self.top.means(self.rule, rows, limits),
            np.ones(len(places)) if weights is None else np.nan_to_num(weights),
        )

    def __call__(self, table: Table) -> dict[str, Array]:
        assert self.factors is not None
        results = self.impute(table)
        tops = self._tops(table, results["value"])
        factors = self.factors.to_numpy()[self.factors.index.get_indexer(pd.Index(tops.means))]
        stretched = self.top.excess(tops.values, tops.limits, tops.bounds).stretched(factors).values
        results["value"][tops.places] = np.clip(stretched, np.nextafter(tops.limits, np.inf), tops.bounds)
        return results
