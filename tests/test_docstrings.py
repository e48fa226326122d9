"""Everything public is documented, and the examples in docstrings run."""

import doctest
import inspect
import re

import pytest

import latentreg as lr
from latentreg import sklearn
from latentreg.api import CommonOptions
from latentreg.declaration import declarations
from latentreg.options import COMMON_OPTIONS

PUBLIC = {name: getattr(lr, name) for name in lr.__all__} | {
    name: getattr(sklearn, name) for name in ("TobitRegressor", "TruncatedRegressor", "BoostedTobitRegressor")
}
WITH_METHODS = ("Fit", "GroupedFit", "Plots", "Censored", "Truncated", "Selected")
MEMBERS = {
    f"{owner}.{name}": member
    for owner in WITH_METHODS
    for name, member in inspect.getmembers(PUBLIC[owner])
    if not name.startswith("_")
}


@pytest.mark.parametrize("name", PUBLIC | MEMBERS)
def test_a_docstring_describes_each_parameter_and_the_result(name):
    member = (PUBLIC | MEMBERS)[name]
    assert member.__doc__
    if inspect.isfunction(member):
        signature = inspect.signature(member)
        named = [each.name for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        described = re.findall(r"^ *(\w+) : ", member.__doc__, re.MULTILINE)
        assert set(named) - {"self"} <= set(described)
        assert "Returns\n" in member.__doc__ or signature.return_annotation is None


@pytest.mark.parametrize("name", [name for name in PUBLIC if name in declarations() or ">>>" in PUBLIC[name].__doc__])
def test_the_example_prints_what_is_shown(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_type_checkers_know_the_options_that_every_model_takes():
    assert set(CommonOptions.__annotations__) == set(COMMON_OPTIONS)
