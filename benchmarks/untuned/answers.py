"""Answers for the files that have no `exact`: series, or scipy at a tight tolerance. Each has its file's name."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special
from scipy.integrate import cumulative_trapezoid, solve_bvp, solve_ivp
from scipy.interpolate import make_interp_spline
from scipy.optimize import brentq, fsolve

Array = np.ndarray
Answer = dict[str, Array]


def _marched(rate: Callable[..., Any], start: Sequence[float], t: Array, atol: Any, method: str = "LSODA") -> Array:
    run = solve_ivp(lambda t, y: rate(t, *y), (0, t.max()), start, method, dense_output=True, rtol=1e-11, atol=atol)
    assert run.success
    return run.sol(t)


def _two_point(
    rate: Callable[..., Any], ends: Callable[..., Any], guess: Sequence[float], x: Array, end: float
) -> Array:
    nodes = np.linspace(0, end, 400)
    run = solve_bvp(lambda x, y: np.array(rate(*y)), ends, nodes, np.outer(guess, nodes**0), tol=1e-8, max_nodes=10**5)
    assert run.success
    return run.sol(x)[0]


def molniya_orbit(t: Array) -> Answer:
    def rate(t: float, x: float, y: float, u: float, v: float) -> Any:
        pull = -3.986e14 / np.hypot(x, y) ** 3
        return u, v, pull * x, pull * y

    return dict(zip("XY", _marched(rate, [7.4e6, 0, 0, 9625], t, 1e-8, "DOP853")))


def relaxation_oscillator(t: Array) -> Answer:
    return {"v": _marched(lambda t, v, w: (w, 30 * (1 - v * v) * w - v), [2, 0], t, 1e-12)[0]}


def enzyme_kinetics(t: Array) -> Answer:
    def rate(t: float, s: float, es: float, p: float) -> Any:
        binding = 1e7 * (1e-8 - es) * s - 200 * es
        return -binding, binding - 30 * es, 30 * es

    return dict(zip(["S", "ES", "P"], _marched(rate, [1e-4, 0, 0], t, [1e-16, 1e-20, 1e-16])))


def runaway_reactor(t: Array) -> Answer:
    def rate(t: float, c: float, heat: float) -> Any:
        burning = 4e9 * np.exp(-10000 / heat) * c
        return -burning, 0.06 * burning - 5e-4 * (heat - 330)

    return dict(zip("cT", _marched(rate, [2000, 330], t, 1e-10)))


def rectifier(t: Array) -> Answer:
    def current(t: Any, v: Any) -> Any:
        drive = (5 * np.sin(100 * np.pi * t) - v + 1e-8) / 0.045
        return 0.0045 * special.wrightomega(drive + np.log(1e-8 / 0.045)).real - 1e-9

    v = _marched(lambda t, v: [(current(t, v) - v / 1000) / 1e-4], [0], t, 1e-13, "DOP853")[0]
    return {"v": v, "i": current(t, v)}


def cartesian_pendulum(t: Array) -> Answer:
    angle, spin = _marched(lambda t, a, w: (w, -9.81 * np.sin(a)), [np.arcsin(0.6), 0], t, 1e-13, "DOP853")
    return {"X": np.sin(angle), "Y": -np.cos(angle), "F": spin**2 + 9.81 * np.cos(angle)}


def radiating_fin(x: Array) -> Answer:
    loss = 2 * 0.9 * 5.67e-8 / (200 * 5e-4)
    return {"T": _two_point(lambda u, s: (s, loss * (u**4 - 81)), lambda a, b: (a[0] - 600, b[1]), [300, 0], x, 0.8)}


def blasius(x: Array) -> Answer:
    return {"f": _two_point(lambda f, g, h: (g, h, -f * h / 2), lambda a, b: (*a[:2], b[1] - 1), [1, 1, 0], x, 12)}


def floor_plate(x: Array, y: Array) -> Answer:
    odd = np.arange(1, 120, 2)
    a, b = odd * np.pi / 3, odd * np.pi / 1.2
    terms = 16 * 5000 / (1.9e4 * np.pi**2 * np.outer(odd, odd) * np.add.outer(a**2, b**2) ** 2)
    return {"w": (np.sin(np.outer(x, a)) @ terms * np.sin(np.outer(y, b))).sum(1)}


def quenched_ball(r: Array, t: Array) -> Answer:
    z = np.array([brentq(lambda z: z * np.cos(z) + np.sin(z), (n + 0.5) * np.pi, (n + 1) * np.pi) for n in range(400)])
    terms = 4 * (np.sin(z) - z * np.cos(z)) / (2 * z - np.sin(2 * z))
    decay = np.exp(-np.outer(40 / (7800 * 480) * t / 0.025**2, z**2))
    return {"T": 323 + 800 * (decay * np.sinc(np.outer(r / 0.025, z / np.pi))) @ terms}


def cryostat_rod(x: Array) -> Answer:
    levels = np.linspace(4.2, 295, 10**6)
    k = np.interp(levels, [2, 10, 20, 40, 80, 150, 320], [0.1, 0.9, 2.2, 4.7, 8.3, 11.2, 15.6])
    kirchhoff = cumulative_trapezoid(k, levels, initial=0)
    return {"T": np.interp(x / 0.3, kirchhoff / kirchhoff[-1], levels)}


def melting_wax(x: Array, t: Array) -> Answer:
    """Three error functions of x / sqrt(4 a t), whose slopes match at the two fronts."""
    erf, erfc, m = special.erf, special.erfc, np.sqrt(1 + 1.8e5 / 4 / 2200)

    def mismatch(fronts: Array) -> Any:
        a, b = fronts
        mush = 4 * m * np.exp(-((m * fronts) ** 2)) / (erfc(m * a) - erfc(m * b))
        return mush - [30 * np.exp(-a * a) / erf(a), 26 * np.exp(-b * b) / erfc(b)]

    a, b = fsolve(mismatch, [0.3, 0.4], xtol=1e-12)
    s = x / np.sqrt(4 * 0.2 / (850 * 2200) * t)
    mush = 326 + 4 * (erfc(m * s) - erfc(m * b)) / (erfc(m * a) - erfc(m * b))
    return {"T": np.select([s < a, s < b], [360 - 30 * erf(s) / erf(a), mush], 300 + 26 * erfc(s) / erfc(b))}


def canned_food(r: Array, z: Array, t: Array) -> Answer:
    roots, spread = special.jn_zeros(0, 200), 1.5e-7 * t
    modes = special.j0(np.outer(r / 0.036, roots)) * np.exp(-np.outer(spread / 0.036**2, roots**2))
    s, early = r / 0.036, spread / 0.036**2
    skin = 1 - special.erfc((1 - s) / np.sqrt(4 * early)) / np.sqrt(s)  # where the series is too short
    radial = np.where(early < 4e-5, skin, modes @ (2 / (roots * special.j1(roots))))
    images = [(-1) ** n * special.erfc((d + 0.11 * n) / np.sqrt(4 * spread)) for n in range(4) for d in (z, 0.11 - z)]
    return {"T": 121 - 51 * radial * (1 - sum(images))}


def spinodal_film(x: Array, t: Array) -> Answer:
    nodes, k = np.arange(128) / 4, np.fft.rfftfreq(128, 1 / 4) * 2 * np.pi

    def bend(c: Array) -> Array:
        return np.fft.irfft(-(k**2) * np.fft.rfft(c))

    def potential(c: Array) -> Array:
        return c**3 - c - bend(c)

    start = 0.1 + 0.1 * np.cos(6 * np.pi * nodes / 32) + 0.05 * np.sin(2 * np.pi * nodes / 32)
    c = _marched(lambda t, *c: bend(potential(np.array(c))), start, t, 1e-11).T
    waves = np.exp(1j * np.outer(x, k)) * np.where(k > 0, 2, 1) / 128
    return {name: (np.fft.rfft(u) * waves).sum(1).real for name, u in {"c": c, "mu": potential(c)}.items()}


def shrinking_grain(x: Array, y: Array, t: Array) -> Answer:
    """By cosines on a quarter of the box, in which the state is even."""
    nodes, k = (np.arange(40) + 0.5) / 4, np.arange(40) * np.pi / 10
    to_modes = np.linalg.inv(np.cos(np.outer(nodes, k)))
    bend = np.cos(np.outer(nodes, k)) * -(k**2) @ to_modes

    def rate(t: float, *state: float) -> Array:
        u = np.reshape(state, (40, 40))
        return (bend @ u + u @ bend.T + u - u**3).ravel()

    wave, times = np.cos(np.pi * nodes / 10), 8 * np.linspace(0, 1, 81) ** 2
    states = _marched(rate, np.tanh(2 * (wave[:, None] + 0.7 * wave - 0.4)).ravel(), times, 1e-11, "DOP853")
    modes = np.einsum("ai,bj,ijt->tab", to_modes, to_modes, states.reshape(40, 40, -1), optimize=True)
    course = make_interp_spline(times, modes, 5)
    parts = np.array_split(np.arange(t.size), 32)
    across, along = np.cos(np.outer(x, k)), np.cos(np.outer(y, k))
    return {"u": np.concatenate([np.einsum("pa,pab,pb->p", across[p], course(t[p]), along[p]) for p in parts])}


def plate_capacitor(x: Array) -> Answer:
    nodes, weights = np.polynomial.legendre.leggauss(200)

    def kernel(x: Array) -> Array:
        return 0.2 / np.pi * weights / (0.04 + np.subtract.outer(x, nodes) ** 2)

    return {"f": 1 + kernel(x) @ np.linalg.solve(np.eye(200) - kernel(nodes), np.ones(200))}
