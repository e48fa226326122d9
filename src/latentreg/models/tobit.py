"""Censored regression: an outcome beyond a limit is recorded at that limit."""

from dataclasses import dataclass

from latentreg.fitting.location import CensoredLocation
from latentreg.fitting.model import Model
from latentreg.fitting.specification import Specification
from latentreg.fitting.truncation import with_truncation
from latentreg.fitting.wording import CENSORED
from latentreg.models.grouping import with_any_random_effects


@dataclass(frozen=True)
class Tobit(CensoredLocation):
    title = "Censored (Tobit) regression"
    wording = CENSORED
    can_absorb = True
    can_have_random_effects = True

    @classmethod
    def specified(cls, spec: Specification) -> Model:
        encoder = spec.encoder(with_truncation(spec.censoring, spec))
        return with_any_random_effects(cls, encoder, spec)
