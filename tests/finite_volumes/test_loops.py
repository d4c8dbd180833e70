"""Traced expressions: their derivatives, and their values by each back end."""

import numpy as np
import pytest

from pdsl.numerics import tracing
from pdsl.numerics.loops import Loop, LoopArrays, LoopProgram

TABLE = (np.linspace(0, 1, 50) ** 2, np.sin(np.arange(50.0)))


@pytest.mark.parametrize("compiled", [False, True])
def test_derivatives_match_differences(compiled):
    x = tracing.load("x")
    values = [tracing.call(name, x + (name == "acosh")) for name in tracing.FUNCTIONS if name not in ("atan2", "pow")]
    values += [x**1.75, x**-0.3, (x + 1.0) ** x, tracing.call("atan2", x, 2.0 - x), tracing.lookup(0, 0, x)]
    values += [
        tracing.maximum(x * x, 0.3) / tracing.minimum(abs(x - 2.0), 1.5),
        tracing.where(x > 0.5, -x, 1.0 - 3.0 * x),
    ]
    outputs = dict(enumerate([*values, *tracing.derivatives(values, x)]))
    program = LoopProgram({"all": Loop({str(index): value for index, value in outputs.items()})})
    arrays = LoopArrays(program, 40, [1], [TABLE], compiled=compiled)
    places = np.random.default_rng(0).uniform(0.1, 0.9, 40)

    def at(points):
        arrays.write("x", points)
        arrays.runner("all", range(40))()
        return np.array([arrays.read(str(index)) for index in outputs]).reshape(2, len(values), -1)

    np.testing.assert_allclose(at(places)[0, -3], np.interp(places, *TABLE))
    np.testing.assert_allclose(
        at(places)[1], (at(places + 1e-7)[0] - at(places - 1e-7)[0]) / 2e-7, rtol=1e-6, atol=1e-7
    )
