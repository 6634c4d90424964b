"""Register an MR image to a CT rigidly, by Mattes mutual information at reduced resolution."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import SimpleITK

from shared.imaging.model.grid import Floats
from shared.imaging.model.scan import Scan
from shared.imaging.planning.quality_check import (
    MIN_OVERLAP_FRACTION,
    RegistrationError,
    RegistrationQuality,
    check_quality,
    measure_quality,
)
from shared.imaging.planning.similarity import AIR_THRESHOLD_HU, CT_RANGE_HU, BodySamples, ReducedImage


class _Level(NamedTuple):
    spacing_mm: float
    sample_count: int
    first_step_mm: float
    last_step_mm: float


_COARSE = _Level(6.0, 4000, 4.0, 0.25)
_FINE = _Level(2.0, 50000, 0.75, 0.05)
_MAX_ITERATION_COUNT = 80
# Converts radians to millimetres. ITK's estimate uses the image's corners, and slows the rotations tenfold.
_ROTATION_RADIUS_MM = 40.0
_SEARCH_STEP_MM = 6.0
_START_COUNT = 3
_MIN_START_DISTANCE_MM = 15.0


def register_rigidly(mr: Scan, ct: Scan) -> Floats:
    """Return the 4x4 LPS affine from `mr` to `ct`. Raise `RegistrationError` if it fails the quality check.

    The result is deterministic, and independent of the offset between the two frames of reference.
    """
    mr_to_ct, quality = estimate_transform(mr, ct)
    check_quality(quality)
    return mr_to_ct


def estimate_transform(mr: Scan, ct: Scan) -> tuple[Floats, RegistrationQuality]:
    """Return the best 4x4 LPS affine from `mr` to `ct`, with its unchecked quality."""
    fine_mr, fine_ct = (
        ReducedImage.from_voxels(scan.voxels, scan.grid, _FINE.spacing_mm) for scan in (mr, ct)
    )
    np.minimum(fine_mr.voxels, np.percentile(fine_mr.voxels, 99.5), out=fine_mr.voxels)
    np.clip(fine_ct.voxels, *CT_RANGE_HU, out=fine_ct.voxels)
    coarse_mr, coarse_ct = fine_mr.reduce_to(_COARSE.spacing_mm), fine_ct.reduce_to(_COARSE.spacing_mm)
    coarse_samples = BodySamples.from_image(coarse_mr, _COARSE.sample_count)
    fine_samples = BodySamples.from_image(fine_mr, _FINE.sample_count)
    if not coarse_samples.is_sufficient or not fine_samples.is_sufficient:
        raise RegistrationError.from_cause("the MR image shows too little anatomy")
    centre = fine_samples.points.mean(axis=0)
    candidates = [
        _optimise_transform(coarse_mr, coarse_ct, start, centre, _COARSE)
        for start in _find_starts(coarse_samples, coarse_ct)
    ]
    if not candidates:
        raise RegistrationError.from_cause(
            f"the CT's field of view cannot contain {MIN_OVERLAP_FRACTION:.0%} of the MR's anatomy"
        )
    best = max(candidates, key=lambda matrix: _score_transform(fine_samples, fine_ct, matrix))
    mr_to_ct = np.round(_optimise_transform(fine_mr, fine_ct, best, centre, _FINE), 7) + 0.0
    return mr_to_ct, measure_quality(fine_samples, fine_ct, mr_to_ct)


def _score_transform(samples: BodySamples, ct: ReducedImage, mr_to_ct: Floats) -> float:
    similarity = samples.compare_with(ct, mr_to_ct)
    return similarity.mutual_information if similarity.overlap_fraction >= MIN_OVERLAP_FRACTION else -np.inf


def _find_starts(samples: BodySamples, ct: ReducedImage) -> list[Floats]:
    """Return the best translations along the CT's whole length, each centred on the CT's body there.

    A planning CT is several times longer than the MR's slab, so the image centres are no usable start.
    """
    ct_points = ct.locate_voxels(ct.voxels > AIR_THRESHOLD_HU / 2)
    mr_centre, heights = np.median(samples.points, axis=0), samples.points[:, 2]
    scored_starts = []
    for height in np.arange(ct.grid.corners[:, 2].min(), ct.grid.corners[:, 2].max(), _SEARCH_STEP_MM):
        mr_heights = ct_points[:, 2] - height + mr_centre[2]
        slab = ct_points[(mr_heights >= heights.min()) & (mr_heights <= heights.max())]
        if len(slab):
            start = np.eye(4)
            start[:3, 3] = np.array([*np.median(slab[:, :2], axis=0), height]) - mr_centre
            scored_starts.append((_score_transform(samples, ct, start), start))
    starts: list[Floats] = []
    for score, start in sorted(scored_starts, key=lambda pair: -pair[0]):
        if score > -np.inf and all(abs(start[2, 3] - item[2, 3]) > _MIN_START_DISTANCE_MM for item in starts):
            starts.append(start)
    return starts[:_START_COUNT]


def _optimise_transform(
    mr: ReducedImage, ct: ReducedImage, start: Floats, centre: Floats, level: _Level
) -> Floats:
    """Refine the affine `start`, with rotations about the MR point `centre`."""
    transform = SimpleITK.Euler3DTransform()
    transform.SetCenter(centre.tolist())
    transform.SetMatrix(start[:3, :3].ravel().tolist())
    transform.SetTranslation((start[:3, :3] @ centre + start[:3, 3] - centre).tolist())
    method = SimpleITK.ImageRegistrationMethod()
    # With one work unit, the metric's sums have one order on every machine.
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(numberOfHistogramBins=40)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1.0, level.sample_count / mr.voxels.size), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(SimpleITK.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        level.first_step_mm, level.last_step_mm, _MAX_ITERATION_COUNT, 0.75, gradientMagnitudeTolerance=1e-9
    )
    method.SetOptimizerScales([_ROTATION_RADIUS_MM**2] * 3 + [1.0] * 3)
    method.SetInitialTransform(transform, inPlace=True)
    # ITK raises if the images stop overlapping or one is constant. The quality check rejects that result.
    with suppress(RuntimeError):
        method.Execute(mr.itk_image, ct.itk_image)  # ITK's transform maps fixed to moving points
    matrix = np.eye(4)
    matrix[:3, :3] = np.reshape(transform.GetMatrix(), (3, 3))
    matrix[:3, 3] = transform.TransformPoint((0.0, 0.0, 0.0))
    return matrix
