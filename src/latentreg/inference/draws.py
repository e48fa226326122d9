"""Random numbers that belong to rows, so that no cutting into blocks, groups or partitions changes them."""

import hashlib
from dataclasses import dataclass

import numpy as np

from latentreg.arrays import Array, PerRow
from latentreg.families.seeds import Seed, generator
from latentreg.inference.fitted import Fitted
from latentreg.likelihoods.location_scale import MEAN, SCALE
from latentreg.tables.table import Table


@dataclass(frozen=True)
class Uniforms:
    key: PerRow  # one for all rows, or one for each

    @classmethod
    def seeded(cls, seed: Seed) -> "Uniforms":
        return cls(int(generator(seed).integers(2**63)))

    def for_fit(self, fitted: Fitted) -> "Uniforms":
        """Numbers of this fit's own, so that two files imputed under one seed do not share their draws."""
        digest = hashlib.blake2b(f"{self.key} {_fingerprint(fitted)}".encode(), digest_size=8).digest()
        return Uniforms(int.from_bytes(digest) >> 1)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.key)

    def of(self, table: Table) -> Array:
        return self.at(table.row_numbers)

    def at(self, counters: Array) -> Array:
        """The n-th outputs of SplitMix64 (Steele, Lea and Flood 2014), which can be computed directly, in (0, 1)."""
        bits = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(self.key, np.uint64)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
        return np.asarray(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)


def _fingerprint(fitted: Fitted) -> str:
    """Figures that differ between fits, cut short of the digits that threads, partitions or machines can change."""
    model, result = fitted.model, fitted.estimate
    scale = float(result.maximum[model.layout[SCALE].start]) if SCALE in model.scalars else 0.0
    intercept = float(model.encoder.designs[MEAN].natural(result.maximum[model.layout[MEAN]])[0] / np.exp(scale))
    counts = (result.counts.total, result.counts.left, result.counts.right)
    # Adding 0.0 turns -0.0 into 0.0.
    return f"{counts} {result.loglik:.5e} {round(scale, 3) + 0.0} {round(intercept, 3) + 0.0:.4g}"
