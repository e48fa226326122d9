"""Simulated data, timers, and the rows of the results table."""

import gc
import math
import subprocess
import sys
import time
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pandas as pd


def simulate(rows, regressors, share=0.1, seed=0):
    """A table of x0.. and a top-coded y; its formula; its cap; and the latent outcome."""
    random = np.random.default_rng(seed)
    data = pd.DataFrame({f"x{j}": random.normal(size=rows) for j in range(regressors)})
    slopes = random.normal(size=regressors) / np.sqrt(regressors)
    latent = (
        1
        + sum(slope * data[name].to_numpy() for slope, name in zip(slopes, data, strict=True))
        + random.normal(size=rows)
    )
    cap = float(np.quantile(latent, 1 - share))
    return data.assign(y=np.minimum(latent, cap)), "y ~ " + " + ".join(data), cap, latent


def timed(call, budget=1.5):
    """The best time over as many calls as fit the budget (at least two), and the last result."""
    best, spent, calls = math.inf, 0.0, 0
    while calls < 2 or spent < budget:
        result = None
        gc.collect(0)
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        best, spent, calls = min(best, seconds), spent + seconds, calls + 1
    return best, result


def with_errors(fit):
    fit.std_errors  # noqa: B018
    return fit


def extra_memory(call):
    """The peak, in bytes, of what the call allocates through NumPy and Python."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def process(*command, runs=5):
    def run():
        start = time.perf_counter()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return time.perf_counter() - start, output

    return min(run() for _ in range(runs))


def in_own_process(code):
    """Run code that prints numbers; return them, and the process's peak resident memory in bytes (Linux)."""
    peak = "print(next(int(l.split()[1]) * 1024 for l in open('/proc/self/status') if l.startswith('VmHWM')))"
    output = subprocess.run(
        [sys.executable, "-c", f"{code}\n{peak}"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return [float(word) for word in output.split()]


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def multiple(ratio):
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2g}x"


@dataclass
class Row:
    case: str
    seconds: float
    beside: dict  # a time for each peer or yardstick
    note: str = ""


def compared(case, call, peers, figure=lambda fit: fit.loglik, note=""):
    """Time a fit with its standard errors, and insist that each peer reached the same maximum."""
    seconds, fit = timed(lambda: with_errors(call()))
    timings = {name: peer() for name, peer in peers.items()}
    for name, timing in timings.items():
        if not math.isnan(timing.check) and not math.isclose(timing.check, figure(fit), rel_tol=1e-6):
            raise AssertionError(f"{case}: {name} reports {timing.check}, latentreg {figure(fit)}")
    return Row(case, seconds, {name: timing.seconds for name, timing in timings.items()}, note)
