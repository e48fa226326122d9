"""`lr.describe`: the statistics of one censored outcome, by group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from latentreg.declaration import DESCRIBE_OPTIONS, with_options
from latentreg.errors import DataError, check_choice, warn
from latentreg.families.family import Family
from latentreg.families.law import LAWS
from latentreg.fitting.model import Model
from latentreg.fitting.specify import Request
from latentreg.inference.summaries.statistics import Statistic, parse_statistics, summary_frame
from latentreg.inference.univariate.figures import Design, Figure
from latentreg.inference.univariate.kaplan_meier import KaplanMeier
from latentreg.inference.univariate.measurements import Measurements, Subject, checked, given_options
from latentreg.inference.univariate.order_statistics import OrderStatistics, obstacle
from latentreg.inference.univariate.parametric import Parametric, check_statistics
from latentreg.io.opening import open_source
from latentreg.progress import tracked
from latentreg.tables.groups import Key, in_order, names_of, split
from latentreg.tables.keyed import shown
from latentreg.tables.table import Table

BOUNDS = ("both", "upper", "lower")
Method = KaplanMeier | OrderStatistics | Parametric


@dataclass(frozen=True)
class _Group:
    rows: Measurements
    method: str
    figures: list[Figure]
    warning: str = ""


@dataclass(frozen=True)
class _Job:
    subject: Subject
    statistics: tuple[Statistic, ...]
    method: str | None
    tail: float

    def _fitted(self, rows: Measurements, family: Family) -> Parametric:
        model: Model = self.subject.model
        encoder = replace(model.encoder, rule=replace(model.encoder.rule, logged=family.logged))
        return Parametric(rows, replace(model, encoder=encoder, family=family), self.subject.choice, self.tail)

    def _chosen(self, rows: Measurements) -> tuple[str, Method]:
        """By default ROS; Kaplan-Meier where that does not apply; and the lognormal where its line is impossible."""
        design = Design(self.subject.model.encoder.sampling, self.subject.choice)
        method = self.method or ("km" if obstacle(rows, design) else "ros")
        if method == "km":
            return method, KaplanMeier(rows, design, self.tail)
        if method != "ros":
            return method, self._fitted(rows, self.subject.model.family)
        lognormal = self._fitted(rows, Family.named("lognormal"))
        by_line = OrderStatistics(rows, design, self.tail, lognormal.figure)
        return ("lognormal", lognormal) if self.method is None and by_line.contradicts_limits else (method, by_line)

    def _without_figures(self, rows: Measurements, reason: str) -> _Group:
        return _Group(rows, self.method or "", [Figure(note=reason)] * len(self.statistics))

    def group(self, table: Table) -> _Group:
        rows, notes = checked(self.subject.model.encoder, table)
        if not rows.size:
            return self._without_figures(rows, "No row has a value.")
        with np.errstate(all="ignore"):
            name, method = self._chosen(rows)
            figures = [method.figure(statistic).noting(" ".join(notes)) for statistic in self.statistics]
        return _Group(rows, name, figures, " ".join(notes))

    def groups(self, table: Table, by: list[str]) -> dict[Key, _Group]:
        """A group whose rows are refused does not stop the others."""
        encoder, positions, found = self.subject.model.encoder, split(table, by), {}
        for key in tracked(in_order(list(positions)), len(positions), "Groups"):
            own = table.take(positions[key])
            try:
                found[key] = self.group(own)
            except DataError as error:
                rows = Measurements.of(encoder, own)  # a cell that cannot be read is an error all the same
                found[key] = replace(self._without_figures(rows, str(error)), warning=str(error))
        return found


def _tail(level: float, bound: str) -> float:
    check_choice("bound", bound, BOUNDS)
    least = 0 if bound == "both" else 0.5
    if not isinstance(level, Real) or not least < level < 1:
        raise DataError(f"level= must be between {least} and 1, as in 0.95, not {level!r}.")
    return (1 - level) / 2 if bound == "both" else 1 - level


def _one_sided(figure: Figure, bound: str) -> Figure:
    if bound == "upper":
        return replace(figure, low=-np.inf, low_note="")
    return replace(figure, high=np.inf, high_note="") if bound == "lower" else figure


def _frame(by: list[str], groups: dict[Key, _Group], statistics: Sequence[Statistic], bound: str) -> pd.DataFrame:
    figures = [[_one_sided(figure, bound) for figure in group.figures] for group in groups.values()]
    numbers = np.array([[(f.estimate, f.std_error, f.low, f.high) for f in own] for own in figures], dtype=float)
    sizes = np.array([[group.rows.size] for group in groups.values()])
    censored = sizes - np.array([[group.rows.count(0)] for group in groups.values()])
    further = {
        "n": sizes,
        "n_censored": censored,
        "share_censored": censored / np.where(sizes > 0, sizes, np.nan),
        "method": [[group.method] for group in groups.values()],
        "note": [[" ".join(filter(None, (f.note, f.low_note, f.high_note))) for f in own] for own in figures],
    }
    estimate, error, low, high = numbers.transpose(2, 0, 1)
    return summary_frame(by, list(groups), statistics, estimate, error, low, high, further)


def _warn_of(groups: dict[Key, _Group]) -> None:
    warnings = [(key, group.warning) for key, group in groups.items() if group.warning]
    if warnings:
        key, text = warnings[0]
        start = f"{len(warnings):,} of {len(groups):,} groups need a look at their notes. The first is"
        warn(f"{start} {shown(key)!r}: {text}" if key else text)


def _open(column: str, data: Any, options: dict[str, Any], by: list[str]) -> Subject:
    if not isinstance(column, str) or "~" in column:
        raise DataError(f'The first argument is a column, as in lr.describe("conc", data, by="site"), not {column!r}.')
    source = open_source(data, Request("tobit", f"`{column}` ~ {column}", options).wanted_columns(by))
    outcome = f"`{column}`" if column in source.names else column
    if column not in source.names and "(" not in column:
        source.require([column])
    return Subject.of(Request("tobit", f"{outcome} ~ 1", options), source, by)


@with_options(DESCRIBE_OPTIONS)
def describe(
    column: str,
    data: Any,
    *,
    by: str | Sequence[str] | None = None,
    statistics: str | Sequence[str] = ("mean", "sd", "median", "p90"),
    method: str | None = None,
    level: float = 0.95,
    bound: str = "both",
    **options: Any,
) -> pd.DataFrame:
    """Summarise an outcome that has non-detects or a top code, as it would be without them.

    Censoring comes from marks such as "<0.5", from flags or from limits, as in `lr.tobit`. Without any of them, all
    values are exact.

    Parameters
    ----------
    column : str
        The outcome: a column, or an expression such as `"log(conc)"`.
    data : DataFrame, dict of arrays, or path
        A pandas, Polars, Arrow or Dask table, a dict of arrays, a file's path, or an `lr.File`.
    by : str or list of str, optional
        Columns whose groups are summarised separately.
    statistics : str or list of str
        Any of "mean", "sd", "median", a percentile such as "p95", "var_log", "gini", and a top share such as "top1".
    method : str, optional
        "ros" (robust regression on order statistics), "km" (Kaplan-Meier), or a distribution such as "lognormal" or
        "gamma". By default "ros", and "km" where that does not apply.
    level : float
        The confidence level, between 0 and 1.
    bound : str
        "both" for an interval, or "upper" or "lower" for a one-sided limit. The 95/95 tolerance limit is the upper
        limit of "p95".
    {options}
    Returns
    -------
    DataFrame
        A row for each group and statistic, with `estimate`, `std_error`, `conf_low`, `conf_high`, `n`, `n_censored`,
        `share_censored`, `method` and `note`. What the data cannot identify is missing, and the note says why.

    Examples
    --------
    >>> import latentreg as lr
    >>> wells = {"lead": ["<1", "<1", "1.4", "2.2", "<2", "3.1", "5.6", "12"]}
    >>> table = lr.describe("lead", wells, statistics="mean", bound="upper")
    >>> round(float(table.estimate[0]), 2)
    3.22
    """
    given, names = given_options("describe", options, DESCRIBE_OPTIONS), names_of(by)
    chosen, tail = parse_statistics(statistics), _tail(level, bound)
    if method is not None:
        check_choice("method", method, ("ros", "km", *LAWS))
    if method in LAWS:
        check_statistics(Family.named(method, given.get("df")), chosen)
        given["dist"] = method
    elif "df" in given:
        raise DataError('df= applies only to method="t" and method="logt".')
    subject = _open(column, data, given, names)
    job, table = _Job(subject, chosen, method, tail), subject.gathered(names)
    if not len(table):
        raise DataError("The data have no rows.")
    if method == "ros" and subject.model.encoder.sampling.is_survey:
        job.group(table)  # which refuses, as it would in every group
    groups = job.groups(table, names) if names else {(): job.group(table)}
    _warn_of(groups)
    return _frame(names, groups, chosen, bound)
