"""Fits the STAT5 model by pyPESTO, with AMICI's sensitivities and the Fides optimiser, and profiles its rates.

It runs in its own environment, reads the job of `stat5.py` from its input, and prints one line of JSON.
"""

import json
import os
import sys
import tempfile

import amici
import amici.sim.sundials as sundials
import numpy as np
import pypesto
from amici.importers.antimony import antimony2amici
from pypesto import optimize, profile


def seconds():
    """Of CPU, with those of the compiler."""
    return sum(os.times()[:4])


def compiled(keys, start, observed, folder):
    lines = [f"{name} = {value}" for name, value in zip(keys["fields"], start)]
    lines += [f"const {name} = {value}" for name, value in keys["parameters"].items()]
    lines += [f"{name} = 1" for name in keys["unknowns"]]
    lines += [f"{name} := {keys['define'][name].replace('*t)', '*time)')}" for name in ("E", "a", "b")]
    text = "\n".join([*lines, *keys["equations"]]).replace("E", "Epo")  # E is Euler's number to sympy
    channels = [amici.MeasurementChannel(name, formula=keys["define"][name], sigma=f"sd_{name}") for name in observed]
    text += "".join(f"\nsd_{name} = 1" for name in observed)
    options = {"fixed_parameters": list(keys["parameters"]), "observation_model": channels}
    antimony2amici(text, model_name="stat5", output_dir=folder, compute_conservation_laws=False, **options)
    return amici.import_model_module("stat5", folder).get_model()


def fitted(model, job, observed):
    """Each rate's 95% interval. The three deviations are unknowns too, and start at 10."""
    names = list(model.get_free_parameter_ids())
    rates = list(job["keys"]["unknowns"])
    model.set_parameter_scale(sundials.ParameterScaling.log10)
    model.set_timepoints(job["data"]["t"])
    readings = sundials.ExpData(model.get())
    for index, name in enumerate(observed):
        readings.set_measurements(job["data"][name], index)
    solver = model.create_solver()
    solver.set_relative_tolerance(1e-6)
    solver.set_absolute_tolerance(1e-8)
    objective = pypesto.AmiciObjective(model, solver, [readings], guess_steadystate=False)
    guesses = np.log10([[dict(zip(rates, start)).get(name, 10) for name in names] for start in job["starts"]])
    problem = pypesto.Problem(objective, [-5] * len(names), [5] * len(names), x_guesses=guesses)
    optimiser = optimize.FidesOptimizer(verbose=50, options={"fatol": 1e-4})
    result = optimize.minimize(problem, optimiser, len(guesses), progress_bar=False)
    indices = [names.index(name) for name in rates]
    profile.parameter_profile(problem, result, optimiser, profile_index=indices, progress_bar=False)
    paths = result.profile_result.list[0]
    ratio = profile.chi2_quantile_to_ratio(0.95)
    ends = [profile.calculate_approximate_ci(paths[i].x_path[i], paths[i].ratio_path, ratio) for i in indices]
    return dict(zip(rates, (10 ** np.array(ends)).tolist()))


def main():
    job = json.load(sys.stdin)
    observed = [name for name in job["data"] if name != "t"]
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # for cmake and swig
    with tempfile.TemporaryDirectory() as folder:
        began = seconds()
        model = compiled(job["keys"], job["start"], observed, folder)
        ready = seconds()
        intervals = fitted(model, job, observed)
    print(json.dumps([ready - began, seconds() - ready, intervals]))


if __name__ == "__main__":
    main()
