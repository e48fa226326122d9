"""Every model, interface and command at three sizes, on a table such as a survey gives.

The table has text factors, a date, missing values and columns that no model uses. Commands run inside this process,
so their times leave out Python's start.
"""

import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
from harness import duration, multiple, timed
from pyarrow import csv, parquet
from python_calamine import CalamineWorkbook

import latentreg as lr
from latentreg.cli import main
from latentreg.sklearn import TobitRegressor, TruncatedRegressor

SIZES = (100, 10_000, 1_000_000)
LARGEST_WORKBOOK = 10_000
BUDGET = 0.2  # seconds of repeats for each cell
TERMS = "age + I(age**2) + educ + log(hours) + region + sector + day"
USED = ["pay", "age", "educ", "hours", "region", "sector", "day"]
FORMULA, CAP = f"pay ~ {TERMS}", 1250
CHOICE = "age + educ + distance"
EDGES = [0, 600, 800, 1000, 1200, 1400]


def survey(rows, seed=0):
    random = np.random.default_rng(seed)
    age, educ, hours = random.integers(20, 65, rows), random.integers(8, 20, rows), random.gamma(20, 2, rows).round(1)
    region, sector, days = random.integers(0, 4, rows), random.integers(0, 3, rows), random.integers(0, 1000, rows)
    person = random.permutation(rows) // 5
    distance, taste, error, own, luck = random.normal(size=(5, rows))
    mean = 250 + 5 * age + 30 * educ + 2 * hours + 25 * region - 30 * sector + days / 20
    latent = np.maximum(mean + 80 * taste + 120 * error + 80 * own[person], 50).round(2)
    is_chosen, bracket = 0.3 + (educ - 14) / 8 - distance + taste > 0, np.searchsorted(EDGES, latent) - 1
    labels = [f"${low:,} to ${high - 1:,}" for low, high in pairwise(EDGES)]
    table = pd.DataFrame(
        {
            "id": np.char.add("case", np.arange(rows).astype(str)),
            "pay": np.minimum(latent, CAP),
            "age": age,
            "educ": educ,
            "hours": np.where(random.random(rows) < 0.02, np.nan, hours),
            "region": np.array(["North", "South", "East", "West"])[region],
            "sector": np.array(["Public", "Private", "Charity"])[sector],
            "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"),
            "person": person,
            "town": random.permutation(rows) // 50,
            "distance": distance.round(3),
            "wealth": (distance + taste + luck).round(3),
            "chosen": 1 * is_chosen,
        }
    )
    return table.assign(
        low=np.array(EDGES, float)[bracket],
        high=np.append(EDGES[1:], np.nan)[bracket],
        band=np.array([*labels, f"${EDGES[-1]:,} or more"])[bracket],
        lead=np.where(latent < 850, "<8.5", (latent / 100).round(2).astype(str)),
        spent=latent * is_chosen,
        offered=np.where(is_chosen, latent, np.nan),
        rich=np.where(is_chosen, latent > 1050, np.nan),
    )


class Case(NamedTuple):
    name: str
    call: Callable | None  # None where the size makes no sense
    yardstick: str
    measure: Callable  # the yardstick's call


def models(data):
    def tobit(formula=FORMULA, **options):
        return partial(lr.tobit, formula, data, **{"right": CAP} | options)

    def chosen(model, formula, **options):
        return partial(model, formula, data, selection=f"chosen ~ {CHOICE}", **options)

    instrumented = partial(
        lr.ivtobit, f"{FORMULA} + wealth", data, right=CAP, endogenous="wealth", instruments="distance"
    )
    calls = {
        **{f"`tobit`, {dist}": tobit(dist=dist) for dist in ("logistic", "t", "lognormal", "weibull", "gamma")},
        "`tobit`, marks such as <8.5": tobit(f"lead ~ {TERMS}", right=None),
        "`tobit`, absorbed effects": tobit(f"{FORMULA} | person"),
        "`tobit`, random intercepts": tobit(random_intercept="person"),
        "`intreg`, two ends": partial(lr.intreg, f"low + high ~ {TERMS}", data),
        "`intreg`, labels": partial(lr.intreg, f"band ~ {TERMS}", data),
        "`truncreg`": partial(lr.truncreg, FORMULA, data, right=CAP),
        "`heckman`": chosen(lr.heckman, f"offered ~ {TERMS}"),
        "`heckprobit`": chosen(lr.heckprobit, "rich ~ age + educ"),
        "`etregress`": chosen(lr.etregress, f"{FORMULA} + chosen", right=CAP),
        "`switching`": chosen(lr.switching, "pay ~ age + educ", right=CAP),
        "`hurdle`": partial(lr.hurdle, f"spent ~ {TERMS}", data, left=0),
        "`ivtobit`": instrumented,
        "`ivtobit`, two steps": partial(instrumented, method="twostep"),
        "`censored_quantile`, no errors": partial(lr.censored_quantile, FORMULA, data, right=CAP, vcov="none"),
        "`pareto_tail`": partial(lr.pareto_tail, "pay ~ educ", data, threshold=1000, right=CAP),
        "`by_group`, 50 rows in each": partial(lr.by_group, lr.tobit, "pay ~ age + educ", data, by="town", right=CAP),
    }
    return {name: partial(lambda call: call().tidy(), call) for name, call in calls.items()}


def fit(data):
    return lr.tobit(FORMULA, data, right=CAP).tidy()


def tables(data):
    others = {
        "Polars": pl.from_pandas(data),
        "Arrow": pa.Table.from_pandas(data),
        "Dask, 4 partitions": dd.from_pandas(data, 4).persist(),
    }
    complete = data[USED].dropna()
    X = pd.get_dummies(complete.assign(day=complete.day.dt.dayofyear).drop(columns="pay"), drop_first=True, dtype=float)
    return {name: partial(fit, table) for name, table in others.items()} | {
        "`TobitRegressor`": partial(TobitRegressor(right=CAP).fit, X, complete.pay),
        "`TruncatedRegressor`": partial(TruncatedRegressor(right=CAP).fit, X, complete.pay),
    }


def files(data, folder):
    """Each library reads only the model's columns, where it can."""
    narrow = data[[*USED, "id", "person"]]  # these formats are slow to write
    formats = {
        "CSV": (
            "csv",
            pl.from_pandas(data).cast({"day": pl.Date}).write_csv,
            partial(csv.read_csv, convert_options=csv.ConvertOptions(include_columns=USED)),
        ),
        "Parquet": ("parquet", data.to_parquet, partial(parquet.read_table, columns=USED)),
        "Stata": ("dta", partial(narrow.to_stata, write_index=False), partial(pyreadstat.read_dta, usecols=USED)),
        "SPSS": ("sav", partial(pyreadstat.write_sav, narrow), partial(pyreadstat.read_sav, usecols=USED)),
        "Excel": (
            "xlsx",
            partial(narrow.to_excel, index=False),
            lambda path: CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python(),
        ),
    }
    for name, (suffix, write, read) in formats.items():
        path, is_sensible = str(folder / f"survey.{suffix}"), suffix != "xlsx" or len(data) <= LARGEST_WORKBOOK
        if is_sensible:
            write(path)
        yield Case(f"{name} file", partial(fit, path) if is_sensible else None, "reading it", partial(read, path))


def command(*arguments):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())), redirect_stderr(io.StringIO()) as errors:
        if main([str(argument) for argument in arguments]):
            raise AssertionError(errors.getvalue())


def commands(folder):
    file, saved, output = folder / "survey.csv", folder / "model.json", ("--output", folder / "out.csv")
    model = (file, FORMULA, "--right", CAP)
    command("tobit", *model, "--save", saved)
    lines = {
        "tobit": model,
        "inspect": (file, "pay"),
        "describe": (file, "lead", "--by", "region"),
        "rank-test": (file, "lead ~ region"),
        "margins": (*model, "--kind", "observed"),
        "diagnose": model,
        "predict": (saved, file, *output),
        "impute": (*model, "--seed", 1, *output),
    }
    return {f"`latentreg {name}`": partial(command, name, *line) for name, line in lines.items()}


def cases(rows, folder):
    data = survey(rows)
    plain, from_file = partial(fit, data), partial(fit, folder / "survey.csv")
    yield Case("`tobit`, pandas", plain, "", plain)
    for name, call in (models(data) | tables(data)).items():
        yield Case(name, call, "`tobit`, pandas", plain)
    yield from files(data, folder)
    for name, call in commands(folder).items():
        yield Case(name, call, "CSV file", from_file)


def every_interface(sizes=SIZES):
    """Every model and interface, on a survey with text, dates and gaps"""
    cells = {}
    for rows in sizes:
        seconds = cache(lambda call: timed(call, BUDGET)[0])
        with tempfile.TemporaryDirectory() as folder:
            for name, call, yardstick, measure in cases(rows, Path(folder)):
                cell = "" if call is None else duration(seconds(call))
                if call is not None and yardstick:
                    cell += f" ({multiple(seconds(call) / seconds(measure))})"
                cells.setdefault((name, yardstick), []).append(cell)
    yield ("Case", "Yardstick", *(f"{rows:,} rows" for rows in sizes))
    for labels, times in cells.items():
        yield (*labels, *times)
