"""The commands and their options. Each imports its work late, so that `--help` is instant."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from pdsl import __version__, defaults
from pdsl.cli.terminal import as_failure, exit_status, guarded_streams, say

app = typer.Typer(
    help="Differential equations, from an equation file to a checked answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[str, Argument(metavar="FILE", help="An equation file, or the name of a shipped equation.")]
Changes = Annotated[list[str] | None, Option("--set", metavar="k=2", help="Change parameters. May be repeated.")]
Method = Annotated[str, Option(metavar="M", help="auto, or a method that 'pdsl check' lists.")]
Tol = Annotated[
    float | None,
    Option(metavar="E", help="The error to reach, relative to each field's variation: 1e-4, or more at fronts."),
]
Seed = Annotated[int, Option(metavar="N", help="The seed of the neural methods.")]
Seconds = Annotated[float, Option(metavar="S", help="Give up a solve after this long.")]
Device = Annotated[str, Option(metavar="NAME", help="Where the neural methods run: cpu, cuda, ...")]
Memory = Annotated[
    float | None, Option(metavar="GB", help="What fd or fem may plan for; by default half of what is free.")
]
Plot = Annotated[str | None, Option(metavar="PNG", help="Write a picture: .png, .pdf, .svg or .jpg.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Step = Annotated[float | None, Option("--dt", metavar="DT", help="The time between frames.")]
Grid = Annotated[int | None, Option(metavar="N", help="Points a side, both ends included.")]
Sensors = Annotated[list[str] | None, Option("--sensor", metavar="x=0.1", help="Record only here. May be repeated.")]
Noise = Annotated[str | None, Option(metavar="N", help="A deviation, a share such as 1%, or 'stated' for the file's.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"pdsl {__version__}")
        raise typer.Exit


def _or_unset(tol: float | None) -> float:
    """The user's tol, or the default that a method may replace by its own."""
    return defaults.TOL if tol is None else tol


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typer attaches the options that precede a command to this function."""


@app.command()
def solve(
    file: File,
    method: Method = defaults.METHOD,
    tol: Tol = None,
    changes: Changes = None,
    at: Annotated[
        list[str] | None, Option(metavar="x=0.5,t=1", help="Print values and their errors here. May be repeated.")
    ] = None,
    expressions: Annotated[
        list[str] | None, Option("--expr", "-e", metavar="EXPR", help="Print this, not the fields. May be repeated.")
    ] = None,
    greatest: Annotated[
        list[str] | None, Option("--max", metavar="EXPR", help="Print its greatest value, and where. May be repeated.")
    ] = None,
    least: Annotated[
        list[str] | None, Option("--min", metavar="EXPR", help="Print its least value, and where. May be repeated.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="OUT", help="Save as .nc, or export as .csv, .vtu, .vtk or .pvd.")
    ] = None,
    plot: Annotated[
        str | None, Option(metavar="PNG", help="Write a picture (.png, .pdf, .svg, .jpg) or an animation (.gif).")
    ] = None,
    as_json: Json = False,
    seed: Seed = defaults.SEED,
    max_seconds: Seconds = defaults.MAX_SECONDS,
    memory_gb: Memory = None,
    device: Device = defaults.DEVICE,
    resume: Annotated[
        str | None, Option(metavar="NC", help="Go on from an unfinished solve, or from a saved solution.")
    ] = None,
    modes: Annotated[int | None, Option(metavar="N", min=1, help="Find so many modes of an eigenproblem.")] = None,
    near: Annotated[
        str | None, Option(metavar="X", help="Find the modes whose eigenvalues are nearest to this. It may be complex.")
    ] = None,
) -> None:
    """Solve a problem to a checked accuracy."""
    from pdsl.cli.options import Settings, load_problem
    from pdsl.cli.request import Request
    from pdsl.cli.solve import run

    problem = load_problem(file, changes or [])
    extremes = {"max": greatest or [], "min": least or []}
    request = Request.checked(problem.statement, at or [], expressions or [], extremes, output, plot)
    settings = Settings(_or_unset(tol), seed, max_seconds, device, memory_gb)
    if modes is None and near is None:
        raise typer.Exit(run(problem, method, settings, request, as_json, resume))
    from pdsl.cli import modes as several

    raise typer.Exit(several.run(problem, method, settings, request, as_json, modes or 1, near or "0", resume))


@app.command()
def check(file: File, changes: Changes = None) -> None:
    """Show a problem as it was understood, and the methods that apply."""
    from pdsl.cli.check import description
    from pdsl.cli.options import load_problem

    say(description(load_problem(file, changes or []).statement))


@app.command()
def compare(
    file: File,
    methods: Annotated[
        list[str] | None, Option("--method", metavar="M", help="Run only this method. May be repeated.")
    ] = None,
    tol: Tol = None,
    changes: Changes = None,
    plot: Plot = None,
    as_json: Json = False,
    seed: Seed = defaults.SEED,
    max_seconds: Seconds = defaults.MAX_SECONDS,
    memory_gb: Memory = None,
    device: Device = defaults.DEVICE,
) -> None:
    """Solve by every method that applies, and tabulate errors and times."""
    from pdsl.cli.compare import run
    from pdsl.cli.options import Settings, load_problem

    problem = load_problem(file, changes or [])
    raise typer.Exit(
        run(problem, methods or [], Settings(_or_unset(tol), seed, max_seconds, device, memory_gb), plot, as_json)
    )


@app.command()
def simulate(
    file: File,
    output: Annotated[str, Option("--output", "-o", metavar="NC", help="Write the runs to this NetCDF file.")],
    runs: Annotated[int, Option(metavar="N", help="How many to draw.")] = 100,
    method: Method = defaults.METHOD,
    dt: Step = None,
    grid: Grid = None,
    sensors: Sensors = None,
    noise: Noise = None,
    keep_settled: Annotated[bool, Option("--keep-settled", help="Keep runs that come to rest.")] = False,
    changes: Changes = None,
    tol: Tol = None,
    seed: Seed = defaults.SEED,
    max_seconds: Seconds = defaults.MAX_SECONDS,
    device: Device = defaults.DEVICE,
) -> None:
    """Make runs, with the unknowns drawn from their ranges."""
    from pdsl.cli import learn
    from pdsl.cli.options import load_problem

    recording = {"method": method, "runs": runs, "dt": dt, "grid": grid, "noise": noise}
    settings = recording | {"tol": _or_unset(tol), "seed": seed, "max_seconds": max_seconds, "device": device}
    problem = load_problem(file, changes or [])
    raise typer.Exit(learn.simulate(problem, sensors or [], output, keep_settled=keep_settled, **settings))


@app.command()
def train(
    file: File,
    output: Annotated[str, Option("--output", "-o", metavar="NC", help="Save the identifier here.")],
    method: Annotated[str, Option(metavar="M", help="cnn for series, or convlstm for frames.")] = "cnn",
    window: Annotated[int | None, Option(metavar="N", help="How many times it reads at once.")] = None,
    dt: Step = None,
    grid: Grid = None,
    sensors: Sensors = None,
    observed: Annotated[list[str] | None, Option(metavar="FIELD", help="Read only this. May be repeated.")] = None,
    targets: Annotated[
        list[str] | None, Option("--target", metavar="NAME", help="Predict only this. May be repeated.")
    ] = None,
    noise: Noise = None,
    runs: Annotated[int | None, Option(metavar="N", help="How many runs to learn from.")] = None,
    data: Annotated[str | None, Option(metavar="NC", help="Learn from these runs of 'pdsl simulate'.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="How many steps of training to plan.")] = None,
    checkpoint: Annotated[str | None, Option(metavar="NC", help="Keep the progress here, and go on from it.")] = None,
    changes: Changes = None,
    seed: Seed = defaults.SEED,
    max_seconds: Annotated[float, Option(metavar="S", help="The budget of time.")] = defaults.MAX_SECONDS,
    device: Device = defaults.DEVICE,
) -> None:
    """Train a network that reads the unknowns from measurements."""
    from pdsl.cli import learn
    from pdsl.cli.options import load_problem

    reading = {"window": window, "dt": dt, "grid": grid, "observed": observed or None, "targets": targets or None}
    learning = {"method": method, "noise": noise, "runs": runs, "data": data, "steps": steps, "checkpoint": checkpoint}
    settings = reading | learning | {"seed": seed, "max_seconds": max_seconds, "device": device}
    raise typer.Exit(learn.train(load_problem(file, changes or []), sensors or [], output, **settings))


@app.command()
def identify(
    file: Annotated[str, Argument(metavar="IDENTIFIER", help="A file from 'pdsl train'.")],
    data: Annotated[str, Argument(metavar="DATA", help="Measurements, as CSV or NetCDF.")],
    refine: Annotated[bool, Option("--refine", help="Polish the answers against the equations.")] = False,
    stride: Annotated[int | None, Option(metavar="N", help="Times between windows, if they should overlap.")] = None,
    start: Annotated[float | None, Option(metavar="T", help="The first time, if not the data's own.")] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="OUT", help="Write a .csv or .nc file.")] = None,
    as_json: Json = False,
    device: Device = defaults.DEVICE,
) -> None:
    """Read the unknowns from each window of a record."""
    from pdsl.cli import learn

    raise typer.Exit(learn.identify(file, data, stride, refine, start, output, as_json, device))


@app.command()
def examples(
    name: Annotated[str | None, Argument(metavar="NAME", help="Print this equation's file.")] = None,
) -> None:
    """List the shipped equations, or print one to start from."""
    from pdsl.cli.examples import catalogue, source_of

    say(catalogue() if name is None else source_of(name))


@app.command()
def schema() -> None:
    """Print the JSON Schema of equation files, for an editor."""
    from importlib.resources import files

    say(files("pdsl.language").joinpath("schema.json").read_text(encoding="utf-8").rstrip())


def main(arguments: list[str] | None = None) -> None:
    """Runs the command line. A failure that is no fault of pdsl's becomes a message and an exit status."""
    with guarded_streams():
        try:
            app(arguments, prog_name="pdsl")
        except Exception as error:
            if (failure := as_failure(error)) is None:
                raise
            say(str(failure), sys.stderr)
            sys.exit(exit_status(failure))
