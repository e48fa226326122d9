"""A row of totals or means in a text file or a workbook, which would be fitted as an enormous observation."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentreg.arrays import Array
from latentreg.errors import DataError, listing

_TOTAL = re.compile(r"(?i)\W*(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal)\b.*")
_MEAN = re.compile(r"(?i)\W*(mean|average|avg|mittelwert|moyenne)\b.*")
# A row is a summary if the chance that an observation agrees so well is below these. Few rows stand at an end
# of a table, but there are many inside it.
_CHANCE_AT_AN_END, _CHANCE_INSIDE = 1e-3, 1e-7
_LAST_ROWS = 4  # a total may be followed by other summaries
_SEARCHED_ROWS = 50_000  # for the first subtotal
_ROUNDING_SPREAD = 1.2  # times the root of their number: four standard deviations of a sum of rounding errors
_ADDING_ERROR = 1e-9  # relative, of a sum that a spreadsheet computed
_UNITS, _FINEST_UNIT = 10.0 ** np.arange(6, -10, -1)[:, None], 1e-10  # to which a column may be rounded
_WHOLE = 1e-13  # relative: a multiple of a unit is off by no more in binary


class _Others(NamedTuple):
    """The values that a row might summarise: one entry, or one for each row."""

    total: Any
    count: Any
    largest: Any


def _finite(column: pa.ChunkedArray) -> Array:
    values = np.asarray(column.cast(pa.float64(), safe=False))
    return np.where(np.isfinite(values), values, np.nan)


def _unit(values: Array) -> float:
    """The power of ten to which the column seems to be rounded."""
    sample = values[:1_000][np.abs(values[:1_000]) > 0]
    fits = (np.abs(np.round(sample / _UNITS) * _UNITS - sample) <= _WHOLE * np.abs(sample)).all(axis=1)
    return float(_UNITS[fits].max(initial=_FINEST_UNIT))


class _Column:
    """Only the ends are converted. Of the rows between them, a summary is enough."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        first_of_last = max(len(column) - _LAST_ROWS, 1)
        self.first, self.last = _finite(column[:_SEARCHED_ROWS]), _finite(column[first_of_last:])
        self.unit = _unit(self.first[:first_of_last])
        self._length, self._between = len(column), column[1:first_of_last].cast(pa.float64(), safe=False)
        ends = pc.min_max(self._between).as_py()
        self._total = pc.sum(self._between).as_py() or 0.0
        self._largest = max(abs(ends["min"] or 0), abs(ends["max"] or 0))

    def value(self, row: int) -> Any:
        """Of the first row, or one of the last. NaN if it has none."""
        return self.last[row - self._length] if row else self.first[0]

    def others(self, row: int) -> _Others:
        """All rows below the first, or all above one of the last."""
        ends = np.append(self.first[0], self.last[: row - self._length]) if row else self.last
        ends = ends[~np.isnan(ends)]
        count = len(self._between) - self._between.null_count + len(ends)
        return _Others(self._total + ends.sum(), count, np.abs(ends).max(initial=self._largest))

    def chance_of_subtotal(self) -> Array:
        """For each of the first rows, and the rows above it."""
        above = np.nan_to_num(np.append(0, self.first[:-1]))
        others = _Others(np.cumsum(above), np.cumsum(above != 0), np.maximum.accumulate(np.abs(above)))
        return self.chance_of_sum(self.first, others)

    def is_sum(self, value: Array, others: _Others) -> Array:
        slack = self.unit * _ROUNDING_SPREAD * np.sqrt(others.count) + _ADDING_ERROR * np.abs(others.total)
        return np.asarray((np.abs(value - others.total) <= slack) & (others.count > 1) & (value != 0))

    def closeness(self, value: Array, others: _Others) -> Array:
        return np.asarray(np.maximum(np.abs(value - others.total), self.unit) / np.maximum(np.abs(value), self.unit))

    def chance_of_sum(self, value: Array, others: _Others) -> Array:
        """A generous chance that an observation is as large as the sum, 1 / count, and then as close to it."""
        stands_out = np.abs(value) > 2 * others.largest  # as the next term of 1, 1, 2, 4, ... does not
        is_telling = self.is_sum(value, others) & stands_out
        return np.where(is_telling, self.closeness(value, others) / np.maximum(others.count, 1), 1.0)

    def is_mean(self, row: int) -> bool:
        """To the decimals that the row itself shows."""
        value, others = self.value(row), self.others(row)
        slack = min(_unit(np.array([value])), self.unit) / 2 + _ADDING_ERROR * abs(value)
        return bool(others.count > 1 and abs(value - others.total / others.count) <= slack)

    def is_finer(self, row: int) -> bool:
        """Whether the row shows more decimals than the data, as a mean does, or too many to agree by chance."""
        value = self.value(row)
        return bool(_unit(np.array([value])) < min(self.unit, 1) or self.unit < _CHANCE_INSIDE * abs(value))


def refuse_summary_rows(numbers: Mapping[str, pa.ChunkedArray], last_rows: Sequence[Sequence[str]]) -> None:
    """`numbers` are the job's own columns. `last_rows` are all the cells of the table's last rows, as text."""
    length = max(map(len, numbers.values()), default=0)
    if length < 3:
        return
    with np.errstate(all="ignore"):  # an infinite sum equals nothing
        columns = {name: _Column(values) for name, values in numbers.items()}
        for row in (*range(max(length - _LAST_ROWS, 2), length), 0):
            present = {name: column for name, column in columns.items() if not np.isnan(column.value(row))}
            cells = last_rows[row - length] if length - row <= len(last_rows) else ()
            if agreeing := _summarised(present, row, cells):
                raise _error(row, agreeing)
        chances = {name: column.chance_of_subtotal() for name, column in columns.items()}
    if (subtotals := np.prod(list(chances.values()), axis=0) < _CHANCE_INSIDE).any():
        row = int(np.argmax(subtotals))
        raise _error(row, [name for name, chance in chances.items() if chance[row] < 1])


def _summarised(columns: Mapping[str, _Column], row: int, cells: Sequence[str]) -> list[str]:
    """The columns in which a row at one end of the table summarises the others, if it surely does."""
    sums, beyond, chance = [], [], 1.0
    for name, column in columns.items():
        value, others = column.value(row), column.others(row)
        chance *= float(column.chance_of_sum(value, others))
        if column.is_sum(value, others):
            sums.append(name)
        if abs(value) > 2 * others.largest:
            beyond.append(name)
    # Values of both signs have a sum that need not stand out, so it must agree in every column, and finely.
    closeness = np.prod([columns[name].closeness(columns[name].value(row), columns[name].others(row)) for name in sums])
    if chance < _CHANCE_AT_AN_END or (len(sums) == len(columns) > 1 and closeness < _CHANCE_INSIDE):
        return sums
    if any(_TOTAL.fullmatch(cell) for cell in cells) and (beyond or len(sums) == len(columns)):
        return sums or beyond
    if row and columns and all(column.is_mean(row) for column in columns.values()):
        is_telling = len(columns) > 1 and any(column.is_finer(row) for column in columns.values())
        if is_telling or any(_MEAN.fullmatch(cell) for cell in cells):
            return list(columns)
    return []


def _error(row: int, columns: Sequence[str]) -> DataError:
    return DataError(
        f"Data row {row + 1:,} is a summary of other rows, to judge by its {listing(columns)}, and not an observation. "
        "Remove it, and any other totals. If it is an observation, load the file yourself and pass the table."
    )
