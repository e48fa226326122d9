"""Sharing passes over one long piece of rows among threads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from latentreg.solve.blocks import in_parallel, run_steps

T = TypeVar("T")
U = TypeVar("U")

THREADED_ROWS = 50_000  # with fewer, threads cost more than they save
CHUNK_ROWS = 16_384  # arrays of so many rows stay in the cache


def each(function: Callable[[T], U], items: Sequence[T], rows: int) -> list[U]:
    """`function` of each item, on threads if that is work on many rows."""
    if rows < THREADED_ROWS or len(items) < 2:
        return list(map(function, items))
    return list(in_parallel(partial(run_steps, [function]), items))


def together(*jobs: Callable[[], Any], rows: int) -> list[Any]:
    """The results of independent jobs."""
    return each(lambda job: job(), jobs, rows)


def by_chunks(function: Callable[[slice], U], rows: int) -> list[U]:
    return each(function, [slice(start, start + CHUNK_ROWS) for start in range(0, rows, CHUNK_ROWS)], rows)
