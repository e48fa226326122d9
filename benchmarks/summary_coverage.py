"""How often the 95% intervals of fit.describe hold the truth: python benchmarks/summary_coverage.py [SAMPLES [DESIGN]]

Pay is lognormal with a variance of logs of 0.5, half of it explained by x, so every statistic has a closed form.
"""

import sys

import numpy as np
import pandas as pd
from scipy.stats import norm

import latentreg as lr

ROWS, CLUSTERS, STRATA = 2_000, 100, 10
SPREAD = 0.5**0.5
CAP = float(np.exp(SPREAD * norm.ppf(0.85)))
TRUTH = {
    "mean": np.exp(SPREAD**2 / 2),
    "median": 1.0,
    "p95": np.exp(SPREAD * norm.ppf(0.95)),
    "var_log": SPREAD**2,
    "gini": 2 * norm.cdf(SPREAD / 2**0.5) - 1,
    "top10": norm.cdf(SPREAD - norm.ppf(0.9)),
    "top1": norm.cdf(SPREAD - norm.ppf(0.99)),
}


def survey(random, rows=ROWS, shared=0.0, stratified=False, tilt=0.0):
    """`shared` is the clusters' part of the variances of x and the error. `tilt` oversamples rows with high errors."""
    psu = np.arange(rows) % CLUSTERS
    slices = (np.arange(CLUSTERS) % STRATA + random.random(CLUSTERS)) / STRATA
    cluster_x = norm.ppf(slices) if stratified else random.normal(size=CLUSTERS)
    own_error = random.normal(tilt, size=rows)
    x = shared**0.5 * cluster_x[psu] + (1 - shared) ** 0.5 * random.normal(size=rows)
    error = shared**0.5 * random.normal(size=CLUSTERS)[psu] + (1 - shared) ** 0.5 * own_error
    true_pay = np.exp((x + error) / 2)
    columns = {"x": x, "true_pay": true_pay, "pay": np.minimum(true_pay, CAP), "weight": np.exp(-tilt * own_error)}
    return pd.DataFrame(columns | {"psu": psu, "stratum": psu % STRATA, "half": random.integers(2, size=rows)})


def tobit(data, **options):
    return lr.tobit("pay ~ x", data, right=CAP, dist="lognormal", **options)


def complex_survey(random, known_mean=False):
    data = survey(random, shared=0.3, stratified=True, tilt=0.4)
    capped = data[data.pay == CAP]
    mean = np.average(capped.true_pay, weights=capped.weight) if known_mean else None
    return tobit(data, sampling_weights="weight", cluster="psu", strata="stratum").describe(TRUTH, mean_above=mean)


def replicates(random, count=20):
    data = survey(random, shared=0.3, tilt=0.4)
    columns = {f"r{r}": data.weight * (data.psu % count != r) * count / (count - 1) for r in range(count)}
    options = {"replicate_weights": list(columns), "replicate_multiplier": (count - 1) / count}
    return tobit(data.assign(**columns), sampling_weights="weight", **options).describe(TRUTH)


def known_mean(random):
    data = survey(random)
    return tobit(data).describe(TRUTH, mean_above=data.true_pay[data.pay == CAP].mean())


def counts(random):
    edges = np.array([0, 0.4, 0.7, 1.1, 1.6, 2.5, np.inf])
    people = np.histogram(survey(random).true_pay, edges)[0]
    table = pd.DataFrame({"low": edges[:-1], "high": edges[1:], "people": people})
    return lr.intreg("low + high ~ 1", table, dist="lognormal", frequency_weights="people").describe(TRUTH)


DESIGNS = {
    "independent rows": lambda random: tobit(survey(random)).describe(TRUTH),
    "200 rows": lambda random: tobit(survey(random, 200)).describe(TRUTH),
    "one of two groups": lambda random: tobit(survey(random)).describe(TRUTH, by="half").query("half == 0"),
    "weights": lambda random: tobit(survey(random, tilt=0.4), sampling_weights="weight").describe(TRUTH),
    "clusters": lambda random: tobit(survey(random, shared=0.3), cluster="psu").describe(TRUTH),
    "weights, clusters and strata": complex_survey,
    "20 replicate weights": replicates,
    "known mean": known_mean,
    "known mean in that survey": lambda random: complex_survey(random, known_mean=True),
    "counts in 6 brackets": counts,
    "random intercept": lambda random: tobit(survey(random, shared=0.3), random_intercept="psu").describe(
        TRUTH, seed=random
    ),
    "absorbed effects": lambda random: lr.tobit(
        "pay ~ x | psu", survey(random, shared=0.3), right=CAP, dist="lognormal", cluster="psu"
    ).describe(TRUTH, seed=random),
}


def study(design, samples):
    """For each statistic: the intervals' coverage, and the mean standard error over the estimates' spread."""
    found = pd.concat(DESIGNS[design](np.random.default_rng(seed)) for seed in range(samples))
    truth = found.statistic.map(TRUTH)
    grouped = found.assign(covers=(found.conf_low <= truth) & (truth <= found.conf_high)).groupby("statistic")
    return grouped.covers.mean()[list(TRUTH)], (grouped.std_error.mean() / grouped.estimate.std())[list(TRUTH)]


if __name__ == "__main__":
    print(f"| Design | {' | '.join(TRUTH)} | Standard error over spread |")
    for design in sys.argv[2:] or DESIGNS:
        coverage, ratios = study(design, int(sys.argv[1]) if sys.argv[1:] else 1000)
        cells = " | ".join(f"{100 * share:.1f}" for share in coverage)
        print(f"| {design} | {cells} | {ratios.min():.2f} to {ratios.max():.2f} |", flush=True)
