"""A file as people really save it gives the fit of a clean one, or a message that names the cause."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from support import assert_same_fit, base, quietly, world

import latentreg as lr

SOURCE = world(150)
CLEAN = pd.DataFrame(
    {
        "pay": np.minimum(np.round(2000 + 900 * SOURCE.latent, 2), 3500),
        "x": SOURCE.x.round(3).mask(SOURCE.index == 7),
        "région": SOURCE.g.map({"a": "None", "b": "Zürich", "c": "Süd, Ost"}),
        "year": 1988 + SOURCE.region,
        "unused": "é",
    }
)
FORMULA = "pay ~ x + région + C(year)"
EXPECTED = lr.tobit(FORMULA, CLEAN, right=3500)
TEXT, GERMAN = CLEAN.to_csv(index=False), CLEAN.to_csv(index=False, sep=";", decimal=",")


def money(pattern, swap=""):
    return CLEAN.assign(pay=CLEAN.pay.map(lambda v: pattern.format(v).translate(str.maketrans(swap, swap[::-1]))))


FORMS = {
    "clean": TEXT,
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "pipes": CLEAN.to_csv(index=False, sep="|"),
    "german": GERMAN,
    "bom": TEXT.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": TEXT.encode("utf-16"),
    "old mac": TEXT.replace("\n", "\r"),
    "titles": "Survey of pay, 1991\nx marks the spot,,,,\n\n" + TEXT,
    "sep line": "sep=;\n" + GERMAN,
    "blank rows": TEXT.replace("\n", "\n\n", 9).replace("é\n", "é\n,,,,\n \n", 3) + ",,,,\n\n",
    "spaces": CLEAN.rename(columns=lambda c: f" {c} ")
    .astype(object)
    .map(lambda v: v if pd.isna(v) else f" {v}\xa0")
    .to_csv(index=False),
    "NA": CLEAN.to_csv(index=False, na_rep="NA"),
    "dot": CLEAN.to_csv(index=False, na_rep="."),
    "#N/A": CLEAN.to_csv(index=False, na_rep="#N/A"),
    "dollars": money("${:,.2f}").to_csv(index=False),
    "euros": money("{:,.2f} €", ".,").to_csv(index=False, sep=";", decimal=","),
    "swiss": money("{:,.2f}", ",'").to_csv(index=False),
    "quoted": CLEAN.to_csv(index=False, quoting=1),
    "index": CLEAN.to_csv(),
    "trailing": TEXT.replace("é\n", "é,\n"),
    "line break": CLEAN.assign(unused="a\nb").to_csv(index=False),
}


def written(folder, content, name="data.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("form", FORMS)
def test_text_files(form, tmp_path):
    fit = lr.tobit(FORMULA, written(tmp_path, FORMS[form]), right=3500)
    assert_same_fit(fit, EXPECTED)
    assert fit.left_out == {"missing values": 1} and len(fit.predict()) == 150


@pytest.mark.parametrize(
    ("suffix", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", None)]
)
def test_compressed_files(suffix, pack, tmp_path):
    path = written(tmp_path, pack(TEXT.encode()) if pack else b"", f"data.csv.{suffix}")
    if pack is None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data.csv", TEXT)
    assert_same_fit(lr.tobit(FORMULA, path, right=3500), EXPECTED)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "dta", "sav", "xpt"])
def test_binary_files(suffix, tmp_path):
    path, data = tmp_path / f"data.{suffix}", CLEAN.rename(columns={"région": "region"})
    writers = {
        "parquet": lambda: data.to_parquet(path),
        "xlsx": lambda: data.to_excel(path, startrow=3, startcol=1, index=False),
        "dta": lambda: data.to_stata(path, version=118),
        "sav": lambda: pyreadstat.write_sav(data, path),
        "xpt": lambda: pyreadstat.write_xport(data, path),
    }
    writers[suffix]()
    formula = FORMULA.replace("é", "e")
    fit = lr.tobit(formula, path, right=3500)
    assert_same_fit(fit, lr.tobit(formula, data, right=3500))
    assert len(fit.margins(by="unused")) == len(fit.margins())  # a column that the fit did not read


def test_stata_value_labels(tmp_path):
    data = base().assign(
        y=lambda d: np.minimum(np.round(10 * d.latent), 15).astype("int16"),
        sex=np.arange(200) % 2 + 1,
        capped=lambda d: (d.y == 15) * 1,
    )
    labels = {"y": {15: "top-coded"}, "sex": {1: "male", 2: "female"}, "capped": {0: "below", 1: "at the cap"}}
    data.to_stata(tmp_path / "d.dta", value_labels=labels)
    fit = lr.tobit("y ~ x + sex", tmp_path / "d.dta", right_censored="capped")
    assert list(fit.params.index) == ["Intercept", "x", "sex[T.female]"]
    assert fit.loglik == pytest.approx(lr.tobit("y ~ x + sex", data, right=15).loglik)
    assert lr.tobit("y ~ I(sex * x)", tmp_path / "d.dta", right=15).loglik == pytest.approx(
        lr.tobit("y ~ I(sex * x)", data, right=15).loglik
    )


def test_a_float32_cap_in_a_stata_file(tmp_path):
    data = base().assign(y=lambda d: np.minimum(7 + d.latent, np.log(2884.61)).astype("float32"))
    data.to_stata(tmp_path / "d.dta")
    assert lr.tobit("y ~ x", tmp_path / "d.dta", right=np.log(2884.61)).n_right == (data.y == data.y.max()).sum()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("label", ["é", "€ 5", "µg/L", "Œuvre", "≤5"])
def test_short_files_keep_their_labels(encoding, label, tmp_path):
    path = written(tmp_path, f"y,g\n0,0a\n1,0a\n2,0a\n3,{label}\n5,{label}\n".encode(encoding))
    assert lr.tobit("y ~ g", path, left=0).params.index[1] == f"g[T.{label}]"


def test_a_fraction_after_many_whole_numbers(tmp_path):
    data = base(400_000).assign(d=np.where(np.arange(400_000) < 399_000, 0, 1.5))
    path = written(tmp_path, pl.from_pandas(data[["y", "d"]].round(2)).write_csv().replace(",0.0\n", ",0\n"))
    assert_same_fit(lr.tobit("y ~ d", path, left=0), lr.tobit("y ~ d", data.round(2), left=0))


@pytest.mark.parametrize("cell", ["1.250", "1,250"])
def test_an_ambiguous_number_names_the_option_that_settles_it(cell, tmp_path):
    path = written(tmp_path, f"y;x\n0;1\n700;2\n{cell};3\n40;4\n900;5\n")
    with pytest.raises(lr.DataError, match=f"'{cell}' in data row 3.*--decimal"):
        lr.tobit("y ~ x", path, left=0)
    for decimal in ".,":
        expected = lr.tobit(
            "y ~ x", {"y": [0, 700, 1.25 if decimal in cell else 1250, 40, 900], "x": range(1, 6)}, left=0
        )
        assert_same_fit(lr.tobit("y ~ x", lr.File(path, decimal=decimal), left=0), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("y,x\n", "no rows"),
        ("y,x,x\n1,2,3\n", "more than one column"),
        ("y,x\n1,2\n1,2,5\n3,4\n", "Line 3 has 3 cells"),
        ("y,x\n1,2\n2,3\n3,4x\n5,7\n", "'4x' in data row 3"),
        ("y,xx\n1,2\n", "Did you mean 'xx'"),
        (b"\x89PNG\0\0\x81\x8d", "text"),
        ("n,y,x\na,1,2\nb,2,5\nTotal,3,7\n", "summary"),
    ],
)
def test_bad_files(content, message, tmp_path):
    with pytest.raises(lr.DataError, match=message):
        lr.tobit("y ~ x", written(tmp_path, content), left=0)


@pytest.mark.parametrize("suffix", ["xlsx", "dta", "parquet", "csv.gz", "zip", "sav", "sas7bdat"])
def test_damaged_and_absent_files(suffix, tmp_path):
    for path in (written(tmp_path, "not what it says", f"data.{suffix}"), tmp_path / f"absent.{suffix}"):
        with pytest.raises(lr.DataError, match=path.name):
            lr.tobit("y ~ x", path, left=0)


def test_notes_below_the_table_and_missing_codes(tmp_path):
    path = written(tmp_path, CLEAN.fillna(-999).to_csv(index=False) + "\nSource: a survey of pay,,,,\n")
    with pytest.warns(lr.LatentRegWarning, match="Skipped 1 line"):
        assert_same_fit(lr.tobit(FORMULA, lr.File(path, missing=[-999]), right=3500), EXPECTED)


def test_the_sheet_is_found_or_asked_for(tmp_path):
    with pd.ExcelWriter(tmp_path / "d.xlsx") as book:
        for name, frame in (("About", pd.DataFrame({"note": ["pay"]})), ("1991", CLEAN), ("1992", CLEAN[["pay", "x"]])):
            frame.to_excel(book, sheet_name=name)
    assert_same_fit(lr.tobit(FORMULA, tmp_path / "d.xlsx", right=3500), EXPECTED)
    with pytest.raises(lr.DataError, match="--sheet"):
        lr.tobit("pay ~ x", tmp_path / "d.xlsx", right=3500)
    assert lr.tobit("pay ~ x", lr.File(tmp_path / "d.xlsx", sheet="1992"), right=3500).nobs == 149


def lab():
    data = base().assign(value=lambda d: np.round(np.exp(d.latent), 2), limit=np.tile([0.5, 0.8], 100))
    low, high = (data.value < data.limit) & (data.index % 5 > 0), data.value > 9
    expected = data.assign(
        lower=np.where(low, np.nan, np.minimum(data.value, 9)), upper=np.where(low, data.limit, data.value.mask(high))
    )
    return data, low, high, lr.intreg("lower + upper ~ x", expected, dist="lognormal")


@pytest.mark.parametrize(
    ("below", "above", "comma"), [("<{}", ">9", False), ("< {}", "9+", True), ("≤{}", ">= 9.0", False)]
)
@pytest.mark.parametrize("route", ["pandas", "polars", "csv", "xlsx"])
def test_censoring_marks_need_no_option(below, above, comma, route, tmp_path):
    data, low, high, expected = lab()
    marks = data.limit.map(lambda limit: below.format(limit).replace(".", "," if comma else "."))
    data = data.assign(conc=data.value.astype(object).mask(low, marks).mask(high, above))[["conc", "x"]]
    if route == "xlsx":
        data.to_excel(tmp_path / "d.xlsx")
    source = {
        "pandas": data,
        "polars": pl.from_pandas(data.astype({"conc": str})),
        "csv": written(tmp_path, data.to_csv()),
        "xlsx": tmp_path / "d.xlsx",
    }[route]
    fit = lr.tobit("conc ~ x", source, dist="lognormal")
    assert_same_fit(fit, expected)
    assert (fit.n_left, fit.n_right) == (low.sum(), high.sum())
    assert list(lr.tobit("log(conc) ~ x", source).params) == pytest.approx(list(expected.params))
    assert (fit.impute(seed=0)[high] > 9).all()


def test_not_detected_needs_a_limit():
    data, low, high, expected = lab()
    data["conc"] = data.value.astype(object).mask(low, "ND").mask(high, ">9")
    with pytest.warns(lr.LatentRegWarning, match="unmarked values"):
        assert_same_fit(lr.tobit("conc ~ x", data, left="limit", dist="lognormal"), expected)
    for options in ({}, {"left": data.limit.mask(data.index == low.idxmax())}):
        with pytest.raises(lr.DataError, match=f"'ND' in row {low.idxmax()}"):
            lr.tobit("conc ~ x", data, **options)


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (lr.truncreg, "conc ~ x", {"left": 0}),
        (lr.heckman, "conc ~ x", {"selection": "~ x", "method": "twostep"}),
        (lr.hurdle, "conc ~ x", {"left": 0}),
        (lr.tobit, "x ~ conc", {"left": 0}),
        (lr.tobit, "I(-conc) ~ x", {}),
        (lr.censored_quantile, "conc ~ x", {"left": 0}),
    ],
)
def test_a_mark_is_never_dropped(model, formula, options):
    data, low, *_ = lab()
    with pytest.raises(lr.DataError, match=r"<0\.5|marks"), quietly():
        model(formula, data.assign(conc=data.value.astype(object).mask(low, "<0.5")), **options)
