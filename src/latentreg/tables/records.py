"""One record, or a list of them, as a service receives them: dicts with one value for each name."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentreg.errors import DataError
from latentreg.tables.columns import Labels, Vocabulary
from latentreg.tables.table import EVERY_COLUMN, Store, Table, text_name


def is_record(data: Mapping[Any, Any], wanted: Collection[str]) -> bool:
    """Whether a dict holds single values, and not columns. A field that nothing uses may hold anything."""
    used = [value for name, value in data.items() if text_name(name) in wanted or EVERY_COLUMN in wanted]
    return bool(data) and all(map(pd.api.types.is_scalar, used or data.values()))


def from_records(records: Sequence[Any], wanted: Collection[str]) -> Table:
    """A name that some records lack is missing there. An empty list has every column that is wanted."""
    for number, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise DataError(
                f"A list as data must hold one dict for each row, but item {number} is of type {type(record).__name__}."
            )
    copies = [dict(record) for record in records]  # the caller may go on to edit its own
    keys = {text_name(name): name for record in copies or [dict.fromkeys(wanted)] for name in record}

    def fetch(name: str) -> Any:
        return _column([record.get(keys[name]) for record in copies])

    return Table(Store(fetch, keys.keys(), len(copies)))


def _column(values: list[Any]) -> Any:
    """Plain numbers and text skip pandas' conversions, which would be most of the time for one record."""
    kinds = set(map(type, values))
    if kinds == {str}:
        codes = {label: code for code, label in enumerate(dict.fromkeys(values))}
        return Labels(np.array([codes[value] for value in values]), Vocabulary(pd.Index(list(codes), dtype=object)))
    return np.array(values) if kinds <= {int, float} else values
