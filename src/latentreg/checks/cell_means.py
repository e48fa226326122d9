"""A flag without a limit censors each row at its own value. That is wrong if the value is a cell's mean."""

from collections.abc import Iterable

import numpy as np

from latentreg.arrays import Array
from latentreg.checks.evidence import Evidence
from latentreg.checks.piles import Grouping
from latentreg.errors import DataError
from latentreg.sample.cell_means import standing_apart
from latentreg.sample.limits import RIGHT
from latentreg.sample.piles import SMALLEST_PILE

MOST_SUSPECTS = 10  # of a factor's levels, those with the most flagged rows above all their exact ones


def refuse_cell_means(evidence: Evidence, factors: Iterable[Grouping]) -> None:
    if evidence.rule.flag(RIGHT) is None:
        return
    (end,) = (end for end in evidence.ends if end.side == RIGHT)
    flagged = end.reached & np.isfinite(evidence.y)
    if end.limit is not None:
        flagged &= np.isinf(end.limit)
    if evidence.marks is not None:  # ">2420" says that its number is a limit
        flagged &= evidence.marks == 0
    if not flagged.any():
        return
    _refuse_among(evidence, evidence.exact, flagged, "")
    for factor in factors:
        codes, highest = factor.codes + 1, np.full(len(factor.labels) + 1, -np.inf)
        np.maximum.at(highest, codes[evidence.exact], evidence.y[evidence.exact])
        sizes = np.bincount(codes[flagged & (evidence.y > highest[codes])], minlength=2)[1:]
        for code in np.argsort(-sizes, kind="stable")[: min(MOST_SUSPECTS, np.count_nonzero(sizes >= SMALLEST_PILE))]:
            rows = factor.codes == code
            _refuse_among(evidence, evidence.exact & rows, flagged & rows, f"Where {factor.describe(code)}, ")


def _refuse_among(evidence: Evidence, exact: Array, flagged: Array, where: str) -> None:
    above = flagged & (evidence.y > evidence.y[exact].max(initial=-np.inf))
    if above.any() and (found := standing_apart(evidence.ties_in(exact), evidence.ties_in(above))):
        limit = "a column of each row's top code" if where else f"perhaps right={found.likely_limit:.12g}"
        raise DataError(
            f"{where}{found}. Those rows are flagged, but that looks like the mean of the top-coded values, and not "
            f"their limit. Give the top code beside the flag ({limit}); imputation can then use the mean, with "
            'mean_above="recorded". If the flagged values are the limits, give them as right=.'
        )
