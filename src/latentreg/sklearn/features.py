"""A table's columns as the numbers that LightGBM takes: categories as codes, dates as days, and NaN where missing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from latentreg.arrays import Array
from latentreg.errors import DataError
from latentreg.formula.expression import Expression
from latentreg.formula.factors import Categories, Seen, ordered_levels
from latentreg.formula.operands import days, holds_dates
from latentreg.tables.columns import Labels
from latentreg.tables.numeric import is_flawed_numbers, numbers
from latentreg.tables.sources import table_source
from latentreg.tables.table import EVERY_COLUMN, Table


def is_table(X: Any) -> bool:
    return hasattr(X, "columns")


def _opened(X: Any) -> Table:
    table = table_source(X, [EVERY_COLUMN])
    if not isinstance(table, Table):
        raise DataError("The trees need the rows in memory. Call .compute() on X first.")
    return table.take(slice(0, len(table)))


@dataclass(frozen=True)
class Coding:
    """What was learned about the columns, by their positions."""

    categories: dict[int, Categories]
    dates: frozenset[int]

    @classmethod
    def of(cls, X: Any) -> "Coding":
        table, categories, dates = _opened(X), {}, set()
        for at, name in enumerate(table.names):
            column, expression = table[name], Expression(name, {"": name})
            if holds_dates(column):
                dates.add(at)
            elif isinstance(column, Labels) and not is_flawed_numbers(column):  # `numbers` names the stray cell
                categories[at] = Categories(expression, ordered_levels(expression, [Seen.of(column)]))
        return cls(categories, frozenset(dates))

    def matrix(self, X: Any) -> Array:
        """A category that the fit never saw counts as missing."""
        table = _opened(X)
        matrix = np.empty((len(table), len(table.names)), order="F")
        for at, name in enumerate(table.names):
            if at in self.categories:
                codes = self.categories[at].lookup(table[name])
                matrix[:, at] = np.where(codes < 0, np.nan, codes)
            else:
                matrix[:, at] = days(table, name) if at in self.dates else numbers(table, name)
        return matrix
