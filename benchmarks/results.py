"""What follows a fit, at three sizes, beside the time of that fit"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from harness import duration, multiple, timed, with_errors

import latentreg as lr

SIZES = (100, 10_000, 1_000_000)
NUMBERS = [f"x{j}" for j in range(8)]
TERMS = " + ".join([*NUMBERS, "region", "union"])
CAP = 2.8  # about a sixth of the rows reach it
BUDGET = 0.15  # seconds for the repeats of one case


def sample(rows):
    random = np.random.default_rng(0)
    data = pd.DataFrame({name: random.normal(size=rows) for name in [*NUMBERS, "z"]})
    data["region"], data["union"] = pd.Categorical(random.choice(list("abcde"), rows)), random.random(rows) < 0.3
    data["year"], data["weight"] = random.integers(10, size=rows), random.uniform(1, 3, rows)
    data["psu"], choice = random.integers(max(rows // 50, 25), size=rows), random.normal(size=rows)
    mean = 1.4 + 0.4 * data.x0 - 0.3 * data.x1 + 0.1 * data.region.cat.codes + 0.2 * data.union
    latent = mean + 0.5 * choice + 0.87 * random.normal(size=rows)
    data["y"] = np.minimum(latent, CAP)
    data["pay"], data["works"] = np.exp(data.y / 2), data.z + choice > -0.5
    return data.assign(wage=latent.where(data.works), spent=np.exp(latent / 2) * data.works)


def capped_pay(data, dist, **options):
    return lr.tobit(f"pay ~ {TERMS}", data, right=np.exp(CAP / 2), dist=dist, **options)


MODELS = {
    "Tobit": lambda data: lr.tobit(f"y ~ {TERMS}", data, right=CAP),
    "lognormal": partial(capped_pay, dist="lognormal"),
    "gamma": partial(capped_pay, dist="gamma"),
    "log-t": partial(capped_pay, dist="logt", df=6),
    "survey": lambda data: lr.tobit(f"y ~ {TERMS}", data, right=CAP, sampling_weights="weight", cluster="psu"),
    "`scale=`": lambda data: lr.tobit(f"y ~ {TERMS}", data, right=CAP, scale="~ x0"),
    "spline, interaction": lambda data: lr.tobit("y ~ bs(x0, df=4) + x1 * region + union", data, right=CAP),
    "hurdle": lambda data: lr.hurdle(f"spent ~ {TERMS}", data, left=0, dist="lognormal"),
    "Heckman": lambda data: lr.heckman(f"wage ~ {TERMS}", data, selection="works ~ z + x0", method="twostep"),
}


def features(data, folder):
    """Each one's name, the model that it follows, and its call."""
    polars, smaller = pl.from_pandas(data), with_errors(lr.tobit("y ~ x0", data, right=CAP))

    def saved_and_loaded(fit):
        fit.save(folder / "model.json")
        return lr.load(folder / "model.json")

    yield "`summary`", "Tobit", lr.Fit.summary
    yield "`lr.table` of two fits", "Tobit", lambda fit: lr.table([smaller, fit])
    yield "`save` and `lr.load`", "Tobit", saved_and_loaded
    yield "`wald_test`", "Tobit", lambda fit: fit.wald_test("region")
    yield "`lr_test`", "Tobit", lambda fit: fit.lr_test(smaller)
    yield "`profile_interval`, one term", "Tobit", lambda fit: fit.profile_interval("x0")
    yield "`predict`, latent", "Tobit", lr.Fit.predict
    yield "`predict`, observed, new Polars rows", "Tobit", lambda fit: fit.predict(polars, "observed")
    yield "`predict_interval`, observed", "Tobit", lambda fit: fit.predict_interval(kind="observed")
    yield "`predict_interval`, a new value", "Tobit", lambda fit: fit.predict_interval(new_value=True)
    yield "`average_prediction`", "Tobit", lr.Fit.average_prediction
    for model in MODELS:
        yield "`margins`", model, lr.Fit.margins
    yield "`margins` by 10 groups", "Tobit", lambda fit: fit.margins(by="year")
    yield "`decompose`", "Tobit", lr.Fit.decompose
    yield "`impute`", "Tobit", lambda fit: fit.impute(0)
    yield "`imputations`, five", "lognormal", lambda fit: fit.imputations(5, 0)
    yield "`describe`", "lognormal", lr.Fit.describe
    yield "`residuals`, quantile", "Tobit", lambda fit: fit.residuals("quantile", seed=0)
    yield "`forecast_scores`", "lognormal", lr.Fit.forecast_scores
    yield "`diagnose`", "Tobit", lr.Fit.diagnose
    yield (
        "`compare_distributions`, two others",
        "lognormal",
        lambda fit: fit.compare_distributions(["gamma", "weibull"]),
    )
    yield "`report`, with ten plots", "Tobit", lambda fit: fit.report(folder / "report.html")
    yield "`lr.describe`", "lognormal", lambda _: lr.describe("pay", data, right=np.exp(CAP / 2))
    yield "`lr.rank_test`", "lognormal", lambda _: lr.rank_test("pay ~ region", data, right=np.exp(CAP / 2))


def results():
    """After a fit: time, and as a multiple of that model's fit"""
    cells = {}
    with tempfile.TemporaryDirectory() as folder:
        for rows in SIZES:
            data = sample(rows)
            fits = {name: timed(lambda: with_errors(model(data)), BUDGET) for name, model in MODELS.items()}
            cells.setdefault("One Tobit fit, 14 coefficients", []).append(duration(fits["Tobit"][0]))
            for name, model, call in features(data, Path(folder)):
                fitting, fit = fits[model]
                seconds = timed(partial(call, fit), BUDGET)[0]
                case = name if model == "Tobit" else f"{name}, {model}"
                cells.setdefault(case, []).append(f"{duration(seconds)}, {multiple(seconds / fitting)}")
    yield "Case", *(f"{rows:,} rows" for rows in SIZES)
    for case, own in cells.items():
        yield case, *own
