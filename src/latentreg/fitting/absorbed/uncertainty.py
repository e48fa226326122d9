"""The covariance of the parameters beside absorbed effects."""

from dataclasses import dataclass, replace

import numpy as np

from latentreg.arrays import Array
from latentreg.errors import DataError, EstimationError
from latentreg.fitting.absorbed.corrections import Corrected, Method, corrected, every_sigma, uncorrected
from latentreg.fitting.absorbed.maximum import Maximiser
from latentreg.fitting.absorbed.profiled import Profiled
from latentreg.fitting.absorbed.sandwich import AbsorbedSandwich
from latentreg.fitting.absorbed.shortness import Shortness
from latentreg.fitting.uncertainty.choices import (
    OBSERVED_INFORMATION,
    REPAIRED,
    Influence,
    Uncertainty,
    cluster_counts,
    sandwich_description,
)
from latentreg.fitting.uncertainty.resampling import Refitting, Reweighting, resampled
from latentreg.fitting.variance_options import VarianceChoice
from latentreg.likelihoods.location_scale import SCALE
from latentreg.sample.batch import Batch, Piece
from latentreg.sample.census import sandwich_of, take_census
from latentreg.solve.blocks import LocalBlocks
from latentreg.tables.table import Source
from latentreg.variance.covariance import Covariance, over_all_parameters
from latentreg.variance.sandwich import Census

SHOWN_BIAS = 5e-4  # a smaller allowance is not worth a mention


@dataclass(frozen=True)
class Variances:
    found: Corrected
    maximiser: Maximiser
    source: Source
    is_counted: Array  # a mask of the rows in the sample
    choice: VarianceChoice

    @property
    def _is_corrected(self) -> bool:
        return self.choice.small_sample is not False

    def uncertainty(self) -> Uncertainty:
        if self.choice.kind in ("bootstrap", "replicate"):
            found = self._from_refits()
        elif self.choice.kind == "robust" or self.found.method is Method.TRIMMING:
            found = self._from_scores()
        else:
            inflation = self.found.short.variance_factor if self._is_corrected else 1.0
            corrections = ["variances times n / (n - k)"] if self._is_corrected else []
            matrix = self.found.bread * (inflation * self.found.stretch**2)
            found = Uncertainty(
                self.found.theta, Covariance(matrix, "hessian", OBSERVED_INFORMATION, corrections=corrections)
            )
        matrix = found.covariance.matrix
        covariance = replace(found.covariance, matrix=(matrix + matrix.T) / 2)
        return replace(
            found,
            covariance=self._for_short_levels(covariance) if self._is_corrected else replace(covariance, df=np.inf),
        )

    def _for_short_levels(self, covariance: Covariance) -> Covariance:
        """Degrees of freedom, and room for the bias that may be left: half of its bound counts as a standard error."""
        found, short, rows = self.found, self.found.short, self.found.rows
        of_slopes = np.zeros(len(found.theta))
        of_slopes[rows.slopes] = (found.theta * rows.found.free)[rows.slopes] * found.slope_bias / 2
        of_sigma = every_sigma(rows) * found.sigma_bias / 2
        done = [found.method.value] if found.method.value else []
        if rows.sample.model.has_sigma:
            at = rows.sample.model.layout[SCALE].start
            done.append(f"sigma times {np.exp(found.theta[at] - rows.found.maximum.theta[at]):.3f}")
        allowance = [f"errors allow for a bias of {found.slope_bias:.1%}"] if found.slope_bias >= SHOWN_BIAS else []
        return replace(
            covariance,
            matrix=covariance.matrix + np.outer(of_slopes, of_slopes) + np.outer(of_sigma, of_sigma),
            df=min(covariance.df, short.df),
            fitted_df=short.fitted,
            informative_share=short.closed_count / (rows.sample.copies @ self.is_counted),
            from_design=covariance.df <= short.df,
            corrections=[*done, *covariance.corrections, *allowance],
        )

    def _census(self) -> Census:
        """Only a survey's subpopulation keeps the clusters that have no rows in the fit."""
        sampling = self.found.rows.sample.model.encoder.sampling
        if self.choice.census is not None:
            return self.choice.census
        return take_census(sampling, self.source) if sampling.subset or sampling.strata else {}

    def _from_scores(self) -> Uncertainty:
        model, census = self.found.rows.sample.model, self._census()
        sampling = model.encoder.sampling
        job = AbsorbedSandwich(
            self.found, sandwich_of(sampling, self.source, census), self.is_counted, self._is_corrected
        )
        matrix, description = job.matrix() * self.found.stretch**2, sandwich_description(sampling, job.meats)
        if job.meats[0].way and not sampling.units:
            description = (
                f"clustered by {model.absorbed[self.found.rows.sample.levels.pattern.widest]}, as trimmed pairs are"
            )
        if (unseen := job.unseen) is not None:
            description += f"; none for what rests on one {'cluster' if job.meats[0].way else 'row'}"
        df = min(meat.df for meat in job.meats) if job.meats[0].way or sampling.strata else np.inf
        covariance = Covariance(
            matrix,
            self.choice.kind,
            description,
            df,
            corrections=job.corrections,
            unseen=unseen,
            clusters=cluster_counts(sampling, job.meats),
        )
        return Uncertainty(self.found.theta, covariance, Influence(census), [REPAIRED] if job.was_repaired else [])

    def _from_refits(self) -> Uncertainty:
        sample, census = self.found.rows.sample, self._census()
        sampling, free = sample.model.encoder.sampling, self.found.rows.found.free
        if self.choice.kind == "bootstrap" and not sampling.units:
            raise DataError(
                "With absorbed effects the bootstrap draws whole clusters, since single rows would break up the "
                f"levels. Add cluster=, such as {sample.model.encoder.ids[0]!r}."
            )
        piece = Piece(sample.table, sample.rows, tuple(sample.columns))

        def refit(weights: Reweighting) -> Array:
            rows = Profiled(sample, self.maximiser.find(weights(piece)))
            if (free & ~rows.found.free).any():
                raise EstimationError("A term has no rows, is unbounded, or is collinear with others.")
            short = Shortness.of(rows)
            again = corrected(short, self.found.method, self.maximiser) if self._is_corrected else uncorrected(short)
            return np.asarray((again.theta - self.found.theta)[free])

        refits = resampled(Refitting(refit), sampling, LocalBlocks([Batch([piece], {})], 0), self.choice, census)
        covariance = Covariance(
            over_all_parameters(refits.matrix, free), self.choice.kind, refits.description, refits.df
        )
        return Uncertainty(
            self.found.theta, covariance, Influence(census, None, refits.deviations), refits.notes, refits.failures
        )
