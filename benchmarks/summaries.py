"""The time of fit.describe beside that of one fit, and of a sort"""

import numpy as np
from harness import Row, simulate, timed, with_errors

import latentreg as lr

MILLION = 1_000_000
STATISTICS = ["gini", "top10", "top1"]


def inequality():
    """The Gini coefficient and top shares, with intervals"""
    for rows, regressors, how in (
        (MILLION, 20, "plain"),
        (MILLION, 5, "plain"),
        (MILLION, 20, "known mean"),
        (MILLION, 20, "weights and clusters"),
        (MILLION, 20, "40 groups"),
        (4 * MILLION, 5, "plain"),
    ):
        data, formula, _, latent = simulate(rows, regressors)
        random, pay = np.random.default_rng(1), np.exp(latent / 2)
        data = data.assign(y=np.exp(data.y / 2), weight=random.uniform(1, 3, rows), psu=np.arange(rows) // 100)
        data, cap = data.assign(year=random.integers(40, size=rows)), data.y.max()
        design = {"sampling_weights": "weight", "cluster": "psu"} if how == "weights and clusters" else {}
        options = {"known mean": {"mean_above": pay[pay >= cap].mean()}, "40 groups": {"by": "year"}}.get(how, {})
        fitting, fit = timed(lambda: with_errors(lr.tobit(formula, data, right=cap, dist="lognormal", **design)))
        seconds, _ = timed(lambda: fit.describe(STATISTICS, **options))
        beside = {"one fit": fitting, "argsort": timed(pay.argsort, 0.3)[0]}
        yield Row(f"{rows:,} x {regressors}, 10% top-coded, {how}", seconds, beside)
