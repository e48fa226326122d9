"""Bias and coverage with a few rows to each absorbed effect: python benchmarks/absorbed_study.py [TABLE ...]

It prints the tables of docs/fixed-effects.md, in about 17 minutes.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import ndtr

import latentreg as lr

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from panels import SLOPES, short_panel, variance_parts, workers_and_firms

TESTS = Path(__file__).parents[1] / "tests"
FORMULA = "y ~ x + treated | id"
TRUTH = np.array([*SLOPES.values(), 1.0])


def outcomes(table, truth):
    """Each estimate's relative error, and whether its interval holds the truth."""
    return np.column_stack((table.estimate / truth - 1, (table.conf_low < truth) & (truth < table.conf_high)))


def biases(found):
    return ", ".join(f"{100 * bias:+.1f}" for bias in np.mean(found, axis=0)[:, 0])


def coverages(found):
    return ", ".join(f"{100 * share:.0f}" for share in np.mean(found, axis=0)[:, 1])


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def cap_for(share, length):
    return short_panel(np.random.default_rng(0), 100_000, length).y.quantile(1 - share)


def small():
    """1,000 levels. Slopes and sigma from 1,000 samples, and the average effect of x from the first 100."""
    for length in (2, 4, 8):
        for share in (0.1, 0.4):
            random, cap, found, effects = (
                np.random.default_rng([length, int(10 * share)]),
                cap_for(share, length),
                [],
                [],
            )
            for sample in range(1_000):
                data = short_panel(random, 1_000, length)
                fit = lr.tobit(FORMULA, data, right=cap)
                found.append(outcomes(fit.tidy(), TRUTH))
                if sample < 100:
                    inside = ndtr(cap - data["mean"]).mean()
                    effects.append(outcomes(fit.margins(variables="x"), SLOPES["x"] * inside))
            row(length, f"{share:.0%}", biases(found), coverages(found), biases(effects), coverages(effects))


def large():
    """A million rows, 25 times over. The average effect is from the first sample."""
    for length in (2, 4, 8):
        for share in (0.1, 0.4):
            random, cap = np.random.default_rng([length, int(10 * share)]), cap_for(share, length)
            plain, default, effect = [], [], None
            for _ in range(25):
                data = short_panel(random, 1_000_000 // length, length)
                plain.append(outcomes(lr.tobit(FORMULA, data, right=cap, small_sample=False).tidy(), TRUTH))
                fit = lr.tobit(FORMULA, data, right=cap)
                default.append(outcomes(fit.tidy(), TRUTH))
                effect = effect or [outcomes(fit.margins(variables="x"), SLOPES["x"] * ndtr(cap - data["mean"]).mean())]
            row(
                length,
                f"{share:.0%}",
                biases(plain),
                coverages(plain),
                biases(default),
                coverages(default),
                biases(effect),
            )


def others():
    """Other rules and laws: 100 samples of 12,000 rows each."""

    def bracketed(width):
        def fit(data, **options):
            lower = np.floor(data.y / width) * width
            return lr.intreg(
                "lower + upper ~ x + treated | id", data.assign(lower=lower, upper=lower + width), **options
            )

        return fit

    def with_errors(draw, **model):
        def fit(data, **options):
            y = data["mean"] + draw(np.random.default_rng(int(abs(data.y[0]) * 1e9)), len(data))
            y = np.exp(y) if model["dist"] == "weibull" else y
            return lr.tobit(FORMULA, data.assign(y=y), right=y.quantile(0.7), **model, **options)

        return fit

    def flagged(data, **options):
        caps = 0.5 + 0.5 * (data.id % 2)
        return lr.tobit(FORMULA, data.assign(y=np.minimum(data.y, caps)), right_censored=data.y > caps, **options)

    designs = {
        "40% truncated": lambda data, **options: lr.truncreg(FORMULA, data, right=0.65, **options),
        "Brackets 1 sigma wide": bracketed(1),
        "Brackets 2 sigmas wide": bracketed(2),
        "Brackets 4 sigmas wide": bracketed(4),
        "Flags, without the limits": flagged,
        "Logistic errors": with_errors(lambda random, size: random.logistic(size=size), dist="logistic"),
        "Weibull errors": with_errors(lambda random, size: -random.gumbel(size=size), dist="weibull"),
    }
    for name, fit in designs.items():
        for length in (2, 4):
            random, plain, default = np.random.default_rng(length), [], []
            try:
                for _ in range(100):
                    data = short_panel(random, 12_000 // length, length)
                    plain.append(outcomes(fit(data, small_sample=False).tidy(), TRUTH))
                    default.append(outcomes(fit(data).tidy(), TRUTH))
                row(name, length, biases(plain), biases(default), coverages(default))
            except lr.EstimationError:
                row(name, length, biases(plain), "refused", "")


SHAPES = {
    "normal": stats.norm(),
    "lognormal, skewness 1.75": stats.lognorm(0.5),
    "gamma, skewness 1": stats.gamma(4),
    "left-skewed (Gumbel)": stats.gumbel_l(),
    "t, 5 df": stats.t(5),
    "two groups, the upper 40%": 0.4,
    "two groups, the upper 10%": 0.1,
}


def shaped(name):
    """From standard normal abilities to effects of this shape, with a variance of 1. Two groups are 3 sd apart."""
    law = SHAPES[name]
    if isinstance(law, float):
        values = np.linspace(-6, 9, 2_000)
        chances = (1 - law) * ndtr(values) + law * ndtr(values - 3)
        return lambda ability: (np.interp(ndtr(ability), chances, values) - 3 * law) / np.sqrt(1 + 9 * law * (1 - law))
    return lambda ability: (law.ppf(ndtr(ability)) - law.mean()) / law.std()


def imputed():
    """Workers and firms: the mean errors in the variances of pay, worker effects and firm effects."""
    for name in SHAPES:
        cells = []
        for workers, years, share, samples in ((20_000, 8, 0.1, 3), (20_000, 8, 0.25, 3), (20_000, 4, 0.25, 3)):
            random, errors = np.random.default_rng(years), []
            for seed in range(samples):
                data = workers_and_firms(random, workers, 1_500, years, shaped(name))
                pay = lr.tobit("y ~ x | worker + firm + year", data, right=data.y.quantile(1 - share)).impute(seed)
                errors.append(100 * (variance_parts(data, pay) / variance_parts(data, data.y) - 1))
            cells.append(", ".join(f"{error:+.1f}" for error in np.mean(errors, axis=0)))
        row(name, *cells)


def imputed_short():
    """One factor, with 20% capped: the error in the outcome's variance, as its mean and its standard deviation."""
    for name in SHAPES:
        cells = []
        for levels, length, samples in ((200, 2, 20), (200, 8, 20), (10_000, 2, 4), (10_000, 8, 4)):
            random, errors = np.random.default_rng(length), []
            for seed in range(samples):
                effects = shaped(name)(random.normal(size=levels))
                data = short_panel(random, levels, length, 0.5 * random.normal(size=levels * length), effects)
                pay = lr.tobit(FORMULA, data, right=data.y.quantile(0.8)).impute(seed)
                errors.append(100 * (pay.var() / data.y.var() - 1))
            cells.append(f"{np.mean(errors):+.1f} ({np.std(errors, ddof=1):.1f})")
        row(name, *cells)


def imputed_real():
    """Real log wages, capped here: the errors in the variances of pay and of people's mean pay."""
    for file, pay, terms, person in (
        ("nlswork", "ln_wage", "tenure + ttl_exp + not_smsa", "idcode"),
        ("psid", "lwage", "weeks + union", "id"),
    ):
        data, cells = pd.read_csv(TESTS / "data" / f"{file}.csv").dropna(subset=[pay, *terms.split(" + ")]), []

        data = data[~data.year.isin([1976, 1977])]  # the PSID's own wages stop at 998 in those years

        def variances(values, people=data[person]):
            return np.array([values.var(), values.groupby(people).transform("mean").var()])

        for share in (0.1, 0.25, 0.4):
            fit = lr.tobit(f"{pay} ~ {terms} | {person} + year", data, right=data[pay].quantile(1 - share))
            found = np.mean([variances(fit.impute(seed)) for seed in range(10)], axis=0)
            cells.append(", ".join(f"{error:+.1f}" for error in 100 * (found / variances(data[pay]) - 1)))
        row(file, *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for table in (small, large, others, imputed, imputed_short, imputed_real):
        if table.__name__ in sys.argv or len(sys.argv) == 1:
            print(table.__doc__)
            table()
