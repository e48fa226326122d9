"""A Pareto tail's shape at each threshold: the Hill plot, with capped rows counted as censored."""

from typing import TYPE_CHECKING

from latentreg.inference.fitted import Fitted
from latentreg.inference.thresholds import shapes_by_threshold
from latentreg.report.plots.style import BLUE, ORANGE, axes, interval_name, logarithmic, with_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def threshold(fitted: Fitted, level: float, ax: "Axes | None") -> "Axes":
    shapes, own = shapes_by_threshold(fitted, level), fitted.model.encoder.rule.limits.left
    is_number = isinstance(own, float)
    ax = axes(ax, "threshold" if is_number else f"threshold, as a multiple of {own}", "Pareto shape")
    band = shapes["conf_low"], shapes["conf_high"]
    ax.fill_between(shapes["threshold"], *band, color=BLUE, alpha=0.25, linewidth=0, label=interval_name(level))
    ax.plot(shapes["threshold"], shapes["shape"], color=BLUE, linewidth=2, label="shape above this threshold")
    ax.axvline(own if isinstance(own, float) else 1, color=ORANGE, linestyle=":", label="the fit's threshold")
    logarithmic(ax, "x")
    return with_legend(ax)
