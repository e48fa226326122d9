"""The command line's less common requests, and the quick ways through text files, against Python's own csv module."""

import csv
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import latentreg as lr
from latentreg.cli import main
from latentreg.examples import CPS91

NOTES = ["plain", "a, b", 'say "no"', "", '"', "two\nlines"]


@pytest.mark.parametrize("notes", [NOTES[:-1], NOTES])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quoted_cells_come_out_as_they_went_in(notes, quoting, tmp_path, monkeypatch):
    monkeypatch.setattr("latentreg.io.quotes._CHECKED_BYTES", 500)
    data = lr.example().head(600).assign(note=np.resize(notes, 600))
    data.to_csv(source := tmp_path / "in.csv", index=False, quoting=quoting)
    output = tmp_path / "out.csv"
    assert main(["impute", str(source), "earnings ~ educ", "--right", "1923", "--output", str(output)]) == 0
    with source.open(newline="") as before, output.open(newline="") as after:
        assert [row[:-2] for row in csv.reader(after)] == list(csv.reader(before))


def test_describe_takes_a_models_method(tmp_path, capsys):
    x, z, u, e = np.random.default_rng(0).normal(size=(4, 500))
    data = pd.DataFrame({"x": x, "z": z, "w": z + u, "y": np.minimum(x + z + 2 * u + e, 2)})
    data.to_csv(path := tmp_path / "d.csv", index=False)
    model = ["--model", "ivtobit", "--right", "2", "--endogenous", "w", "--instruments", "z", "--method", "twostep"]
    assert main(["describe", str(path), "y ~ x + w", *model, "--statistics", "mean", "--seed", "1", "--json"]) == 0
    fit = lr.ivtobit("y ~ x + w", data, right=2, endogenous="w", instruments="z", method="twostep")
    (printed,) = json.loads(capsys.readouterr().out)["statistics"]
    assert printed["estimate"] == pytest.approx(fit.describe("mean", seed=1).estimate[0])
    assert main(["describe", str(path), "y ~ x", "--right", "2", "--method", "km"]) == 2


def test_a_plain_fit_imports_no_other_commands_code():
    call = f"main(['tobit', {str(CPS91)!r}, 'earnings ~ educ', '--right', '1923'])"
    code = f"import sys; from latentreg.cli import main; {call}; print(*sys.modules, file=sys.stderr)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr.split()
    unused = {"latentreg.grouped", "latentreg.io.export", "scipy.optimize", "scipy.stats", "matplotlib", "pyreadstat"}
    assert "latentreg.run" in modules
    assert unused.isdisjoint(modules)


def test_a_workbook_without_rows_says_so(tmp_path):
    lr.example().head(0).to_excel(path := tmp_path / "empty.xlsx", index=False)
    with pytest.raises(lr.DataError, match="a header, but no rows"):
        lr.tobit("earnings ~ educ", path, right=1923)
