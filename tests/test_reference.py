"""Agreement with R on real data."""

import json

import pytest
from support import DATA, quietly, real

import latentreg as lr

CASES = json.loads((DATA / "cases.json").read_text())


def agrees(got, want):
    unit = want["std_error"] or abs(want["estimate"])
    assert got["estimate"] == pytest.approx(want["estimate"], abs=1e-3 * unit)  # R's optimisers stop about there
    if want["std_error"]:
        assert got["std_error"] == pytest.approx(want["std_error"], rel=1e-3)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case):
    with quietly():
        fit = getattr(lr, case["function"])(case["formula"], real(case["data"]), **case["options"])
    assert fit.nobs == case["nobs"]
    if "loglik" in case:
        assert fit.loglik == pytest.approx(case["loglik"], abs=1e-4)
    table = fit.tidy().set_index(["equation", "term"])
    for want in case["parameters"]:
        agrees(table.loc[(want["equation"], want["term"])], want)
    for want in case.get("margins", []):
        agrees(fit.margins(want["kind"]).set_index("variable").loc[want["variable"]], want)
