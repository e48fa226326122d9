"""The laws of the logarithms of Weibull and gamma outcomes. Both have a long lower tail, and a very short upper one."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from latentreg.arrays import Array, PerRow
from latentreg.families.law import LOG_UNDERFLOW, Law, Tilted, log_complement

LARGEST_EXPONENT = 600.0  # a slope is cut off here, so that a probability of 0 times it is 0, and not NaN
OVERFLOWS = 1e3  # exp of this is infinite, and so wins against any finite term
TINY_HAZARD = -40.0  # below this z, 1 - exp(-exp(z)) is exp(z) to the last digit
STIRLING_FROM = 30.0  # from this shape, four terms of Stirling's series give 14 digits
SERIES_BELOW = 1e-2  # below this w, exp(w) - 1 - w loses two digits, and its series has them all
LARGE_SHAPE = 5e4  # beyond this, SciPy's incomplete gamma function stops its series too soon in the far tails
FAR = 4.0  # in standard deviations: where those tails begin
_LAGUERRE_NODES, _LAGUERRE_WEIGHTS = np.polynomial.laguerre.laggauss(32)


@dataclass(frozen=True)
class SmallestExtreme(Law):
    """The logarithm of a standard exponential variable."""

    logged_name = "weibull"
    is_log_concave = True
    mean = -np.euler_gamma
    variance = math.pi**2 / 6

    def log_density(self, z: PerRow) -> PerRow:
        z = np.minimum(z, OVERFLOWS)
        return z - np.exp(z)

    def density_slopes(self, z: PerRow) -> tuple[PerRow, PerRow]:
        curvature = -np.exp(np.minimum(z, LARGEST_EXPONENT))
        return 1 + curvature, curvature

    def density(self, z: PerRow) -> tuple[PerRow, PerRow, PerRow]:
        curvature = -np.exp(z)
        return z + curvature, 1 + curvature, curvature

    def log_tail(self, z: PerRow) -> PerRow:
        return -np.exp(z)

    def tail(self, z: PerRow) -> tuple[PerRow, PerRow]:
        hazard = np.exp(z)
        return -hazard, hazard

    def log_cdf(self, z: PerRow) -> PerRow:
        return np.where(z < TINY_HAZARD, z, log_complement(-np.exp(z)))

    def inverse_log_tail(self, log_p: PerRow) -> PerRow:
        return np.log(-log_p)

    def inverse_log_cdf(self, log_p: PerRow) -> PerRow:
        return np.where(log_p < TINY_HAZARD, log_p, np.log(-log_complement(log_p)))

    def tilted(self, tilt: PerRow) -> Tilted:
        return LogGamma(1.0).tilted(tilt)


@dataclass(frozen=True, eq=False)
class LogGamma(Law):
    """log(Y) / sigma, where Y is gamma with mean 1 and standard deviation sigma. Its shape is k = 1 / sigma^2.

    So exp(mu + sigma Z) has the mean exp(mu), and Z becomes standard normal as sigma falls. Each row can have its
    own sigma. Below, w = sigma z.
    """

    sigma: PerRow

    logged_name = "gamma"
    is_log_concave = True
    follows_scale = True

    @cached_property
    def k(self) -> PerRow:
        return 1 / np.square(self.sigma)

    @cached_property
    def mean(self) -> PerRow:
        return (special.digamma(self.k) - np.log(self.k)) / self.sigma

    @cached_property
    def variance(self) -> PerRow:
        return special.polygamma(1, self.k) * self.k

    def has_moment(self, order: int) -> bool:
        return True

    @cached_property
    def log_peak(self) -> PerRow:
        """log f(0)."""
        return -0.5 * math.log(2 * math.pi) - stirling_error(self.k)

    def log_density(self, z: PerRow) -> PerRow:
        return self.log_peak - self.k * exp_remainder(self.sigma * z)

    def density_slopes(self, z: PerRow) -> tuple[PerRow, PerRow]:
        w = np.minimum(self.sigma * z, LARGEST_EXPONENT)
        return -np.expm1(w) / self.sigma, -np.exp(w)

    def log_tail(self, z: PerRow) -> PerRow:
        outer = self._log_outer_tail(z)
        return np.where(z > 0, outer, log_complement(outer))

    def log_cdf(self, z: PerRow) -> PerRow:
        outer = self._log_outer_tail(z)
        return np.where(z > 0, log_complement(outer), outer)

    def _log_outer_tail(self, z: PerRow) -> Array:
        """The log chance of lying further from 0 than z, on its own side."""
        x = np.asarray(self.k * np.exp(self.sigma * z))
        z, k = np.broadcast_to(z, x.shape), np.broadcast_to(self.k, x.shape)
        above, chance = z > 0, np.empty(x.shape)
        chance[above] = special.gammaincc(k[above], x[above])
        chance[~above] = special.gammainc(k[~above], x[~above])
        result = np.asarray(np.log(chance))
        far = (result < LOG_UNDERFLOW) | (x < math.exp(LOG_UNDERFLOW)) | ((k > LARGE_SHAPE) & (np.abs(z) > FAR))
        far &= np.isfinite(z) & np.isfinite(x)
        if far.any():
            result[far] = self._of_rows(far)._log_far_tail(z[far])
        return result

    def _of_rows(self, rows: Array) -> "LogGamma":
        return LogGamma(np.broadcast_to(self.sigma, rows.shape)[rows])

    def _log_far_tail(self, z: Array) -> Array:
        """Far out the density falls almost exponentially, which suits the Gauss-Laguerre rule."""
        w = self.sigma * z
        slope = np.expm1(w) / self.sigma
        bends = self.k * np.exp(w) * exp_remainder(self.sigma * _LAGUERRE_NODES[:, None] / slope)
        return np.asarray(self.log_density(z) + np.log(_LAGUERRE_WEIGHTS @ np.exp(-bends) / np.abs(slope)))

    def inverse_log_tail(self, log_p: PerRow) -> PerRow:
        return self.quantile(log_complement(log_p), log_p)

    def inverse_log_cdf(self, log_p: PerRow) -> PerRow:
        return self.quantile(log_p, log_complement(log_p))

    def quantile(self, log_below: PerRow, log_above: PerRow) -> PerRow:
        k, log_p, above = np.broadcast_arrays(self.k, np.minimum(log_below, log_above), log_above < log_below)
        x = np.empty(k.shape)
        x[above] = special.gammainccinv(k[above], np.exp(log_p[above]))
        x[~above] = special.gammaincinv(k[~above], np.exp(log_p[~above]))
        z = np.asarray(np.log(x / k) / self.sigma)
        far = (log_p < LOG_UNDERFLOW) | (x < math.exp(LOG_UNDERFLOW)) | ((k > LARGE_SHAPE) & (log_p < -FAR * FAR / 2))
        far &= log_p > -np.inf
        for rows, search in ((far & above, Law.inverse_log_tail), (far & ~above, Law.inverse_log_cdf)):
            if rows.any():
                z[rows] = search(self._of_rows(rows), log_p[rows])
        return z

    def tilted(self, tilt: PerRow) -> Tilted:
        """A power of Y times its density is a gamma density of a larger shape."""
        power = tilt / self.sigma
        k, growth = self.k + power, np.log1p(power / self.k)
        # log(Gamma(k + power) / (Gamma(k) k^power)), in terms that do not cancel when k is large
        log_moment = (k - 0.5) * growth - power + stirling_error(k) - stirling_error(self.k)
        return Tilted(log_moment, LogGamma(1 / np.sqrt(k)), growth / self.sigma, 1 / (self.sigma * np.sqrt(k)))


def exp_remainder(w: PerRow) -> PerRow:
    """exp(w) - 1 - w."""
    w = np.asarray(np.minimum(w, OVERFLOWS))
    remainder = np.asarray(np.expm1(w) - w)
    if (small := np.abs(w) < SERIES_BELOW).any():
        v = w[small]
        remainder[small] = v * v * (1 / 2 + v * (1 / 6 + v * (1 / 24 + v * (1 / 120 + v * (1 / 720 + v / 5040)))))
    return remainder


def stirling_error(k: PerRow) -> PerRow:
    """log Gamma(k), less Stirling's approximation to it."""
    u = 1 / (k * k)
    series = (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u / 1680))) / k
    direct = special.gammaln(k) - (k - 0.5) * np.log(k) + k - 0.5 * math.log(2 * math.pi)
    return np.where(k < STIRLING_FROM, direct, series)


def stirling_error_slopes(k: PerRow) -> tuple[PerRow, PerRow]:
    """Its first and second derivatives in log k."""
    u, is_small = 1 / (k * k), k < STIRLING_FROM
    first = k * (special.digamma(k) - np.log(k)) + 0.5
    second = first - 0.5 + k * (k * special.zeta(2, k) - 1)
    return (
        np.where(is_small, first, -(1 / 12 - u * (3 / 360 - u * (5 / 1260 - u * 7 / 1680))) / k),
        np.where(is_small, second, (1 / 12 - u * (9 / 360 - u * (25 / 1260 - u * 49 / 1680))) / k),
    )
