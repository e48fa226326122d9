"""Absorbed effects in a saved model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from latentreg.arrays import Array
from latentreg.fitting.absorbed.estimate import AbsorbedEstimate, EffectInformation
from latentreg.inference.absorbed import completed
from latentreg.inference.fitted import Fitted
from latentreg.sample.absorbed import Absorbed
from latentreg.solve.absorbed.levels import Crossing, LevelGram, Pattern


def saved_effects(fitted: Fitted) -> dict[str, Any] | None:
    if (absorbed := fitted.model.encoder.absorbed) is None:
        return None
    found = completed(fitted)
    assert found.information is not None
    gram = found.information.gram
    return {
        "factors": [
            {"values": [each.levels for each in factor.categories], "cells": factor.cells}
            for factor in absorbed.factors
        ],
        "effects": absorbed.effects,
        "estimate": vars(found) | {"information": None},
        "border": found.information.border,
        "diagonal": gram.diagonal,
        "crossings": [[*pair, gram.pattern.crossings[pair].cells, weights] for pair, weights in gram.cells.items()],
    }


def loaded_effects(absorbed: Absorbed, saved: dict[str, Any]) -> tuple[Absorbed, AbsorbedEstimate]:
    factors = tuple(
        replace(factor, values=tuple(map(pd.Index, own["values"])), cells=own["cells"])
        for factor, own in zip(absorbed.factors, saved["factors"], strict=True)
    )
    absorbed, crossings, weights = Absorbed(factors, saved["effects"]), {}, {}
    counts = absorbed.counts
    for one, other, cells, own in saved["crossings"]:
        crossings[one, other], weights[one, other] = Crossing((counts[one], counts[other]), cells), own
        _check_cells(crossings[one, other], own)
    information = EffectInformation(LevelGram(Pattern(counts, crossings), saved["diagonal"], weights), saved["border"])
    found = AbsorbedEstimate(**saved["estimate"] | {"information": information})
    per_level = (absorbed.effects, found.is_fitted, found.draws, information.border, information.gram.diagonal)
    if any(np.shape(array)[:1] != (sum(counts),) for array in per_level):  # type: ignore[arg-type]
        raise ValueError("the effects do not match their levels")
    return absorbed, found


def _check_cells(crossing: Crossing, weights: Array) -> None:
    """Sparse products trust their indices."""
    cells, last = crossing.cells, crossing.shape[0] * crossing.shape[1]
    if len(weights) != crossing.size or (cells is not None and not (np.diff(cells, prepend=-1, append=last) > 0).all()):
        raise ValueError("the cells do not match their levels")
