"""Whether the rows that truncation leaves out can be told from those that it keeps."""

from dataclasses import replace
from functools import partial

import numpy as np

from latentreg.arrays import Array
from latentreg.errors import DataError
from latentreg.sample.batch import Batch
from latentreg.sample.encoder import Encoder
from latentreg.sample.limits import LEFT, RIGHT, TRUNCATION_NAMES, Limits
from latentreg.sample.recording import Intervals, Rule
from latentreg.tables.table import Source


def refuse_cut_ranges(encoder: Encoder, source: Source) -> None:
    """A range that spans a limit of truncation counts as its part inside, which is right only in a truncated sample.

    Other ranges that lie wholly beyond the limit show that the table was not truncated there.
    """
    rule = encoder.rule
    if not (isinstance(rule, Intervals) or rule.by_flag(LEFT) or rule.by_flag(RIGHT)):
        return
    whole = replace(encoder, rule=replace(rule.in_own_units(), truncation=Limits()))
    counts = source.blocks(encoder.columns).map(whole.choose).sum(partial(_beyond_and_across, rule))
    for name, (beyond, across) in zip(TRUNCATION_NAMES.values(), counts, strict=True):
        if beyond and across:
            raise DataError(
                f"In {beyond:,} rows {rule.name} lies in a range that is wholly beyond {name}=, so the table was not "
                f"truncated there. Then the {across:,} rows whose range spans that limit may lie on either side of it. "
                "Put the limit where two ranges meet. If the rows beyond it are mistakes, remove them."
            )


def _beyond_and_across(rule: Rule, batch: Batch) -> Array:
    counts = np.zeros((2, 2), dtype=int)
    for table, rows, _ in batch.pieces:
        lower, upper = rows.recorded.ends
        lower = np.maximum(lower, 0) if rule.logged else lower
        for side, limit in rule.truncation.values(table).items():
            if isinstance(rule, Intervals) or rule.by_flag(side):  # otherwise each row's own value decides
                inner, outer = (upper, lower) if side == LEFT else (lower, upper)
                beyond = rule.reached(inner, limit, side, table)
                across = ~beyond & (side * outer > side * limit)
                counts[int(side == RIGHT)] += [np.count_nonzero(beyond & (lower < upper)), np.count_nonzero(across)]
    return counts
