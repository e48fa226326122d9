"""Simulated groups with random intercepts and slopes."""

import numpy as np
import pandas as pd

SLOPES = "y ~ t + x + (1 + t | id)"


def growth(groups=60, visits=(3, 8), spreads=(1.0, 0.4), correlation=0.3, sigma=0.7, schools=0, seed=0):
    """Unbalanced and unsorted rows, with y censored at 0. `pupil` starts afresh in each school."""
    random = np.random.default_rng(seed)
    sizes = random.integers(*visits, groups)
    person = np.repeat(np.arange(groups), sizes)
    t = np.concatenate([np.linspace(0, 3, size) for size in sizes]) + random.uniform(0, 0.3, len(person))
    one, two = random.normal(size=(2, groups))
    level = spreads[0] * one[person]
    slope = spreads[1] * (correlation * one + np.sqrt(1 - correlation**2) * two)[person]
    school = person % max(schools, 1)
    of_school = 0.6 * random.normal(size=schools)[school] if schools else 0.0
    x, noise = random.normal(size=(2, len(person)))
    mean = 0.3 + 0.2 * t + 0.5 * x + of_school + level + slope * t
    data = pd.DataFrame({"id": person, "school": school, "pupil": person // max(schools, 1), "t": t, "x": x})
    data = data.assign(level=level, slope=slope, mean=mean, latent=mean + sigma * noise)
    return data.assign(y=np.maximum(data.latent, 0)).sample(frac=1, random_state=seed).reset_index(drop=True)
