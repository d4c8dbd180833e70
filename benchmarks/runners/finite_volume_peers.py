"""PyClaw and FiPy on the problems of `benchmarks/finite_volumes.py`. It runs in the peers' own environment.

It reads lines of a problem's name, a count of cells and a file, saves the last state there, and prints the CPU seconds.
"""

import sys
import time

import fipy
import numpy as np
from clawpack import pyclaw, riemann


def _marched(solver, state, domain, end):
    solver.limiters = pyclaw.limiters.tvd.MC
    solver.all_bcs = pyclaw.BC.extrap
    solver.max_steps = 10**7
    solution = pyclaw.Solution(state, domain)
    solver.evolve_to_time(solution, end)
    return solution.state.q


def sod_tube(cells):
    domain = pyclaw.Domain([pyclaw.Dimension(0.0, 1.0, cells, name="x")])
    state = pyclaw.State(domain, 3)
    state.problem_data.update(gamma=1.4, gamma1=0.4)
    x = state.grid.x.centers
    state.q[:] = np.where(x < 0.5, 1, 0.125), 0 * x, np.where(x < 0.5, 1, 0.1) / 0.4
    return [x], _marched(pyclaw.ClawSolver1D(riemann.euler_with_efix_1D), state, domain, 0.2)


def radial_dam_break(cells):
    domain = pyclaw.Domain([pyclaw.Dimension(-2.5, 2.5, cells, name=name) for name in "xy"])
    state = pyclaw.State(domain, 3)
    state.problem_data["grav"] = 1.0
    x = state.grid.x.centers
    fine = (x[:, None] + (np.arange(3) - 1) * 5 / cells / 3).ravel()
    state.q[:] = 0.0
    state.q[0] = 1 + (np.add.outer(fine**2, fine**2) < 0.25).reshape(cells, 3, cells, 3).mean(axis=(1, 3))
    solver = pyclaw.ClawSolver2D(riemann.shallow_roe_with_efix_2D)
    solver.dimensional_split = True  # its quickest way
    return [x, x], _marched(solver, state, domain, 1.0)[:1]


def freezing_water(cells):
    """Kirchhoff's potential, with the latent heat as a source that is linearised in melting cells (Voller)."""
    widths = np.geomspace(1, 20, cells)
    mesh = fipy.Grid1D(dx=0.6 * widths / widths.sum())
    potential = fipy.CellVariable(mesh, value=6.0)
    potential.constrain(-44.0, mesh.facesLeft)
    slope, rest = fipy.CellVariable(mesh), fipy.CellVariable(mesh)
    equation = fipy.ImplicitSourceTerm(slope) + rest == fipy.DiffusionTerm(1.0)
    solver = fipy.LinearLUSolver(tolerance=1e-12)
    latent, ice, water = 3.34e8, 2.1e6 / 2.2, 4.2e6 / 0.6
    enthalpy = np.full(cells, latent + 4.2e7)
    for step in np.diff(36000 * np.linspace(0, 1, cells + 1) ** 2):
        old = enthalpy
        for _ in range(20):
            phases = np.digitize(enthalpy, [0, latent])
            capacity = np.choose(phases, [ice, 1e16, water])
            base = np.choose(phases, [0, enthalpy, latent])
            slope.value, rest.value = capacity / step, (base - old) / step
            equation.solve(potential, solver=solver)
            enthalpy = base + capacity * potential.value
            enthalpy = np.where(phases == 1, enthalpy.clip(-1, latent + 1), enthalpy)
            if (np.digitize(enthalpy, [0, latent]) == phases).all():
                break
    return [mesh.cellCenters.value[0]], [enthalpy]


def infiltration(cells):
    """The modified Picard iteration of Celia, Bouloutas and Zarba."""
    mesh = fipy.Grid1D(nx=cells, Lx=1.0)
    head = fipy.CellVariable(mesh, value=-10.0)
    head.constrain(-10.0, mesh.facesLeft)
    head.constrain(-0.75, mesh.facesRight)
    slope, rest, conductivity = fipy.CellVariable(mesh), fipy.CellVariable(mesh), fipy.FaceVariable(mesh)
    equation = fipy.ImplicitSourceTerm(slope) + rest == fipy.DiffusionTerm(conductivity)
    solver = fipy.LinearLUSolver(tolerance=1e-12)

    def saturation(h):
        return (1 + (3.35 * h) ** 2) ** -0.5

    for step in np.diff(86400 * np.linspace(0, 1, cells // 2 + 1) ** 1.5):
        old = saturation(head.value)
        for _ in range(50):
            h = head.value.copy()
            s = saturation(np.concatenate([[-10], h, [-0.75]]))
            k = 9.22e-5 * np.sqrt(s) * (1 - np.sqrt(1 - s**2)) ** 2
            conductivity.value = faces = (k[1:] + k[:-1]) / 2
            slope.value = capacity = -0.266 * 3.35**2 * h * s[1:-1] ** 3 / step
            rest.value = 0.266 * (s[1:-1] - old) / step - capacity * h - np.diff(faces) * cells
            equation.solve(head, solver=solver)
            if np.abs(saturation(head.value) - s[1:-1]).max() < 1e-4:
                break
    return [mesh.cellCenters.value[0]], [head.value]


for line in sys.stdin:
    name, cells, file = line.split()
    began = time.process_time()
    axes, values = globals()[name](int(cells))
    seconds = time.process_time() - began
    np.savez(file, axes=axes, values=values)
    print(seconds, flush=True)
