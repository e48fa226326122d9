"""The groups of a mixed model, in a saved file."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from latentreg.fitting.mixed.known import GroupEstimates, KeptGroups, KnownGroups
from latentreg.fitting.mixed.structure import loadings_of
from latentreg.fitting.model import Model
from latentreg.inference.fitted import Fitted
from latentreg.inference.random_effects import known_groups
from latentreg.sample.absorbed import AbsorbedFactor


def saved_groups(fitted: Fitted) -> dict[str, Any] | None:
    """Models with `random_intercept=` are saved without their groups' ids."""
    if fitted.model.random is None or "random_intercept" in fitted.request.options:
        return None
    levels, directions = known_groups(fitted)
    return {
        "directions": directions.ravel(),
        "levels": [
            {
                "columns": factor.columns,
                "values": [each.levels for each in factor.categories],
                "cells": factor.cells,
                "arrays": [array.ravel() for array in arrays],
            }
            for factor, *arrays in levels
        ],
    }


def loaded_groups(model: Model, saved: dict[str, Any] | None) -> tuple[Model, KeptGroups]:
    """The model with its levels in the order that its rows showed."""
    if saved is None:
        return model, KeptGroups()
    groupings = tuple(tuple(level["columns"]) for level in saved["levels"])
    if sorted(groupings) != sorted(model.encoder.sampling.groupings):
        raise ValueError("the groups do not match the formula")
    model = replace(
        model, encoder=replace(model.encoder, sampling=replace(model.encoder.sampling, groupings=groupings))
    )
    assert model.random is not None
    directions, levels = np.reshape(saved["directions"], (-1, model.layout.size)), []
    for depth, level in enumerate(saved["levels"], start=1):
        factor = AbsorbedFactor(groupings[depth - 1], tuple(map(pd.Index, level["values"])), level["cells"])
        size = len(loadings_of(model.random.of(*groupings[:depth])))
        shapes = ((size,), (size, size), (len(directions), size))
        arrays = (
            np.reshape(array, (factor.count, *shape)) for array, shape in zip(level["arrays"], shapes, strict=True)
        )
        levels.append(GroupEstimates(factor, *arrays))
    return model, KeptGroups(KnownGroups(tuple(levels), directions))
