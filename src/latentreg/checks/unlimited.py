"""An outcome for which nothing claims a limit: an analyte that was always detected, or else a forgotten option."""

from contextlib import suppress

import numpy as np

from latentreg.checks.evidence import Evidence
from latentreg.checks.piles import PileCheck
from latentreg.checks.rows import refuse_codes
from latentreg.errors import DataError
from latentreg.sample.encoder import Encoder
from latentreg.sample.recording import Censoring, Rule
from latentreg.tables.columns import Labels
from latentreg.tables.table import Table


def claims_nothing(rule: Rule) -> bool:
    """Whether a rule has no limit, flag or mark, and no infinite limit to say that it needs none."""
    return isinstance(rule, Censoring) and not (rule.limits or rule.limits.exact or any(rule.flags) or rule.marked)


def refuse_hidden_limits(encoder: Encoder, table: Table) -> None:
    """Without any claim, a pile at an end is a limit that was not given."""
    if not claims_nothing(encoder.rule):
        return
    with np.errstate(all="ignore"):
        for used, _, _ in encoder.choose(table).pieces:
            evidence = Evidence(encoder, used)
            refuse_codes(evidence)
            PileCheck(evidence).refuse_piles()


def marks_its_non_detects(table: Table) -> bool:
    """Whether some column holds numbers beside marks such as <0.5, so that a column without marks has no non-detect."""
    for name in table.names:
        with suppress(DataError):  # a column that cannot be read is no evidence
            column = table[name] if table.is_labels(name) else None
            if isinstance(column, Labels):
                readings = column.vocabulary.readings
                if not readings.unreadable.any() and (readings.marks < 0).any() and readings.numeric.any():
                    return True
    return False
