"""scipy's `solve_ivp` on Lotka and Volterra's equations, with dense output. It has solved them once before."""

from scipy.integrate import solve_ivp

from benchmarks import truths


def run(trial, method, rtol):
    def solve():
        return solve_ivp(
            lambda _, state: truths.lotka_volterra_rates(*state),
            trial.problem.box["t"],
            truths.LOTKA_VOLTERRA_START,
            method=method,
            rtol=rtol,
            atol=rtol,
            dense_output=True,
        )

    solve()
    trial.start()
    solution = solve()
    trial.record(lambda t: solution.sol(t).T)
