"""How often a new value falls below, and above, its 95% prediction interval. Each should be 2.5%.

python benchmarks/prediction_intervals.py [DRAWS]
"""

import sys
import warnings

import numpy as np
import pandas as pd

import latentreg as lr

NEW_ROWS = 400
ERRORS = {
    "lognormal": lambda random, rows: random.normal(size=rows),
    "weibull": lambda random, rows: np.log(random.exponential(size=rows)),
    "loglogistic": lambda random, rows: random.logistic(scale=0.5, size=rows),
    "gamma": lambda random, rows: np.log(random.gamma(2, 0.5, rows)),
}
# The distribution, rows, regressors, and the share of non-detects.
DESIGNS = [
    ("lognormal", 10, 0, 0.3),
    ("lognormal", 20, 0, 0.5),
    ("lognormal", 15, 1, 0.3),
    ("lognormal", 30, 3, 0.5),
    ("lognormal", 200, 3, 0.8),
    ("weibull", 20, 1, 0.3),
    ("loglogistic", 20, 1, 0.3),
    ("gamma", 20, 1, 0.3),
]


def sample(random, dist, rows, regressors):
    data = pd.DataFrame({f"x{at}": random.normal(size=rows) for at in range(regressors)}, index=range(rows))
    return data.assign(y=np.exp(0.5 * data.sum(axis=1).astype(float) + ERRORS[dist](random, rows)))


def trial(random, dist, rows, regressors, limit):
    """The shares below and above the interval, and the share inside the fitted quantiles alone."""
    data, new = sample(random, dist, rows, regressors), sample(random, dist, NEW_ROWS, regressors)
    formula = f"y ~ {' + '.join(data.columns[:-1]) or 1}"
    try:
        fit = lr.tobit(formula, data.assign(y=np.maximum(data.y, limit)), left=limit, dist=dist)
    except (lr.DataError, lr.EstimationError):
        return [np.nan] * 3
    ends = fit.predict_interval(new, new_value=True)
    plain = new.y.between(*(fit.predict(new, "quantile", q=q) for q in (0.025, 0.975)))
    return [(new.y < ends.pred_low).mean(), (new.y > ends.pred_high).mean(), plain.mean()]


def main(draws):
    warnings.simplefilter("ignore", lr.LatentRegWarning)
    print("| Distribution | Rows | Regressors | Non-detects | Below | Above | Inside | Inside the fitted quantiles |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for dist, rows, regressors, share in DESIGNS:
        random = np.random.default_rng(0)
        limit = float(sample(random, dist, 100_000, regressors).y.quantile(share))
        below, above, plain = np.nanmean([trial(random, dist, rows, regressors, limit) for _ in range(draws)], axis=0)
        figures = " | ".join(f"{value:.1%}" for value in (below, above, 1 - below - above, plain))
        print(f"| {dist} | {rows} | {regressors} | {share:.0%} | {figures} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
