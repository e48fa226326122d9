"""Flagged data with several limits: the default effects, the plots, the report, and a censored regressor."""

import html
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import base, quietly, real, world

import latentreg as lr
from latentreg.cli import main
from latentreg.examples import CPS91

WELLS = real("tce").assign(zone=lambda d: np.where(d.pop_density > 5, "town", "country"))
FLAGGED = {"left_censored": "censored", "dist": "lognormal"}


@pytest.fixture(autouse=True)
def _reports_without_images(monkeypatch):
    """Drawing takes most of a report's time, and only its words matter here."""
    monkeypatch.setattr("latentreg.report.page._figure", lambda caption, draw: caption)


def words_of(path):
    return html.unescape(re.sub(r"<[^>]*>", " ", path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(("dist", "kind"), [("lognormal", "latent"), ("gamma", "latent"), ("loglogistic", "median")])
def test_effects_and_plots_need_no_options(dist, kind):
    fit = lr.tobit("tce ~ depth + zone", WELLS, left_censored="censored", dist=dist)
    assert fit.default_effect == kind
    pd.testing.assert_frame_equal(fit.margins(), fit.margins(kind))
    pd.testing.assert_frame_equal(fit.average_prediction(), fit.average_prediction(kind))
    for name in ("data", "distribution", "qq", "calibration", "effect", "coefficients"):
        assert getattr(fit.plot, name)().has_data()
    plt.close("all")


def test_a_limit_that_is_given_brings_back_the_recorded_mean():
    fit = lr.tobit("tce ~ depth", WELLS, **FLAGGED)
    pd.testing.assert_frame_equal(fit.margins(left=2), fit.margins("observed", left=2))


def test_a_site_without_a_detection_leaves_the_other_contrasts():
    wells = WELLS.assign(zone=WELLS.zone.mask((WELLS.censored == 1) & (WELLS.index % 5 == 0), "clean"))
    with quietly():
        fit = lr.tobit("tce ~ depth + zone", wells, **FLAGGED)
        effects = fit.margins(variables="zone").set_index("contrast")
    others = lr.tobit("tce ~ depth + zone", wells[wells.zone != "clean"], **FLAGGED)
    expected = others.predict(wells.assign(zone="town")).mean() - others.predict(wells.assign(zone="country")).mean()
    assert effects.estimate["town - country"] == pytest.approx(expected, rel=1e-5)
    assert effects.std_error["town - country"] > 0 and np.isnan(effects.estimate["clean - country"])


def test_spread_non_detects_rebuild_the_hidden_histogram():
    data = world(12_000).assign(true=lambda d: np.exp(d.latent), limit=lambda d: np.where(d.x > 0, 3.0, 0.7))
    data = data.assign(conc=np.maximum(data.true, data.limit), censored=data.true < data.limit)
    ax = lr.tobit("conc ~ x + g", data, **FLAGGED).plot.distribution()
    _, completed, implied = (patch.get_data() for patch in ax.patches)
    hidden = np.histogram(data.true, completed.edges)[0] / len(data)
    np.testing.assert_allclose([completed.values, implied.values], [hidden, hidden], atol=0.006)
    plt.close("all")


def test_the_report_speaks_of_non_detects_and_gives_the_mean(tmp_path):
    fit = lr.tobit("tce ~ 1", WELLS, **FLAGGED)
    fit.report(tmp_path / "r.html")
    words = words_of(tmp_path / "r.html")
    assert "194 non-detects" in words and "at most" in words and "at least" not in words
    mean = re.search(r" mean +([\d.]+)", words)[1]
    assert float(mean) == pytest.approx(np.exp(fit.params["Intercept"] + fit.sigma**2 / 2), rel=1e-4)


def test_the_report_words_its_advice_for_the_interface(tmp_path):
    lr.tobit("earnings ~ educ", lr.example(), right=1923).report(tmp_path / "python.html")
    assert (
        main(["tobit", str(CPS91), "earnings ~ educ", "--right", "1923", "--report", str(tmp_path / "shell.html")]) == 0
    )
    python, shell = words_of(tmp_path / "python.html"), words_of(tmp_path / "shell.html")
    assert "scale=" in python and "diagnose()" in python and "--scale" not in python
    assert "--scale" in shell and "latentreg diagnose" in shell and "scale=" not in shell and "dist=" not in shell
    assert "at least" in python and "non-detect" not in python


def test_both_recipes_for_a_censored_regressor_are_unbiased():
    data = base(20_000).assign(true=lambda d: np.exp(d.x), limit=lambda d: np.where(d.index % 2, 0.6, 1.2))
    data = data.assign(dose=np.maximum(data.true, data.limit), nondetect=data.true < data.limit)
    detected = lr.tobit("y ~ log(dose)", data, left=0, subset="nondetect == 0")
    assert detected.params["log(dose)"] == pytest.approx(1, abs=0.04)
    doses = lr.tobit("dose ~ latent", data, left_censored="nondetect", dist="lognormal")
    with quietly():
        fits = [
            lr.tobit("latent ~ log(dose)", data.assign(dose=dose), left=-np.inf) for dose in doses.imputations(5, 1)
        ]
    assert lr.pool(fits).estimate.tolist() == pytest.approx([0.5, 1, 1], abs=0.025)
