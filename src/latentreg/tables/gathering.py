"""All rows at once, for work such as ranking that cannot go block by block."""

from collections.abc import Iterable
from functools import partial

from latentreg.tables.table import Source, Table, concatenated


def in_memory(source: Source, columns: Iterable[str]) -> Table:
    """A table in this process with at least these columns. Rows that lack a value stay."""
    if isinstance(source, Table):
        return source.take(slice(0, len(source)))
    names = list(dict.fromkeys(columns))
    return concatenated(source.blocks(names).map(partial(Table.detached, columns=names)).collect())
