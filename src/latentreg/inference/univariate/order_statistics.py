"""Robust regression on order statistics (Helsel and Cohn 1988), as in R's NADA.

The logarithms of the exact values are regressed on their normal scores, and that line fills in the non-detects. The
statistics are those of the completed sample, so the lognormal is assumed only for what was not seen.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import special

from latentreg.arrays import Array
from latentreg.errors import DataError
from latentreg.families.laws import NORMAL
from latentreg.inference.summaries.sample import WeightedSample
from latentreg.inference.summaries.statistics import Kind, Statistic
from latentreg.inference.univariate.figures import UNDEFINED, Design, Figure, from_influence
from latentreg.inference.univariate.kaplan_meier import KaplanMeier
from latentreg.inference.univariate.measurements import Measurements
from latentreg.inference.univariate.product_limit import ProductLimit
from latentreg.sample.limits import LEFT, RIGHT

MOST_REPEATS = 10_000_000  # frequency weights are written out as rows, at about 200 bytes each
MOSTLY_CENSORED = 0.8  # beyond this share NADA warns too
# A small sample has seldom seen the values that decide these, and nothing in it shows what it has missed.
RULED_BY_TAIL = (Kind.SD, Kind.GINI, Kind.TOP_SHARE)
SHOWS_ITS_TAIL = 500  # exact values
ASSUMED_HIGH = "The upper limit is the lognormal's."
ASSUMED_LOW = "The lower limit is the lognormal's, or lower where the non-detects bear on it."
CONTRADICTED = "The line puts the non-detects above their own limits, so it does not suit these values."


def obstacle(rows: Measurements, design: Design) -> str | None:
    """Why the method does not apply to these rows."""
    if design.sampling.is_survey:
        return "takes no sampling weights, clusters or strata"
    if rows.count(RIGHT):
        return "is for non-detects, but some values are censored from above"
    if rows.count(LEFT) and rows.values.min() <= 0:
        return f"takes logarithms, but the outcome is {rows.values.min():g} in {rows.table.row(rows.values <= 0)}"
    if rows.size - len(rows.values) > MOST_REPEATS:
        return f"writes out frequency weights as rows, and takes at most {MOST_REPEATS:,}"
    return None


def _even_steps(cells: Array) -> Array:
    """For sorted cell numbers: r / (c + 1), where a row is the r-th of the c in its cell."""
    sizes = np.bincount(cells)
    ranks = np.arange(1, len(cells) + 1) - (np.cumsum(sizes) - sizes)[cells]
    return np.asarray(ranks / (sizes[cells] + 1))


class Completion:
    """The line, and the sample that it completes. Exact rows come first, and each kind is in rising order."""

    def __init__(self, rows: Measurements) -> None:
        values, side = (np.repeat(each, rows.counts.astype(np.intp)) for each in (rows.values, rows.side))
        # A non-detect above every exact value says next to nothing, and is left out.
        self.exact = np.sort(values[side == 0])
        self.limits = np.sort(values[(side == LEFT) & (values <= self.exact[-1])])
        self.count = len(self.exact)
        values, ones = np.append(self.exact, self.limits), np.ones(self.count + len(self.limits))
        self.rows = Measurements(rows.table, values, LEFT * (np.arange(len(ones)) >= self.count), ones, ones)
        self.filled = np.empty(0)
        if len(self.limits):
            self._fit_line()
        self.sample = WeightedSample.of(np.append(self.exact, self.filled))

    def _fit_line(self) -> None:
        self.curve = ProductLimit(self.rows.values, self.rows.side, self.rows.weights)
        distinct, self.of_limit = np.unique(self.limits, return_inverse=True)
        # The chance of lying below each limit bounds the plotting positions, which are spread evenly in between.
        bounds = np.concatenate(([0], self.curve.cdf[self.curve.values.searchsorted(distinct)], [1]))
        cells = distinct.searchsorted(self.exact, "right")
        self.positions = bounds[cells] + np.diff(bounds)[cells] * _even_steps(cells)
        self.steps = _even_steps(self.of_limit)
        self.hidden_positions = bounds[self.of_limit + 1] * self.steps
        self.scores, self.hidden_scores = special.ndtri(self.positions), special.ndtri(self.hidden_positions)
        logs, self.centred = np.log(self.exact), self.scores - self.scores.mean()
        self.slope = self.centred @ logs / (self.centred @ self.centred)
        self.residuals = logs - logs.mean() - self.slope * self.centred
        self.filled = np.exp(logs.mean() + self.slope * (self.hidden_scores - self.scores.mean()))

    @cached_property
    def with_longer_tail(self) -> WeightedSample:
        """The sample as a Weibull's line completes it. Like the gamma, that law reaches much further down."""
        if not len(self.limits):
            return self.sample
        scores, hidden = (np.log(-np.log1p(-positions)) for positions in (self.positions, self.hidden_positions))
        logs, centred = np.log(self.exact), scores - scores.mean()
        filled = np.exp(logs.mean() + centred @ logs / (centred @ centred) * (hidden - scores.mean()))
        return self.sample.with_values(np.append(self.exact, filled))

    @property
    def contradicts_limits(self) -> bool:
        """A few exact values close together, far above the limits, give a line that is too flat to reach them."""
        return bool(self.filled.sum() > self.limits.sum())

    def _unsorted(self, of_sorted: Array) -> Array:
        values = np.empty(len(of_sorted))
        values[self.sample.order] = of_sorted
        return values

    def influence(self, statistic: Statistic) -> Array:
        """The derivative in each row's weight: directly, through the line, and through the plotting positions."""
        size, count = len(self.sample.values), self.count
        influence = self._unsorted(self.sample.influence(statistic)) / size
        if not len(self.limits):
            return influence
        # One more non-detect is not one of the filled values, but some of each of those under its limit.
        influence[count:] = (np.bincount(self.of_limit, influence[count:]) / np.bincount(self.of_limit))[self.of_limit]
        by_log_filled = self._unsorted(self.sample.slope(statistic))[count:] * self.filled / size
        by_tilt = by_log_filled @ (self.hidden_scores - self.scores.mean()) / (self.centred @ self.centred)
        by_log_exact = by_log_filled.sum() / count + by_tilt * self.centred
        influence[:count] += by_log_exact * self.residuals
        by_position = (by_tilt * self.residuals - self.slope * by_log_exact) / _density(self.scores)
        by_bound = by_log_filled * self.slope * self.steps / _density(self.hidden_scores)
        # An exact value's position is about midway up the step that the cdf takes there.
        places, stretches = self.curve.places, len(self.curve.cdf)
        by_cdf = np.bincount(places, np.append(by_position / 2, by_bound), stretches)
        by_cdf += np.bincount(places[:count] + 1, by_position / 2, stretches)
        return influence + self.curve.influence(by_cdf)


def _density(scores: Array) -> Array:
    return np.asarray(np.exp(NORMAL.log_density(scores)))


def _reaching(figure: Figure, ratio: float) -> Figure:
    """With limits that also hold if the estimate should have been this multiple of itself.

    Nothing shows the shape below the limits, so a wrong line's bias would not shrink as the sample grows.
    """
    return replace(figure, low=figure.low * min(ratio, 1), high=figure.high + figure.estimate * max(ratio - 1, 0))


class OrderStatistics:
    """`lognormal` gives that distribution's figure, for limits that lie beyond what the sample shows."""

    def __init__(
        self, rows: Measurements, design: Design, tail: float, lognormal: Callable[[Statistic], Figure]
    ) -> None:
        if (reason := obstacle(rows, design)) is not None:
            raise DataError(f'method="ros" {reason}. Use method="km", or name a distribution.')
        self._rows, self._design, self._tail, self._lognormal = rows, design, tail, lognormal
        self._by_rank = KaplanMeier(rows, design, tail)

    @cached_property
    def _completion(self) -> Completion:
        return Completion(self._rows)

    @property
    def contradicts_limits(self) -> bool:
        return self._rows.has_spread and self._completion.contradicts_limits

    def figure(self, statistic: Statistic) -> Figure:
        rows = self._rows
        if not rows.has_spread:
            return self._by_rank.figure(statistic)
        figure = self._quantile(statistic) if statistic.kind is Kind.QUANTILE else self._moment(statistic)
        if self.contradicts_limits:
            return Figure(figure.estimate, note=CONTRADICTED)
        if rows.count(LEFT) > MOSTLY_CENSORED * rows.size:
            return figure.noting(f"Over {MOSTLY_CENSORED:.0%} of the values are filled in.")
        return figure

    def _moment(self, statistic: Statistic) -> Figure:
        completion, sample = self._completion, self._completion.sample
        if not sample.defines(statistic):
            return Figure(note=UNDEFINED)
        size = len(sample.values)
        factor = {Kind.SD: np.sqrt(size / (size - 1)), Kind.VAR_LOG: size / (size - 1)}.get(statistic.kind, 1.0)
        estimate, influence = factor * sample.estimate(statistic), factor * completion.influence(statistic)
        figure = from_influence(statistic, estimate, influence, completion.rows, self._design, self._tail)
        if len(completion.limits):
            figure = _reaching(figure, completion.with_longer_tail.estimate(statistic) / sample.estimate(statistic))
        if statistic.kind in RULED_BY_TAIL and completion.count < SHOWS_ITS_TAIL and sample.values[0] > 0:
            high = self._lognormal(statistic).high
            if high > figure.high:
                return replace(figure, high=high, high_note=ASSUMED_HIGH)
        return figure

    def _quantile(self, statistic: Statistic) -> Figure:
        """Interpolated, as by R's and NumPy's defaults."""
        estimate = float(np.quantile(self._completion.sample.values, statistic.share))
        figure = self._by_rank.quantile(statistic.share)
        note = "It lies among the values that were filled in." if np.isnan(figure.estimate) else ""
        if np.isnan([figure.low, figure.high, figure.std_error]).any() and self._rows.values.min() > 0:
            assumed = self._lognormal(statistic)
            if np.isnan(figure.std_error):
                figure = replace(figure, std_error=estimate * assumed.std_error / assumed.estimate)
            if np.isnan(figure.low) and not np.isnan(assumed.low):
                longer = float(np.quantile(self._completion.with_longer_tail.values, statistic.share))
                figure = replace(figure, low=assumed.low * min(longer / estimate, 1), low_note=ASSUMED_LOW)
            if np.isnan(figure.high) and not np.isnan(assumed.high):
                figure = replace(figure, high=assumed.high, high_note=ASSUMED_HIGH)
        low, high = np.minimum(figure.low, estimate), np.maximum(figure.high, estimate)
        return replace(figure, estimate=estimate, low=low, high=high, note=note)
