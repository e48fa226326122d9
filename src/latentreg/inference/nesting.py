"""Whether one fit's terms are combinations of another's, on the rows that they share."""

from functools import partial
from typing import Any

import numpy as np

from latentreg.formula.design import Design
from latentreg.inference.fitted import Fitted
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.likelihoods.selection import INDEX
from latentreg.sample.batch import Batch
from latentreg.solve.blocks import add
from latentreg.solve.linalg import Cholesky, as_dense, independent_columns, submatrix
from latentreg.tables.table import Source, Table

UNEXPLAINED = 1e-9  # a share of a column's variation that is more than rounding error
CONSTANT = Design(((),), {})


def terms_outside(small: Fitted, large: Fitted) -> list[str]:
    """The smaller fit's terms that the larger one's cannot reproduce."""
    inner, outer = (
        {name: model.encoder.designs[name] for name in model.reported_equations} for model in (small.model, large.model)
    )
    if INDEX in outer:  # a Tobit's one equation stands for both parts of a two-part model
        inner.setdefault(INDEX, inner[MEAN])
    if SCALE in inner or SCALE in outer:
        inner.setdefault(SCALE, CONSTANT)
        outer.setdefault(SCALE, CONSTANT)
    if inner.keys() != outer.keys():
        return [small.model.label(name) for name in inner.keys() ^ outer.keys()]
    source = _with_both_columns(small, large)
    if source is None:  # the columns cannot be compared, which leaves their names
        return [term for name in inner for term in inner[name].names if term not in outer[name].names]
    columns = [*large.model.encoder.columns, *small.model.encoder.columns]
    sums = source.blocks(columns).map(large.model.encoder.choose).sum(partial(_cross_products, inner, outer))
    return list(dict.fromkeys(term for name in inner for term in _unexplained(inner[name], *sums[name])))


def _with_both_columns(small: Fitted, large: Fitted) -> Source | None:
    """The larger fit's rows, in a source that has the smaller fit's regressors too."""
    wanted = {name for design in small.model.encoder.designs.values() for name in design.variables}
    ours, theirs = large.source(), small.source()
    if all(name in ours.names for name in wanted):
        return ours
    if all(name in theirs.names for name in large.model.encoder.columns):
        return theirs
    if isinstance(ours, Table) and isinstance(theirs, Table) and ours.index.equals(theirs.index):
        return ours.with_columns({name: theirs[name] for name in wanted if name not in ours.names})
    return None


def _cross_products(inner: dict[str, Design], outer: dict[str, Design], batch: Batch) -> dict[str, Any]:
    total: dict[str, Any] = {}
    for table, _, equations in batch.pieces:
        for name in inner:
            if name in equations or (name == SCALE and MEAN in equations):
                small, large = inner[name].encode(table), outer[name].encode(table)
                # The difference of the offsets is one more column that the larger fit must be able to make.
                gap = large.less_offset(np.zeros(len(table)))
                small = small.with_column(-gap)
                total = add(total, {name: (small.cross(small).diagonal(), large.cross(small), large.cross(large))})
    return total


def _unexplained(design: Design, squares: Any, mixed: Any, gram: Any) -> list[str]:
    keep = independent_columns(gram)
    mixed = as_dense(mixed[np.flatnonzero(keep)])
    explained = (mixed * Cholesky(submatrix(gram, keep)).solve(mixed)).sum(axis=0)
    return [str(term) for term in np.array([*design.names, "the offset"])[squares - explained > UNEXPLAINED * squares]]
