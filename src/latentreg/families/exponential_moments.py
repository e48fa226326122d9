"""E[exp(t Z)] within a window, from which the mean and variance of a logged outcome follow."""

import numpy as np
from scipy import special

from latentreg.arrays import PerRow
from latentreg.families.interpolation import interpolated
from latentreg.families.law import Law, log_complement
from latentreg.families.laws import Logistic, StudentT
from latentreg.families.window import Window

NEGLIGIBLE = 40.0  # a term that is exp(-40) of the largest is below rounding error
CLEAR_OF_POLE = 0.99  # the logistic's closed forms are differences of terms that are infinite at a tilt of 1
REMOTE = 1e6  # the difference of two log chances below minus this has under ten digits
MOST_CELLS = 16_000  # rows times nodes, in one array: few rows take all their nodes at once
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)


def log_exponential_moment(window: Window, tilt: PerRow) -> PerRow:
    """log E[exp(tilt Z) | Z in the window], for a positive tilt. It is infinite where the upper tail is too heavy."""
    law = window.law
    if (tilted := law.tilted(tilt)) is not None:
        a, b = (None if end is None else (end - tilted.centre) / tilted.scale for end in window.given_ends)
        moment = tilted.log_moment + Window(tilted.law, a, b).log_mass - window.log_mass
        if a is not None and np.any(is_remote := (window.log_mass < -REMOTE) & (window.a > 0)):
            return np.where(is_remote, _log_remote_moment(window, tilt), moment)
        return moment
    if not isinstance(law, Logistic | StudentT):
        middle = window.quantile(0.5)  # measured from there, no term overflows
        return tilt * middle + np.log(window.expectation(lambda z: np.exp(tilt * (z - middle))))
    is_open = window.b == np.inf
    without_end = bounded = np.inf
    if isinstance(law, Logistic) and np.any(is_open):
        without_end = _log_logistic_integral(window.a, tilt)
    if isinstance(law, Logistic) and np.all(window.a == -np.inf) and np.all(tilt < CLEAR_OF_POLE):
        bounded = _log_logistic_integral_up_to(window.b, tilt)
    elif not np.all(is_open):
        inputs = {"a": window.a, "b": window.b, "tilt": tilt}
        bounded = interpolated(lambda given: {"log": _log_bounded_integral(law, **given)}, inputs, "b")["log"]
    return np.where(is_open, without_end, bounded) - window.log_mass


def _log_remote_moment(window: Window, tilt: PerRow) -> PerRow:
    """Far out in a short upper tail, the excess over the window's start is exponential."""
    rate, width = -window.law.density_slopes(window.a)[0], window.b - window.a
    inside = np.expm1((tilt - rate) * width) / np.expm1(-rate * width)
    return tilt * window.a - np.log1p(-tilt / rate) + np.log(inside)


def has_exponential_moment(law: Law, tilt: PerRow) -> bool:
    """Whether E[exp(tilt Z)] is finite for every tilt. It may still be too large for a float."""
    with np.errstate(all="ignore"):
        return not np.isposinf(log_exponential_moment(Window(law, None, None), np.asarray(tilt))).any()


def _log_logistic_integral(a: PerRow, tilt: PerRow) -> PerRow:
    """The integral of exp(tilt z) f(z) from a to infinity is an incomplete beta function."""
    p, q = 1 - tilt, 1 + tilt
    near = special.betaln(p, q) + np.log(special.betainc(p, q, special.expit(-a)))
    return np.where(tilt < 1, np.where(a < NEGLIGIBLE, near, -p * a - np.log(p)), np.inf)


def _log_logistic_integral_up_to(b: PerRow, tilt: PerRow) -> PerRow:
    """The same from minus infinity to b: by symmetry below 0, and above it as the whole less the upper tail."""
    is_low, whole = b < 0, special.betaln(1 - tilt, 1 + tilt)
    outer = _log_logistic_integral(np.abs(b), np.where(is_low, -tilt, tilt))
    return np.where(is_low, outer, whole + log_complement(outer - whole))


def _log_bounded_integral(law: Law, a: PerRow, b: PerRow, tilt: PerRow) -> PerRow:
    """The integral of exp(tilt z) f(z) up to a finite end, by Gauss-Legendre rules on each side of the density's peak.

    The nodes are spread evenly in asinh of the distance from the peak, which suits a tail that falls slowly.
    """
    peak = np.clip(0.0, a, b)
    unit = 1 / np.maximum(np.abs(law.density_slopes(peak)[0]), np.maximum(tilt, 1))
    largest = np.maximum(*(tilt * z + law.log_density(z) for z in (peak, b)))  # so that no term overflows
    count = min(-(-len(_NODES) * np.size(largest) // MOST_CELLS) or 1, len(_NODES))
    total: PerRow = 0.0
    for end in (np.maximum(a, peak - NEGLIGIBLE / tilt), b):
        half = np.arcsinh((end - peak) / unit) / 2 + np.zeros(np.shape(largest))
        for nodes, weights in zip(np.array_split(_NODES, count), np.array_split(_WEIGHTS, count), strict=True):
            distance = np.sinh(np.multiply.outer(nodes + 1, half))
            z = peak + unit * distance
            heights = np.sqrt(1 + distance * distance) * np.exp(tilt * z + law.log_density(z) - largest)
            total = total + np.abs(half) * np.tensordot(weights, heights, 1)
    return largest + np.log(total * unit)
