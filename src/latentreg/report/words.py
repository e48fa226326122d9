"""How a report and its plots speak of the rows at a limit: as capped values, or as non-detects."""

from latentreg.inference.fitted import Fitted
from latentreg.sample.limits import LEFT
from latentreg.sample.recording import Censoring


def has_non_detects(fitted: Fitted) -> bool:
    """Whether some rows lie below a floor. A plain limit of 0, as in hours worked, is no limit of detection."""
    rule = fitted.model.encoder.rule
    if not (isinstance(rule, Censoring) and fitted.estimate.counts.left):
        return False
    return rule.by_flag(LEFT) or rule.limits.left != 0


def story(fitted: Fitted) -> str:
    """What the model does with its rows, in a few plain sentences."""
    counts = fitted.estimate.counts
    floored = "These non-detects" if has_non_detects(fitted) else "Like non-detects, those rows"
    if counts.left and counts.right:
        extent, meaning = "as far as a floor or a cap", "Those at the floor, such as non-detects, count as “at most "
        meaning += "this much”, and those at the cap as “at least this much”"
    elif counts.left:
        extent, meaning = "down to a limit", f"{floored} count as “at most this much”"
    else:
        extent, meaning = "up to a limit", "Those rows count as “at least this much”"
    share = f"{1 - counts.exact / counts.total:.1%}"
    return fitted.model.wording.story.format(
        y=fitted.model.encoder.rule.name, share=share, extent=extent, meaning=meaning
    )
