"""The commands and their options. Each imports its work late, so that `--help` is instant."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from pdsl import __version__, defaults
from pdsl.cli.terminal import exit_status, say
from pdsl.language.errors import PdslError

app = typer.Typer(
    help="Differential equations, from an equation file to a checked answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[str, Argument(metavar="FILE", help="An equation file, or the name of a shipped equation.")]
Changes = Annotated[list[str] | None, Option("--set", metavar="k=2", help="Change parameters. May be repeated.")]
Tol = Annotated[float, Option(metavar="E", help="The RMS error to reach, relative to each field's variation.")]
Seed = Annotated[int, Option(metavar="N", help="The seed of the neural methods.")]
Seconds = Annotated[float, Option(metavar="S", help="Give up a solve after this long.")]
Device = Annotated[str, Option(metavar="NAME", help="Where the neural methods run: cpu, cuda, ...")]
Plot = Annotated[str | None, Option(metavar="PNG", help="Write a picture: .png, .pdf, .svg or .jpg.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"pdsl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typer attaches the options that precede a command to this function."""


@app.command()
def solve(
    file: File,
    method: Annotated[str, Option(metavar="M", help="auto, or a method that 'pdsl check' lists.")] = defaults.METHOD,
    tol: Tol = defaults.TOL,
    changes: Changes = None,
    at: Annotated[
        list[str] | None, Option(metavar="x=0.5,t=1", help="Print values and their errors here. May be repeated.")
    ] = None,
    expressions: Annotated[
        list[str] | None, Option("--expr", "-e", metavar="EXPR", help="Print this, not the fields. May be repeated.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="OUT", help="Save as .nc, or export as .csv, .vtu or .vtk.")
    ] = None,
    plot: Annotated[
        str | None, Option(metavar="PNG", help="Write a picture (.png, .pdf, .svg, .jpg) or an animation (.gif).")
    ] = None,
    as_json: Json = False,
    seed: Seed = defaults.SEED,
    max_seconds: Seconds = defaults.MAX_SECONDS,
    device: Device = defaults.DEVICE,
    resume: Annotated[
        str | None, Option(metavar="NC", help="Go on from an unfinished solve, or from a saved solution.")
    ] = None,
) -> None:
    """Solve a problem to a checked accuracy."""
    from pdsl.cli.options import Settings, load_problem
    from pdsl.cli.solve import Request, run

    problem = load_problem(file, changes or [])
    request = Request.checked(problem.statement, at or [], expressions or [], output, plot)
    raise typer.Exit(run(problem, method, Settings(tol, seed, max_seconds, device), request, as_json, resume))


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
    tol: Tol = defaults.TOL,
    changes: Changes = None,
    plot: Plot = None,
    as_json: Json = False,
    seed: Seed = defaults.SEED,
    max_seconds: Seconds = defaults.MAX_SECONDS,
    device: Device = defaults.DEVICE,
) -> None:
    """Solve by every method that applies, and tabulate errors and times."""
    from pdsl.cli.compare import run
    from pdsl.cli.options import Settings, load_problem

    problem = load_problem(file, changes or [])
    raise typer.Exit(run(problem, methods or [], Settings(tol, seed, max_seconds, device), plot, as_json))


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
    try:
        app(arguments, prog_name="pdsl")
    except PdslError as error:
        say(str(error), sys.stderr)
        sys.exit(exit_status(error))
    except MemoryError:
        say("There is not enough memory for this problem. Allow a looser tol.", sys.stderr)
        sys.exit(1)
