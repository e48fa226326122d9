"""Summaries by multiple imputation and Rubin's rules, for any fit that can impute, and for rows it never saw."""

from collections.abc import Sequence

import numpy as np

from latentreg.arrays import Array
from latentreg.families.limited import Seed
from latentreg.inference import imputation
from latentreg.inference.draws import Uniforms
from latentreg.inference.summaries.design import Design, Terms
from latentreg.inference.summaries.figures import Figures, figures_of, refuse_unimputed
from latentreg.inference.summaries.rows import DescribedRows, Points
from latentreg.inference.summaries.statistics import Statistic
from latentreg.inference.summaries.tails import Tails
from latentreg.tables.table import ROW_NUMBER

IMPUTATIONS = 20
WITH_OTHER_TAILS = 4  # of the imputations: the differences that other tails make vary little between them
MOST_DRAWS = 50_000  # beyond one for each row, in rows that count many observations


def _points(rows: DescribedRows) -> Points:
    """A draw for each observation, or for an even share of them if they are very many."""
    weights, counts = rows.hidden_weights, np.ones(len(rows.hidden), np.intp)
    if rows.sampling.frequency and len(weights):
        counts = np.ceil(weights * min(MOST_DRAWS / weights.sum(), 1)).astype(np.intp)
    owners = np.repeat(np.arange(len(counts)), counts)
    return Points(counts, owners, 1 / counts[owners])


def _drawn(rows: DescribedRows, points: Points, seed: Seed) -> Array:
    table = rows.hidden_table
    if not len(table):
        return np.empty(0)
    if len(points.owners) > len(table):
        table = table.take(points.owners).with_columns({ROW_NUMBER: np.arange(len(points.owners))})
    fill = imputation.fill_from(rows.fitted, Uniforms.seeded(seed), redraw=True, top=rows.top)
    filled = fill(table, rows.lower[points.owners], rows.bounded_upper[points.owners])
    if (lost := filled["status"] != imputation.IMPUTED).any():
        refuse_unimputed(table, lost)
    return filled["value"]


def redrawn_figures(rows: DescribedRows, statistics: Sequence[Statistic], level: float, seed: Seed) -> list[Figures]:
    points, covariance = _points(rows), rows.fitted.estimate.covariance
    design: Design = rows.replicates() if rows.sampling.replicates else rows.clusterings()
    shape = (len(rows.groups), IMPUTATIONS, len(statistics))
    estimates, within, design_df = np.empty(shape), np.empty(shape), np.empty(len(rows.groups))
    shifts: list[list[Array]] = [[] for _ in rows.groups]
    last_samples = {}
    for draw, own_seed in enumerate(imputation.seeds_for(IMPUTATIONS, seed)):
        tails = Tails(rows, points, _drawn(rows, points, own_seed))
        alternatives = tails.alternatives() if draw < WITH_OTHER_TAILS else []
        for at, (group, own, sample) in enumerate(rows.samples(points, tails.values)):
            estimates[at, draw] = [sample.estimate(statistic) for statistic in statistics]
            owners = np.concatenate([group.exact, rows.hidden[points.owners[own]]])[sample.order]
            influences = np.array([sample.shares * sample.influence(statistic) for statistic in statistics])
            copies = sample.shares * rows.weights[group.rows].sum() if rows.sampling.frequency else None
            within[at, draw], design_df[at], _ = design.spread(Terms(owners, influences, copies))
            if others := [sample.with_values(rows.completed(group, values[own])) for values in alternatives]:
                shifts[at].append(
                    np.array([[each.estimate(s) for s in statistics] for each in others]) - estimates[at, draw]
                )
            last_samples[at] = sample
    between = (1 + 1 / IMPUTATIONS) * estimates.var(axis=1, ddof=1)
    total = within.mean(axis=1) + between
    with np.errstate(all="ignore"):  # Satterthwaite's, for the two parts
        share, complete_df = np.nan_to_num(between / total), np.minimum(design_df, covariance.df)[:, None]
        df = np.minimum(np.nan_to_num(1 / (share**2 / (IMPUTATIONS - 1) + (1 - share) ** 2 / complete_df)), complete_df)
    found = []
    for at, pooled in enumerate(estimates.mean(axis=1)):
        under_tails = np.vstack([pooled, pooled + np.mean(shifts[at], axis=0)])
        found.append(figures_of(last_samples[at], statistics, under_tails, total[at], df[at], level))
    return found
