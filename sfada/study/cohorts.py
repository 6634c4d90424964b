"""Read and validate a study's two data sets before any training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sfada.evaluation.scores import CaseScore, Regions, prefix_errors, score_case
from sfada.evaluation.scoring_options import DEFAULT_SCORING, ScoringOptions
from shared.core.errors import InvalidInputError
from shared.imaging.ingest.alignment import rasterise_contours
from shared.imaging.ingest.channels.dataset_scans import (
    read_case_scan,
    select_source_channels,
    select_target_channels,
)
from shared.imaging.ingest.datasets import Dataset, DatasetCase, read_dataset
from shared.imaging.ingest.label_inference import infer_file_labels, infer_labels
from shared.imaging.ingest.matching import format_names
from shared.imaging.ingest.readers import read_contours
from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import Label
from shared.learning.config.cases import Case, Labels
from shared.learning.config.context import RunContext
from shared.learning.data.cache import cache_array, compute_digest, load_memmap


@dataclass(frozen=True)
class LabelledCase:
    """A case with its true contours."""

    name: str
    grid: Grid
    labelled: Case
    digest: str  # Covers the image, the contours and the patient ID.

    @property
    def unlabelled(self) -> Case:
        return self.labelled.drop_labels()


@dataclass(frozen=True)
class Fold:
    pool: list[LabelledCase]
    test: list[LabelledCase]


@dataclass(frozen=True)
class Cohorts:
    source: list[LabelledCase]
    folds: list[Fold]
    labels: list[Label]  # In the model's class order, with the target's names and values.
    regions: Regions

    def score_prediction(
        self, case: LabelledCase, predicted: Labels, options: ScoringOptions = DEFAULT_SCORING
    ) -> list[CaseScore]:
        """Score the label map `predicted`, of shape (slices, rows, columns), for each label or region.

        Voxels whose true label is unknown are not scored.
        """
        stacks = case.labelled.mask_unreviewed(predicted), case.labelled.get_reviewed_labels()
        masks = (case.grid.from_stack(stack) for stack in stacks)
        return score_case(case.name, next(masks), next(masks), case.grid, self.labels, self.regions, options)


def read_cohorts(
    source_directory: Path,
    target_directory: Path,
    fold_count: int,
    context: RunContext,
    channels: Sequence[str] = (),
    target_channels: Sequence[str] = (),
) -> Cohorts:
    """Read both data sets, and cache their label maps. With two folds, the second swaps pool and test.

    `channels` restricts the channels of both data sets, and `target_channels` those of the target further.
    """
    with prefix_errors("The source data set"):
        source = _read_complete_dataset(source_directory)
        if not source.train:
            raise InvalidInputError("It has no `train` cases.")
        source_labels = source.labels or _infer_training_labels(source)
        channels = select_source_channels(source, channels)
        training = _read_cases(
            source, source.train, source_labels, channels if source.channel_names else (), context
        )
    with prefix_errors("The target data set"):
        target = _read_complete_dataset(target_directory)
        if not target.test:
            raise InvalidInputError("Its dataset.json must list `test` cases to score.")
        if fold_count == 2 and not target.train:
            raise InvalidInputError("Two folds swap `train` and `test`, and it has no `train` cases.")
        labels = sort_labels_by_source(target.labels, source_labels)
        target_channels = select_target_channels(target, channels, target_channels)
        if not target.channel_names and len(channels) <= 1:
            target_channels = ()  # a single-channel model needs no name
        pool, test = (
            _read_cases(target, names, labels, target_channels, context)
            for names in (target.train, target.test)
        )
        _require_every_label([*pool, *test], labels)
        if shared_patients := {case.labelled.patient for case in pool} & {
            case.labelled.patient for case in test
        }:
            raise InvalidInputError(f"The patient {min(shared_patients)} is in both `train` and `test`.")
    _require_distinct_images(source=training, target=[*pool, *test])
    regions = target.regions if target.labels else target.regions or source.regions
    return Cohorts(training, [Fold(pool, test), Fold(test, pool)][:fold_count], labels, regions)


def sort_labels_by_source(target: Sequence[Label], source: Sequence[Label]) -> list[Label]:
    """Return the `target` labels in the order of `source`, matched by name or alias.

    If each side has exactly one label, the names may differ.
    """
    if not target or len(target) == len(source) == 1:
        return list(target or source)
    paired = [
        target_label
        for label in source
        for target_label in target
        if target_label.has_name(label.name) or label.has_name(target_label.name)
    ]
    if not len(paired) == len(set(paired)) == len(source) == len(target):
        raise InvalidInputError(
            f"Its labels are {format_names(target)}, and the source's are {format_names(source)}."
        )
    return paired


def _read_complete_dataset(directory: Path) -> Dataset:
    """Read a data set, and raise on its first problem, because skipping a case would change the cohort."""
    dataset = read_dataset(directory)
    if dataset.problems:
        raise InvalidInputError(": ".join(dataset.problems[0]))
    return dataset


def _infer_training_labels(dataset: Dataset) -> list[Label]:
    case_files = [case.label for case in dataset.cases if case.label and case.name in dataset.train]
    return infer_labels(map(read_contours, case_files)) or [
        label for file in case_files[:1] for label in infer_file_labels(read_contours(file))
    ]


def _read_cases(
    dataset: Dataset, names: list[str], labels: list[Label], channels: Sequence[str], context: RunContext
) -> list[LabelledCase]:
    cases = [_read_case(case, labels, channels, context) for case in dataset.cases if case.name in names]
    return sorted(cases, key=lambda case: case.labelled.key)


def _read_case(
    case_files: DatasetCase, labels: list[Label], channels: Sequence[str], context: RunContext
) -> LabelledCase:
    with prefix_errors(case_files.name):
        if case_files.label is None:
            raise InvalidInputError(
                "There is no label file, and a study needs the true contours of every case."
            )
        scan = read_case_scan(case_files, channel_names=channels)
        rasterised = rasterise_contours(read_contours(case_files.label), scan, labels)
    grid = scan.grid
    truth = grid.to_stack(rasterised.classes)
    unknown = None if rasterised.unknown is None else grid.to_stack(rasterised.unknown)
    unknown_bytes = b"" if unknown is None else unknown.tobytes()
    contour_digest = hashlib.sha256(
        truth.tobytes() + rasterised.reviewed.tobytes() + unknown_bytes
    ).hexdigest()[:20]
    case = Case(
        key=scan.compute_digest()[:32],
        patient=case_files.patient,
        shape=grid.stack_shape,
        spacing=grid.stack_spacing,
        load_image=lambda: read_case_scan(case_files, channel_names=channels).get_channel_stack(),
        channel_names=scan.channel_names or tuple(channels),
    )
    truth_path = cache_array(context, case, f"truth-{contour_digest}", lambda: truth)
    labelled = replace(case, load_labels=lambda: load_memmap(truth_path), reviewed=rasterised.reviewed)
    if unknown is not None:
        unknown_path = cache_array(context, case, f"unknown-{contour_digest}", lambda: unknown)
        labelled = replace(labelled, load_unknown=lambda: load_memmap(unknown_path))
    return LabelledCase(
        case_files.name,
        grid,
        labelled,
        compute_digest(case.key, case.spacing, case.patient, contour_digest, *case.channel_names),
    )


def _require_every_label(cases: Sequence[LabelledCase], labels: Sequence[Label]) -> None:
    for case in cases:
        assert case.labelled.reviewed is not None
        for label, reviewed in zip(labels, case.labelled.reviewed.T, strict=True):
            if not reviewed.any():
                raise InvalidInputError(
                    f'{case.name}: "{label.name}" is not contoured, so its truth is unknown.'
                )


def _require_distinct_images(**sites: Sequence[LabelledCase]) -> None:
    names_by_key: dict[str, str] = {}
    for site, cases in sites.items():
        for case in cases:
            name = f"the {site}'s {case.name}"
            if (first_name := names_by_key.setdefault(case.labelled.key, name)) != name:
                raise InvalidInputError(
                    f"One image is both {first_name} and {name}. A study may use each image once."
                )
