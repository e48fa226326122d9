"""The bias and coverage of a slope whose regressor has non-detects, under each way of treating them.

python benchmarks/censored_regressor.py [DRAWS]
"""

import sys
import warnings
from itertools import product

import numpy as np
import pandas as pd

import latentreg as lr

ROWS, SLOPE, IMPUTATIONS = 200, 0.5, 10
SPREADS = (1, 2)  # of the dose's logarithm
LIMITS = (0.6, 1.2)  # of two laboratories, which leave about 45% of the doses undetected
FORMULA, TERM = "response ~ log(dose) + age", "log(dose)"


def sample(random, spread):
    age = random.normal(size=ROWS)
    dose = np.exp(0.5 * age + spread * random.normal(size=ROWS))
    limit = random.choice(LIMITS, ROWS)
    response = SLOPE * np.log(dose) + 0.5 * age + random.normal(size=ROWS)
    return pd.DataFrame({"response": response, "dose": np.maximum(dose, limit), "nondetect": dose < limit, "age": age})


def uncensored(data):
    fit = lr.tobit(FORMULA, data, left=-np.inf)
    return fit.params[TERM], *fit.conf_int().loc[TERM]


def halved(data, random):
    return uncensored(data.assign(dose=np.where(data.nondetect, data.dose / 2, data.dose)))


def detected_only(data, random):
    return uncensored(data[~data.nondetect])


def both_censored(data, random):
    fit = lr.tobit(FORMULA, data.assign(response=np.maximum(data.response, 0)), left=0, subset="nondetect == 0")
    return fit.params[TERM], *fit.conf_int().loc[TERM]


def imputed(data, random):
    doses = lr.tobit("dose ~ response + age", data, left_censored="nondetect", dist="lognormal")
    completed = [data.assign(dose=dose) for dose in doses.imputations(IMPUTATIONS, random)]
    fits = [lr.tobit(FORMULA, each, left=-np.inf) for each in completed]
    return lr.pool(fits).set_index("term").loc[TERM, ["estimate", "conf_low", "conf_high"]]


METHODS = {
    "Half the limit": halved,
    "Detected rows only": detected_only,
    "The same, with a censored outcome too": both_censored,
    "Multiple imputation": imputed,
}


def main(draws):
    warnings.simplefilter("ignore", lr.LatentRegWarning)
    print("| Spread of log dose | Method | Mean slope | Its standard deviation | Coverage of the 95% interval |")
    print("|--:|---|--:|--:|--:|")
    for spread, (name, method) in product(SPREADS, METHODS.items()):
        trials = [method(sample(random, spread), random) for random in map(np.random.default_rng, range(draws))]
        slopes, lows, highs = np.array(trials, dtype=float).T
        covered = np.mean((lows < SLOPE) & (highs > SLOPE))
        print(f"| {spread} | {name} | {slopes.mean():.3f} | {slopes.std():.3f} | {covered:.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
