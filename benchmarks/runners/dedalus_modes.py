"""The least stable mode of plane Poiseuille flow by Dedalus. It prints its time, value and size as JSON.

Run as `python -m benchmarks.runners.dedalus_modes TOL REPEATS`, in Dedalus's environment. The search for the fewest
Chebyshev modes that reach TOL is free, and so is a first solve that warms its caches.
"""

import json
import logging
import statistics
import sys
import time

import dedalus.public as d3
import numpy as np

ORSZAG = 0.23752648882047 + 0.00373967062298j
NEAR = 0.24


def solve(size):
    """Returns the eigenvalue, from the equation of fourth order with four tau terms, by the sparse solver."""
    coordinate = d3.Coordinate("y")
    distributor = d3.Distributor(coordinate, dtype=np.complex128)
    basis = d3.Chebyshev(coordinate, size=size, bounds=(-1, 1))
    v = distributor.Field(name="v", bases=basis)
    c = distributor.Field(name="c")
    taus = [distributor.Field(name=f"tau{k}") for k in range(4)]
    speed = distributor.Field(name="U", bases=basis)
    speed["g"] = 1 - distributor.local_grid(basis) ** 2
    lifted = sum(d3.Lift(tau, basis.derivative_basis(4), -1 - k) for k, tau in enumerate(taus))

    def dy(operand):
        return d3.Differentiate(operand, coordinate)

    vorticity = dy(dy(v)) - v
    problem = d3.EVP([v, *taus], eigenvalue=c)
    problem.add_equation(
        ((dy(dy(vorticity)) - vorticity) / 1e4j - speed * vorticity + c * vorticity - 2 * v + lifted, 0)
    )
    for end in (-1, 1):
        problem.add_equation((v(y=end), 0))
        problem.add_equation((dy(v)(y=end), 0))
    solver = problem.build_solver()
    solver.solve_sparse(solver.subproblems[0], 1, target=NEAR)
    return complex(solver.eigenvalues[0])


def main(tol, repeats):
    logging.disable(logging.INFO)
    size = next(size for size in range(32, 200, 4) if abs(solve(size) / ORSZAG - 1) <= tol)
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        value = solve(size)
        times.append(time.perf_counter() - began)
    print(json.dumps([statistics.median(times), abs(value / ORSZAG - 1), size]))


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
