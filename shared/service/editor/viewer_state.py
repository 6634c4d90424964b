"""The data that the viewer displays: a case's image stack, its geometry and one contour."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import affine_transform
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import InvalidInputError
from shared.imaging.model.grid import Floats, Grid
from shared.imaging.model.labels import Label
from shared.learning.config.cases import Labels, Mask
from shared.service import audit
from shared.service.cases import annotations
from shared.service.cases.labels import get_site_labels
from shared.service.cases.records import load_case_channel, load_case_scan
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import Annotation, CaseRow

PASSTHROUGH_DTYPES = ("uint8", "int16", "uint16")


@dataclass(frozen=True)
class ViewerState:
    """A case and the contour that is displayed over it."""

    id: str
    title: str
    case: CaseRow
    labels: Sequence[Label]
    classes: Labels  # (slices, rows, columns); class value i + 1 is labels[i]
    export_url: str | None = None  # the download route of this contour
    reviewed_slices: set[int] = field(default_factory=set)  # reviewed for every label
    requested_slices: dict[int, str] = field(default_factory=dict)  # slice index to selection reason
    has_model_contour: bool = False  # if true, `export_url` serves the model's contour without annotations
    candidates: Labels | None = None  # components that post-processing removed, with the same class values
    versions: Sequence[Annotation] | None = None  # the annotations merged into `classes`; None: those in use


def load_case_state(site: Site, case_id: str) -> ViewerState:
    """Return the case's current contour, merged from its annotation versions in use."""
    with site.db.read() as session:
        case = get_row(session, CaseRow, case_id)
        labels = get_site_labels(session, case.task_id)
    return _build_viewer_state(
        site, case.id, "Current contour", case, labels, annotations.get_annotations_in_use(case)
    )


def load_annotation_state(site: Site, annotation_id: str) -> ViewerState:
    """Return the case's contour as of the version `annotation_id`."""
    with site.db.read() as session:
        annotation = get_row(session, Annotation, annotation_id)
        case = get_row(session, CaseRow, annotation.case_id)
        labels = get_site_labels(session, case.task_id)
    versions = [
        *(row for row in annotations.get_annotations_in_use(case) if row.version < annotation.version),
        annotation,
    ]
    return _build_viewer_state(
        site, annotation.id, f"Version {annotation.version}, by {annotation.author}", case, labels, versions
    )


def _build_viewer_state(
    site: Site, view_id: str, title: str, case: CaseRow, labels: list[Label], versions: list[Annotation]
) -> ViewerState:
    return ViewerState(
        view_id,
        title,
        case,
        labels,
        annotations.load_merged_labels(site, case, versions, labels),
        export_url=f"/v1/annotations/{versions[-1].id}/contour" if versions else None,
        reviewed_slices=get_fully_reviewed_slices(case, versions, labels),
        versions=versions,
    )


def load_unknown_mask(site: Site, view: ViewerState) -> Mask:
    """Return the (slices, rows, columns) mask of the voxels that the view's annotations mark as unknown."""
    versions = annotations.get_annotations_in_use(view.case) if view.versions is None else view.versions
    if not any(version.unknown_slices for version in versions):
        return np.zeros(view.classes.shape, dtype=bool)
    return annotations.load_unknown_mask(site, view.case, versions, view.labels)


def get_fully_reviewed_slices(
    case: CaseRow, versions: Sequence[Annotation], labels: Sequence[Label]
) -> set[int]:
    """Return the indices of the slices on which `versions` together review all `labels`."""
    reviewed = annotations.compute_reviewed_mask(case, versions, labels)
    return set(np.flatnonzero(reviewed.all(axis=1)).tolist()) if labels else set()


def find_related_series(session: Session, case: CaseRow) -> Sequence[CaseRow]:
    """Return the patient's other cases that have the same frame of reference as `case`."""
    if case.frame_of_reference is None:
        return []
    query = select(CaseRow).filter_by(patient=case.patient, frame_of_reference=case.frame_of_reference)
    return session.scalars(query.where(CaseRow.digest != case.digest).order_by(CaseRow.name)).all()


def load_image_stack(
    site: Site,
    actor: str,
    case_id: str,
    series_id: str,
    slice_index: int | None = None,
    channel_index: int = 0,
) -> NDArray[np.generic]:
    """Return one channel of `series_id` resampled to the grid of `case_id`, and audit the access.

    The array is little-endian, with shape (slices, rows, columns), in radiological orientation. With
    `slice_index`, it contains only that slice. An 8-bit 2D image has its colours on a further, last axis.
    """
    with site.db.write() as session:
        case = get_row(session, CaseRow, case_id)
        if series_id not in (case.id, *(other.id for other in find_related_series(session, case))):
            raise InvalidInputError("The series has a different patient or frame of reference than the case.")
        if slice_index is not None:
            require_slice(case, slice_index)
        detail = "" if slice_index is None else f"slice index {slice_index}"
        audit.record_entry(session, actor, "viewed image", series_id, detail)
    if not case.grid.has_spacing:
        return np.ascontiguousarray(load_case_scan(site, case_id).get_display_slice(0)[np.newaxis])
    scan = load_case_channel(site, series_id, channel_index)
    voxels = scan.voxels if scan.voxels.dtype.name in PASSTHROUGH_DTYPES else scan.voxels.astype(np.float32)
    if not scan.grid.matches(case.grid):
        zyx = [2, 1, 0, 3]
        case_to_series = (np.linalg.inv(scan.grid.affine) @ case.grid.affine)[zyx][:, zyx]
        voxels = affine_transform(
            voxels, case_to_series, output_shape=case.grid.shape, order=1, mode="grid-constant"
        )
    slices = slice(None) if slice_index is None else slice(slice_index, slice_index + 1)
    return np.ascontiguousarray(case.grid.to_stack(voxels)[slices], voxels.dtype.newbyteorder("<"))


def require_slice(case: CaseRow, slice_index: int) -> None:
    """Raise `InvalidInputError` unless `case` has the slice `slice_index`."""
    if not 0 <= slice_index < case.grid.slice_count:
        raise InvalidInputError(
            f"The case has slices 0 to {case.grid.slice_count - 1}, so it has no slice {slice_index}."
        )


def compute_stack_affine(grid: Grid) -> Floats:
    """Return the 4 x 4 affine from stack indices (slice, row, column) to LPS millimetres."""
    # Transforming a 2 x 2 x 2 index volume gives the axis permutation and flips of `to_stack`.
    corners = np.stack([grid.to_stack(index) for index in np.indices((2, 2, 2))[::-1]], axis=-1)
    origin = corners[0, 0, 0]
    stack_to_grid = np.eye(4)
    stack_to_grid[:3, :3] = np.transpose([corners[1, 0, 0], corners[0, 1, 0], corners[0, 0, 1]] - origin)
    stack_to_grid[:3, 3] = origin * (np.array(grid.size) - 1)
    return np.asarray(grid.affine @ stack_to_grid)


def get_axis_codes(grid: Grid) -> str:
    """Return the patient directions in which the slice, row and column indices increase, such as "SPL"."""
    patient_axis = grid.patient_axes[grid.slice_axis]
    slices = ("LPS" if grid.axes[patient_axis, grid.slice_axis] > 0 else "RAI")[patient_axis]
    return slices + {"axial": "PL", "coronal": "IL", "sagittal": "IP"}[grid.plane]
