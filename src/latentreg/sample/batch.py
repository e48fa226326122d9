"""A block of the table after the row mask."""

from dataclasses import dataclass
from typing import NamedTuple

from latentreg.arrays import Array
from latentreg.solve.blocks import Blocks, LocalBlocks
from latentreg.solve.objective import Rows
from latentreg.tables.table import Table


class Piece(NamedTuple):
    """Rows of the table that use the same equations, beside their encoding."""

    table: Table
    rows: Rows
    equations: tuple[str, ...]

    def without(self, mask: Array | None) -> "Piece":
        if mask is None:
            return self
        (kept,) = (~mask).nonzero()
        return Piece(self.table.take(kept), self.rows.take(kept), self.equations)


@dataclass(slots=True)
class Batch:
    pieces: list[Piece]
    left_out: dict[str, int]  # by reason


def whole_groups(batches: Blocks[Batch]) -> Blocks[Batch]:
    """Batches that no group spans. In memory that takes one batch; see `Source.grouped` for other sources."""
    if not isinstance(batches, LocalBlocks):
        return batches
    return LocalBlocks([Batch([piece for batch in batches.collect() for piece in batch.pieces], {})], batches.rows)
