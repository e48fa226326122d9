"""The random effects of each group, in order of size."""

from typing import TYPE_CHECKING

import numpy as np

from latentreg.errors import check_choice
from latentreg.inference.fitted import Fitted
from latentreg.inference.random_effects import random_effects
from latentreg.report.plots import style
from latentreg.variance.covariance import critical_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_GROUPS = 200  # beyond these the intervals merge, so groups are taken at even ranks


def caterpillar(fitted: Fitted, term: str | None, factor: str | None, level: float, ax: "Axes | None") -> "Axes":
    effects = random_effects(fitted)
    for option, choice in (("factor", factor), ("term", term)):
        if choice is not None:
            check_choice(option, choice, tuple(effects[option].unique()))
            effects = effects[effects[option] == choice]
    factor, term = effects.iloc[0][["factor", "term"]]
    effects = effects[(effects["factor"] == factor) & (effects["term"] == term)].sort_values("estimate")
    ranks = np.unique(np.linspace(0, len(effects) - 1, MOST_GROUPS).round().astype(int))
    estimates, errors = effects[["estimate", "std_error"]].to_numpy()[ranks].T
    margins = critical_value(level, fitted.estimate.covariance.df) * errors
    some = f" ({len(ranks)} of {len(effects):,})" if len(ranks) < len(effects) else ""
    ax = style.axes(ax, f"{factor}, by rank{some}", f"random effect: {term}")
    ax.axhline(0, color=style.BLACK, linewidth=0.8)
    ax.vlines(
        ranks, estimates - margins, estimates + margins, style.GREY, linewidth=0.8, label=style.interval_name(level)
    )
    ax.plot(ranks, estimates, "o", color=style.BLUE, markersize=3, label="estimate")
    if len(effects) <= style.MOST_LABELS:
        style.name_levels(ax, effects["level"].tolist())
    return style.with_legend(ax)
