"""Conversion of stored cases to the inputs of `shared.learning`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from shared.core.errors import InvalidInputError
from shared.imaging.model.labels import Label
from shared.learning.config import cases as learning
from shared.release.manifest import Acquisition
from shared.service.cases import annotations
from shared.service.cases.acquisitions import describe_channel_mismatch, find_input_channels
from shared.service.cases.records import load_case_scan
from shared.service.site import Site
from shared.service.storage.tables import CaseRow


def select_model_channels(case: CaseRow, expected: Acquisition | None) -> tuple[list[int], tuple[str, ...]]:
    """Return the indices and names of the channels of `case` that a model for `expected` takes.

    A single-channel model takes the channel with its sequence, or else the reference. Without
    `expected`, return every channel. Raise `InvalidInputError` if a multi-channel model can take none.
    """
    if expected is None:
        return list(range(len(case.channel_names))) or [0], case.channel_names
    if mismatch := describe_channel_mismatch(case, expected):
        raise InvalidInputError(f"The model cannot contour {case.id}. {mismatch}")
    indices = find_input_channels(case, expected)
    if expected.channel_names:
        return list(indices.values()), tuple(indices)
    index = next(iter(indices.values()), 0)
    return [index], case.channel_names[index : index + 1]


def load_model_input(
    site: Site, case: CaseRow, expected: Acquisition | None
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return the (channels, slices, rows, columns) image that the model takes, and its channel names."""
    indices, names = select_model_channels(case, expected)
    return load_case_scan(site, case.id).get_channel_stack(indices), names


def create_learning_case(
    site: Site, case: CaseRow, labels: Sequence[Label], expected: Acquisition | None = None
) -> learning.Case:
    """Return `case` with lazy loaders for its image, merged annotations and unknown voxels.

    The image has the channels that a model for the `expected` acquisition takes.
    """
    indices, channel_names = select_model_channels(case, expected)
    versions = annotations.get_annotations_in_use(case)
    reviewed = annotations.compute_reviewed_mask(case, versions, labels)
    is_annotated = reviewed.any()
    has_unknown = is_annotated and any(annotation.unknown_slices for annotation in versions)
    return learning.Case(
        key=case.id,
        patient=case.patient,
        shape=case.grid.stack_shape,
        spacing=case.grid.stack_spacing,
        load_image=lambda: load_case_scan(site, case.id).get_channel_stack(indices),
        channel_names=channel_names,
        load_labels=partial(annotations.load_merged_labels, site, case, versions, labels)
        if is_annotated
        else None,
        reviewed=reviewed if is_annotated else None,
        load_unknown=partial(annotations.load_unknown_mask, site, case, versions, labels)
        if has_unknown
        else None,
    )


def get_annotation_versions(cases: Iterable[CaseRow]) -> dict[str, list[int]]:
    """Map each case ID to its annotation versions in use, as a model's training record."""
    return {
        case.id: [annotation.version for annotation in annotations.get_annotations_in_use(case)]
        for case in cases
    }
