"""Runs the CUDA tests, and times each kind of work on a GPU beside two cores. `make gpu` does the same.

    python -m benchmarks.gpu [--device cuda] [--only WORD] [--no-tests]

It needs neither an installed pdsl nor NGSolve. Each job runs in a process of its own, after a small one of its kind
that pays for imports and for loading kernels. The jobs for the CPU run side by side if there are cores to spare.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

import pdsl
from pdsl.solvers import Pinn
from tutorials.common import best_attempt, print_table

ROOT = Path(__file__).parents[1]
CORES = 2  # of the CPU that the GPU is compared with
TESTS = ["tests/test_devices.py", "tests/batches", "tests/identifiers", "tests/neural"]
TEST_SECONDS = 120
TOTAL_SECONDS = 460  # for the tests and all jobs
JOB_SECONDS = 150
LONGER_ON_A_GPU = 15  # times the steps, so that each shape of minibatch has its graph before the timing begins


def step_rate(train):
    """Steps a second, over the later half of the reports of progress. `train` takes the function that gets them."""
    seen = {}

    def note(progress):
        if progress.activity.startswith("step "):
            seen.setdefault(int(progress.activity.split()[1].replace(",", "")), time.perf_counter())

    train(note)
    last = max(seen)
    first = last // 2
    return (last - first) / (seen[last] - seen[first])


def perceptron(layers, points, steps, optimiser="lm"):
    def job(device):
        options = Pinn(layers=layers, points=points, steps=steps, optimiser=optimiser, reference=False)
        problem = pdsl.Problem.load("burgers")

        def train(note):
            def until_the_last(progress):
                note(progress)
                if progress.activity.startswith(f"step {steps - 1},"):
                    raise KeyboardInterrupt  # the check of the answer is no part of training

            with suppress(KeyboardInterrupt, pdsl.ConvergenceError):
                problem.solve(options, device=device, progress=until_the_last, max_seconds=JOB_SECONDS)

        return step_rate(train)

    return job


def per_second(work, small):
    """A job that is one call of `work`, after one of `small`. Both take the device."""

    def job(device):
        small(device)
        began = time.perf_counter()
        work(device)
        return 1 / (time.perf_counter() - began)

    return job


def grown(tol):
    return lambda device: best_attempt(pdsl.Problem.load("burgers"), "pinn", tol=tol, device=device)


def simulated(name, runs, **settings):
    return lambda device: pdsl.Problem.load(name).simulate(runs=runs, device=device, memory_gb=8, **settings)


def identifier(name, method, runs, steps, **settings):
    def job(device):
        problem = pdsl.Problem.load(name)
        data = problem.simulate(runs=runs, **settings)
        planned = steps * (1 if device == "cpu" else LONGER_ON_A_GPU)
        return step_rate(lambda note: problem.train(method, data=data, steps=planned, device=device, progress=note))

    return job


JOBS = {
    "pinn 16 x 16, 1,000 points: LM steps": perceptron((16, 16), 1000, 40),
    "pinn 3 x 32, 10,000 points: LM steps": perceptron((32, 32, 32), 10_000, 10),
    "pinn 3 x 49, 20,000 points: LM steps": perceptron((49, 49, 48), 20_000, 4),
    "pinn 4 x 64, 20,000 points: Adam steps": perceptron((64,) * 4, 20_000, 40, "adam"),
    "pinn, default network: burgers to 1e-6": per_second(grown(1e-6), grown(1e-2)),
    "simulate 8,000 Lorenz runs": per_second(
        simulated("learn_lorenz", 8000, dt=0.1), simulated("learn_lorenz", 4, dt=10)
    ),
    "simulate 48 plates": per_second(
        simulated("learn_diffusivity", 48, dt=0.002, grid=32), simulated("learn_diffusivity", 1, dt=0.1, grid=8)
    ),
    "cnn: training steps": identifier("learn_lorenz", "cnn", 100, 200, dt=0.01),
    "convlstm: training steps": identifier("learn_diffusivity", "convlstm", 12, 30, dt=0.002, grid=32),
}


def in_a_process(arguments, deadline, threads=CORES):
    """The exit status and the output of Python with these arguments, or None and the output so far if it is late."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=max(deadline - time.monotonic(), 0.01),
        )
    except subprocess.TimeoutExpired as late:
        return None, (late.output or b"").decode(errors="replace")
    return done.returncode, done.stdout.decode(errors="replace")


def rate_of(name, device, deadline):
    """How often a second the job is done on a device, or a word for why that is not known."""
    deadline = min(deadline, time.monotonic() + JOB_SECONDS)
    status, output = in_a_process(["-m", "benchmarks.gpu", "--job", name, "--device", device], deadline)
    if status == 0:
        return json.loads(output.splitlines()[-1])
    if status is not None:
        print(f"\n{name}, on {device}:", *output.splitlines()[-14:], sep="\n", flush=True)
    return "too slow" if status is None else "failed"


def tests_pass():
    """Runs the tests that need CUDA, and prints the end of their report."""
    arguments = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", "cuda", *TESTS]
    status, output = in_a_process(arguments, time.monotonic() + TEST_SECONDS)
    print(*output.splitlines()[-50:], "" if status is not None else "The tests ran out of time.", sep="\n", flush=True)
    return status == 0


def main(device, only, tests):
    if device.startswith("cuda") and not torch.cuda.is_available():
        print("There is no GPU here that torch can use, so there is nothing to test or time.")
        return 0
    deadline = time.monotonic() + TOTAL_SECONDS
    names = [name for name in JOBS if only in name]
    spare = max(1, (os.cpu_count() or 1) // (2 * CORES))  # half of the cores stay free to feed the GPU
    with ThreadPoolExecutor(spare) as pool:
        on_cpu = [pool.submit(rate_of, name, "cpu", deadline) for name in names]
        passed = not tests or tests_pass()
        on_device = [rate_of(name, device, deadline) for name in names]
    rows = []
    for name, future, theirs in zip(names, on_cpu, on_device):
        rates = [future.result(), theirs]
        known = all(isinstance(rate, float) for rate in rates)
        seconds = [f"{1 / rate:.3g}" if isinstance(rate, float) else rate for rate in rates]
        rows.append([name, *seconds, f"{rates[1] / rates[0]:.1f}" if known else ""])
    card = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    print_table(f"Seconds for each, with torch {torch.__version__}", ["", f"{CORES} cores", card, "times"], rows)
    return 0 if passed and not any("failed" in row for row in rows) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", metavar="WORD", help="time only the jobs with this in their name")
    parser.add_argument("--no-tests", dest="tests", action="store_false")
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        print(json.dumps(JOBS[given.job](given.device)))
    else:
        sys.exit(main(given.device, given.only, given.tests))
