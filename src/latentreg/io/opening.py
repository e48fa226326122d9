"""From whatever the user passes as `data` to a source of rows."""

import os
from collections.abc import Collection
from typing import Any

from latentreg.io.files import File
from latentreg.tables.sources import table_source
from latentreg.tables.table import Source


def open_source(data: Any, wanted: Collection[str]) -> Source:
    """`wanted` holds every name that might be a needed column, so that a file need not be read whole."""
    if isinstance(data, (str, os.PathLike)):
        data = File(data)
    return data.read(wanted) if isinstance(data, File) else table_source(data, wanted)
