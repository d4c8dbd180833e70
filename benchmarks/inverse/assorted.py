"""Assorted inverse problems in their own units, with readings from closed forms or from scipy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.integrate import solve_bvp, solve_ivp

from benchmarks.inverse.problems import lattice
from pdsl import Problem


@dataclass(frozen=True)
class Case:
    """`truth` has a number for a constant, and places with values for a function. None: the data cannot decide."""

    keys: dict
    places: dict
    clean: dict
    deviation: Callable  # of a column's clean readings
    truth: dict | None = None

    def drawn(self, generator):
        normal = generator.standard_normal
        noisy = {name: clean + self.deviation(clean) * normal(len(clean)) for name, clean in self.clean.items()}
        return Problem(**self.keys, data=self.places | noisy)


CASES: dict[str, Callable[[], Case]] = {}


def case(make):
    CASES[make.__name__] = make
    return make


def _marched(rates, start, times, **options):
    return solve_ivp(rates, (0, times[-1]), start, "LSODA", times, rtol=1e-10, **{"atol": 1e-12} | options).y


@case
def oral_dose():
    """A drug's concentration in mg/l over hours, with errors of 8%."""
    t = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 36, 48])
    keys = {
        "domain": {"t": [0, 48]},
        "fields": ["gut", "c"],
        "equations": ["gut' = -ka*gut", "V*c' = ka*gut - CL*c"],
        "conditions": ["gut(0) = 320", "c(0) = 0"],
        "unknowns": {"ka": {"range": [0.3, 20]}, "V": {"range": [10, 500]}, "CL": {"guess": 10}},
        "noise": "0.08*c",
    }
    c = 320 * 1.4 / (32 * 1.4 - 2.8) * (np.exp(-2.8 / 32 * t) - np.exp(-1.4 * t))
    return Case(keys, {"t": t}, {"c": c}, lambda c: 0.08 * c, {"ka": 1.4, "V": 32, "CL": 2.8})


@case
def flip_flop():
    """The same readings without ranges: absorption and elimination can change places."""
    own = oral_dose()
    unknowns = {"ka": {"guess": 1}, "V": {"guess": 20}, "CL": {"guess": 10}}
    return Case(own.keys | {"unknowns": unknowns}, own.places, own.clean, own.deviation)


@case
def ringing_circuit():
    """Twenty periods of a tank circuit in volts, henries and seconds, from a guess that is 40% off in frequency."""
    t, decay = np.linspace(0, 4e-6, 400), 12 / (2 * 1e-5)
    pulsation = np.sqrt(1 / (1e-5 * 1e-10) - decay**2)
    keys = {
        "domain": {"t": [0, 4e-6]},
        "fields": "v",
        "parameters": {"C": 1e-10},
        "equations": "L*C*v'' + R*C*v' + v = 0",
        "conditions": ["v(0) = v0", "v'(0) = 0"],
        "unknowns": {"L": {"guess": 2e-5}, "R": {"guess": 50}, "v0": {"guess": 1}},
    }
    v = 3.3 * np.exp(-decay * t) * (np.cos(pulsation * t) + decay / pulsation * np.sin(pulsation * t))
    return Case(keys, {"t": t}, {"v": v}, lambda v: 0.1, {"L": 1e-5, "R": 12, "v0": 3.3})


@case
def arrhenius():
    """A second-order reaction at four temperatures. The factor and the energy are almost interchangeable."""
    places = lattice(Tk=[330.0, 340, 350, 360], t=np.linspace(60, 3600, 12))
    keys = {
        "domain": {"t": [0, 3600]},
        "fields": "c",
        "parameters": {"Tk": 345, "R": 8.314},
        "equations": "c' = -A*exp(-E/(R*Tk))*c^2",
        "conditions": "c(0) = 500",
        "unknowns": {"A": {"range": [1, 1e12]}, "E": {"range": [3e4, 1.5e5]}},
    }
    c = 500 / (1 + 500 * 4e5 * np.exp(-7.5e4 / (8.314 * places["Tk"])) * places["t"])
    return Case(keys, places, {"c": c}, lambda c: 4.0, {"A": 4e5, "E": 7.5e4})


@case
def epidemic():
    """Daily cases in a city of millions, with Poisson-like scatter and an unknown seed."""
    t, people = np.arange(5.0, 121), 4e6
    keys = {
        "domain": {"t": [0, 120]},
        "fields": ["S", "I"],
        "parameters": {"N": people},
        "define": {"cases": "beta*S*I/N"},
        "equations": ["S' = -cases", "I' = cases - gamma*I"],
        "conditions": ["S(0) = N", "I(0) = I0"],
        "unknowns": {"beta": {"guess": 1}, "gamma": {"guess": 0.1}, "I0": {"range": [1, 1e4]}},
        "noise": "sqrt(1 + abs(cases))",
    }
    S, I = _marched(lambda t, y: np.array([-1, 1]) * 0.42 * y[0] * y[1] / people - [0, 0.2 * y[1]], [people, 60], t)  # noqa: E741
    truth = {"beta": 0.42, "gamma": 0.2, "I0": 60}
    return Case(keys, {"t": t}, {"cases": 0.42 * S * I / people}, lambda cases: np.sqrt(1 + cases), truth)


@case
def robertson():
    """Stiff kinetics over eight decades of time, with the trace species unobserved."""
    t = np.geomspace(1e-2, 1e5, 30)
    keys = {
        "domain": {"t": [0, 1e5]},
        "fields": ["a", "b", "c"],
        "parameters": {"k2": 3e7},
        "equations": ["a' = -k1*a + k3*b*c", "b' = k1*a - k3*b*c - k2*b^2", "c' = k2*b^2"],
        "conditions": ["a(0) = 1", "b(0) = 0", "c(0) = 0"],
        "unknowns": {"k1": {"range": [1e-4, 10]}, "k3": {"range": [10, 1e7]}},
    }

    def rates(t, y):
        first, second = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return -first, first - second, second

    a = _marched(rates, [1, 0, 0], t, atol=1e-16)[0]
    return Case(keys, {"t": t}, {"a": a}, lambda a: 0.003, {"k1": 0.04, "k3": 1e4})


@case
def pressure_leak():
    """A fall of 40 Pa from two megapascals, on a clock that counts seconds from 1970."""
    start = 1.7e9
    t = start + np.linspace(0, 7200, 60)
    keys = {
        "domain": {"t": [start, start + 7200]},
        "fields": "p",
        "equations": "tau*p' = p_end - p",
        "conditions": f"p({start}) = p0",
        "unknowns": {"tau": {"guess": 600}, "p_end": {"guess": 2e6}, "p0": {"guess": 2.1e6}},
    }
    p = 2.05e6 + 40 * np.exp(-(t - start) / 2500)
    return Case(keys, {"t": t}, {"p": p}, lambda p: 0.5, {"tau": 2500, "p_end": 2.05e6, "p0": 2.05e6 + 40})


@case
def saturated_enzyme():
    """The substrate stays far above the Michaelis constant, so the readings only bound that from above."""
    t = np.linspace(10, 300, 20)
    keys = {
        "domain": {"t": [0, 300]},
        "fields": "s",
        "equations": "s' = -V*s/(K + s)",
        "conditions": "s(0) = 100",
        "unknowns": {"V": {"range": [0.01, 10]}, "K": {"range": [0.1, 1000]}},
        "noise": 0.5,
    }
    s = _marched(lambda t, s: -0.25 * s / (12 + s), [100], t)[0]
    return Case(keys, {"t": t}, {"s": s}, lambda s: 0.5, {"V": 0.25, "K": 12})


@case
def cooling_fin():
    """Six thermocouples on a steady fin, in kelvin."""
    x, m = np.linspace(0.01, 0.12, 6), np.sqrt(4 * 35 / (180 * 0.005))
    keys = {
        "domain": {"x": [0, 0.12]},
        "fields": "T",
        "parameters": {"k": 180, "d": 0.005},
        "equations": "k*T'' = 4*h/d*(T - 295)",
        "conditions": ["T(0) = Tb", "T'(0.12) = 0"],
        "unknowns": {"h": {"guess": 5}, "Tb": {"guess": 300}},
    }
    T = 295 + 78 * np.cosh(m * (0.12 - x)) / np.cosh(m * 0.12)
    return Case(keys, {"x": x}, {"T": T}, lambda T: 0.3, {"h": 35, "Tb": 373})


@case
def dopant():
    """A depth profile in atoms per cubic metre, after an hour's diffusion over micrometres."""
    places = lattice(x=np.linspace(5e-8, 1.2e-6, 25), t=3600.0)
    keys = {
        "domain": {"x": [0, 5e-6], "t": [0, 3600]},
        "fields": "n",
        "equations": "n_t = D*n_xx",
        "conditions": ["n(x, 0) = 0", "n(0, t) = ns", "n_x(5e-6, t) = 0"],
        "unknowns": {"D": {"range": [1e-19, 1e-14]}, "ns": {"guess": 1e25}},
        "noise": "1e22 + 0.03*n",
    }
    n = 2e26 * special.erfc(places["x"] / (2 * np.sqrt(3e-17 * 3600)))
    return Case(keys, places, {"n": n}, lambda n: 1e22 + 0.03 * n, {"D": 3e-17, "ns": 2e26})


@case
def tracer_column():
    """A breakthrough curve at a Péclet number of 60."""
    places, v, D = lattice(x=0.3, t=np.linspace(2000, 30000, 50)), 2e-5, 1e-7
    keys = {
        "domain": {"x": [0, 1], "t": [0, 30000]},
        "fields": "c",
        "equations": "c_t + v*c_x = D*c_xx",
        "conditions": ["c(x, 0) = 0", "c(0, t) = 1", "c_x(1, t) = 0"],
        "unknowns": {"v": {"range": [1e-6, 1e-4]}, "D": {"range": [1e-8, 1e-5]}},
    }
    ahead, behind = ((0.3 + sign * v * places["t"]) / (2 * np.sqrt(D * places["t"])) for sign in (-1, 1))
    c = (special.erfc(ahead) + np.exp(v * 0.3 / D - behind**2) * special.erfcx(behind)) / 2
    return Case(keys, places, {"c": c}, lambda c: 0.01, {"v": v, "D": D})


@case
def quenched_ball():
    """The centre of a steel ball, in Celsius."""
    places, biot = lattice(r=0.0, t=np.linspace(2, 120, 40)), 1500 * 0.025 / 25
    keys = {
        "domain": {"r": [0, 0.025], "t": [0, 120]},
        "coordinates": "spherical",
        "fields": "T",
        "parameters": {"rho_c": 4e6},
        "equations": "rho_c*T_t = k*laplace(T)",
        "conditions": ["T(r, 0) = 850", "-k*T_r(0.025, t) = h*(T(0.025, t) - 40)"],
        "unknowns": {"h": {"guess": 200}, "k": {"guess": 50}},
    }
    roots = np.pi * (np.arange(60) + 0.5)
    for _ in range(50):
        roots = np.pi * (np.arange(60) + 0.5) + np.arctan((biot - 1) / roots)
    weights = 4 * (np.sin(roots) - roots * np.cos(roots)) / (2 * roots - np.sin(2 * roots))
    T = 40 + 810 * np.exp(-np.outer(places["t"], roots**2) * 25 / 4e6 / 0.025**2) @ weights
    return Case(keys, places, {"T": T}, lambda T: 2.0, {"h": 1500, "k": 25})


@case
def plucked_string():
    """Five periods at one pickup, for the wave's speed and its damping."""
    places, speed = lattice(x=0.1, t=np.linspace(0, 0.025, 250)), 260.0
    keys = {
        "domain": {"x": [0, 0.65], "t": [0, 0.025]},
        "fields": "w",
        "equations": "w_tt + 2*b*w_t = c^2*w_xx",
        "conditions": [
            "w(x, 0) = 0.002*sin(pi*x/0.65) + 0.0005*sin(2*pi*x/0.65)",
            "w_t(x, 0) = 0",
            "w = 0 on boundary",
        ],
        "unknowns": {"c": {"range": [100, 500]}, "b": {"guess": 5}},
    }
    t, w = places["t"], 0.0
    for mode, size in ((1, 0.002), (2, 0.0005)):
        pulsation = np.sqrt((mode * np.pi * speed / 0.65) ** 2 - 30**2)
        swing = np.exp(-30 * t) * (np.cos(pulsation * t) + 30 / pulsation * np.sin(pulsation * t))
        w = w + size * np.sin(mode * np.pi * 0.1 / 0.65) * swing
    return Case(keys, places, {"w": w}, lambda w: 3e-5, {"c": speed, "b": 30})


@case
def hidden_source():
    """The place and strength of a hot spot in a plate, from sixteen sensors."""
    places, n = lattice(x=np.linspace(0.1, 0.9, 4), y=np.linspace(0.1, 0.9, 4)), np.pi * np.arange(1, 60)
    keys = {
        "domain": {"x": [0, 1], "y": [0, 1]},
        "fields": "T",
        "equations": "laplace(T) + Q*exp(-((x - a)^2 + (y - b)^2)/0.05^2) = 0",
        "conditions": "T = 20 on boundary",
        "unknowns": {"Q": {"guess": 1000}, "a": {"range": [0.1, 0.9]}, "b": {"range": [0.1, 0.9]}},
        "noise": 0.05,
    }
    along_x, along_y = (
        2 * 0.05 * np.sqrt(np.pi) * np.exp(-((n * 0.05 / 2) ** 2)) * np.sin(n * centre) * np.sin(np.outer(places[c], n))
        for c, centre in (("x", 0.72), ("y", 0.27))
    )
    T = 20 + 8000 * np.einsum("pm,pn,mn->p", along_x, along_y, 1 / np.add.outer(n**2, n**2))
    return Case(keys, places, {"T": T}, lambda T: 0.05, {"Q": 8000, "a": 0.72, "b": 0.27})


@case
def orthotropic_sheet():
    """Two diffusivities of a cooling sheet, from scattered readings."""
    x, y, t = np.random.default_rng(0).random((3, 60)) * [[0.2], [0.1], [400]]
    keys = {
        "domain": {"x": [0, 0.2], "y": [0, 0.1], "t": [0, 400]},
        "fields": "T",
        "equations": "T_t = ax*T_xx + ay*T_yy",
        "conditions": ["T(x, y, 0) = 300 + 10*cos(pi*x/0.2) + 5*cos(pi*y/0.1)", "dn(T) = 0 on boundary"],
        "unknowns": {"ax": {"guess": 1e-6}, "ay": {"guess": 1e-6}},
    }
    T = 300 + sum(
        size * np.cos(np.pi * s / length) * np.exp(-a * (np.pi / length) ** 2 * t)
        for size, s, length, a in ((10, x, 0.2, 2e-5), (5, y, 0.1, 3e-6))
    )
    return Case(keys, {"x": x, "y": y, "t": t}, {"T": T}, lambda T: 0.1, {"ax": 2e-5, "ay": 3e-6})


@case
def wet_layer():
    """The depth at which a wall's conductivity jumps, and its value beyond."""
    x = np.linspace(0.02, 0.28, 14)
    keys = {
        "domain": {"x": [0, 0.3]},
        "fields": "T",
        "equations": "diff(if(x < depth, 0.8, k)*T_x, x) = 0",
        "conditions": ["T(0) = 21", "T(0.3) = -4"],
        "unknowns": {"depth": {"range": [0.03, 0.27]}, "k": {"range": [0.02, 0.6]}},
    }
    resistance = np.minimum(x, 0.19) / 0.8 + np.maximum(x - 0.19, 0) / 0.15
    T = 21 - 25 * resistance / (0.19 / 0.8 + 0.11 / 0.15)
    return Case(keys, {"x": x}, {"T": T}, lambda T: 0.1, {"depth": 0.19, "k": 0.15})


@case
def reservoir_inflow():
    """A flood's inflow in cubic metres a second, from the level of a lake with a weir."""
    t = np.linspace(0, 2e5, 101)[1:]
    keys = {
        "domain": {"t": [0, 2e5]},
        "fields": "h",
        "equations": "2e6*h' = Q - 60*max(h - 412, 0)^1.5",
        "conditions": "h(0) = 412.5",
        "unknowns": {"Q": {"of": "t", "guess": 20}},
    }

    def inflow(t):
        return 20 + 180 * np.exp(-(((t - 7e4) / 2e4) ** 2))

    h = _marched(lambda t, h: (inflow(t) - 60 * (h - 412) ** 1.5) / 2e6, [412.5], t)[0]
    return Case(keys, {"t": t}, {"h": h}, lambda h: 0.005, {"Q": ({"t": t}, inflow(t))})


@case
def beam_load():
    """The load on a simply supported beam in N/m, from its deflection in metres."""
    x, loads = np.linspace(0.2, 5.8, 29), {1: 4000, 2: -1500, 3: 800}
    keys = {
        "domain": {"x": [0, 6]},
        "fields": "w",
        "equations": "2e7*diff(w, x, 4) = q",
        "conditions": ["w(0) = 0", "w(6) = 0", "w''(0) = 0", "w''(6) = 0"],
        "unknowns": {"q": {"of": "x", "guess": 1000}},
        "noise": 2e-7,
    }
    q, w = (
        sum(size * np.sin(n * np.pi * x / 6) * response(n * np.pi / 6) for n, size in loads.items())
        for response in (lambda k: 1, lambda k: 1 / (2e7 * k**4))
    )
    return Case(keys, {"x": x}, {"w": w}, lambda w: 2e-7, {"q": ({"x": x}, q)})


@case
def aquifer():
    """A transmissivity that varies tenfold over two kilometres, from heads in twenty wells."""
    x = np.linspace(50, 1950, 20)
    keys = {
        "domain": {"x": [0, 2000]},
        "fields": "h",
        "equations": "diff(K*h_x, x) = -1e-8",
        "conditions": ["-K(0)*h_x(0) = 2e-5", "h(2000) = 140"],
        "unknowns": {"K": {"of": "x", "range": [1e-5, 1]}},
        "noise": 0.02,
    }

    def transmissivity(x):
        return 3e-3 * np.exp(1.2 * np.sin(x / 350))

    rise = _marched(lambda s, h: (2e-5 + 1e-8 * (2000 - s)) / transmissivity(2000 - s) + 0 * h, [140], 2000 - x[::-1])
    return Case(keys, {"x": x}, {"h": rise[0, ::-1]}, lambda h: 0.02, {"K": ({"x": x}, transmissivity(x))})


@case
def boiling_curve():
    """A heat-transfer coefficient as a function of temperature, from one quench."""
    t = np.linspace(0.25, 40, 160)
    keys = {
        "domain": {"t": [0, 40]},
        "fields": "T",
        "equations": "1.2e4*T' = -h(T)*(T - 60)",
        "conditions": "T(0) = 800",
        "unknowns": {"h": {"of": "T", "range": [50, 20000]}},
    }

    def h(T):
        return 400 + 2500 * np.exp(-(((T - 400) / 120) ** 2))

    T, heat = _marched(lambda t, T: -h(T) * (T - 60) / 1.2e4, [800], t)[0], np.linspace(150, 780, 40)
    return Case(keys, {"t": t}, {"T": T}, lambda T: 1.0, {"h": ({"T": heat}, h(heat))})


@case
def catalyst_pellet():
    """The order and the rate of a reaction in a slab, from a steady profile."""
    x, mesh = np.linspace(0, 0.9e-3, 12), np.linspace(0, 1, 50)
    keys = {
        "domain": {"x": [0, 1e-3]},
        "fields": "c",
        "equations": "1e-9*c'' = k*c^n",
        "conditions": ["c'(0) = 0", "c(1e-3) = 40"],
        "unknowns": {"k": {"range": [1e-6, 1e-1]}, "n": {"range": [1, 3]}},
    }
    solved = solve_bvp(
        lambda s, y: [y[1], 0.8 * np.abs(y[0]) ** 1.6],
        lambda start, end: [start[1], end[0] - 40],
        mesh,
        [20 + 20 * mesh, 0 * mesh],
        tol=1e-8,
        max_nodes=10_000,
    )
    return Case(keys, {"x": x}, {"c": solved.sol(x / 1e-3)[0]}, lambda c: 0.05, {"k": 8e-4, "n": 1.6})


@case
def membrane_load():
    """A pressure over a square membrane in pascals, from its sag at 49 points."""
    places = lattice(x=np.linspace(0.05, 0.35, 7), y=np.linspace(0.05, 0.35, 7))
    keys = {
        "domain": {"x": [0, 0.4], "y": [0, 0.4]},
        "fields": "w",
        "equations": "-900*laplace(w) = p",
        "conditions": "w = 0 on boundary",
        "unknowns": {"p": {"of": ["x", "y"], "guess": 0}},
    }
    k = np.pi / 0.4
    first, second = (np.sin(m * k * places["x"]) * np.sin(k * places["y"]) for m in (1, 2))
    w = (200 * first / 2 + 90 * second / 5) / (900 * k**2)
    return Case(keys, places, {"w": w}, lambda w: 5e-6, {"p": (places, 200 * first + 90 * second)})


@case
def barely_curved():
    """A decay seen for a tenth of its time constant: the readings give the slope, and only bound the rest."""
    t = np.linspace(2, 60, 30)
    keys = {
        "domain": {"t": [0, 60]},
        "fields": "T",
        "equations": "tau*T' = oven - T",
        "conditions": "T(0) = 20",
        "unknowns": {"tau": {"guess": 100}, "oven": {"guess": 100}},
        "noise": 0.3,
    }
    return Case(keys, {"t": t}, {"T": 220 - 200 * np.exp(-t / 600)}, lambda T: 0.3, {"tau": 600, "oven": 220})


@case
def fast_sensor():
    """A lag that has almost died away by the first reading, so that any shorter one fits nearly as well."""
    t = np.linspace(1, 10, 19)
    keys = {
        "domain": {"t": [0, 10]},
        "fields": "y",
        "equations": "y' = k*(5 - y)",
        "conditions": "y(0) = 0",
        "unknowns": {"k": {"range": [0.01, 1000]}},
        "noise": 0.05,
    }
    return Case(keys, {"t": t}, {"y": 5 - 5 * np.exp(-4 * t)}, lambda y: 0.05, {"k": 4})


@case
def two_pools():
    """Two exponentials whose rates differ by a factor of three."""
    t = np.linspace(0.1, 8, 25)
    keys = {
        "domain": {"t": [0, 8]},
        "fields": ["a", "b"],
        "define": {"total": "a + b"},
        "equations": ["a' = -fast*a", "b' = -slow*b"],
        "conditions": ["a(0) = 100*share", "b(0) = 100*(1 - share)"],
        "unknowns": {"fast": {"range": [0.5, 50]}, "slow": {"range": [0.001, 0.5]}, "share": {"range": [0, 1]}},
    }
    total = 60 * np.exp(-0.9 * t) + 40 * np.exp(-0.3 * t)
    return Case(keys, {"t": t}, {"total": total}, lambda total: 0.7, {"fast": 0.9, "slow": 0.3, "share": 0.6})


@case
def hidden_forcing():
    """The frequency and size of a weak forcing, under noise as large as the response."""
    t = np.linspace(0.2, 60, 300)
    keys = {
        "domain": {"t": [0, 60]},
        "fields": "y",
        "equations": "y' = -y + A*sin(w*t)",
        "conditions": "y(0) = 0",
        "unknowns": {"A": {"guess": 1}, "w": {"range": [0.5, 5]}},
    }
    y = 2 * (np.sin(3.1 * t) - 3.1 * np.cos(3.1 * t) + 3.1 * np.exp(-t)) / (1 + 3.1**2)
    return Case(keys, {"t": t}, {"y": y}, lambda y: 0.4, {"A": 2, "w": 3.1})


@case
def valve_opening():
    """When a heater came on, and its power."""
    t = np.linspace(10, 900, 90)
    keys = {
        "domain": {"t": [0, 900]},
        "fields": "T",
        "equations": "5000*T' = if(t > t_on, P, 0) - 20*(T - 18)",
        "conditions": "T(0) = 18",
        "unknowns": {"t_on": {"range": [0, 800]}, "P": {"guess": 100}},
    }
    T = 18 + 30 * (1 - np.exp(-np.maximum(t - 333, 0) / 250))
    return Case(keys, {"t": t}, {"T": T}, lambda T: 0.2, {"t_on": 333, "P": 600})


@case
def corroded_wall():
    """A wall's thickness, from the warming of its heated face."""
    places, n = lattice(x=0.0, t=np.linspace(0.5, 30, 60)), np.pi * np.arange(1, 200)
    keys = {
        "domain": {"x": [0, "L"], "t": [0, 30]},
        "fields": "T",
        "equations": "T_t = 1.2e-5*T_xx",
        "conditions": ["T(x, 0) = 288", "-45*T_x(0, t) = 2e4", "T_x(L, t) = 0"],
        "unknowns": {"L": {"range": [0.002, 0.03]}},
    }
    age = 1.2e-5 * places["t"] / 0.0087**2
    T = 288 + 2e4 * 0.0087 / 45 * (age + 1 / 3 - 2 * np.exp(-np.outer(age, n**2)) @ n**-2.0)
    return Case(keys, places, {"T": T}, lambda T: 0.05, {"L": 0.0087})


@case
def spill():
    """The place and time of a brief, narrow release into a channel."""
    places = lattice(x=[300.0, 700], t=np.linspace(500, 20000, 30))
    keys = {
        "domain": {"x": [0, 1000], "t": [0, 20000]},
        "fields": "c",
        "equations": "c_t = 5*c_xx + M*exp(-((x - x0)/10)^2 - ((t - t0)/100)^2)",
        "conditions": ["c(x, 0) = 0", "c = 0 on boundary"],
        "unknowns": {"M": {"guess": 1}, "x0": {"range": [100, 900]}, "t0": {"range": [500, 15000]}},
    }
    k, age = np.pi * np.arange(1, 60) / 1000, places["t"][:, None] - 4200
    rate = 5 * k**2
    pulse = (
        50
        * np.sqrt(np.pi)
        * np.exp(np.minimum((50 * rate) ** 2 - rate * age, 600))
        * special.erfc(50 * rate - age / 100)
    )
    modes = 0.02 * np.sqrt(np.pi) * np.exp(-((5 * k) ** 2)) * np.sin(410 * k) * np.sin(np.outer(places["x"], k))
    return Case(keys, places, {"c": 0.3 * (pulse * modes).sum(1)}, lambda c: 0.02, {"M": 0.3, "x0": 410, "t0": 4200})


@case
def switched_heater():
    """A flux that is switched on and off, from a sensor near the surface."""
    places, n = lattice(x=0.001, t=np.linspace(0.5, 100, 200)), np.pi * np.arange(1, 300)
    keys = {
        "domain": {"x": [0, 0.01], "t": [0, 100]},
        "fields": "T",
        "equations": "2e6*T_t = 2*T_xx",
        "conditions": ["T(x, 0) = 1200", "-2*T_x(0, t) = q", "T_x(0.01, t) = 0"],
        "unknowns": {"q": {"of": "t", "range": [0, 1e5]}},
    }

    def rise(t):
        age = np.maximum(t, 0) / 100
        return 100 * (age + 2 * (1 - np.exp(-np.outer(age, n**2))) @ (np.cos(0.1 * n) / n**2))

    t = np.linspace(1, 99, 50)
    T, flux = 1200 + rise(places["t"] - 30) - rise(places["t"] - 60), 2e4 * ((t > 30) & (t < 60))
    return Case(keys, places, {"T": T}, lambda T: 0.1, {"q": ({"t": t}, flux)})


@case
def invasion_front():
    """Growth and spread of a population, in metres and years, with the front crossing three stations."""
    places, rate, D = lattice(x=[2e4, 4e4, 6e4], t=np.linspace(1, 30, 30)), 0.9, 1.5e6
    keys = {
        "domain": {"x": [-5e4, 1.5e5], "t": [0, 30]},
        "fields": "u",
        "equations": "u_t = D*u_xx + r*u*(1 - u/250)",
        "conditions": ["u(x, 0) = 250/(1 + exp(x/3162.2777))^2", "dn(u) = 0 on boundary"],
        "unknowns": {"r": {"guess": 0.3}, "D": {"guess": 5e6}},
    }
    u = 250 / (1 + np.exp(places["x"] * np.sqrt(rate / 6 / D) - 5 * rate * places["t"] / 6)) ** 2
    return Case(keys, places, {"u": u}, lambda u: 3.0, {"r": rate, "D": D})


@case
def relaxation_cycle():
    """Six stiff cycles of van der Pol's oscillator, with only the position read."""
    t = np.linspace(0.3, 100, 300)
    keys = {
        "domain": {"t": [0, 100]},
        "fields": "x",
        "equations": "x'' = mu*(1 - x^2)*x' - k*x",
        "conditions": ["x(0) = 2", "x'(0) = 0"],
        "unknowns": {"mu": {"range": [0.5, 20]}, "k": {"guess": 2}},
    }
    x = _marched(lambda t, y: (y[1], 8 * (1 - y[0] ** 2) * y[1] - y[0]), [2, 0], t)[0]
    return Case(keys, {"t": t}, {"x": x}, lambda x: 0.05, {"mu": 8, "k": 1})


@case
def soil_wave():
    """A year of daily temperatures at two depths, free of noise."""
    places, depth = lattice(z=[0.5, 1.5], t=np.linspace(0, 3.15e7, 366)), np.sqrt(2 * 6e-7 / 2e-7)
    keys = {
        "domain": {"z": [0, 40], "t": [0, 3.15e7]},
        "fields": "T",
        "define": {"d": "sqrt(a/1e-7)"},
        "equations": "T_t = a*T_zz",
        "conditions": ["T(z, 0) = 283 + A*exp(-z/d)*cos(z/d)", "T(0, t) = 283 + A*cos(2e-7*t)", "T_z(40, t) = 0"],
        "unknowns": {"a": {"range": [1e-7, 3e-6]}, "A": {"guess": 1}},
    }
    T = 283 + 11 * np.exp(-places["z"] / depth) * np.cos(2e-7 * places["t"] - places["z"] / depth)
    return Case(keys, places, {"T": T}, lambda T: 0.0, {"a": 6e-7, "A": 11})


@case
def varying_contact_rate():
    """A contact rate that falls during an epidemic, from the weekly number of the sick."""
    t = np.arange(7.0, 141, 7)
    keys = {
        "domain": {"t": [0, 140]},
        "fields": ["S", "I"],
        "equations": ["S' = -beta*S*I/1e6", "I' = beta*S*I/1e6 - I/6"],
        "conditions": ["S(0) = 1e6", "I(0) = 100"],
        "unknowns": {"beta": {"of": "t", "range": [0.01, 2]}},
        "noise": "0.05*I",
    }

    def beta(t):
        return 0.22 - 0.1 * np.tanh((t - 45) / 15)

    sick = _marched(lambda t, y: np.array([-1, 1]) * beta(t) * y[0] * y[1] / 1e6 - [0, y[1] / 6], [1e6, 100], t)[1]
    return Case(keys, {"t": t}, {"I": sick}, lambda sick: 0.05 * sick, {"beta": ({"t": t}, beta(t))})


@case
def far_guess():
    """A rate whose guess is ten thousand times too large, as after a slip in the units."""
    t = np.linspace(3600, 3e5, 20)
    keys = {
        "domain": {"t": [0, 3e5]},
        "fields": "n",
        "equations": "n' = -k*n",
        "conditions": "n(0) = n0",
        "unknowns": {"k": {"guess": 0.1}, "n0": {"guess": 1}},
    }
    return Case(keys, {"t": t}, {"n": 7e-9 * np.exp(-1e-5 * t)}, lambda n: 1e-10, {"k": 1e-5, "n0": 7e-9})
