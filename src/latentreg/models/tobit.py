"""Censored regression: an outcome beyond a limit is recorded at that limit."""

from dataclasses import dataclass

from latentreg.fitting.location import CensoredLocation
from latentreg.fitting.model import Model
from latentreg.fitting.specification import Specification
from latentreg.fitting.truncation import with_truncation
from latentreg.fitting.wording import CENSORED
from latentreg.models.random_intercept import RandomIntercept


@dataclass(frozen=True)
class Tobit(CensoredLocation):
    title = "Censored (Tobit) regression"
    wording = CENSORED
    can_absorb = True

    @classmethod
    def specified(cls, spec: Specification) -> Model:
        encoder = spec.encoder(with_truncation(spec.censoring, spec))
        if spec.sampling.group:
            return RandomIntercept(encoder, spec.normal_family, without_effects=cls)
        return cls(encoder, spec.family)
