"""Absorbed effects, beside pyfixest's linear regression on the same rows."""

from pathlib import Path

import numpy as np
import pandas as pd
from harness import Row, in_own_process, timed, with_errors

import latentreg as lr

REGRESSORS = 10


def _with_outcome(data, effects, random, regressors=REGRESSORS, share=0.1):
    """Regressors that are correlated with the effects, and a top-coded y. Returns the terms and the cap too."""
    columns = {f"x{j}": random.normal(size=len(data)) + 0.3 * effects for j in range(regressors)}
    latent = effects + sum(0.05 * column for column in columns.values()) + 0.3 * random.normal(size=len(data))
    cap = float(np.quantile(latent, 1 - share))
    return data.assign(**columns, y=np.minimum(latent, cap)), " + ".join(columns), cap


def worker_firm_panel(workers, firms, years=8, moving=0.1, reach=None, seed=0):
    """Firms have Pareto sizes. With `reach`, they are equal, stand in a ring, and draw movers only from that near."""
    random = np.random.default_rng(seed)
    sizes = np.ones(firms) if reach else random.pareto(1.5, firms) + 1
    firm = random.choice(firms, (years, workers), p=sizes / sizes.sum())
    for year in range(1, years):
        new = (firm[year - 1] + random.integers(-reach, reach + 1, workers)) % firms if reach else firm[year]
        firm[year] = np.where(random.random(workers) < moving, new, firm[year - 1])
    data = pd.DataFrame(
        {
            "worker": np.repeat(np.arange(workers), years),
            "firm": firm.T.ravel(),
            "year": np.tile(np.arange(years), workers),
        }
    )
    effects = random.normal(0, 0.4, workers)[data.worker] + random.normal(0, 0.2, firms)[data.firm] + 0.02 * data.year
    return _with_outcome(data, effects.to_numpy(), random)


def trade_flows(countries=224, years=20, seed=0):
    random = np.random.default_rng(seed)
    exporter, importer, year = np.indices((countries, countries, years)).reshape(3, -1)
    selling, buying = random.normal(0, 0.3, (2, countries, years))
    effects = (
        random.normal(0, 0.4, (countries, countries))[exporter, importer]
        + selling[exporter, year]
        + buying[importer, year]
    )
    data, terms, cap = _with_outcome(
        pd.DataFrame({"exporter": exporter, "importer": importer, "year": year}), effects, random
    )
    return data[exporter != importer].reset_index(drop=True), terms, cap


def _beside_pyfixest(case, design, factors, cluster):
    import pyfixest

    data, terms, cap = design
    formula = f"y ~ {terms} | {factors}"
    linear = lambda: pyfixest.feols(formula, data, vcov={"CRV1": cluster}, demeaner=pyfixest.LsmrDemeaner())
    seconds = timed(lambda: with_errors(lr.tobit(formula, data, right=cap, cluster=cluster)), 4)[0]
    return Row(case, seconds, {"linear pyfixest": timed(linear, 4)[0]})


def absorbed():
    """Absorbed effects: 1,000,000 rows, 10 regressors, 10% top-coded, clustered"""
    panel = worker_firm_panel(125_000, 10_000)
    first = _beside_pyfixest("125,000 workers, 10,000 firms and 8 years", panel, "worker + firm + year", "worker")
    yield first
    yield _beside_pyfixest("workers alone", panel, "worker", "worker")
    ring = worker_firm_panel(125_000, 10_000, moving=0.03, reach=5)
    yield _beside_pyfixest("few movers, each to a nearby firm", ring, "worker + firm + year", "worker")
    yield _beside_pyfixest(
        "gravity: three crossed factors", trade_flows(), "exporter^importer + exporter^year + importer^year", "exporter"
    )
    yield _beside_pyfixest(
        "workers, firms and years, 4,000 rows", worker_firm_panel(500, 40), "worker + firm + year", "worker"
    )
    data, terms, cap = panel
    fit = lambda **options: lr.tobit(
        f"y ~ {terms} | worker + firm + year", data, right=cap, cluster="worker", **options
    )
    yield Row("logistic errors", timed(lambda: fit(dist="logistic"))[0], {"one fit": first.seconds})
    yield Row("a fit and its first `impute()`", timed(lambda: fit().impute(1))[0], {"one fit": first.seconds})
    drawn = fit()
    yield Row("`margins()`, once the effects are drawn", timed(drawn.margins)[0], {"one fit": first.seconds})
    seconds, peak = in_own_process(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from absorbed import lr, timed, worker_firm_panel\n"
        "data, terms, cap = worker_firm_panel(1_250_000, 100_000)\n"
        "print(timed(lambda: lr.tobit(f'y ~ {terms} | worker + firm + year', data, right=cap, cluster='worker'))[0])"
    )
    note = f"peak memory {peak / 1e9:.1f} GB, the data included"
    yield Row("ten times the workers and firms", seconds, {"one fit": first.seconds}, note)
