"""Choosing terms by pattern, as tables and plots do."""

import pytest

import latentreg as lr
from latentreg.text import kept_terms

TERMS = ["Intercept", "age", "I(age**2)", "C(year)[T.1991]", "C(year)[T.1992]"]


@pytest.mark.parametrize(
    ("keep", "drop", "expected"),
    [
        (None, None, TERMS),
        ("age", None, ["age", "I(age**2)"]),
        (["1992", "^age$"], None, ["age", "C(year)[T.1992]"]),
        ("I(age**2)", None, ["I(age**2)"]),
        (None, "C(year)|Intercept", TERMS[1:]),
        (None, ["C(year)", "Intercept"], ["age", "I(age**2)"]),
        ("year", r"1991\]", ["C(year)[T.1992]"]),
    ],
)
def test_patterns_match_as_regular_expressions_or_as_written(keep, drop, expected):
    assert kept_terms(TERMS, keep, drop) == expected


@pytest.mark.parametrize(("keep", "message"), [("educ", "leave no term"), ("(ed", "not a regular"), (3, "takes a")])
def test_a_useless_pattern_is_refused(keep, message):
    with pytest.raises(lr.DataError, match=message):
        kept_terms(TERMS, keep, None)
