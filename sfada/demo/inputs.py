"""The demo's data sets and job requests, validated before any site starts."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sfada.demo.phantoms import write_phantoms
from sfada.evaluation.scores import prefix_errors
from shared.core.errors import InvalidInputError, SfadaError
from shared.core.filesystem import remove_directory
from shared.imaging.ingest.channels.dataset_scans import select_source_channels, select_target_channels
from shared.imaging.ingest.datasets import Dataset, read_dataset
from shared.imaging.ingest.label_inference import infer_file_labels
from shared.imaging.ingest.readers import read_contours
from source_site.schemas import TrainRequest
from target_site.schemas import Select

# Phantoms need far fewer training steps than patient data.
PHANTOM_STEPS = 150


@dataclass(frozen=True)
class SiteData:
    directory: Path
    dataset: Dataset
    channel_names: tuple[str, ...] = ()  # those to import from a multi-channel data set

    @property
    def import_root(self) -> str:
        """The common ancestor of `directory` and the targets of its symbolic links."""
        files = [
            file
            for case in self.dataset.cases
            for file in (case.image, case.label, *case.channel_files)
            if file
        ]
        return os.path.commonpath([self.directory, *(file.resolve() for file in files)])


@dataclass(frozen=True)
class DemoInputs:
    source: SiteData
    target: SiteData
    train_request: TrainRequest
    select_request: Select
    output_directory: Path
    is_synthetic: bool


def prepare_inputs(
    source: Path | None,
    target: Path | None,
    budget: float,
    seed: int,
    steps: int | None,
    output_directory: Path,
    channels: Sequence[str] = (),
    target_channels: Sequence[str] = (),
) -> DemoInputs:
    """Validate the demo's options and data sets, and delete the outputs of any earlier run.

    If `source` and `target` are None, generate phantoms under `output_directory`.
    """
    if (source is None) != (target is None):
        raise InvalidInputError("Give both --source and --target, or neither to use phantoms.")
    if not 0 < budget <= 1:
        raise InvalidInputError(
            f"--budget must be a fraction of the slices, above 0 and at most 1, not {budget}."
        )
    is_synthetic = source is None
    train_request = TrainRequest(seed=seed, steps=PHANTOM_STEPS if steps is None and is_synthetic else steps)
    if source is None or target is None:
        source, target = write_phantom_pair(output_directory / "phantoms", seed)
    source_dataset, target_dataset = read_dataset(source), read_dataset(target)
    with prefix_errors("The source data set"):
        channels = select_source_channels(source_dataset, channels)
    with prefix_errors("The target data set"):
        target_channels = select_target_channels(target_dataset, channels, target_channels)
    sites = [
        SiteData(source.resolve(), source_dataset, channels if source_dataset.channel_names else ()),
        SiteData(target.resolve(), target_dataset, target_channels if target_dataset.channel_names else ()),
    ]
    _check_target(sites[1].dataset)
    _check_labels(sites[0].dataset, sites[1].dataset)
    for model in "source", "adapted":
        remove_directory(output_directory / "predictions" / model)
    for report in "report.json", "report.html":
        (output_directory / report).unlink(missing_ok=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    return DemoInputs(
        sites[0], sites[1], train_request, Select(share=budget, seed=seed), output_directory, is_synthetic
    )


def write_phantom_pair(output_directory: Path, seed: int) -> tuple[Path, Path]:
    """Write a source and a target phantom data set, and return their directories."""
    write_phantoms(output_directory / "source", "source", train=20, test=0, seed=seed)
    write_phantoms(output_directory / "target", "target", train=12, test=6, seed=seed + 1)
    return output_directory / "source", output_directory / "target"


def _check_target(target: Dataset) -> None:
    if not (target.train and target.test):
        raise InvalidInputError(
            "The target's dataset.json must list `train` cases to select from and `test` cases to score."
        )
    cases = {case.name: case for case in target.cases}
    for name in (*target.train, *target.test):
        if name not in cases or cases[name].label is None:
            raise InvalidInputError(f"The target's case {name} needs both an image and a label file.")
    pool, test = ({cases[name].patient or name for name in names} for names in (target.train, target.test))
    if pool & test:
        raise InvalidInputError(f"The target's patient {min(pool & test)} is in both `train` and `test`.")


def _check_labels(source: Dataset, target: Dataset) -> None:
    """Require the target's label values to match those that the source model will be trained on."""
    source_labels, target_labels = (
        {label.name: label.value for label in dataset.labels} for dataset in (source, target)
    )
    if any(target_labels.get(name, value) != value for name, value in source_labels.items()):
        raise InvalidInputError(
            f"The data sets have different label values: {source_labels} and {target_labels}."
        )
    source_values = _collect_label_values(source, source.train)
    if source_values and (unknown_values := _collect_label_values(target, target.train) - source_values):
        raise InvalidInputError(
            f"The target's label files contain the value {min(unknown_values)}, which no source case has."
        )


def _collect_label_values(dataset: Dataset, names: list[str]) -> set[int]:
    values = set()
    for case in dataset.cases:
        # An unreadable file is reported later, by the import.
        with suppress(SfadaError):
            if case.label and (case.name in names or not names):
                contours = read_contours(case.label)
                if not contours.named and any(structure.sections for structure in contours.structures):
                    values |= {label.value for label in infer_file_labels(contours)}
    # A data set with one label may encode it with any non-zero value.
    return {1} if len(values) == 1 else values
