"""Censored regression: an outcome beyond a limit is recorded at that limit."""

from dataclasses import dataclass

from latentreg.fitting.location import CensoredLocation
from latentreg.fitting.model import Model
from latentreg.fitting.specification import Specification
from latentreg.fitting.truncation import with_truncation
from latentreg.fitting.wording import CENSORED


@dataclass(frozen=True)
class Tobit(CensoredLocation):
    title = "Censored (Tobit) regression"
    wording = CENSORED
    can_absorb = True
    can_have_random_effects = True

    @classmethod
    def specified(cls, spec: Specification) -> Model:
        encoder = spec.encoder(with_truncation(spec.censoring, spec))
        if not spec.sampling.groupings:
            return cls(encoder, spec.family)
        from latentreg.models.mixed import with_random_effects

        return with_random_effects(cls, encoder, spec)
