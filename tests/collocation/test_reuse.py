"""A solve after `replace` reuses what the one before has built, and is still the same as a solve from nothing."""

import functools
import gc

import numpy as np
import pytest

import pdsl
from pdsl.compiler.grid import jacobian
from pdsl.compiler.grid.axis_mesh import AxisMesh
from pdsl.compiler.lengthscales import features
from pdsl.language.context import context_of
from pdsl.language.symbols import symbol

ROD = {
    "domain": {"x": [0, "L"]},
    "fields": "u",
    "parameters": {"L": 1, "joint": 0.4, "k": 5, "centre": 0.7, "width": 0.01, "q": 1, "sink": 1},
    "equations": "diff(if(x < joint, 1, k)*u_x, x) + q*exp(-((x - centre)/width)^2) = sink*u",
    "conditions": ["u(0) = 0", "u(L) = 0"],
}
SLAB = {
    "domain": {"x": [0, 1], "t": [0, 0.1]},
    "fields": "u",
    "parameters": {"D": 1, "height": 1},
    "equations": "u_t = D*u_xx",
    "conditions": ["u(x, 0) = height*sin(pi*x)", "u = 0 on boundary"],
}


@pytest.fixture(scope="module")
def forget():
    """A function that empties every bounded cache of the package."""
    pdsl.Problem(**SLAB).solve()  # which imports them all
    caches = [item for item in gc.get_objects() if type(item) is functools._lru_cache_wrapper]
    caches = [cache for cache in caches if cache.__module__.startswith("pdsl") and cache.cache_info().maxsize]
    return lambda: [cache.cache_clear() for cache in caches]


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        (ROD, {"L": 2}),
        (ROD, {"joint": 0.2}),
        (ROD, {"k": 1, "sink": 0}),
        (ROD, {"centre": 0.1, "width": 1e-4}),
        (ROD, {"q": 1e9}),
        (SLAB, {"D": 3}),
        (SLAB, {"height": 1e-9}),
    ],
    ids=lambda item: "" if "domain" in item else " ".join(item),
)
def test_an_answer_does_not_depend_on_what_was_solved_before(keys, changes, forget):
    earlier = pdsl.Problem(**keys)
    earlier.solve()
    again = earlier.replace(**changes).solve()
    forget()
    fresh = pdsl.Problem(**keys | {"parameters": keys["parameters"] | changes}).solve()
    np.testing.assert_array_equal(again.fields["u"].values, fresh.fields["u"].values)
    assert (again.report.errors, again.report.audit) == (fresh.report.errors, fresh.report.audit)


def test_another_coefficient_needs_no_new_stencil_pattern_or_search_of_the_data(monkeypatch):
    problem = pdsl.Problem(**SLAB)
    problem.solve()
    for owner, name in [(AxisMesh, "_new_stencil"), (jacobian, "_kronecker_entries"), (features, "steep_cells")]:
        monkeypatch.delattr(owner, name)
    middle = problem.replace(D=1.1).solve()["u"](x=0.5, t=0.1)
    assert middle == pytest.approx(np.exp(-0.11 * np.pi**2), rel=1e-5)


def test_parameters_that_differ_only_beyond_float64_share_no_context():
    problem = pdsl.Problem(**SLAB)
    first, second = (problem.replace(D=f"1 + {excess}").statement for excess in ("1e-20", "2e-20"))
    assert first.parameters == second.parameters
    assert context_of(first, symbol("D")) is not context_of(second, symbol("D"))
    assert context_of(first, symbol("height")) is context_of(second, symbol("height"))
