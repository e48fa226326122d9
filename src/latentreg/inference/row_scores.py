"""Each row's scores, from which its pull on the estimates follows."""

import numpy as np
from scipy import sparse

from latentreg.arrays import Array, DenseOrSparse
from latentreg.fitting.model import Model
from latentreg.solve.blocks import add
from latentreg.solve.scores import score_totals, scored
from latentreg.tables.table import Table


def row_scores(model: Model, theta: Array, table: Table) -> DenseOrSparse:
    """Weighted scores, (rows, parameters), with zeros in the rows that the likelihood leaves out."""
    layout, total = model.layout, None
    for used, rows, _ in model.encoder.read(table).pieces:
        first = {name: np.zeros(rows.count) for name in (*rows.designs, *layout.scalars)}
        for part, derivatives in scored(layout, theta, model.parts(rows.numbered())):
            for name, values in derivatives.items():
                first[name][part.place_numbers] += values
        total = add(total, score_totals(layout, rows, first, np.arange(len(table))[table.places_of(used)], len(table)))
    return sparse.csr_array((len(table), layout.size)) if total is None else total
