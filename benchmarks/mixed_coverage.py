"""Check what a mixed model reports against a known truth, for the tables in the manual's page on random effects."""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

import latentreg as lr

TREND, TREATMENT, SLOPE_SD, SIGMA = 0.2, 0.3, 0.4, 0.7
FIXED = "y ~ t * treated"
DETAILED = 4  # groups' effects and predictions are checked in one sample of so many, since each has many groups


class Study(NamedTuple):
    name: str
    people: int
    share: float = 0.3  # censored
    schools: int = 0

    @property
    def effects(self):
        return "(1 | school) + (1 + t | id)" if self.schools else "(1 + t | id)"


STUDIES = (
    Study("8 groups", 8),
    Study("20 groups", 20),
    Study("100 groups", 100),
    Study("100 groups, 70% censored", 100, 0.7),
    Study("8 outer groups of 6", 48, schools=8),
)


def sample(study, random, level_sd=1.0, slope_sd=SLOPE_SD):
    """Each person has 4 to 9 visits. Half are treated or, with schools, half of those."""
    person = np.repeat(np.arange(study.people), random.integers(4, 10, study.people))
    t, (one, two) = random.uniform(0, 3, len(person)), random.normal(size=(2, study.people))[:, person]
    school, slope = person % (study.schools or 2), slope_sd * (0.3 * one + np.sqrt(0.91) * two)
    treated = school % 2
    of_schools = 0.6 * random.normal(size=study.schools or 2) * (study.schools > 0)
    mean = (TREND + TREATMENT * treated + slope) * t + level_sd * one + of_schools[school]
    latent = mean + SIGMA * random.normal(size=len(t))
    limit = float(np.quantile(latent, study.share))
    columns = {"id": person, "school": school, "t": t, "treated": treated, "slope": slope, "mean": mean}
    return pd.DataFrame(columns).assign(latent=latent, y=np.maximum(latent, limit)), limit


def _inside(low, truth, high):
    return np.mean((np.asarray(low) <= np.asarray(truth)) & (np.asarray(truth) <= np.asarray(high)))


def coverage(study, samples):
    random, found = np.random.default_rng(1), []
    for count in range(samples):
        data, limit = sample(study, random)
        try:
            fit = lr.tobit(f"{FIXED} + {study.effects}", data, left=limit)
        except lr.EstimationError:
            continue
        table = fit.tidy().set_index("term")
        truths = {"t": TREND, "treated": 0, "t:treated": TREATMENT, "sd(t)": SLOPE_SD}
        row = {term: _inside(table.conf_low[term], truth, table.conf_high[term]) for term, truth in truths.items()}
        if count % DETAILED == 0:
            slopes, own = fit.random_effects().query("term == 't'"), fit.predict_interval(given_group=True)
            errors = np.abs(slopes.estimate.to_numpy() - data.groupby("id").slope.first().to_numpy())
            fresh = sample(study, random)[0]
            new, is_hidden = fit.predict_interval(fresh, new_value=True), data.y == limit
            row["own slope"] = np.mean(errors <= 1.96 * slopes.std_error.to_numpy())
            row["own mean"] = _inside(own.conf_low, data["mean"], own.conf_high)
            row["new value"] = _inside(new.pred_low, fresh.latent, new.pred_high)
            row["imputed bias"] = (fit.impute(count) - data.latent)[is_hidden].mean() / data.latent.std()
        found.append(row)
    return {"fits": len(found)} | (100 * pd.DataFrame(found).mean()).round(1).to_dict()


def robust_spreads(study, samples):
    """The coverage of the effects' standard deviations, with robust errors."""
    random, found = np.random.default_rng(3), []
    for _ in range(samples):
        data, limit = sample(study, random)
        try:
            table = lr.tobit(f"{FIXED} + {study.effects}", data, left=limit, vcov="robust").tidy()
        except lr.EstimationError:
            continue
        spreads = table[table.term.str.startswith("sd(")]
        truths = [0.6, 1, SLOPE_SD][-len(spreads) :]
        covers = (spreads.conf_low <= truths) & (truths <= spreads.conf_high)
        found.append(np.where(spreads.estimate > 0, covers, np.nan))  # an estimate of 0 has no interval
    return len(found), (100 * np.nanmean(found, axis=0)).round(1)


def robust_intercepts(groups, samples):
    """The same for a random intercept alone, in groups of ten rows."""
    random, found, group = np.random.default_rng(4), [], np.repeat(np.arange(groups), 10)
    for _ in range(samples):
        data = pd.DataFrame({"id": group, "y": random.normal(size=groups)[group] + random.normal(size=len(group))})
        fit = lr.tobit("y ~ 1 + (1 | id)", data, left=data.y.quantile(0.3), vcov="robust")
        spread = fit.tidy().set_index("term").loc["sd(Intercept)"]
        found.append(spread.conf_low <= 1 <= spread.conf_high if spread.estimate > 0 else np.nan)
    return round(100 * np.nanmean(found), 1)


def rejections(study, samples):
    """Of two true hypotheses: that there is no random slope, and no random effect at all."""
    random, found = np.random.default_rng(2), []
    for _ in range(samples):
        data, limit = sample(study, random, slope_sd=0)
        small, large = (lr.tobit(f"{FIXED} + {own}", data, left=limit) for own in ("(1 | id)", "(1 + t | id)"))
        data, limit = sample(study, random, 0, 0)
        pooled = lr.tobit(f"{FIXED} + (1 + t | id)", data, left=limit).tests["Random effects against pooled"]
        found.append({"no slope": large.lr_test(small).p_value < 0.05, "no effects": pooled.p_value < 0.05})
    return {"fits": len(found)} | (100 * pd.DataFrame(found).mean()).round(1).to_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=400)
    samples = parser.parse_args().samples
    warnings.simplefilter("ignore", lr.LatentRegWarning)
    for study in STUDIES:
        print(study.name, coverage(study, samples), flush=True)
    for study in (*STUDIES[:2], STUDIES[-1]):
        print(study.name, robust_spreads(study, samples), flush=True)
    for groups in (6, 10, 20):
        print(groups, "groups, intercepts alone", robust_intercepts(groups, samples), flush=True)
    for study in STUDIES[1:3]:
        print(study.name, rejections(study, samples), flush=True)


if __name__ == "__main__":
    main()
