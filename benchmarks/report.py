"""Write the outcomes as JSON, as Markdown tables and as one figure."""

import json
import math
import os
import platform
import statistics
from dataclasses import asdict

from matplotlib.figure import Figure


def write(outcomes, folder):
    """Write the three files, and return the Markdown."""
    (folder / "outcomes.json").write_text(json.dumps([asdict(outcome) for outcome in outcomes]))
    _figure(outcomes).savefig(folder / "time_against_error.png", dpi=130)
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores."
    markdown = "\n\n".join([_ratios(outcomes), _summary(outcomes), machine]) + "\n"
    (folder / "ratios.md").write_text(markdown)
    return markdown


def _ratios(outcomes):
    header = ["problem", "peer", "error", "peer's time (s)", "pdsl's time (s)", "pdsl's error", "ratio", "note"]
    return _table(header, map(_row, outcomes))


def _row(outcome):
    notes = {
        "the peer did not reach the error, so the ratio is a lower bound": outcome.ratio and not outcome.peer_reached,
        "the peer was stopped at the cap": outcome.peer_capped,
        "pdsl's error is larger": outcome.ratio and outcome.our_error > outcome.error,
    }
    return [
        outcome.comparison.problem,
        _label(outcome),
        _number(outcome.error, ".1e"),
        ("" if outcome.peer_reached or math.isinf(outcome.peer_seconds) else "> ") + _number(outcome.peer_seconds),
        _number(outcome.our_seconds),
        _number(outcome.our_error, ".1e"),
        _number(outcome.ratio),
        "; ".join(note for note, applies in notes.items() if applies),
    ]


def _summary(outcomes):
    """Sum up each peer by its best showing on each problem."""
    rows = []
    for peer, against in _group(outcomes, "peer").items():
        problems = _group(against, "problem")
        complete = all(outcome.ratio for outcome in against)
        ratios = [min(outcome.ratio for outcome in group) for group in problems.values()] if complete else []
        figures = [min(ratios), statistics.geometric_mean(ratios)] if complete else [None, None]
        rows.append([peer, ", ".join(problems), *map(_number, figures)])
    return _table(["peer", "problems", "least ratio", "geometric mean of each problem's least ratio"], rows)


def _figure(outcomes):
    problems = _group(outcomes, "problem")
    columns = min(len(problems), 4)
    rows = math.ceil(len(problems) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.4 * rows), layout="constrained")
    for panel, (problem, group) in enumerate(problems.items(), start=1):
        axes = figure.add_subplot(rows, columns, panel, title=problem, xlabel="seconds", ylabel="true error")
        axes.set(xscale="log", yscale="log")
        for index, outcome in enumerate(group):
            _draw(axes, outcome.peer_curves, _label(outcome), f"C{index}", "o")
        for method, curves in _our_curves_by_method(group).items():
            _draw(axes, curves, f"pdsl {method}", "black", "*" if method == "pinn" else "x")
        if axes.lines:
            axes.legend(fontsize="x-small")
            left, right = axes.get_xlim()
            axes.set_xlim(left / 3, right * 3)  # Over less than a decade, the labels of minor ticks overlap.
    return figure


def _our_curves_by_method(outcomes):
    curves = {}
    for outcome in outcomes:
        if outcome.our_curves:
            curves.setdefault(outcome.comparison.ours.setup.get("method", "step"), []).extend(outcome.our_curves)
    return curves


def _draw(axes, curves, label, colour, marker):
    for index, curve in enumerate(filter(None, curves)):
        axes.plot(*zip(*curve), color=colour, lw=0.7, marker=marker, markevery=[-1], label=None if index else label)


def _group(outcomes, attribute):
    groups = {}
    for outcome in outcomes:
        groups.setdefault(getattr(outcome.comparison, attribute), []).append(outcome)
    return groups


def _label(outcome):
    return ", ".join(filter(None, [outcome.comparison.peer, outcome.comparison.variant]))


def _number(value, style=".3g"):
    if value is None:
        return "-"
    return "failed" if math.isinf(value) else format(value, ".0f" if value >= 100 else style)


def _table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
