"""Robust and cluster variances beside absorbed effects, from the scores that remain when the effects follow."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from latentreg.arrays import Array
from latentreg.fitting.absorbed.corrections import Corrected, Method
from latentreg.fitting.absorbed.profiled import Profiled
from latentreg.fitting.uncertainty.choices import repaired_covariance
from latentreg.fitting.uncertainty.small_sample import FEW_CLUSTERS
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.solve.absorbed.levels import numbered
from latentreg.solve.absorbed.objectives import gram_of
from latentreg.solve.blocks import LocalBlocks
from latentreg.solve.linalg import independent_columns, submatrix
from latentreg.solve.matrix import Matrix, grouping_operator
from latentreg.solve.objective import Layout, Rows
from latentreg.solve.scores import combined_key
from latentreg.solve.threads import by_chunks
from latentreg.variance.covariance import Unseen, over_all_parameters
from latentreg.variance.sandwich import Meat, Sandwich, Way

OTHERS, LEVEL = "<scale and shape>", "<level>"
HEAVY = 0.1  # among many clusters, one with this much leverage on the slopes is left out, as in the jackknife
SOLE = (2 / 3, 0.9)  # with more leverage than this in some direction, among few and many clusters, it alone sets that
PASSES_THROUGH = 0.999  # the fit meets a row with this leverage, whatever its error
FIRST_ROWS = 20_000
MOST_SHORTFALL = 0.75  # a level that shows any scatter has two rows, and keeps half of it


@dataclass
class AbsorbedSandwich:
    found: Corrected
    sandwich: Sandwich
    is_counted: Array  # a mask of the rows in the sample
    is_corrected: bool  # for few rows and few clusters
    corrections: list[str] = field(default_factory=list)
    was_repaired: bool = False
    _sole_directions: list[Array] = field(default_factory=list)

    @property
    def _rows(self) -> Profiled:
        return self.found.rows

    @cached_property
    def _units(self) -> Sandwich:
        """The trimmed residuals of a level's rows depend on each other, so those rows are the least that a unit is."""
        if self.found.method is Method.TRIMMING and not (self.sandwich.clusters or self.sandwich.stratum):
            return replace(self.sandwich, clusters=(LEVEL,))
        return self.sandwich

    @cached_property
    def _keys(self) -> dict[str, Array]:
        """A row outside the sample has no score, and must not add a cluster, so it joins a row inside."""
        levels, inside = self._rows.sample.levels, int(self.is_counted.argmax())
        keys = self._rows.sample.rows.keys | {LEVEL: levels.codes[levels.pattern.widest]}
        wanted = (*self._units.clusters, *filter(None, [self._units.stratum]))
        return {
            name: np.where(self.is_counted, keys[name], keys[name][inside]).astype(np.uint64, copy=False)
            for name in wanted
        }

    @cached_property
    def _other_scores(self) -> Array:
        first, short = dict(self._rows.terms.first), self.found.short
        if self.is_corrected:  # a level's score in log sigma depends on its number of rows, which is no sampling error
            excess = (short.leverages - short.leverage) / (1 - short.leverage)
            first[SCALE] = first[SCALE] + excess * (short.closed_weights != 0)
        return self._rows.in_others(first)

    @cached_property
    def meats(self) -> list[Meat]:
        rows, sample = self._rows, self._rows.sample
        designs = {MEAN: rows.columns, OTHERS: self._other_scores}
        matrices = {name: Matrix(columns.T, columns.shape[1]) for name, columns in designs.items()}
        scored = Rows(len(rows.weights), matrices, sample.rows.recorded, rows.weights, self._keys)
        first: dict[str, Any] = {MEAN: self.found.residuals, OTHERS: 1.0}
        layout = Layout({name: matrix.width for name, matrix in matrices.items()})
        return self._units.meats(layout, LocalBlocks([[(scored, first)]], 0), float(sample.copies @ self.is_counted))

    def matrix(self) -> Array:
        """For all parameters."""
        pieces = {meat.way: self._piece(meat) for meat in self.meats}
        matrix: Array = np.sum([meat.sign * pieces[meat.way] for meat in self.meats], axis=0)
        if len(pieces) > 1:
            free = self._rows.found.free
            few = [meat.way for meat in self.meats if self._are_few(meat)]
            # With few clusters the difference can come out near zero by chance. It stays above half of their own part.
            floor = pieces[few[0]] / 2 if few else 0 * matrix
            repaired, changed = repaired_covariance(self._rows.sample.model, submatrix(matrix - floor, free), free)
            matrix, self.was_repaired = over_all_parameters(repaired, free) + floor, changed and not few
        return matrix

    @property
    def unseen(self) -> Unseen | None:
        """The directions that rest on one row or cluster. `matrix` finds them."""
        if not self._sole_directions:
            return None
        found = self._rows.found
        information = submatrix(found.maximum.profile.information, found.free) / self._rows.mean_weight
        directions = np.zeros((len(information), len(self._sole_directions)))
        directions[: len(self._sole_directions[0])] = np.column_stack(self._sole_directions)
        distinct = independent_columns(directions.T @ information @ directions)
        return Unseen(sparse.csc_array(directions[:, distinct]), information, found.free)

    def _are_few(self, meat: Meat) -> bool:
        return self.is_corrected and len(meat.way) == 1 and meat.units < FEW_CLUSTERS and not self._units.stratum

    def _piece(self, meat: Meat) -> Array:
        """The sandwich of one clustering."""
        bread, middle = self.found.bread, meat.matrix
        if not self.is_corrected:
            return np.asarray(bread @ middle @ bread.T)
        units = self._unit_numbers(meat.way) if meat.way else None
        if units is None:
            self._find_sole_rows()
        elif len(meat.way) == 1:
            middle = middle + self._left_out(units, meat)
        factors = 1 / np.sqrt(1 - np.minimum(self._shortfalls(units), MOST_SHORTFALL))
        return np.asarray(bread @ middle @ bread.T * np.outer(factors, factors))

    def _unit_numbers(self, way: Way) -> Array:
        return numbered(combined_key([self._keys[name] for name in way]).view(np.int64))[0]

    def _shortfalls(self, units: Array | None) -> Array:
        """The share of each parameter's variance that the fitted effects take out of the units' scores.

        A level takes nothing from a cluster that holds all of its rows, and its leverage from a unit that is one row.
        """
        rows, short, levels = self._rows, self.found.short, self._rows.sample.levels
        shortfalls = np.full(len(rows.found.free), (short.fitted / short.closed_count - short.leverage))
        for factor, (codes, place) in enumerate(zip(levels.codes, levels.pattern.places, strict=True)):
            if units is not None and _is_nested(codes, units, self.is_counted):
                continue
            if factor != levels.pattern.widest:
                shortfalls += short.free_effects[factor] / short.closed_count
                continue
            if units is None:
                cells, of_cell, count = np.arange(len(codes)), codes, rows.sample.copies
            else:
                cells, distinct = numbered(codes.astype(np.intp) * (units.max() + 1) + units)
                of_cell, count = distinct // (units.max() + 1), np.ones(len(distinct))
            grouping = grouping_operator(cells, len(of_cell), rows.curvatures)
            inverse = 1 / (rows.level_curvatures[place][of_cell] * count)
            whole = np.einsum("nk,nk,n->k", rows.columns, rows.columns, rows.curvatures)
            shortfalls[rows.slopes] += inverse @ (grouping @ rows.columns) ** 2 / np.where(whole > 0, whole, np.inf)
            together = inverse @ np.bincount(cells, rows.curvatures) ** 2 / rows.curvatures.sum()
            shortfalls[rows.others] += short.leverage * min((1 - together) / (1 - short.leverage), 1)
        return shortfalls

    # Units with much leverage on the slopes

    @cached_property
    def _free_columns(self) -> Array:
        return np.flatnonzero(self._rows.found.free[self._rows.slopes])

    @cached_property
    def _gram(self) -> Array:
        return np.asarray(self._rows.found.maximum.profile.information[np.ix_(self._free_columns, self._free_columns)])

    @cached_property
    def _leverages(self) -> Array:
        """Each row's, on the slopes."""
        columns, inverse = self._rows.columns, np.zeros((self._rows.columns.shape[1],) * 2)
        inverse[np.ix_(self._free_columns, self._free_columns)] = np.linalg.inv(self._gram)
        forms = by_chunks(
            lambda rows: np.einsum("nk,nk->n", np.dot(columns[rows], inverse), columns[rows]), len(columns)
        )
        return np.asarray(np.concatenate(forms) * self._rows.curvatures)

    def _find_sole_rows(self) -> None:
        own = self._leverages / self._rows.sample.copies
        for row in np.flatnonzero((own > HEAVY) & (own + self.found.short.leverages > PASSES_THROUGH)):
            self._sole_directions.append(np.linalg.solve(self._gram, self._rows.columns[row, self._free_columns]))

    def _left_out(self, units: Array, meat: Meat) -> Array:
        """What the meat gains when the heavy clusters' scores s become (I - H_g H^-1)^-1 s: see `jackknife`."""
        rows, free, gain = self._rows, self._free_columns, np.zeros(meat.matrix.shape)
        leverages = np.bincount(units, self._leverages)
        heavy = np.flatnonzero(leverages > (0 if self._are_few(meat) else HEAVY))
        sole, growth = np.clip(1 - 1.5 / meat.units, *SOLE), meat.units / (meat.units - 1)
        for unit in heavy:
            own = np.flatnonzero(units == unit)
            columns, weights = rows.columns[own], rows.weights[own]
            score = np.concatenate((self.found.residuals[own] * weights @ columns, weights @ self._other_scores[own]))
            shares, directions = eigh(gram_of(columns[:, free], rows.curvatures[own]), self._gram)
            self._sole_directions += list(directions[:, shares > sole].T)
            moved = score.copy()
            moved[free] = self._gram @ directions @ (score[free] @ directions / (1 - np.minimum(shares, sole))) / growth
            gain += growth * (np.outer(moved, moved) - np.outer(score, score))
        if len(heavy) and not self._units.stratum:
            self.corrections = ["jackknife over clusters" if self._are_few(meat) else "jackknife over heavy clusters"]
            return gain
        return 0 * gain


def _is_nested(levels: Array, units: Array, is_counted: Array) -> bool:
    """The first rows usually show that a factor is not, at no cost."""
    for rows in (slice(FIRST_ROWS), slice(None)):
        own, of_rows = levels[rows][is_counted[rows]], units[rows][is_counted[rows]]
        unit_of = np.zeros(own.max(initial=0) + 1, dtype=units.dtype)
        unit_of[own] = of_rows
        if (unit_of[own] != of_rows).any():
            return False
    return True
