"""Dice and surface distances between two masks, as defined by MedPy's `dc`, `hd95`, `asd` and `assd`.

Distances involve only surface voxels, so a k-d tree over them replaces two distance transforms of the whole
scan. The cost depends on the surface size and not on the distance between components.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from shared.learning.config.cases import Mask
from shared.learning.data.lesions import MIN_LESION_ML, count_lesions, find_bounding_box
from shared.learning.evaluation.label_score import LabelScore
from shared.learning.evaluation.verdict import compute_dice_from_counts

_DISTANCE_EPSILON_MM = 1e-4  # covers spacings that a header stored as 32-bit floats


@dataclass(frozen=True)
class Scores:
    """Overlap and surface metrics. The distances are None if exactly one mask is empty."""

    dice: float
    hd95_mm: float | None
    asd_mm: float | None
    surface_dice: float
    assd_mm: float | None


def compute_dice(prediction: Mask, truth: Mask) -> float:
    """Return the Dice coefficient of two masks of equal shape. Two empty masks score 1."""
    if prediction.shape != truth.shape:
        raise ValueError(f"The masks differ in shape: {prediction.shape} and {truth.shape}.")
    total = np.count_nonzero(prediction) + np.count_nonzero(truth)
    return compute_dice_from_counts(int(np.count_nonzero(np.logical_and(prediction, truth))), int(total))


def score_masks(prediction: Mask, truth: Mask, spacing: Sequence[float], tolerance_mm: float = 0.0) -> Scores:
    """Compute Dice and the surface metrics. `spacing` is in mm, in array order.

    HD95 and ASSD pool both directions, and ASD runs from prediction to truth. Surface Dice is the fraction of
    both masks' surface voxels that lie within `tolerance_mm` of the other surface.
    """
    if len(spacing) != truth.ndim:
        raise ValueError(f"The masks have {truth.ndim} axes, but the spacing has {len(spacing)}.")
    dice = compute_dice(prediction, truth)
    if not (prediction.any() and truth.any()):
        distance = 0.0 if dice == 1 else None
        return Scores(dice, distance, distance, dice, distance)
    predicted_surface = _find_surface_points(prediction, spacing)
    true_surface = _find_surface_points(truth, spacing)
    to_truth = _compute_nearest_distances(predicted_surface, true_surface)
    to_prediction = _compute_nearest_distances(true_surface, predicted_surface)
    distances = np.concatenate([to_truth, to_prediction])
    surface_dice = np.mean(distances <= tolerance_mm + _DISTANCE_EPSILON_MM)
    hd95_mm = float(np.percentile(distances, 95))
    return Scores(dice, hd95_mm, float(to_truth.mean()), float(surface_dice), float(distances.mean()))


def score_label(
    prediction: Mask,
    truth: Mask,
    spacing: Sequence[float],
    tolerance_mm: float,
    min_lesion_ml: float = MIN_LESION_ML,
) -> LabelScore:
    """Compute every metric for two (slices, rows, columns) masks. `spacing` is in mm.

    With one slice the surfaces are 2D outlines, because in 3D every pixel would be on the surface.
    """
    voxel_ml = math.prod(spacing) / 1000
    if len(truth) == 1:
        scores = score_masks(prediction[0], truth[0], spacing[1:], tolerance_mm)
    else:
        scores = score_masks(prediction, truth, spacing, tolerance_mm)
    return LabelScore(
        **asdict(scores),
        **asdict(count_lesions(prediction, truth, spacing, min_lesion_ml)),
        added_path_mm=compute_added_path(prediction, truth, spacing, tolerance_mm),
        truth_ml=int(np.count_nonzero(truth)) * voxel_ml,
        predicted_ml=int(np.count_nonzero(prediction)) * voxel_ml,
    )


def compute_added_path(prediction: Mask, truth: Mask, spacing: Sequence[float], tolerance_mm: float) -> float:
    """Return the length in mm of true outline farther than `tolerance_mm` from the predicted outline.

    The masks are (slices, rows, columns), and distances are within a slice. An outline consists of the pixel
    edges between the mask and the background, each located at its midpoint.
    """
    added_path_mm = 0.0
    for index in np.flatnonzero(truth.any(axis=(1, 2))):
        midpoints, lengths = _find_outline_edges(truth[index], spacing[1:])
        if prediction[index].any():
            predicted_midpoints, _ = _find_outline_edges(prediction[index], spacing[1:])
            distances = _compute_nearest_distances(midpoints, predicted_midpoints)
            lengths = lengths[distances > tolerance_mm + _DISTANCE_EPSILON_MM]
        added_path_mm += float(lengths.sum())
    return added_path_mm


def _find_outline_edges(
    mask: Mask, spacing: Sequence[float]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the midpoints and lengths, in mm, of the outline edges of a non-empty 2D mask."""
    cropped, origin = _crop_to_content(mask)
    padded = np.pad(cropped, 1)
    midpoints, lengths = [], []
    for axis in range(2):
        indices = np.argwhere(np.diff(padded, axis=axis)) + np.eye(2)[axis] / 2
        midpoints.append((indices - 1 + origin) * spacing)
        lengths.append(np.full(len(indices), spacing[1 - axis], np.float64))
    return np.concatenate(midpoints), np.concatenate(lengths)


def _find_surface_points(mask: Mask, spacing: Sequence[float]) -> NDArray[np.float64]:
    """Return the positions in mm of the mask minus its face-connected erosion, with zero padding."""
    cropped, origin = _crop_to_content(mask)
    padded = np.pad(cropped.astype(bool, copy=False), 1)
    # In the flattened array, each axis has a constant stride.
    flat = padded.ravel()
    interior = flat.copy()
    for axis in range(padded.ndim):
        stride = int(np.prod(padded.shape[axis + 1 :]))
        interior[stride:] &= flat[:-stride]
        interior[:-stride] &= flat[stride:]
    indices = np.unravel_index(np.flatnonzero(flat ^ interior), padded.shape)
    return np.asarray((np.column_stack(indices) - 1 + origin) * spacing, np.float64)


def _crop_to_content(mask: Mask) -> tuple[Mask, list[int]]:
    """Return `mask` cropped to its bounding box, and the box's origin."""
    box = find_bounding_box(mask)
    return mask[box], [int(axis_range.start) for axis_range in box]


def _compute_nearest_distances(
    points: NDArray[np.float64], targets: NDArray[np.float64]
) -> NDArray[np.float64]:
    tree = KDTree(targets, leafsize=32, balanced_tree=False, compact_nodes=False)
    return np.asarray(tree.query(points)[0])
