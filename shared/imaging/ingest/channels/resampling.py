"""Combine scans of one patient position into one multi-channel scan, by physical position."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared.imaging.model.grid import Grid, apply_affine
from shared.imaging.model.limits import check_voxel_count
from shared.imaging.model.scan import Scan

MIN_COVERAGE = 0.1  # a channel that covers less of the reference's field of view is omitted
_NOTED_COVERAGE = 0.95
_COVERAGE_SAMPLES_PER_AXIS = 20


def combine_scans(readers: Mapping[str, Callable[[], Scan]]) -> Scan:
    """Read each channel by name, and resample it to the grid of the first, whose metadata the result keeps.

    The scans must share a coordinate system. Only one of them is in memory at its own resolution at a time.
    """
    (reference_name, read_reference), *other_readers = readers.items()
    reference = read_reference()
    check_voxel_count((len(readers), *reference.grid.shape))
    channels, notes = {}, list(reference.notes)
    for name, read_scan in other_readers:
        scan = read_scan()
        notes += [f"{name}: {note}" for note in scan.notes]
        coverage = compute_coverage(scan.grid, reference.grid)
        coverage_text = f"{name} covers {coverage:.0%} of the field of view of {reference_name}"
        if coverage < MIN_COVERAGE:
            notes.append(f"{coverage_text}, and was omitted.")
            continue
        if coverage < _NOTED_COVERAGE:
            notes.append(f"{coverage_text}, and is 0 elsewhere.")
        channels[name] = resample_voxels(scan.voxels, scan.grid, reference.grid)
    return replace(
        reference,
        extra_channels=tuple(channels.values()),
        channel_names=(reference_name, *channels),
        notes=tuple(notes),
    )


def compute_coverage(grid: Grid, reference: Grid) -> float:
    """Return the approximate fraction of the field of view of `reference` that is inside that of `grid`."""
    fractions = (
        np.indices([_COVERAGE_SAMPLES_PER_AXIS] * 3).reshape(3, -1).T + 0.5
    ) / _COVERAGE_SAMPLES_PER_AXIS
    indices = apply_affine(np.linalg.inv(grid.affine) @ reference.affine, fractions * reference.size - 0.5)
    return float(((indices >= -0.5) & (indices <= np.array(grid.size) - 0.5)).all(axis=1).mean())


def resample_voxels(voxels: NDArray[Any], grid: Grid, output_grid: Grid) -> NDArray[Any]:
    """Interpolate (z, y, x) `voxels` linearly from `grid` to `output_grid`, in their own type; 0 outside."""
    if grid.matches(output_grid):
        return voxels
    import SimpleITK  # imported on demand, because it is large and most imports do not resample

    image = SimpleITK.GetImageFromArray(voxels)
    image.SetOrigin(grid.origin)
    image.SetSpacing(grid.spacing)
    image.SetDirection(grid.direction)
    resampled: NDArray[Any] = SimpleITK.GetArrayFromImage(
        SimpleITK.Resample(
            image,
            size=output_grid.size,  # type: ignore[arg-type]  # SimpleITK annotates this sequence as int
            outputOrigin=output_grid.origin,
            outputSpacing=output_grid.spacing,
            outputDirection=output_grid.direction,
            interpolator=SimpleITK.sitkLinear,
            outputPixelType=SimpleITK.sitkFloat32,
        )
    )
    return resampled if voxels.dtype.kind == "f" else np.rint(resampled, out=resampled).astype(voxels.dtype)
