"""Identifiers and checkpoints, to and from the container.

An identifier is a trained network (the learner) that estimates unknowns, with the calibration of its error bars and a
detector of inputs unlike its training data. The container is pdsl's NetCDF file: JSON metadata and named groups of
arrays.
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pdsl import defaults
from pdsl.fields.base import Floats, Record
from pdsl.language.build import build_statement
from pdsl.results.container import Contents, read_container, reading, write_container
from pdsl.results.files import FilePath
from pdsl.results.sampling import Samples
from pdsl.solvers.identifiers.calibration import Calibration
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.learner import Learner, Recipe
from pdsl.solvers.identifiers.migration import migrated_weights
from pdsl.solvers.identifiers.out_of_distribution import OutOfDistributionDetector
from pdsl.solvers.identifiers.recipes import build
from pdsl.solvers.settings import make_task

_IDENTIFIER = "identifier"
_CHECKPOINT = "training checkpoint"


def _write(target: Path, kind: str, metadata: Mapping[str, Any], **groups: Mapping[str, Floats]) -> None:
    """Writes a container with no sampled fields, in which each keyword is a group of arrays."""
    records = {name: Record("arrays", {}, arrays) for name, arrays in groups.items()}
    write_container(target, Contents(kind, metadata, records), Samples({}, {}, {}))


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Floats]:
    return {key: tensor.detach().double().cpu().numpy() for key, tensor in tensors.items()}


def _tensors(record: Record) -> dict[str, Tensor]:
    return {key: torch.tensor(array) for key, array in record.arrays.items()}


def write_identifier(
    target: Path,
    learner: Learner,
    calibration: Calibration,
    detector: OutOfDistributionDetector,
    report: Mapping[str, Any],
) -> None:
    """Writes all that `read_identifier` needs to rebuild an identifier.

    The groups keep the names that files of format 1 have.

    "scales" undo the standardisation of the outputs, and "familiarity" is the detector's statistics. The metadata have
    the problem's source, the network's shapes (design) and sizes (recipe), and the report of its training.
    """
    design = learner.design
    _write(
        target,
        _IDENTIFIER,
        {
            "problem": design.statement.source,
            "design": design.to_json(),
            "recipe": asdict(learner.recipe),
            "report": report,
        },
        weights=_arrays(learner.state_dict()),
        scales={"centres": design.centres, "spreads": design.spreads},
        calibration=vars(calibration),
        familiarity=detector.arrays,
    )


def read_identifier(
    path: FilePath, device: str
) -> tuple[Learner, Calibration, OutOfDistributionDetector, Mapping[str, Any]]:
    """The parts of an `Identifier`, with its network on that device."""
    device = make_task(defaults.TOL, defaults.SEED, defaults.MAX_SECONDS, device).device  # checks it
    contents = read_container(path, _IDENTIFIER)
    metadata = contents.metadata
    records = contents.records
    with reading(path):
        design = Design.from_json(build_statement(metadata["problem"]), metadata["design"], **records["scales"].arrays)
        learner = build(design, Recipe(**metadata["recipe"]), 0, device)
        learner.load_state_dict(migrated_weights(learner, _tensors(records["weights"])))
        detector = OutOfDistributionDetector(design, records["familiarity"].arrays)
        return learner, Calibration(**records["calibration"].arrays), detector, metadata["report"]


def write_checkpoint(target: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    _write(target, _CHECKPOINT, metadata, tensors=_arrays(tensors))


def read_checkpoint(path: FilePath) -> tuple[Mapping[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors that `write_checkpoint` was given."""
    contents = read_container(path, _CHECKPOINT)
    with reading(path):
        return contents.metadata, _tensors(contents.records["tensors"])
