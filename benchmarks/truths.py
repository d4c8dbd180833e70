"""The data and true solutions of the problems, computed without pdsl or any peer.

A function that takes `xp` also gives a peer its data, in that peer's array library: numpy, torch or jax.numpy.
"""

import numpy as np
from numpy import pi
from scipy import fft, integrate, special

from benchmarks import interpolation

BURGERS_VISCOSITY = 0.01 / pi
KDV_DISPERSION = 0.0025
ALLEN_CAHN_DIFFUSIVITY = 1e-3
LOTKA_VOLTERRA_START = (100.0, 15.0)
GRAY_SCOTT_DIFFUSIVITIES = (1e-5, 5e-6)
TURING_DIFFUSIVITIES = (0.05, 1.0)
TURING_FEEDS = (0.1305, 0.7695)


def poisson(x, y, xp=np):
    return xp.exp(-x) * (x + y**3)


def poisson_source(x, y, xp=np):
    return xp.exp(-x) * (x - 2 + y**3 + 6 * y)


def laplace(x, y, xp=np):
    return xp.sin(pi * x) * xp.sinh(pi * y) / float(np.sinh(pi))


def laplace_source(x, y, xp=np):
    return xp.zeros_like(x)


def poisson_5d(*coordinates, xp=np):
    return sum(xp.sin(pi * x / 2) for x in coordinates)


def poisson_5d_source(*coordinates, xp=np):
    return -(pi**2) / 4 * poisson_5d(*coordinates, xp=xp)


def lane_emden(x):
    return -2 * np.log1p(x**2)


def wave(x, t):
    return np.sin(pi * x) * np.cos(2 * pi * t) + np.sin(4 * pi * x) * np.cos(8 * pi * t) / 2


def heat_2d(x, y, t):
    slow, fast = np.exp(-2 * pi**2 * t), np.exp(-10 * pi**2 * t)
    return (slow * np.sin(pi * x) + fast * np.sin(3 * pi * x) / 2) * np.sin(pi * y)


def heat_flux(x, t):
    """Sum the images of the heated face. Unlike the Fourier series, this converges in the corner x = t = 0."""
    z = np.abs(x + 2 * np.arange(-8, 9)[:, None]) / (2 * np.sqrt(t))
    return 2 * np.sqrt(t) * (np.exp(-(z**2)) / np.sqrt(pi) - z * special.erfc(z)).sum(axis=0)


def burgers_start(x):
    return -np.sin(pi * x)


def burgers(x, t):
    """Integrate the Cole-Hopf formula by the trapezoidal rule, which converges geometrically on it."""
    z = np.linspace(-13, 13, 401)[:, None]
    origin = x - 2 * np.sqrt(BURGERS_VISCOSITY * t) * z
    weights = special.softmax(-(z**2) - np.cos(pi * origin) / (2 * pi * BURGERS_VISCOSITY), axis=0)
    return (weights * burgers_start(origin)).sum(axis=0)


def lotka_volterra_rates(r, p):
    return 2 * r - 0.04 * r * p, 0.02 * r * p - 1.06 * p


def lotka_volterra(t):
    run = integrate.solve_ivp(
        lambda _, state: lotka_volterra_rates(*state),
        (0, t.max()),
        LOTKA_VOLTERRA_START,
        method="DOP853",
        rtol=1e-13,
        atol=1e-13,
        dense_output=True,
    )
    return run.sol(t).T


def kdv_start(x):
    return np.cos(pi * x)


def kdv(x, t, size=512, dt=2e-5):
    axis = np.linspace(-1, 1, size, endpoint=False)
    k = 2 * pi * fft.rfftfreq(size, 2 / size)
    frames = _fourier_run(kdv_start(axis), 1j * KDV_DISPERSION * k**3, -0.5j * k, np.square, np.unique(t), dt)
    return interpolation.in_time(interpolation.trigonometric, [axis], frames, x, t)


def allen_cahn_2d_start(x, y):
    return np.sin(2 * pi * x) * np.sin(2 * pi * y) / 2 + np.cos(2 * pi * (2 * x + y)) / 4


def allen_cahn_2d(x, y, t, size=192, dt=5e-3):
    axis = np.arange(size) / size
    k_squared = (2 * pi * size) ** 2 * (fft.fftfreq(size)[:, None] ** 2 + fft.rfftfreq(size) ** 2)
    linear = 1 - ALLEN_CAHN_DIFFUSIVITY * k_squared
    frames = _fourier_run(allen_cahn_2d_start(axis[:, None], axis), linear, -1, lambda u: u * u * u, np.unique(t), dt)
    return interpolation.in_time(interpolation.trigonometric, [axis, axis], frames, x, y, t)


def nonlocal_allen_cahn(x, y, t, size=128, dt=5e-3, epsilon=0.01, delta=0.05):
    axis = np.linspace(-1, 1, size, endpoint=False)
    k_squared = (pi * size) ** 2 * (fft.fftfreq(size)[:, None] ** 2 + fft.rfftfreq(size) ** 2)
    linear = 1 + 4 * (epsilon / delta) ** 2 * np.expm1(-k_squared * delta**2 / 4)  # The kernel's transform is known.
    start = np.sin(pi * axis[:, None]) * np.sin(pi * axis) / 2 + np.cos(2 * pi * axis[:, None]) / 5
    frames = _fourier_run(start, linear, -1, lambda u: u * u * u, np.unique(t), dt)
    return interpolation.in_time(interpolation.trigonometric, [axis, axis], frames, x, y, t)


def gray_scott_start(x, y):
    return 1 - np.exp(-80 * ((x + 0.05) ** 2 + (y + 0.02) ** 2)), np.exp(-80 * ((x - 0.05) ** 2 + (y - 0.02) ** 2))


def gray_scott(x, y, t, size=400, dt=1.0):
    def reactions(u, v):
        return 0.04 * (1 - u) - u * v * v, u * v * v - 0.1 * v

    axis = np.linspace(-1, 1, size, endpoint=False)
    start = gray_scott_start(axis[:, None], axis)
    frames = _reaction_run(start, GRAY_SCOTT_DIFFUSIVITIES, reactions, np.unique(t), dt)
    return interpolation.in_time(interpolation.trigonometric, [axis, axis], frames, x, y, t)


def turing_start(x, y):
    """Mirrored in both axes, which turns the insulated unit square into a periodic one of twice its side."""
    a, b = TURING_FEEDS
    bump = 1e-3 * np.exp(-100 * ((np.abs(x) - 1 / 3) ** 2 + (np.abs(y) - 1 / 2) ** 2))
    return a + b + bump, b / (a + b) ** 2 + 0 * bump


def turing(x, y, t, size=128, dt=5e-4):
    def reactions(u, v):
        return 100 * (TURING_FEEDS[0] - u + u * u * v), 100 * (TURING_FEEDS[1] - u * u * v)

    axis = np.linspace(-1, 1, size, endpoint=False)
    frames = _reaction_run(turing_start(axis[:, None], axis), TURING_DIFFUSIVITIES, reactions, np.unique(t), dt)
    return interpolation.in_time(interpolation.trigonometric, [axis, axis], frames, x, y, t)


def _reaction_run(start, diffusivities, reactions, times, dt):
    """Yield the fields on a periodic square of side 2 at each time, by the ETDRK4 of Cox and Matthews.

    Unlike Lawson's scheme it keeps steady states. Its weights are means over a circle, as by Kassam and Trefethen.
    """

    def rate(v):
        return fft.rfft2(reactions(*fft.irfft2(v)))

    size = len(start[0])
    k_squared = (pi * size) ** 2 * (fft.fftfreq(size)[:, None] ** 2 + fft.rfftfreq(size) ** 2)
    rates, index = np.unique(-np.multiply.outer(diffusivities, k_squared).ravel(), return_inverse=True)
    v = fft.rfft2(start)
    index = index.reshape(v.shape)
    h = None
    for number, span in enumerate(np.diff(times, prepend=0)):
        steps = round(span / dt) * (1 if number else 4)  # The start is the quickest part.
        if number < 2:  # The later intervals are all alike.
            h = span / steps
            z = h * rates[:, None] + np.exp(1j * pi * (np.arange(16) + 0.5) / 16)
            e = np.exp(z)
            series = (-4 - z + e * (4 - 3 * z + z * z), 2 + z + e * (z - 2), -4 - 3 * z - z * z + e * (4 - z))
            first, middle, last = (h * (part / z**3).mean(axis=1).real[index] for part in series)
            euler = h * ((np.exp(z / 2) - 1) / z).mean(axis=1).real[index]
            half = np.exp(h * rates / 2)[index]
        for _ in range(steps):
            a = rate(v)
            stage = half * v + euler * a
            b = rate(stage)
            c = rate(half * v + euler * b)
            d = rate(half * stage + euler * (2 * c - a))
            v = half * half * v + first * a + 2 * middle * (b + c) + last * d
        yield fft.irfft2(v)


def _fourier_run(start, linear, multiplier, nonlinearity, times, dt):
    """Yield u at each time, where v' = linear*v + multiplier*F[nonlinearity(u)] and v = F[u], by Lawson's RK4."""

    def rate(v):
        return multiplier * fft.rfftn(nonlinearity(fft.irfftn(v)))

    v = fft.rfftn(start)
    for span in np.diff(times, prepend=0):
        steps = max(1, round(span / dt))
        h = span / steps
        half = np.exp(linear * h / 2)
        for _ in range(steps):
            a = rate(v)
            b = rate(half * (v + h / 2 * a))
            c = rate(half * v + h / 2 * b)
            d = rate(half * (half * v + h * c))
            v = half * (half * (v + h / 6 * a) + h / 3 * (b + c)) + h / 6 * d
        yield fft.irfftn(v)
