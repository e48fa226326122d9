"""The speed of the distributions for positive outcomes."""

from functools import partial

import numpy as np
from harness import compared, simulate
from suites import MILLION, survreg

import latentreg as lr

# The logarithm of an error factor, with about the spread of the regressors' part
ERRORS = {
    "weibull": lambda random, rows: np.log(random.weibull(1.5, rows)),
    "loglogistic": lambda random, rows: random.logistic(0, 0.5, rows),
    "gamma": lambda random, rows: np.log(random.gamma(2, 0.5, rows)),
}


def positive(dist, rows, regressors):
    """A table whose outcome has this distribution, with 10% top-coded; its formula; and its cap."""
    data, formula, _, _ = simulate(rows, regressors)
    random = np.random.default_rng(1)
    slopes = random.normal(size=regressors) / np.sqrt(regressors)
    latent = np.exp(1 + data.drop(columns="y").to_numpy() @ slopes + ERRORS[dist](random, rows))
    cap = float(np.quantile(latent, 0.9))
    return data.assign(y=np.minimum(latent, cap)), formula, cap


def distributions():
    """Positive outcomes, 10% top-coded"""
    for rows, regressors in ((1_000, 5), (MILLION, 20)):
        seconds = {}
        for dist in ERRORS:
            data, formula, cap = positive(dist, rows, regressors)
            beside = {} if dist == "gamma" else {"survreg": survreg(data, cap, formula, f'dist = "{dist}"')}
            fit = partial(lr.tobit, formula, data, right=cap, dist=dist)
            row = compared(f"{dist}, {rows:,} x {regressors}", fit, beside)
            seconds[dist] = row.seconds
            if dist == "gamma":
                row.note = f"{row.seconds / seconds['weibull']:.1f}x the time of weibull"
            yield row
