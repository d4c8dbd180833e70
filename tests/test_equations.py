"""Every shipped equation gives numbers that were obtained without pdsl. Each test says how."""

import numpy as np
import pytest
from pytest import approx
from scipy import sparse, special
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import brentq, least_squares, minimize_scalar
from scipy.sparse.linalg import spsolve
from scipy.stats import norm

from pdsl import Problem, equations

TOL = 1e-4
CLOSED_FORMS = [name for name in equations.names() if "\nexact:" in equations.path(name).read_text(encoding="utf-8")]


def solved(name, tol=TOL):
    return Problem.load(name).solve(tol=tol)


def assert_close(values, expected, tol=TOL):
    """In the measure of `tol`, with room for the few points that stand for the whole domain."""
    assert np.sqrt(np.mean((values - expected) ** 2)) < 3 * tol * np.std(expected)


def integrated(rates, start, times, method="DOP853", accuracy=1e-9):
    """By scipy, from time zero, as (components, times)."""
    return solve_ivp(rates, (0, times[-1]), start, method, times, rtol=accuracy, atol=accuracy / 1e3).y


def roots(function, lower, upper):
    return np.array([brentq(function, *bracket) for bracket in zip(lower, upper)])


def fitted(name):
    return {key: float(estimate) for key, estimate in Problem.load(name).solve().parameters.items()}


def readings(name):
    return np.loadtxt(equations.path(name).with_suffix(".csv"), delimiter=",", skiprows=1).T


def test_none_is_left_out():
    tested = {name.removeprefix("test_") for name in globals()}
    assert set(equations.names()) - tested == set(CLOSED_FORMS)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "poisson_5d")) for name in CLOSED_FORMS]
)
def test_the_closed_form_in_the_file(name):
    assert solved(name).true_error <= TOL


# Benchmarks of the National Agency for Finite Element Methods and Standards, which gives three digits.


def test_nafems_t3():
    assert solved("nafems_t3")["T"](x=0.08, t=32) == approx(36.6, abs=0.05)


def test_nafems_t4():
    assert solved("nafems_t4")["T"](x=0.6, y=0.2) == approx(18.3, abs=0.05)


# Series by separation of variables, and Cole and Hopf's integral.


def heated_slab(x, t, k=1.0):
    n = np.arange(1, 60)[:, None] * np.pi
    return t + (1 / 3 - x + x**2 / 2 - 2 * np.sum(np.exp(-k * n**2 * t) * np.cos(n * x) / n**2, axis=0)) / k


def test_heat_flux():
    x, t = np.linspace(0, 1, 9), np.linspace(0.02, 1, 9)
    assert_close(solved("heat_flux")["T"](x=x, t=t), heated_slab(x, t))


def test_robin_slab():
    x, t = np.linspace(0, 1, 9), np.linspace(1, 0.02, 9)
    n = np.arange(20) * np.pi
    m = roots(lambda m: m * np.sin(m) - 2 * np.cos(m), n, n + np.pi / 2)[:, None]
    series = np.sum(4 * np.sin(m) / (2 * m + np.sin(2 * m)) * np.cos(m * x) * np.exp(-(m**2) * t), axis=0)
    assert_close(solved("robin_slab")["u"](x=x, t=t), series)


def test_battery_particle():
    radius, diffusivity, flux = 8.5e-6, 1e-14, 3e-10
    share, t = np.linspace(1, 0.1, 9), np.linspace(100, 3600, 9)
    fourier = diffusivity * t / radius**2
    n = np.arange(1, 30) * np.pi
    m = roots(lambda m: np.sin(m) - m * np.cos(m), n, n + np.pi / 2)[:, None]
    transient = 2 / share * np.sum(np.sin(m * share) / (m**2 * np.sin(m)) * np.exp(-(m**2) * fourier), axis=0)
    series = 0.5 + flux * radius / diffusivity * (3 * fourier + share**2 / 2 - 0.3 - transient)
    assert_close(solved("battery_particle")["c"](r=radius * share, t=t), series)


@pytest.mark.slow
def test_robin_disk():
    r, t = np.linspace(0.99, 0, 9), np.linspace(0.1, 3, 9)
    brackets = np.append(0, special.jn_zeros(1, 9)), special.jn_zeros(0, 10)
    m = roots(lambda m: m * special.j1(m) - 0.5 * special.j0(m), *brackets)[:, None]
    series = 1 - np.sum(special.j0(m * r) * np.exp(-(m**2) * t) / ((m**2 + 0.25) * special.j0(m)), axis=0)
    assert_close(solved("robin_disk", 1e-3)["u"](x=0.6 * r, y=0.8 * r, t=t), series, 1e-3)


def test_burgers():
    viscosity, t = 0.01 / np.pi, 0.7
    x = np.linspace(-0.9, 0.1, 21)
    y = np.linspace(-2, 2, 4001)[:, None]
    exponent = -np.cos(np.pi * (x - y)) / (2 * np.pi * viscosity) - y**2 / (4 * viscosity * t)
    weights = special.softmax(exponent, axis=0)
    assert_close(solved("burgers")["u"](x=x, t=t), -np.sum(weights * np.sin(np.pi * (x - y)), axis=0))


# Ordinary differential equations by scipy's integrators.


def lorenz(sigma, gamma, beta):
    return lambda _, u: [sigma * (u[1] - u[0]), u[0] * (gamma - u[2]) - u[1], u[0] * u[1] - beta * u[2]]


def predation(alpha, beta, gamma, delta):
    return lambda _, u: [(alpha - beta * u[1]) * u[0], (delta * u[0] - gamma) * u[1]]


def assert_follows(name, rates, start, times, method="DOP853"):
    solution = solved(name)
    for field, expected in zip(solution.fields, integrated(rates, start, times, method)):
        assert_close(solution[field](t=times), expected)


def test_lorenz():
    assert_follows("lorenz", lorenz(10, 28, 8 / 3), [-10, 10, 20], np.linspace(0, 5, 21))


def test_lotka_volterra():
    assert_follows("lotka_volterra", predation(2, 0.04, 1.06, 0.02), [100, 15], np.linspace(0, 10, 21))


def test_robertson():
    def rates(_, u):
        first, second, third = 0.04 * u[0], 1e4 * u[1] * u[2], 3e7 * u[1] ** 2
        return [second - first, first - second - third, third]

    assert_follows("robertson", rates, [1, 0, 0], np.geomspace(1, 1e4, 21), "LSODA")


# Periodic problems by a Fourier pseudospectral method with an integrating factor, written here.


def periodic_grid(half_length, count):
    """Nodes and wavenumbers."""
    x = np.linspace(-half_length, half_length, count, endpoint=False)
    return x, 2 * np.pi * np.fft.fftfreq(count, x[1] - x[0])


def pseudospectral(symbol, nonlinear, start, end, steps):
    """The state at `end` of u_t = L u + N(u), by Lawson's fourth-order method. `nonlinear` gives the transform of N."""
    step = end / steps
    half = np.exp(step / 2 * symbol)
    modes = np.fft.fftn(start)

    def change(modes):
        return step * nonlinear(np.fft.ifftn(modes))

    for _ in range(steps):
        a = change(modes)
        b = change(half * (modes + a / 2))
        c = change(half * modes + b / 2)
        d = change(half**2 * modes + half * c)
        modes = half**2 * (modes + a / 6) + half * (b + c) / 3 + d / 6
    return np.fft.ifftn(modes)


def test_allen_cahn():
    x, k = periodic_grid(1, 2048)
    u = pseudospectral(5 - 1e-4 * k**2, lambda u: np.fft.fft(-5 * u**3), x**2 * np.cos(np.pi * x), 1, 200)
    assert_close(solved("allen_cahn")["u"](x=x, t=1), u.real)


def test_kdv():
    x, k = periodic_grid(1, 256)
    u = pseudospectral(0.0025j * k**3, lambda u: -0.5j * k * np.fft.fft(u.real**2), np.cos(np.pi * x), 1, 2000)
    assert_close(solved("kdv", 1e-3)["u"](x=x, t=1), u.real, 1e-3)


def test_schrodinger():
    x, k = periodic_grid(5, 256)
    psi = pseudospectral(-0.5j * k**2, lambda u: np.fft.fft(1j * abs(u) ** 2 * u), 2 / np.cosh(x), 1, 1000)
    solution = solved("schrodinger", 3e-3)
    assert_close(solution["u"](x=x, t=1), psi.real, 3e-3)
    assert_close(solution["v"](x=x, t=1), psi.imag, 3e-3)


def test_nonlocal_allen_cahn():
    nodes, k = periodic_grid(1, 48)
    x, y = np.ix_(nodes, nodes)
    symbol = 1 + 0.01**2 * 4 / 0.05**2 * np.expm1(-(0.05**2) * np.add.outer(k**2, k**2) / 4)
    start = 0.5 * np.sin(np.pi * x) * np.sin(np.pi * y) + 0.2 * np.cos(2 * np.pi * x)
    u = pseudospectral(symbol, lambda u: np.fft.fftn(-(u**3)), start, 1, 20)
    assert_close(solved("nonlocal_allen_cahn")["u"](x=x, y=y, t=1), u.real)


# Steady problems in the plane by other methods, written here.


@pytest.mark.slow
def test_plate_with_holes():
    """By the method of fundamental solutions. Points are complex numbers."""
    turn = np.exp(2j * np.pi * np.arange(240) / 240)
    square = 0.5 * turn / np.maximum(abs(turn.real), abs(turn.imag))
    centres = 0.3 * np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j])[:, None]
    holes = (centres + 0.1 * turn[::3]).ravel()
    sources = np.append(1.2 * square[::2], centres + 0.06 * turn[::8])

    def potentials(points):
        return np.log(abs(points[:, None] - sources))

    values = np.append(np.ones(len(square)), np.zeros(len(holes)))
    strengths = np.linalg.lstsq(potentials(np.append(square, holes)), values)[0]
    points = np.linspace(0, 0.48 + 0.15j, 12)
    found = solved("plate_with_holes", 1e-3)["u"](x=points.real, y=points.imag)
    assert_close(found, potentials(points) @ strengths, 1e-3)


def cavity_centre_line(cells):
    """u at x = 1/2 and y = 1/8, ..., 7/8, by central differences in stream function and vorticity."""
    h, size = 1 / cells, cells + 1
    x, y = (part.ravel() for part in np.indices((size, size)) * h)
    first = sparse.diags([-1.0, 1.0], [-1, 1], (size, size)) / (2 * h)
    second = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (size, size)) / h**2
    dx, dy = sparse.kron(first, sparse.eye(size)), sparse.kron(sparse.eye(size), first)
    laplace = sparse.kronsum(second, second)
    is_wall = (x * (1 - x) * y * (1 - y) == 0) * 1.0
    wall, inner = sparse.diags(is_wall), sparse.diags(1 - is_wall)
    # Thom's condition gives the vorticity on a wall from the stream function beside it.
    right = np.append(np.zeros(size**2), -2 / h * 4 * x * (1 - x) * (y == 1))
    psi = np.zeros(size**2)
    for _ in range(12):  # Picard's iteration
        transport = sparse.diags(dy @ psi) @ dx - sparse.diags(dx @ psi) @ dy - 0.01 * laplace
        blocks = [[inner @ laplace + wall, inner], [2 * wall @ laplace, inner @ transport + wall]]
        psi = spsolve(sparse.bmat(blocks, "csc"), right)[: size**2]
    return (dy @ psi).reshape(size, size)[cells // 2, cells // 8 : -1 : cells // 8]


@pytest.mark.slow
def test_cavity():
    extrapolated = (4 * cavity_centre_line(64) - cavity_centre_line(32)) / 3
    assert_close(solved("cavity", 3e-3)["u"](x=0.5, y=np.arange(1, 8) / 8), extrapolated, 3e-3)


# Fits to measurements, against scipy's optimisers on an independent model.


def test_alpha_pinene():
    times, *measured = readings("alpha_pinene")

    def misfits(k):
        rates = np.zeros((5, 5))
        rates[[1, 2, 3, 4, 2], [0, 0, 2, 2, 4]] = k * 1e-5
        rates -= np.diag(rates.sum(axis=0))
        return np.ravel(100 * expm(times[:, None, None] * rates)[:, :, 0].T - measured)

    estimates = fitted("alpha_pinene")
    assert [estimates[f"k{i}"] for i in range(1, 6)] == approx(1e-5 * least_squares(misfits, np.ones(5)).x, rel=2e-3)


@pytest.mark.slow
def test_lynx_hare():
    times, *measured = readings("lynx_hare")

    def misfits(values):
        """Their sum of squares is least where the likelihood is greatest, with a variance for each species."""
        errors = integrated(predation(*values[:4]), values[4:], times, accuracy=1e-8) - measured
        norms = np.linalg.norm(errors, axis=1, keepdims=True)
        return np.ravel(errors / norms * np.sqrt(norms.prod()))

    best = least_squares(misfits, [0.5, 0.025, 0.9, 0.027, 34, 4], x_scale="jac", diff_step=1e-5).x
    estimates = fitted("lynx_hare")
    assert [estimates[name] for name in ("alpha", "beta", "gamma", "delta", "hare0", "lynx0")] == approx(best, rel=0.02)


def test_conductivity():
    x, t, measured = readings("conductivity")
    (best,) = least_squares(lambda k: heated_slab(x, t, k) - measured, [1.0]).x
    assert fitted("conductivity")["k"] == approx(best, rel=1e-3)


def test_conductivity_noisy():
    x, t, measured = readings("conductivity_noisy")

    def negative_log_likelihood(k):
        model = heated_slab(x, t, k)
        return -norm.logpdf(measured, model, 0.5 * model).sum()

    best = minimize_scalar(negative_log_likelihood, bounds=(0.5, 2)).x
    assert fitted("conductivity_noisy")["k"] == approx(best, rel=0.01)


# Fits to made-up readings, against the values from which they were made.


def test_lorenz_window():
    estimates = fitted("lorenz_window")
    truth = {"sigma": 14, "gamma": 24, "beta": 1.5, "x0": -6, "y0": -8, "z0": 20}
    assert {name: estimates[name] for name in truth} == approx(truth, rel=0.03)  # twice the noise in x0


def test_surface_flux():
    t = np.array([5, 18, 32, 50])
    triangle = 1e5 * np.maximum(0, 1 - abs(t - 25) / 15)
    assert Problem.load("surface_flux").solve()["q"](t=t) == approx(triangle, abs=3e3)


# Simulated runs, against scipy's integrators on what was drawn.


def test_learn_lorenz():
    run = Problem.load("learn_lorenz").simulate(runs=1, dt=0.01).isel(run=0, t=slice(100))
    drawn = [float(run[name]) for name in ("sigma", "gamma", "beta")]
    assert_close(run["x"].values, integrated(lorenz(*drawn), [-10, 10, 20], run["t"].values)[0], 1e-3)


def test_learn_diffusivity():
    """By the five-point Laplacian."""
    run = Problem.load("learn_diffusivity").simulate(runs=1, dt=0.05, grid={"x": 21, "y": 21}).isel(run=0)
    start = np.add.outer(run["x"].values ** 2, run["y"].values ** 2)
    diffusivity = run["r"].transpose("x", "y").values[1:-1, 1:-1]

    def rates(_, flat):
        u, change = flat.reshape(start.shape), np.full(start.shape, 2.0)
        laplacian = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]) * 20**2
        change[1:-1, 1:-1] = diffusivity * laplacian
        return change.ravel()

    expected = integrated(rates, start.ravel(), [0.2], "RK45", 1e-6).reshape(start.shape)
    assert run["u"].isel(t=-1).transpose("x", "y").values == approx(expected, abs=2e-3)


@pytest.mark.slow
def test_strip_with_a_hole():
    """Howland's series gives a stress concentration of 3.14 to three figures (Phil. Trans. R. Soc. A 229, 1930)."""
    pytest.importorskip("ngsolve")
    assert float(solved("strip_with_a_hole")["S[x, x]"].max()) == approx(3.14 * 100e6, rel=5e-3)


@pytest.mark.slow
def test_flow_past_a_cylinder():
    """The drag and the difference of pressure are those of Nabh's thesis (Heidelberg, 1998)."""
    pytest.importorskip("ngsolve")
    solution = solved("flow_past_a_cylinder", 1e-3)
    assert float(solution["-500*integral(dot(S, normal)[x] on cylinder)"].read()) == approx(5.579535, abs=1e-3)
    assert float(solution["p(0.15, 0.2) - p(0.25, 0.2)"].read()) == approx(0.117520, abs=1e-4)


@pytest.mark.slow
def test_round_inclusion():
    """Inside the rod the gradient is uniform, and 2/(1 + 40) of that far away (Maxwell)."""
    pytest.importorskip("ngsolve")
    assert solved("round_inclusion")["T_x"](x=0.001, y=0.002) == approx(1000 * 2 / 41, rel=1e-4)


# Impulses, events and delays


def test_bouncing_ball():
    """Each flight is a parabola, and 0.8 times as long as the one before."""
    fall = np.sqrt(2 / 9.81)
    bounces = fall + 2 * fall * np.cumsum([0, *0.8 ** np.arange(1, 6)])
    solution = solved("bouncing_ball")
    assert list(solution.report.details["events"].values()) == [approx(bounces)]
    assert solution["y"](t=(bounces[1:] + bounces[:-1]) / 2) == approx(0.64 ** np.arange(1, 6))


def test_repeated_doses():
    """A sum of Bateman's functions."""
    times = np.linspace(0, 72, 200)
    ages = (times[:, None] - np.arange(0, 72, 12)).clip(0)
    blood = 100 / 30 * 1.1 / (1.1 - 0.15) * (np.exp(-0.15 * ages) - np.exp(-1.1 * ages)).sum(axis=1)
    assert_close(solved("repeated_doses")["blood"](t=times), blood)


def test_mackey_glass():
    """By the method of steps with scipy: each stretch of 17 is an ODE that reads the one before."""
    stretches = [lambda t: [1.2]]

    def rate(t, u):
        past = stretches[-1](t - 17)[0]
        return 0.2 * past / (1 + past**10) - 0.1 * u

    for start in range(0, 300, 17):
        found = solve_ivp(rate, (start, start + 17), stretches[-1](start), "DOP853", dense_output=True, rtol=1e-10)
        stretches.append(found.sol)
    times = np.linspace(0, 300, 100)
    assert_close(solved("mackey_glass")["u"](t=times), np.array([stretches[int(t // 17) + 1](t)[0] for t in times]))


def test_skin_effect():
    """By Bessel's function of a complex argument."""
    r = np.linspace(0, 0.002, 9)
    field = special.iv(0, np.sqrt(1j * 2e4 * np.pi * 4e-7 * np.pi * 5.8e7) * r)
    assert solved("skin_effect")["E"](r=r) == approx(field / field[-1], abs=TOL)


# Eigenproblems and open domains, by closed forms and published values.


def test_cantilever():
    numbers = roots(lambda k: np.cos(k) * np.cosh(k) + 1, [1, 4, 7], [3, 6, 9])
    frequencies = [mode["omega"].read().value for mode in Problem.load("cantilever").modes(3)]
    assert frequencies == approx((numbers / 0.8) ** 2 * np.sqrt(175 / 0.785), rel=TOL)


@pytest.mark.slow
def test_l_membrane():
    """Trefethen and Betcke, Computed eigenmodes of planar regions (2006)."""
    values = [mode["lambda"].read().value for mode in Problem.load("l_membrane").modes(3)]
    assert values == approx([9.6397238, 15.197252, 2 * np.pi**2], rel=TOL)


def test_orr_sommerfeld():
    """Orszag, J. Fluid Mech. 50 (1971)."""
    (mode,) = Problem.load("orr_sommerfeld").modes(1, near=0.24, tol=1e-6)
    assert mode["c"].read().value == approx(0.23752649 + 0.00373967j, abs=3e-7)


def test_blasius():
    """By Toepfer's scaling of one initial value problem."""
    far_speed = integrated(lambda z, f: [f[1], f[2], -f[0] * f[2] / 2], [0, 0, 1], [15.0])[1, 0]
    assert solved("blasius")["f''"](z=0) == approx(far_speed**-1.5, rel=TOL)


def test_stefan():
    """Neumann's similarity solution."""
    (speed,) = roots(lambda k: k * np.exp(k**2) * special.erf(k) - 1 / np.sqrt(np.pi), [0.1], [1])
    t = np.linspace(0, 1, 21)
    assert_close(solved("stefan")["s"](t=t), 2 * speed * np.sqrt(t))


# Shocks and fronts, to a tol that takes about a second.


def test_dam_break():
    """Stoker's solution: the depth behind the bore joins the rarefaction to the jump conditions."""

    def speed(h):
        return np.sqrt(9.81 * h * (h + 2) / 4)

    (depth,) = roots(lambda h: 2 * np.sqrt(9.81) * (np.sqrt(10) - np.sqrt(h)) - speed(h) * (1 - 2 / h), [2.1], [10])
    h = solved("dam_break", 1e-2)["h"]
    assert h(x=600, t=30) == approx(depth, rel=1e-3)
    assert h.crossing(3.5, t=30).value == approx(500 + 30 * speed(depth), abs=2)


def test_sod_tube():
    """The states between the waves, as in Toro's Riemann Solvers, table 4.3."""
    solution = solved("sod_tube", 2e-2)
    assert solution["p"](x=0.75, t=0.2) == approx(0.30313, rel=1e-3)
    assert solution["rho"](x=[0.6, 0.77], t=0.2) == approx([0.42632, 0.26557], rel=2e-3)


def test_water_flood():
    """By Welge's tangent, the front has the saturation 1/sqrt(3) and the speed (1 + sqrt(3))/2."""
    front = solved("water_flood", 1e-2)["s"].crossing(0.3, t=0.6)
    assert abs(front.value - 0.3 * (1 + np.sqrt(3))) < front.error < 0.02


@pytest.mark.slow
def test_freezing_water():
    """Neumann's closed form."""
    assert solved("freezing_water", 3e-3)["T"](x=[0.05, 0.15], t=36000) == approx([-8.39963, 6.43288], abs=0.03)


@pytest.mark.long
def test_infiltration():
    """By finite volumes on 2,000 even cells."""
    assert solved("infiltration", 1e-2)["h"](z=[0.5, 0.7], t=86400) == approx([-1.42905, -0.86727], rel=5e-3)
