"""A statistic with its limits, and how those follow from the rows' influence where no distribution is assumed."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from latentreg.arrays import Array
from latentreg.fitting.variance_options import VarianceChoice
from latentreg.inference.summaries.statistics import Kind, Statistic
from latentreg.inference.univariate.measurements import Measurements
from latentreg.likelihoods.outcome import Outcome
from latentreg.sample.census import sandwich_of
from latentreg.sample.sampling import Sampling
from latentreg.solve.blocks import LocalBlocks
from latentreg.solve.objective import Layout, Rows
from latentreg.tables.numeric import numbers

SHARES = (Kind.GINI, Kind.TOP_SHARE)
UNDEFINED = "This statistic needs a positive outcome."


@dataclass(frozen=True)
class Figure:
    estimate: float = np.nan
    std_error: float = np.nan
    low: float = np.nan
    high: float = np.nan
    note: str = ""  # why a figure is missing, or what it rests on
    low_note: str = ""  # the same for each limit, which a one-sided interval may not show
    high_note: str = ""

    def noting(self, note: str) -> "Figure":
        return replace(self, note=f"{self.note} {note}".strip())


@dataclass(frozen=True)
class Design:
    """How the rows were sampled."""

    sampling: Sampling = field(default_factory=Sampling)
    choice: VarianceChoice = field(default_factory=VarianceChoice)

    def variance(self, rows: Measurements, influence: Array) -> tuple[float, float]:
        """A statistic's variance and its degrees of freedom, from its derivative in each row's weight."""
        sampling, exact = self.sampling, rows.count(0)
        df = max(exact - 1, 1)
        if not sampling.is_survey:
            return float(rows.weights @ influence**2) * max(exact, 2) / df, df
        if self.choice.multiplier is not None:
            changes = [(numbers(rows.table, name) - rows.weights) @ influence for name in sampling.replicates]
            return self.choice.multiplier * float(np.square(changes).sum()), min(df, len(changes) - 1)
        scores = [(Rows(len(influence), {}, Outcome(rows.values), rows.weights, rows.keys), {"": influence})]
        sandwich = sandwich_of(sampling, rows.table, self.choice.census)
        meats = sandwich.meats(Layout({}, ("",)), LocalBlocks([scores], len(influence)), rows.size)
        variances = [float(meat.matrix[0, 0]) for meat in meats]
        # A multiway variance is a difference, which by chance can fall below that of one clustering alone.
        total = sum(meat.sign * variance for meat, variance in zip(meats, variances, strict=True))
        return max(total, *variances[: max(len(sampling.clusters), 1)]), min(df, *(meat.df for meat in meats))


def from_influence(
    statistic: Statistic, estimate: float, influence: Array, rows: Measurements, design: Design, tail: float
) -> Figure:
    """t limits on a scale without bounds. The upper one is as if the most influential row had been seen once more.

    A small sample of skewed values has usually missed the far tail, and then its mean and its error are both too
    small. The rule was chosen by simulation: see the manual.
    """
    variance, df = design.variance(rows, influence)
    error, critical = float(np.sqrt(variance)), float(special.stdtrit(df, 1 - tail))
    if not error > 0:
        return Figure(estimate, note="The rows show no variation from which to measure an error.")
    one_more = float((influence * rows.weights / rows.counts).max())
    down, up = critical * error, critical * float(np.hypot(error, one_more))
    if statistic.kind in SHARES and 0 < estimate < 1:
        low, high = special.expit(
            special.logit(estimate) + np.array([-down, one_more + up]) / estimate / (1 - estimate)
        )
    elif estimate > 0 and (statistic.kind is not Kind.MEAN or rows.values.min() >= 0):
        raised = estimate + one_more
        low, high = estimate * np.exp(-down / estimate), raised * np.exp(up / raised)
    else:
        low, high = estimate - down, estimate + one_more + up
    return Figure(estimate, error, float(low), float(high))
