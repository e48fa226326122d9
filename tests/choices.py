"""A population in which people choose, with a column for each model of the selection family."""

import numpy as np
import pandas as pd

import latentreg as lr

CAP = 2.2


def choices(n=800, seed=0):
    """`y1` has sigma 1.2 and rho 0.5 with the choice `d`. `y0` has sigma 0.8 and rho -0.3."""
    random = np.random.default_rng(seed)
    x, z, u, e, v = random.normal(size=(5, n))
    g, d = random.choice(list("abc"), n), 0.3 + 0.5 * x + z + u > 0
    error = 1.2 * (0.5 * u + np.sqrt(0.75) * e)
    y0, y1 = 0.4 * x + 0.8 * (-0.3 * u + np.sqrt(0.91) * v), 0.5 + x + 0.4 * (g == "b") + error
    shifted, switched, wage = 0.5 * x + d * (1 + 0.5 * x) + error, np.where(d, y1, y0), np.where(d, y1, np.nan)
    return pd.DataFrame({"x": x, "z": z, "g": g, "d": d * 1, "y0": y0, "y1": y1, "wage": wage}).assign(
        capped=np.minimum(wage, CAP),
        lo=np.where(wage < 0, np.nan, np.minimum(np.floor(wage), 3)),
        hi=np.where(wage > 3, np.nan, np.maximum(np.ceil(wage), 0)),
        yes=np.where(d, y1 > 0.8, np.nan),
        shifted=shifted,
        shifted_capped=np.minimum(shifted, CAP),
        switched=switched,
        switched_capped=np.clip(switched, -1, CAP),
        count=random.integers(1, 4, n),
        weight=random.uniform(0.5, 2, n),
        firm=random.integers(0, 60, n),
    )


FAMILY = {
    "exact": (lr.heckman, "wage ~ x + g", {}),
    "top code": (lr.heckman, "capped ~ x + g", {"right": CAP}),
    "brackets": (lr.heckman, "lo + hi ~ x + g", {}),
    "heckprobit": (lr.heckprobit, "yes ~ x + g", {}),
    "etregress": (lr.etregress, "shifted ~ x * d", {}),
    "etregress, capped": (lr.etregress, "shifted_capped ~ x * d", {"right": CAP}),
    "switching": (lr.switching, "switched ~ x + g", {}),
    "switching, capped": (lr.switching, "switched_capped ~ x + g", {"left": -1, "right": CAP}),
}


def fit_choice(name, data, more_terms="", **more):
    function, formula, options = FAMILY[name]
    return function(formula + more_terms, data, **{"selection": "d ~ x + z", **options, **more})
