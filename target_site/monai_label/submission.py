"""The plugin's submission: a label file of the whole volume, of which only the requested slices are used."""

from dataclasses import replace
from typing import Any

import numpy as np
from fastapi import UploadFile

from shared.core.errors import InvalidInputError
from shared.imaging.files.format_detection import read_volume
from shared.imaging.files.labelmaps import extract_contours
from shared.imaging.model.contours import Contours
from shared.learning.config.cases import Labels
from shared.service.cases import segmentations
from shared.service.cases.exported_contours import reject_exported_contour
from shared.service.cases.records import load_case_scan
from shared.service.cases.segmentations import Segmentation
from shared.service.editor.viewer_state import ViewerState
from shared.service.imports.uploads import save_temporary_upload
from shared.service.storage.database import get_row
from target_site.annotation import drafts
from target_site.annotation.submissions import QueueSubmission
from target_site.monai_label.item_session import ItemSession
from target_site.monai_label.messages import APPROVAL_MODEL, FRAME_SEGMENT, SubmissionParameters
from target_site.monai_label.samples import format_slice_positions
from target_site.site import TargetSite
from target_site.tables import QueueItem


def submit_label_file(
    site: TargetSite,
    actor: str,
    view: ViewerState,
    upload: UploadFile,
    parameters: SubmissionParameters,
    item_session: ItemSession,
) -> dict[str, Any]:
    """Store the requested slices of `upload` as the annotation of the queue item that `view` shows.

    Raise `InvalidInputError` if they are unedited, unless `parameters.model` is APPROVAL_MODEL. A slice that
    was reviewed after the plugin had loaded it is stored as a version not in use.
    """
    with site.db.read() as session:
        item = get_row(session, QueueItem, view.id)
    with save_temporary_upload(site, upload) as path:
        contours = extract_contours(read_volume(path))
    segmentations.require_matching_case(item.case_id, contours, upload.filename or "")
    # Slicer exports an all-zero label map if the draft, with its frames, was never loaded.
    is_blank = not any(structure.sections for structure in contours.structures)
    classes = _rasterise_segments(site, view, contours, parameters)
    is_unedited = is_blank or any(
        np.array_equal(classes[item.slices], initial[item.slices])
        for initial in (view.classes, drafts.load_draft(site, item))
    )
    if is_unedited and parameters.model != APPROVAL_MODEL:
        positions = format_slice_positions(view.case, item.slices)
        raise InvalidInputError(
            f"Nothing was edited on the requested slices, {positions}. If you have checked them and they are "
            f"correct, select the model {APPROVAL_MODEL} and submit again."
        )
    segmentation = Segmentation.from_fully_reviewed(view.labels, classes).restrict_to_slices(item.slices)
    submission = QueueSubmission(site, actor, item, segmentation)
    with site.db.write() as session:
        result = submission.store_annotation(
            session, click_count=item_session.click_count, base_versions=item_session.base_versions
        )
    item_session.click_count = 0
    item_session.set_base_version(set(item.slices).difference(result.conflicting_slices), result.version)
    changed_slices = np.flatnonzero((classes != view.classes).any(axis=(1, 2))).tolist()
    return {
        "image": item.id,
        "label": result.id,
        "in_use": result.in_use,
        "reviewed_slices": item.slices,
        "conflicting_slices": result.conflicting_slices,
        "ignored_slices": [index for index in changed_slices if index not in item.slices],
    }


def _rasterise_segments(
    site: TargetSite, view: ViewerState, contours: Contours, parameters: SubmissionParameters
) -> Labels:
    """Return the (slices, rows, columns) classes of `contours`. Every non-empty segment must be a label."""
    structures = contours.structures
    if contours.named:
        names = {structure.name for structure in structures}
    else:
        names_by_value: dict[int | None, str] = {info.idx: info.name for info in parameters.label_info}
        names = set(names_by_value.values())
        structures = [
            replace(
                structure, name=names_by_value.get(structure.value, f"value {structure.value}"), value=None
            )
            for structure in structures
        ]
    label_names = [label.name for label in view.labels]
    if missing_names := [name for name in label_names if name not in names]:
        raise InvalidInputError(
            f"The submission has no segment named {', '.join(missing_names)}. Add it, even if it is empty."
        )
    drawn = [structure for structure in structures if structure.sections and structure.name != FRAME_SEGMENT]
    if unknown_names := [structure.name for structure in drawn if structure.name not in label_names]:
        raise InvalidInputError(
            f"This case has no label for the segment {', '.join(unknown_names)}. Delete the segment, or move "
            f"its contour into one of: {', '.join(label_names)}."
        )
    if not drawn:
        return np.zeros(view.classes.shape, dtype=np.uint8)
    named_contours = Contours(drawn, grid=contours.grid)
    scan = load_case_scan(site, view.case.id)
    segmentation = segmentations.create_segmentation(named_contours, scan, view.labels)
    reject_exported_contour(
        site, view.case.id, named_contours, segmentation, scan.grid, accept_automatic=True
    )
    return segmentation.classes
