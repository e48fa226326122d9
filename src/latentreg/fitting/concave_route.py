"""A fit's way to Olsen's parameters: the rows that they need, and the checks that they have kept enough digits."""

import numpy as np

from latentreg.arrays import Array, any_true
from latentreg.families.law import Law
from latentreg.families.laws import NORMAL
from latentreg.likelihoods.location_scale import MEAN
from latentreg.likelihoods.outcome import Outcome, taken
from latentreg.likelihoods.selection import INDEX, probit
from latentreg.sample.first_pass import FirstPass
from latentreg.solve.newton import Maximum, NoMaximum, Search
from latentreg.solve.normal_tobit import NormalTobit
from latentreg.solve.objective import Layout, Objective, Part, RowObjective, Rows
from latentreg.solve.olsen import OlsenLikelihood, maximise_in_olsens

LEAST_EXACT_SHARE = 1e-6  # of a column's variation, in the exact rows
LEAST_RESIDUAL_SHARE = 1e-7  # the residual sum of squares, against the terms of which it is the difference
FAST_ITERATIONS = 40  # the likelihood is concave there, so a search that needs more has no maximum to find


def one_sided_parts(origin: float, rows: Rows) -> list[Part]:
    """The rows with an open end, as a probit on [X, limit]."""
    if not isinstance(side := rows.recorded.side, np.ndarray):
        return []
    (chosen,) = (side != 0).nonzero()
    if not len(chosen):
        return []
    design = rows.designs[MEAN].with_column(rows.recorded.point, origin).take(chosen)
    recorded = Outcome(design.dense[-1], passed=side[chosen].astype(float))
    return [Part(probit, Rows(len(chosen), {INDEX: design}, recorded, taken(rows.weights, chosen)))]


def maximise_concave(law: Law, first_pass: FirstPass, free: Array, start: Array, origin: float) -> Maximum | None:
    """None where cross-products have lost too many digits, or the search fails: the general route then decides."""
    whole = first_pass.products[MEAN]
    exact = whole - first_pass.sums.censored_products if first_pass.sums.censored_products is not None else whole
    variation = whole.diagonal()
    if any_true(free & (exact.diagonal() < LEAST_EXACT_SHARE * variation)):
        return None
    objective: Objective
    if law is NORMAL:
        censored = RowObjective(Layout({INDEX: len(free)}), first_pass.parts)
        objective = NormalTobit(exact, first_pass.exact_weight, censored)
        pilot = objective.pilot(first_pass.rows * (1 - first_pass.counts.exact / first_pass.counts.total))
    else:
        rows = Rows.concatenate([part.rows for block in first_pass.parts.collect() for part in block])
        columns = rows.designs[MEAN].with_column(rows.recorded.point, origin)
        objective, pilot = OlsenLikelihood(law, columns, rows.recorded, rows.weights, first_pass.exact_weight), None
    shifted = start.copy()
    shifted[0] -= origin
    try:
        found = maximise_in_olsens(Search(free, first_pass.size, iterations=FAST_ITERATIONS), objective, pilot, shifted)
    except NoMaximum:
        return None
    # The residual sum of squares is a difference of terms as large as this.
    gross = variation[-1] + variation[:-1].dot(found.theta[:-1] ** 2)
    if not np.exp(2 * found.theta[-1]) * first_pass.size > LEAST_RESIDUAL_SHARE * gross:
        return None
    found.theta[0] += origin
    return found
