"""Run gretl, R and lifelines on a DataFrame. Each times its own fit, so loading the data is not counted."""

import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits


class Timing(NamedTuple):
    seconds: float
    check: float  # the log-likelihood, or another figure that shows both programs solved the same problem


def _run(command, script_name, script, data, header=b"", timeout=600):
    with tempfile.TemporaryDirectory() as folder:
        with open(Path(folder, "data.bin"), "wb") as file:
            file.write(header)
            for name in data:
                data[name].to_numpy(float).tofile(file)
        Path(folder, script_name).write_text(script.replace("DATA", str(Path(folder, "data.bin"))))
        done = subprocess.run(
            [*command, str(Path(folder, script_name))], capture_output=True, text=True, cwd=folder, timeout=timeout
        )
    found = re.findall(r"^RESULT (\S+) (\S+)", done.stdout, re.MULTILINE)
    if not found:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
    return Timing(*min(tuple(map(float, pair)) for pair in found))


def repeats_for(rows):
    """(rounds, fits per round): the best round counts, and short fits are averaged to beat the clock's grain."""
    return (5, 40) if rows <= 5_000 else (3, 1) if rows <= 200_000 else (2, 1) if rows <= 2_000_000 else (1, 1)


def gretl(data, command, check="$lnl"):
    """In `command`, X is the list of the constant and every column named x..."""
    rounds, fits = repeats_for(len(data))
    script = [
        "set verbose off",
        f"nulldata {len(data)}",
        'matrix M = mread("DATA")',
        *(f"series {name} = M[,{at + 1}]" for at, name in enumerate(data)),
        "delete M",
        f"list X = const {' '.join(name for name in data if name.startswith('x'))}",
        f"loop {rounds}\nset stopwatch\nloop {fits}\n{command} --quiet\nendloop",
        f'printf "RESULT %.9g %.15g\\n", $stopwatch / {fits}, {check}\nendloop\n',
    ]
    header = b"gretl_binary_matrix" + struct.pack("<ii", *data.shape)
    return _run(["gretlcli", "-b"], "fit.inp", "\n".join(script), data, header)


def r(data, call, check="m$loglik[2]", library="survival", rounds=None, timeout=600):
    """`call` is an R expression in the data frame d."""
    usual, fits = repeats_for(len(data)) if rounds is None else (rounds, 1)
    script = f"""
        suppressMessages(library({library}))
        file <- file("DATA", "rb")
        names <- c({", ".join(map(repr, data))})
        d <- as.data.frame(sapply(names, function(name) readBin(file, "double", {len(data)}), simplify = FALSE))
        for (round in 1:{1 if len(data) > 200_000 else usual}) {{
            seconds <- system.time(for (i in 1:{fits}) m <- {call})[["elapsed"]]
            cat("RESULT", seconds / {fits}, format({check}, digits = 15), "\\n")
        }}"""
    return _run(["Rscript"], "fit.R", script, data, timeout=timeout)


def lifelines(data, cap):
    """Its lognormal model of exp(y) is a Tobit of y. LIFELINES_PYTHON names an interpreter that has it."""
    script = f"""
import time, numpy as np, pandas as pd
from lifelines import LogNormalAFTFitter
d = pd.DataFrame(np.fromfile("DATA").reshape({data.shape[1]}, -1).T, columns={list(data)})
y = d.pop("y")
d["duration"], d["seen"] = np.exp(y), y < {float(cap)!r}
for _ in range({3 if len(data) < 200_000 else 1}):
    start = time.perf_counter()
    m = LogNormalAFTFitter().fit(d, "duration", "seen")
    print("RESULT", time.perf_counter() - start, m.log_likelihood_ + y[d.seen].sum())
"""
    return _run([os.environ.get("LIFELINES_PYTHON", sys.executable)], "fit.py", script, data)


def cross_product(data, timer):
    """X.T @ X on a ready matrix, with BLAS on all cores or on one, whichever is faster."""
    x = np.column_stack([np.ones(len(data)), *(data[name].fillna(0) for name in data if name.startswith("x"))])
    seconds = timer(lambda: x.T @ x)[0]
    with threadpool_limits(1):
        return Timing(min(seconds, timer(lambda: x.T @ x)[0]), np.nan)


def powell(data, formula, limit, side, quantile, timeout, replicates=0):
    """quantreg's crq, with any bootstrap. The check is Powell's objective at its estimates."""
    terms = formula.partition("~")[2]
    call = (
        f'crq(Curv(y, rep({limit!r}, nrow(d)), ctype = "{side}") ~ {terms}, data = d, tau = {quantile}, method = '
        '"Powell")'
    )
    if replicates:
        call = f"{{ found <- {call}; summary(found, R = {replicates}); found }}"
    fitted = f"{'pmin' if side == 'right' else 'pmax'}({limit!r}, model.matrix(~ {terms}, d) %*% coef(m))"
    return r(
        data,
        call,
        f"sum((d$y - {fitted}) * ({quantile} - (d$y < {fitted})))",
        "quantreg",
        3 if len(data) <= 1_000 else 1,
        timeout,
    )
