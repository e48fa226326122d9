"""Numbers, arrays and matrices as strict JSON."""

import base64
import math
from typing import Any

import numpy as np
from scipy import sparse

from latentreg.arrays import Array, DenseOrSparse

LONGEST_LIST = 5_000  # a longer array, as absorbed effects make, is saved as bytes


def encoded(value: Any) -> Any:
    """Strict JSON, with tags for what it lacks: infinities, arrays, and keys that are not text."""
    if isinstance(value, np.ndarray) and value.size > LONGEST_LIST and value.dtype.kind in "fib":
        stored = value.astype(value.dtype.newbyteorder("<"))
        return {"$bytes": [stored.dtype.str, list(value.shape), base64.b64encode(stored.tobytes()).decode()]}
    if isinstance(value, np.ndarray) and value.ndim:
        return {"$array": encoded(value.tolist())}
    if isinstance(value, np.generic | np.ndarray):
        return encoded(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encoded(item) for key, item in value.items()}
        return {"$items": encoded(list(value.items()))}
    if isinstance(value, list | tuple):
        return [encoded(item) for item in value]
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _from_bytes(saved: list[Any]) -> Array:
    kind, shape, text = saved
    return np.frombuffer(bytearray(base64.b64decode(text)), kind).reshape(shape)


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    for tag, convert in (("$array", np.array), ("$bytes", _from_bytes), ("$float", float), ("$items", dict)):
        if tag in value:
            return convert(decoded(value[tag]))
    return {key: decoded(item) for key, item in value.items()}


def packed(matrix: Array) -> str:
    """A covariance is the one large item, so its lower triangle is kept as little-endian doubles."""
    return base64.b64encode(matrix[np.tri(len(matrix), dtype=bool)].astype("<f8").tobytes()).decode()


def unpacked(text: str, size: int) -> Array:
    matrix, lower = np.empty((size, size)), np.tri(size, dtype=bool)
    matrix[lower] = matrix.T[lower] = np.frombuffer(base64.b64decode(text), "<f8")
    return matrix


def as_cells(matrix: DenseOrSparse) -> dict[str, Any]:
    cells = sparse.coo_array(matrix)
    return {"shape": cells.shape, "rows": cells.row, "columns": cells.col, "values": cells.data}


def from_cells(cells: dict[str, Any], size: int) -> DenseOrSparse:
    if max(cells["shape"]) > size:
        raise ValueError("a matrix is larger than the model")
    return sparse.csr_array((cells["values"], (cells["rows"], cells["columns"])), tuple(cells["shape"]))
