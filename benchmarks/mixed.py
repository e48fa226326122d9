"""Censored mixed models, beside lme4's linear fit to the same rows without their censoring."""

import numpy as np
import pandas as pd
import peers
from harness import Row, timed, with_errors

import latentreg as lr

TERMS = "t + x0 + x1 + x2 + x3"


def growth(groups, visits=8, share=0.2, schools=None, seed=0):
    """Each person has an intercept and a slope in t. Returns the rows, with y censored from below, and the limit."""
    random = np.random.default_rng(seed)
    person, t = np.repeat(np.arange(groups), visits), np.tile(np.arange(visits) / 2, groups)
    columns = {f"x{j}": random.normal(size=len(t)) for j in range(4)}
    intercepts, slopes = random.multivariate_normal([0, 0], [[1, 0.12], [0.12, 0.16]], groups)[person].T
    latent = 1 + (0.3 + slopes) * t + intercepts + 0.3 * sum(columns.values()) + random.normal(size=len(t))
    if schools:
        columns["school"] = person % schools
        latent += 0.5 * random.normal(size=schools)[columns["school"]]
    limit = float(np.quantile(latent, share))
    return pd.DataFrame({"id": person, "t": t, **columns, "latent": latent, "y": np.maximum(latent, limit)}), limit


def _beside_lmer(case, design, effects):
    data, limit = design
    seconds = timed(lambda: with_errors(lr.tobit(f"y ~ {TERMS} + {effects}", data, left=limit)), 4)[0]
    linear = peers.r(data, f"lmer(latent ~ {TERMS} + {effects}, d, REML = FALSE)", "logLik(m)", "lme4")
    return Row(case, seconds, {"linear lmer": linear.seconds})


def mixed():
    """Random effects: 100,000 rows in 12,500 groups, 5 regressors, 20% censored"""
    people, pupils = growth(12_500), growth(12_500, schools=500)
    yield _beside_lmer("random intercept and slope", people, "(1 + t | id)")
    yield _beside_lmer("random intercept", people, "(1 | id)")
    yield _beside_lmer("nested intercepts, 500 outer groups", pupils, "(1 | school) + (1 | id)")
    yield _beside_lmer("nested, with an inner slope", pupils, "(1 | school) + (1 + t | id)")
    yield _beside_lmer("intercept and slope, 1,000 groups", growth(1_000), "(1 + t | id)")
    yield _beside_lmer("intercept and slope, ten times the size", growth(125_000), "(1 + t | id)")
    yield _beside_lmer("nested, ten times the size", growth(125_000, schools=5_000), "(1 | school) + (1 | id)")
