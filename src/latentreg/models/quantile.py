"""Powell's censored quantile regression, which needs neither normal errors nor constant variance."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy.linalg import solve_triangular

from latentreg.arrays import Array, PerRow
from latentreg.errors import DataError, EstimationError, listing
from latentreg.fitting.model import Model
from latentreg.fitting.predictive import RowLimits
from latentreg.fitting.solution import Solution
from latentreg.fitting.specification import Specification
from latentreg.fitting.wording import Wording
from latentreg.likelihoods.derivatives import Predictors
from latentreg.likelihoods.location_scale import MEAN
from latentreg.sample.batch import Batch
from latentreg.sample.first_pass import FirstPass
from latentreg.sample.limits import LEFT, RIGHT
from latentreg.sample.recording import KnownLimits
from latentreg.solve.blocks import LocalBlocks, single_threaded_blas
from latentreg.solve.linalg import as_dense, independent_columns, submatrix, weighted_gram
from latentreg.solve.objective import Part, Rows
from latentreg.solve.powell import Powell
from latentreg.solve.powell_search import first_minimum, replicate_minimum

MOST_COLUMNS = 500
LEAST_RESIDUAL = 1e-12  # of the outcome's variation, so that an exact fit still has a unit
ON_LIMIT = 1e-7  # in typical residuals: a fit this near a limit is on it
KINK_UNIT = 1e-4  # of the largest prediction: so small a step seldom straddles the kink at a limit


@dataclass(frozen=True)
class CensoredQuantile(Model):
    quantile: float = 0.5

    title = "Censored quantile regression"
    kinds = ("latent", "observed")
    has_likelihood = False
    assumes_error_law = False
    runs_on_partitions = False
    smooth = False
    has_rows_at_limit = False
    wording = Wording(
        "{y} is recorded only {extent} in {share} of the rows. The estimates describe one of its quantiles, "
        "with no assumption about the shape of the errors."
    )

    @classmethod
    def specified(cls, spec: Specification) -> Model:
        level = spec.options.get("quantile", 0.5)
        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise DataError(f"quantile= must be one number between 0 and 1, not {level!r}.")
        return cls(spec.encoder(KnownLimits(spec.outcomes, spec.required_limits)), quantile=float(level))

    @property
    def variance_kinds(self) -> tuple[str, ...]:
        return "bootstrap", "none"

    def facts(self) -> dict[str, str]:
        return {"Quantile": f"{self.quantile:g}"}

    def centre_name(self, kind: str) -> str:
        return f"{self.quantile:g} quantile"

    @property
    def scalars(self) -> tuple[str, ...]:
        return ()

    def parts(self, rows: Rows) -> list[Part]:
        return []  # there is no likelihood

    def _arrays(self, batch: Batch) -> list[tuple[Array, ...]]:
        found = []
        for table, rows, _ in batch.pieces:
            limits = self.encoder.rule.limits.values(table)
            design, weights = rows.designs[MEAN], 1.0 if rows.weights is None else rows.weights
            values = (rows.recorded.point, limits.get(LEFT, -np.inf), limits.get(RIGHT, np.inf))
            found.append((design.to_array(), *np.broadcast_arrays(*map(design.less_offset, values), weights)))
        return found

    def solve(self, first_pass: FirstPass, free: Array, start: Array | None = None) -> Solution:
        if not isinstance(first_pass.batches, LocalBlocks) or len(free) > MOST_COLUMNS:
            raise DataError(f"Censored quantiles need the rows in memory, and at most {MOST_COLUMNS} columns.")
        x, y, left, right, weights = map(np.concatenate, zip(*first_pass.batches.sum(self._arrays), strict=True))
        if (weights < 0).any():
            raise DataError("A quantile objective has no minimum under negative weights.")
        # Orthonormal columns and residuals of order 1 make the search the same in any units.
        fit, origin = first_pass.least_squares(MEAN, free), self.encoder.outcome_origin
        unit = np.sqrt(max(fit.residual_squares, LEAST_RESIDUAL * fit.total_squares) / first_pass.size) or 1.0
        root = np.linalg.cholesky(as_dense(submatrix(first_pass.gram(MEAN), free)) / first_pass.size)
        x = x if free.all() else x[:, free]
        whitened = (solve_triangular(root, np.eye(len(root)), lower=True) @ x.T).T
        problem = Powell(
            whitened,
            (y - origin) / unit,
            (left - origin) / unit,
            (right - origin) / unit,
            weights / weights.mean(),
            self.quantile,
        )
        first = fit.coefficients if start is None else start - origin * (np.arange(len(free)) == 0)
        with np.errstate(all="ignore"), single_threaded_blas():  # the products are many and small
            beta = (first_minimum if start is None else replicate_minimum)(problem, root.T @ first[free] / unit)
        self._check_identified(problem, beta, x, free, first_fit=start is None)
        theta = np.zeros(len(free))
        theta[free] = solve_triangular(root.T, beta * unit)
        theta[0] += origin
        return Solution(theta, np.nan, None, free, objective=problem.loss(beta) * unit * weights.mean())

    def _check_identified(self, problem: Powell, beta: Array, x: Array, free: Array, first_fit: bool) -> None:
        """Only rows whose quantile lies inside the limits bear on the coefficients."""
        fitted = problem.x @ beta
        inside = (fitted > problem.left + ON_LIMIT) & (fitted < problem.right - ON_LIMIT) & (problem.weights > 0)
        repeats = problem.weights if self.encoder.sampling.frequency else 1.0
        for side, limit in ((LEFT, problem.left), (RIGHT, problem.right)):
            # A few rows can always be fitted by chance. The fit must clearly beat a quantile censored everywhere.
            if first_fit and np.isfinite(limit).all():
                gains = problem.row_losses(limit) - problem.row_losses(fitted)
                by_chance = np.sqrt((len(beta) + 2) * (gains**2 / repeats).sum()) / 2
                if gains.sum() <= by_chance or inside.sum() <= 2 * len(beta):
                    raise EstimationError(
                        f"The {self.quantile:g} quantile is not identified: it lies at or beyond the limit for all or "
                        f"nearly all rows. Choose a {'higher' if side == LEFT else 'lower'} quantile."
                    )
        identified = independent_columns(weighted_gram(x.T, inside), np.einsum("nk,nk->k", x, x))
        if not identified.all():
            terms = np.array(self.encoder.designs[MEAN].names)[free][~identified].tolist()
            raise EstimationError(
                f"The {self.quantile:g} quantile is not identified for {listing(terms)}: it is censored in the rows "
                "that bear on them. Drop those terms, or choose a quantile further from the limit."
            )

    def predict(self, kind: str, predictors: Predictors, limits: RowLimits, at: PerRow = None) -> PerRow:
        """The quantile of the latent outcome, or of the recorded one."""
        return (
            predictors[MEAN]
            if kind == "latent"
            else np.clip(predictors[MEAN], limits.get(LEFT, -np.inf), limits.get(RIGHT, np.inf))
        )

    def unit(self, name: str, predictors: Predictors) -> PerRow:
        return KINK_UNIT * (np.abs(predictors[MEAN]).max(initial=0) or 1.0)

    def distribution(self, predictors: Predictors, limits: RowLimits) -> None:
        raise DataError("A quantile regression describes one quantile, not a distribution.")
