"""The choice between a censored model and its mixed form, whose mathematics is imported only when it is needed."""

from latentreg.fitting.location import CensoredLocation
from latentreg.fitting.model import Model
from latentreg.fitting.specification import Specification
from latentreg.sample.encoder import Encoder


def with_any_random_effects(kind: type[CensoredLocation], encoder: Encoder, spec: Specification) -> Model:
    if not spec.sampling.groupings:
        return kind(encoder, spec.family)
    from latentreg.models.mixed import with_random_effects

    return with_random_effects(kind, encoder, spec)
