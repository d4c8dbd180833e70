"""Problems drawn at random with known solutions, and a count of how many `fd` solves, and how well.

Run as `python -m benchmarks.drawn [COUNT]`.
"""

import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from pdsl import PdslError, Problem, Solution


class Setting:
    """A box in arbitrary units. In formulas X, Y, Z and T run from 0 to 1, and u varies by about A around u0."""

    def __init__(self, rng: random.Random, space: str, timed: bool) -> None:
        self.rng, self.space, self.timed = rng, space, timed
        self.length, self.duration, size = 10 ** rng.uniform(-6, 3), 10 ** rng.uniform(-4, 5), 10 ** rng.uniform(-8, 8)
        start = rng.choice([0, 0, rng.uniform(-2, 2)]) * self.length
        self.parameters = {
            "L": self.length,
            "tau": self.duration,
            "A": size,
            "u0": rng.choice([0, 30]) * size,
            "a": start,
        }
        self.domain = {name: ["a", "a + L"] for name in space} | ({"t": [0, "tau"]} if timed else {})
        self.define = {name.upper(): f"({name} - a)/L" for name in space} | ({"T": "t/tau"} if timed else {})

    def number(self, low: float, high: float) -> str:
        return f"({self.rng.uniform(low, high):.4f})"

    def smooth(self, most: float = 6) -> str:
        def wave() -> str:
            return " + ".join([f"{self.number(-most, most)}*{name}" for name in self.define] + [self.number(0, 6)])

        return self.rng.choice(
            [f"sin({wave()}) + exp(({wave()})/8)/3", f"1/(1.6 + cos({wave()}))", f"tanh({wave()} - 3) + X^2"]
        )

    def at(self, field: str = "u", **fixed: str) -> str:
        return f"{field}({', '.join(fixed.get(name, name) for name in self.domain)})"

    def ends(self, names: str, kinds: str = "dnrq") -> list[str]:
        """Dirichlet, Neumann, Robin or nonlinear conditions on each face, of which the first fixes the level."""
        lines = []
        for name in names:
            for place, sign in (("a", "-"), ("a + L", "")):
                value, slope = (
                    f"({self.at(**{name: place})} - u0)/A",
                    f"{sign}L*{self.at('u_' + name, **{name: place})}/A",
                )
                kind = self.rng.choice(kinds if lines else kinds.replace("n", ""))
                forms = {
                    "d": value,
                    "n": slope,
                    "r": f"{slope} + {self.number(0.5, 20)}*{value}",
                    "q": f"{slope} + {value} + ({value})^3",
                }
                lines.append(f"{forms[kind]} = 0")
        return lines

    def problem(self, equation: str, conditions: list[str], order: int = 1, **keys: object) -> Problem:
        starts = [f"{self.at('u' + '_t' * j, t='0')} = 0" for j in range(order if self.timed else 0)]
        define = self.define | {"U": "(u - u0)/A"} | keys.pop("define", {})
        fixed = {"domain": self.domain, "fields": "u", "parameters": self.parameters, "define": define}
        return Problem(**fixed, equations=equation, conditions=conditions + starts, **keys)

    def diffusion(self, conductivity: str) -> str:
        """A reaction-advection-diffusion operator, with the rate if there is time."""
        terms = [f"{self.number(0.05, 2)}*L^2*div(({conductivity})*grad(U))", f"{self.number(-1, 1)}*L*U_x"]
        terms.append(self.rng.choice(["0", "-U", "-U^3", "-sinh(U)"]))
        return f"{'tau*U_t' if self.timed else '0'} = {' + '.join(terms)}"


def _made(problem: Problem, shape: str) -> Problem:
    return problem.manufacture(u=f"u0 + A*({shape})")


def smooth(rng: random.Random) -> Problem:
    s = Setting(rng, *rng.choice([("x", False), ("x", True), ("x", True), ("xy", False), ("xy", True), ("xyz", False)]))
    conductivity = rng.choice(["1", "1 + X^2", "2 + sin(3*X)", "1 + U^2/4"])
    return _made(s.problem(s.diffusion(conductivity), s.ends(s.space)), s.smooth(6 / len(s.define)))


def wave(rng: random.Random) -> Problem:
    s = Setting(rng, "x", True)
    equation = (
        f"tau^2*U_tt + {s.number(0, 2)}*tau*U_t = {s.number(0.2, 4)}*L^2*U_xx - {rng.choice(['0', 'U', 'sin(U)'])}"
    )
    return _made(s.problem(equation, s.ends("x", "dnr"), order=2), s.smooth(4))


def beam(rng: random.Random) -> Problem:
    s = Setting(rng, "x", False)
    held = [f"{s.at(name, x=place)} = 0" for place in ("a", "a + L") for name in ("u", rng.choice(["u_x", "u_xx"]))]
    return _made(
        s.problem(f"L^4*diff((1 + {s.number(0, 3)}*X)*U_xx, x, 2) + {s.number(0, 500)}*U = 0", held), s.smooth()
    )


def periodic(rng: random.Random) -> Problem:
    s = Setting(rng, "x", True)
    equation = f"tau*U_t + L*U*U_x = {s.number(0.005, 0.1)}*L^2*U_xx + {s.number(-0.002, 0.002)}*L^3*U_xxx"
    return _made(s.problem(equation, [], periodic="x"), f"exp({s.number(0.2, 1)}*sin(2*pi*X - {s.number(-6, 6)}*T))")


def joint(rng: random.Random) -> Problem:
    s = Setting(rng, *rng.choice([("x", False), ("x", True), ("xy", False)]))
    place, contrast = s.number(0.1, 0.9), f"{10 ** rng.uniform(0, 3):.3f}"
    # As a function of the resistance from one end, any smooth profile has a continuous flux.
    shape = s.smooth(2).replace("X", f"(min(X, {place}) + max(X - {place}, 0)/{contrast})")
    return _made(s.problem(s.diffusion(f"if(X < {place}, 1, {contrast})"), s.ends(s.space, "dnr")), shape)


def kink(rng: random.Random) -> Problem:
    s = Setting(rng, "x", rng.random() < 0.6)
    options = [f"abs(X - {s.number(0.1, 0.9)})^{s.number(2, 3.5)}", f"X^{s.number(1.6, 2.6)}"]
    options += [f"max(T - {s.number(0.1, 0.9)}, 0)*(1 + X)", f"max(X + T/2 - {s.number(0.5, 1)}, 0)^3"] * s.timed
    return _made(s.problem(s.diffusion("1"), s.ends("x", "dr")), f"{s.smooth(2)} + {rng.choice(options)}")


def layer(rng: random.Random) -> Problem:
    s, width = Setting(rng, "x", rng.random() < 0.3), f"{10 ** rng.uniform(-5, -1.5):.3g}"
    right, shape = rng.choice(
        [
            (f"{width}*L^2*U_xx - L*U_x", f"exp((X - 1)/{width})"),
            (f"{width}^2*L^2*U_xx - U", f"exp(-X/{width}) - exp((X - 1)/{width})"),
            ("L^2*U_xx - U", f"tanh((X - {s.number(0.2, 0.8)})/(10*{width}))"),
        ]
    )
    return _made(s.problem(f"{'tau*U_t' if s.timed else '0'} = {right}", s.ends("x", "d")), f"{shape} + {s.smooth(2)}")


def sudden(rng: random.Random) -> Problem:
    """A temperature or a flux that is switched on at a wall, at the start or later."""
    s, rate = Setting(rng, "x", True), f"{10 ** rng.uniform(-4, 0):.3g}"
    s.define["S"] = f"sqrt(4*{rate}*max(T - {rng.choice(['0', s.number(0.1, 0.6)])}, 0))"
    shape, wall = rng.choice(
        [("erfc(X/S)", "U = if(S > 0, 1, 0)"), ("S/sqrt(pi)*exp(-(X/S)^2) - X*erfc(X/S)", "-L*U_x = if(S > 0, 1, 0)")]
    )
    s.define["E"] = f"if(S > 0, {shape}, 0)"
    ends = [f"{wall} on boundary where X < 0.5", "U = E on boundary where X > 0.5", f"{s.at(t='0')} = u0"]
    return s.problem(f"tau*U_t = {rate}*L^2*U_xx", ends, order=0, exact={"u": "u0 + A*E"})


def corner(rng: random.Random) -> Problem:
    """A harmonic function that is singular at a corner, or jumps there."""
    s, power = Setting(rng, "xy", False), f"{rng.uniform(0.2, 1.8):.3f}"
    shape = rng.choice(["atan2(Y, X)", f"(X^2 + Y^2)^({power}/2)*sin({power}*atan2(Y, X))"])
    return s.problem("laplace(u) = 0", [f"U = {shape} on boundary"], exact={"u": f"u0 + A*{shape}"})


def kinetics(rng: random.Random) -> Problem:
    stiffness, span = 10 ** rng.uniform(0, 8), rng.uniform(1, 30)
    third = rng.choice(["w' = u - w", "w + w^3 = u + v"])
    equations = [f"u' = -{stiffness:.3g}*(u - v^2)", "v' = -v - v^3 + sin(w)/2", third]
    starts = [f"{name}(0) = 0" for name in ("uvw" if "'" in third else "uv")]
    problem = Problem(domain={"t": [0, span]}, fields=["u", "v", "w"], equations=equations, conditions=starts)
    return problem.manufacture(
        **{name: f"sin({rng.uniform(0.3, 3):.3f}*t + {rng.uniform(0, 6):.3f})" for name in "uvw"}
    )


def radial(rng: random.Random) -> Problem:
    radius, system = 10 ** rng.uniform(-5, 1), rng.choice(["cylindrical", "spherical"])
    problem = Problem(
        domain={"r": [0, "R"], "t": [0, 1]},
        coordinates=system,
        fields="u",
        parameters={"R": radius},
        equations=f"u_t = R^2*div({rng.choice(['1', '(1 + u^2)'])}*grad(u))",
        conditions=["u(r, 0) = 0", rng.choice(["u(R, t) = 0", "R*u_r(R, t) + 3*u(R, t) = 0"])],
    )
    return problem.manufacture(u=f"cos({rng.uniform(1, 8):.3f}*r/R)*cos({rng.uniform(0, 6):.3f}*t)")


SMOOTH: list[Callable[[random.Random], Problem]] = [smooth, wave, beam, periodic, kinetics, radial]
ROUGH: list[Callable[[random.Random], Problem]] = [joint, kink, layer, sudden, corner]


def true_error(solution: Solution) -> float:
    """The worse of the solution's own measure against `exact` and one at random points, which shares no quadrature."""
    statement, generator = solution.statement, np.random.default_rng(0)
    errors = [solution.true_error or 0.0]
    for name, exact in statement.source["exact"].items():
        points = {c: generator.uniform(*statement.domain[c], 4000) for c in statement.fields[name]}
        truth = solution[exact](**points)
        if (deviation := truth.std()) > 0.3 * solution.report.scales[name]:  # else the points miss a thin layer
            errors.append(math.sqrt(np.mean((solution[name](**points) - truth) ** 2)) / deviation)
    return max(errors)


def main(count: int, first: int = 0) -> None:
    kinds, tally, worst = [smooth, *SMOOTH, *ROUGH], Counter(), 0.0
    for seed in range(first, first + count):
        rng, kind = random.Random(seed), kinds[seed % len(kinds)]
        problem, tol, began = kind(rng), rng.choice([1e-3, 1e-4, 1e-4, 1e-5, 1e-6, 1e-7]), time.perf_counter()
        try:
            ratio = true_error(problem.solve("fd", tol=tol, max_seconds=20)) / tol
            outcome, note, worst = "solved" if ratio <= 2 else "WRONG", f"error {ratio:.2g} tol", max(worst, ratio)
        except PdslError as error:
            outcome, note = "refused", str(error).splitlines()[0]
        tally[outcome] += 1
        print(
            f"{outcome:8}{seed:4} {kind.__name__:9} tol {tol:.0e} {time.perf_counter() - began:5.1f} s  {note}",
            flush=True,
        )
    print(f"{dict(tally)}; the worst error returned is {worst:.2f} tol")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or [240]))
