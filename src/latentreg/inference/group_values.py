"""The values that each group's random effects may take, given its rows, for imputation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from latentreg.arrays import Array
from latentreg.errors import DataError
from latentreg.fitting.mixed.structure import loadings_of
from latentreg.formula.random_terms import name_of
from latentreg.inference.draws import Uniforms
from latentreg.inference.fitted import Fitted
from latentreg.inference.random_effects import objective_of, of_panels, structure_of
from latentreg.likelihoods.derivatives import Predictors
from latentreg.likelihoods.location_scale import MEAN
from latentreg.sample.sampling import Sampling
from latentreg.solve.mixed import effects
from latentreg.solve.mixed.effects import Nodes
from latentreg.solve.mixed.panels import Runs, slices_of
from latentreg.tables.table import Table

MOST_PAIRS = 1_000_000  # of a row and a value of its group's effects, at a time


def _uniform(uniforms: Uniforms, keys: Array, stream: int) -> Array:
    own = Uniforms(uniforms.key // 2).at(np.array([stream])) * 2.0**63
    return Uniforms(own.astype(np.uint64)).at(keys)


@dataclass(frozen=True)
class GroupValues:
    """Each group's effects: one draw that its rows share, or else every value with its chance."""

    sampling: Sampling
    loadings: tuple[str, ...]
    nodes: Nodes
    keys: pd.Index

    @classmethod
    def of(cls, fitted: Fitted, theta: Array, uniforms: Uniforms | None) -> "GroupValues":
        structure, objective = structure_of(fitted), objective_of(fitted)
        find: Any = effects.nodes if uniforms is None else partial(effects.draw, uniform=partial(_uniform, uniforms))
        found = objective.panels.sum(partial(of_panels, partial(find, point=objective.point(theta))))
        nodes = Nodes(*(np.concatenate(arrays, axis=-1) for arrays in zip(*found, strict=True)))
        sampling = Sampling(groupings=structure.groupings)
        return cls(sampling, loadings_of(structure.of(*structure.groupings)), nodes, pd.Index(nodes.keys))

    def average(self, table: Table, predictors: Predictors, function: Callable[[Predictors, Array], Array]) -> Array:
        """Each row's mean of a function, which gets the predictors given the effects, and the rows of those."""
        groups = self.keys.get_indexer(self.sampling.read_keys(table)[name_of(self.sampling.groupings[-1])])
        if (groups < 0).any():
            raise DataError(f"The group in {table.row(groups < 0)} has no fitted rows, so its effects are unknown.")
        means, values = np.empty(len(groups)), Runs(self.nodes.counts)
        for cut in slices_of(values.counts[groups], MOST_PAIRS):
            pairs, at = Runs(values.counts[groups[cut]]), values.items_of(groups[cut])
            rows = cut.start + pairs.owners
            given = {name: each[rows] if np.ndim(each) else each for name, each in predictors.items()}
            for name, effect in zip(self.loadings, self.nodes.effects, strict=True):
                given[MEAN], given[name] = given[MEAN] + given[name] * effect[at], 0.0
            means[cut] = pairs.total(self.nodes.chances[at] * function(given, rows))
        return means
