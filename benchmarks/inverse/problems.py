"""The studied problems, written again without pdsl: true values, noise, and forward models with their settings."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp

import pdsl

_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)


def lattice(**places):
    """Every combination of the places, as columns."""
    return {name: part.ravel() for name, part in zip(places, np.meshgrid(*places.values(), indexing="ij"))}


def slab_series(k, x, t):
    """The slab under a unit flux."""
    n = np.arange(1, 400)[:, None]
    modes = np.exp(-k * (n * np.pi) ** 2 * t) * np.cos(n * np.pi * x) / n**2
    return t + (1 / 3 - x + x**2 / 2 - 2 / np.pi**2 * modes.sum(0)) / k


def slab(values, data, method=None, rtol=None, cells=None, tuned=True):
    """By the method of lines, with second-order differences and their exact Jacobian; without settings, exactly."""
    (k,) = values
    if method is None:
        return slab_series(k, data["x"], data["t"])[None]
    rate = k * cells**2
    above = np.append(2, np.ones(cells - 1)) * rate
    matrix = sparse.diags_array([above[::-1], np.full(cells + 1, -2 * rate), above], offsets=[-1, 0, 1], format="csr")
    source = np.eye(cells + 1)[0] * 2 * cells
    packed = np.array([np.append(0, above), matrix.diagonal(), np.append(above[::-1], 0)])
    jacobian = {"jac": lambda t, y: packed, "lband": 1, "uband": 1} if method == "LSODA" else {"jac": matrix}
    jacobian = jacobian if tuned else {}
    solved = _integrated(lambda t, y: matrix @ y + source, source * 0, data["t"], method, rtol, **jacobian)
    return solved[np.rint(data["x"] * cells).astype(int), np.arange(len(data["t"]))][None]


def lorenz(values, data, method="DOP853", rtol=1e-12):
    sigma, gamma, beta, *start = values

    def rates(t, state):
        x, y, z = state
        return sigma * (y - x), x * (gamma - z) - y, x * y - beta * z

    return _integrated(rates, start, data["t"], method, rtol)


def pinene(values, data, method="LSODA", rtol=1e-12):
    k1, k2, k3, k4, k5 = values
    matrix = np.array(
        [[-k1 - k2, 0, 0, 0, 0], [k1, 0, 0, 0, 0], [k2, 0, -k3 - k4, 0, k5], [0, 0, k3, 0, 0], [0, 0, k4, 0, -k5]]
    )
    return _integrated(lambda t, y: matrix @ y, [100, 0, 0, 0, 0], data["t"], method, rtol)


def _integrated(rates, start, times, method, rtol, **options):
    return solve_ivp(rates, (0, times[-1]), start, method, times, rtol=rtol, atol=rtol / 10, **options).y


@dataclass(frozen=True)
class Study:
    """`model(values, data, **setting)` gives a row for each observed column. `deviation` maps those to their noise."""

    name: str
    model: Callable
    settings: list[dict]
    truth: tuple[float, ...] = ()
    deviation: Callable | None = None
    relative: float = 0.0  # the derivative of the deviation by the value

    def problem(self, folder=None):
        """The shipped equation, or the file of that name in a folder."""
        return pdsl.Problem.load(Path(folder, f"{self.name}.yaml") if folder else self.name)

    def drawn(self, problem, generator):
        """Fresh noisy readings at the problem's own places."""
        statement = problem.statement
        clean = self.model(self.truth, statement.data.columns)
        noisy = clean + self.deviation(clean) * generator.standard_normal(clean.shape)
        return {**statement.data.columns, **dict(zip(statement.observed, noisy))}

    def bound(self, problem):
        """The Cramér-Rao bound on each unknown's standard deviation."""
        data, truth = problem.statement.data.columns, np.array(self.truth)
        slopes = [
            (self.model(truth + step, data) - self.model(truth - step, data)).ravel() / (2 * step.sum())
            for step in np.diag(1e-5 * truth)
        ]
        clean = self.model(truth, data).ravel()
        rows = np.transpose(slopes) * (np.sqrt(1 + 2 * self.relative**2) / self.deviation(clean))[:, None]
        return np.sqrt(np.diag(np.linalg.inv(rows.T @ rows)))


def _menu(**choices):
    return [dict(zip(choices, values)) for values in product(*choices.values())]


_LINES = _menu(method=("LSODA", "BDF", "Radau"), cells=(10, 20, 40, 60, 80, 160), rtol=_TOLERANCES[:4])
_STEPPERS = _menu(method=("RK45", "DOP853", "LSODA"), rtol=_TOLERANCES)
STUDIES = {
    study.name: study
    for study in (
        Study("conductivity", slab, _LINES, (1.0,), lambda clean: np.full_like(clean, 0.02)),
        Study("conductivity_noisy", slab, _LINES, (1.0,), lambda clean: 0.5 * clean, 0.5),
        Study("lorenz_window", lorenz, _STEPPERS, (14, 24, 1.5, -6, -8, 20), lambda clean: np.full_like(clean, 0.1)),
        Study("alpha_pinene", pinene, _STEPPERS),
    )
}
