"""The estimated effects of a fit's own groups."""

from dataclasses import dataclass
from typing import NamedTuple

from latentreg.arrays import Array
from latentreg.sample.absorbed import AbsorbedFactor


class GroupEstimates(NamedTuple):
    """The effects of one level's groups, after those of any outer group, for the terms as their designs hold them."""

    factor: AbsorbedFactor
    means: Array  # (groups, terms)
    covariances: Array  # (groups, terms, terms), if the parameters were known
    moves: Array  # (groups, directions, terms): of the means, as the parameters move


class KnownGroups(NamedTuple):
    levels: tuple[GroupEstimates, ...]  # the outer one first
    directions: Array  # (directions, parameters): independent errors of the parameters


@dataclass
class KeptGroups:
    """They take several passes over the rows, and so are found only when they are first needed."""

    known: KnownGroups | None = None
