"""Reduced-resolution images, and the similarity of an MR image and a CT under a rigid transform."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import SimpleITK
from numpy.typing import NDArray
from scipy import ndimage

from shared.imaging.model.grid import Floats, Grid, apply_affine
from shared.imaging.model.regions import Mask

CT_RANGE_HU = (-1000.0, 1500.0)
AIR_THRESHOLD_HU = -600.0
_CT_BIN_EDGES_HU = np.array([-800, -600, -300, -150, -70, -20, 10, 30, 50, 80, 150, 300, 600, 1000])
_MR_BIN_COUNT = 16
_BODY_THRESHOLD = 0.12  # of the MR's 99th percentile
_MIN_SAMPLE_COUNT = 200


@dataclass(frozen=True, eq=False)
class ReducedImage:
    """A float32 (z, y, x) image at the resolution of one registration level."""

    voxels: NDArray[np.float32]
    grid: Grid

    @classmethod
    def from_voxels(cls, voxels: NDArray[np.generic], grid: Grid, spacing_mm: float) -> Self:
        """Average blocks of `voxels` whose sides are as close as possible to `spacing_mm`."""
        factors = np.clip(np.round(spacing_mm / np.array(grid.spacing)), 1, grid.size).astype(int)
        size = np.array(grid.size) // factors
        reduced = np.zeros(size[::-1], dtype=np.float32)
        for x, y, z in np.ndindex(*factors):
            part = voxels[z :: factors[2], y :: factors[1], x :: factors[0]]
            reduced += part[: size[2], : size[1], : size[0]]
        reduced /= factors.prod()
        affine = grid.affine @ np.diag([*factors, 1])
        affine[:3, 3] = apply_affine(grid.affine, (factors - 1) / 2)
        return cls(reduced, Grid.from_affine(tuple(size), affine, grid.slice_axis))

    def reduce_to(self, spacing_mm: float) -> Self:
        """Return the image at a coarser spacing."""
        return self.from_voxels(self.voxels, self.grid, spacing_mm)

    def locate_voxels(self, mask: Mask) -> Floats:
        """Return the (n, 3) LPS centres of the voxels of `mask`."""
        return apply_affine(self.grid.affine, np.argwhere(mask)[:, ::-1])

    def interpolate_at(self, points: Floats) -> NDArray[np.float32]:
        """Return the values at the (n, 3) LPS `points`, which are NaN outside the image."""
        indices = apply_affine(np.linalg.inv(self.grid.affine), points).T[::-1]
        return np.asarray(ndimage.map_coordinates(self.voxels, indices, order=1, cval=np.nan))

    @cached_property
    def itk_image(self) -> SimpleITK.Image:
        image = SimpleITK.GetImageFromArray(self.voxels)
        image.SetSpacing(self.grid.spacing)
        image.SetOrigin(self.grid.origin)
        image.SetDirection(self.grid.direction)
        return image


class Similarity(NamedTuple):
    """How well the MR's samples agree with the CT under one transform."""

    mutual_information: float  # in nats, over the samples inside the CT
    overlap_fraction: float  # of the samples, inside the CT's field of view
    air_fraction: float  # of the brighter half of those, where the CT has air


@dataclass(frozen=True, eq=False)
class BodySamples:
    """Points inside the body in an MR image. Without the background, an outline alone never matches."""

    points: Floats  # (n, 3) LPS
    bins: NDArray[np.intp]  # the quantile bin of each point's intensity

    @classmethod
    def from_image(cls, mr: ReducedImage, max_count: int) -> Self:
        """Draw at most `max_count` points, with a fixed seed. There are none in a constant image."""
        low, high = np.percentile(mr.voxels, [1, 99])
        is_bright = mr.voxels > low + _BODY_THRESHOLD * (high - low)
        # Holes are filled within each slice, so that bone and airways count as body.
        in_plane = np.expand_dims(np.ones((3, 3), dtype=bool), 2 - mr.grid.slice_axis)
        body = ndimage.binary_fill_holes(ndimage.binary_closing(is_bright, in_plane), in_plane) | is_bright
        points, values = mr.locate_voxels(body), mr.voxels[body]
        selected = np.sort(np.random.default_rng(0).permutation(len(values))[:max_count])
        ranks = np.searchsorted(np.sort(values[selected]), values[selected])
        return cls(points[selected], ranks * _MR_BIN_COUNT // max(len(selected), 1))

    @property
    def is_sufficient(self) -> bool:
        """Whether there are enough points to estimate mutual information."""
        return len(self.points) >= _MIN_SAMPLE_COUNT

    def compare_with(self, ct: ReducedImage, mr_to_ct: Floats) -> Similarity:
        """Return the similarity to `ct`, in Hounsfield units, under the 4x4 LPS affine `mr_to_ct`."""
        values = ct.interpolate_at(apply_affine(mr_to_ct, self.points))
        is_inside = ~np.isnan(values)
        values, bins = values[is_inside], self.bins[is_inside]
        if len(values) < _MIN_SAMPLE_COUNT:
            return Similarity(0.0, float(is_inside.mean()), 1.0)
        ct_bin_count = len(_CT_BIN_EDGES_HU) + 1
        joint_bins = bins * ct_bin_count + np.searchsorted(_CT_BIN_EDGES_HU, values)
        joint = np.bincount(joint_bins, minlength=_MR_BIN_COUNT * ct_bin_count).reshape(_MR_BIN_COUNT, -1)
        marginal_entropy = _compute_entropy(joint.sum(axis=0)) + _compute_entropy(joint.sum(axis=1))
        is_air = values[bins >= np.median(bins)] < AIR_THRESHOLD_HU
        return Similarity(
            marginal_entropy - _compute_entropy(joint), float(is_inside.mean()), float(is_air.mean())
        )


def _compute_entropy(counts: NDArray[np.intp]) -> float:
    """Return the entropy of a histogram in nats, with the Miller-Madow correction for few samples."""
    probabilities = counts[counts > 0] / counts.sum()
    return float(-(probabilities * np.log(probabilities)).sum() + (len(probabilities) - 1) / 2 / counts.sum())
