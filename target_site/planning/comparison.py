"""Rasterise an approved structure set for a case, and score the prediction on the image it was drawn on."""

from collections.abc import Sequence

import numpy as np

from shared.core.errors import InvalidInputError
from shared.imaging.model.contours import Contours
from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import Label
from shared.imaging.model.scan import Scan
from shared.imaging.planning.link import PlanningLink
from shared.imaging.planning.renamed_structures import restore_label_names
from shared.imaging.planning.resampling import find_outside_voxels, resample_labels, resample_mask
from shared.learning.config.cases import Labels
from shared.learning.config.options import DEFAULT_TOLERANCE_MM
from shared.learning.data.lesions import find_bounding_box
from shared.learning.evaluation.label_score import LabelScore
from shared.learning.evaluation.metrics import score_label
from shared.service.cases.segmentations import Segmentation, create_segmentation


def compare_with_prediction(
    contours: Contours, mr: Scan, link: PlanningLink | None, labels: Sequence[Label], predicted: Labels
) -> tuple[Segmentation, dict[str, LabelScore]]:
    """Return `contours` on the grid of `mr`, and the score of each label that they review.

    `predicted` is (z, y, x) on that grid. With a `link`, the scores are computed on the CT, so that they
    measure the clinician's edits and not the resampling.
    """
    if link is None:
        approved = _rasterise_approved(contours, mr, labels, predicted)
        return approved, _score_labels(approved, mr.grid, predicted)
    grid, ct_to_mr = link.ct_grid, np.linalg.inv(link.mr_to_ct).astype(np.float64)
    ct = Scan(
        np.broadcast_to(np.int16(0), grid.shape),  # rasterisation reads only the geometry
        grid,
        modality="CT",
        patient_id=mr.patient_id,
        series_uid=link.ct_series_uid,
        frame_of_reference=link.ct_frame_of_reference,
    )
    predicted_on_ct = resample_labels(predicted, mr.grid, grid, link.mr_to_ct)
    approved = _rasterise_approved(contours, ct, labels, predicted_on_ct)
    classes, notes = grid.from_stack(approved.classes), list(approved.notes)
    is_unchanged = np.array_equal(classes, predicted_on_ct)
    mr_classes = predicted if is_unchanged else resample_labels(classes, grid, mr.grid, ct_to_mr)
    if classes.any() and not mr_classes.any():
        raise InvalidInputError("The contours on the planning CT lie outside the MR's field of view.")
    if not is_unchanged and len(outside := find_outside_voxels(classes > 0, grid, mr.grid, ct_to_mr)):
        classes[tuple(outside.T)] = 0  # the model could not have predicted these voxels
        notes.append(f"{len(outside) * grid.voxel_ml:.3g} ml of the contours lie outside the MR.")

    is_reviewed = approved.reviewed.any(axis=0)
    unknown = np.zeros(grid.shape, dtype=bool)
    grid.to_stack(unknown)[~approved.reviewed[:, is_reviewed].all(axis=1)] = True
    if approved.unknown is not None:
        unknown |= grid.from_stack(approved.unknown)
    mr_unknown = resample_mask(unknown, grid, mr.grid, ct_to_mr, outside_value=True) & (mr_classes == 0)
    segmentation = Segmentation(
        labels,
        mr.grid.to_stack(mr_classes),
        np.tile(is_reviewed, (mr.grid.slice_count, 1)),
        [*notes, f"Transferred from the planning CT, series {link.ct_series_uid}."],
        unknown=mr.grid.to_stack(mr_unknown),
    )
    return segmentation, _score_labels(approved, grid, predicted_on_ct)


def _rasterise_approved(
    contours: Contours, scan: Scan, labels: Sequence[Label], predicted: Labels
) -> Segmentation:
    return create_segmentation(restore_label_names(contours, scan, labels, predicted), scan, labels)


def _score_labels(approved: Segmentation, grid: Grid, predicted: Labels) -> dict[str, LabelScore]:
    """Score the (z, y, x) `predicted` wherever `approved` is known."""
    stack = grid.to_stack(predicted)
    box = find_bounding_box((stack | approved.classes) > 0)
    scores = {}
    for index, label in enumerate(approved.labels):
        if approved.reviewed[:, index].any():
            is_known = approved.reviewed[box[0], index, None, None]
            if approved.unknown is not None:
                is_known = is_known & ~approved.unknown[box]
            prediction, truth = ((item[box] == index + 1) & is_known for item in (stack, approved.classes))
            scores[label.name] = score_label(prediction, truth, grid.stack_spacing, DEFAULT_TOLERANCE_MM)
    return scores
