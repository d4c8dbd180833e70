"""Design by gradients: the straight fin that sheds the most heat for a given amount of aluminium.

    python -m tutorials.fin_design [--quick] [--output FOLDER]

`solve_batch` takes torch tensors and is differentiable by them, so torch's L-BFGS can move the fin's length and shape.
Two optima are known: a fin of even thickness is best at mL = 1.419, and the best of all has a parabolic profile that
ends in an edge (Schmidt, 1926). The thickness here is a cubic, and stays above 2% of its mean.
"""

import numpy as np
import torch

import pdsl
from tutorials.common import options, print_table

H = 50.0  # W/(m^2*K), on both faces
K = 200.0  # W/(m*K)
AREA = 1e-4  # m^2 of cross-section
THINNEST = 0.02  # of the mean thickness

# Along s = x/L, the length is a coefficient and no bound. One adjoint solve then gives all five derivatives.
FIN = pdsl.Problem(
    domain={"s": [0, 1]},
    fields="T",  # above the air's, per kelvin at the root
    parameters={"h": H, "k": K, "L": 0.05, "b0": 0.002, "b1": 0.002, "b2": 0.002, "b3": 0.002},
    define={"thickness": "b0*(1 - s)^3 + 3*b1*s*(1 - s)^2 + 3*b2*s^2*(1 - s) + b3*s^3"},
    equations="diff(k*thickness*T_s, s) = 2*h*L^2*T",
    conditions=["T(0) = 1", "T_s(1) = 0"],
)
NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)


def design(variables):
    """The length and the four coefficients of the thickness. Any five numbers give a fin of the right area."""
    length = 0.05 * variables[0].exp()
    shares = THINNEST + 4 * (1 - THINNEST) * variables[1:].softmax(0)
    return length, shares * AREA / length


def heat(length, thicknesses):
    """What both faces shed, in W for each metre of width and each kelvin."""
    parameters = {"L": length} | {f"b{index}": value for index, value in enumerate(thicknesses)}
    temperatures = FIN.solve_batch(parameters, {"s": (NODES + 1) / 2}, tol=1e-5)["T"][0]
    return 2 * H * length * temperatures @ torch.tensor(WEIGHTS / 2)


def optimised(free, steps):
    """The best design, if only the variables that are flagged in `free` may move."""
    variables = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([variables], max_iter=steps, tolerance_change=1e-5, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = -heat(*design(variables * torch.tensor(free))).log()
        value.backward()
        return value

    optimiser.step(loss)
    return design(variables.detach())


def draw(fins, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    s = np.linspace(0, 1, 101)
    basis = np.array([(1 - s) ** 3, 3 * s * (1 - s) ** 2, 3 * s**2 * (1 - s), s**3])
    for name, (length, thicknesses) in fins.items():
        half = 1000 * thicknesses.numpy() @ basis / 2
        axes.fill_between(1000 * float(length) * s, -half, half, alpha=0.5, label=name)
    axes.set(xlabel="x (mm)", ylabel="y (mm)")
    axes.legend()
    figure.savefig(path)


def main(quick, output):
    fins = {"even": optimised([1, 0, 0, 0, 0], 10), "tapered": optimised([1, 1, 1, 1, 1], 6 if quick else 40)}
    scale = (H**2 * K * AREA) ** (1 / 3)
    best_known = {"even": 1.2564 * scale, "tapered": 3 ** (1 / 3) * scale}
    shed = {name: float(heat(*fin)) for name, fin in fins.items()}
    rows = [
        (name, f"{1000 * length:.1f}", f"{1000 * thicknesses[0]:.2f}", f"{shed[name]:.3f}", f"{best_known[name]:.3f}")
        for name, (length, thicknesses) in fins.items()
    ]
    print_table("The best fins", ["profile", "length (mm)", "root (mm)", "heat (W/(m*K))", "in theory"], rows)
    draw(fins, output / "fin_design.png")
    return shed, best_known


if __name__ == "__main__":
    main(**vars(options(__doc__).parse_args()))
