"""Contours independent of file format: named structures, each a stack of planar regions in LPS space."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from shared.imaging.model.grid import Floats, Grid, apply_affine, compute_box_corners
from shared.imaging.model.regions import BORDER_EPSILON, Mask, Outlines, Pixels, Region

_ON_SLICE_TOLERANCE = 0.2  # in slice spacings; planning systems round positions to 0.1 mm or worse
_MAX_SKIPPED_MM = 15.0


class Section(NamedTuple):
    """One planar region of a structure."""

    height: float  # mm along the plane normal
    region: Region


class ImageKey(NamedTuple):
    """The identifier of one DICOM image."""

    instance_uid: str
    frame_number: int | None  # 1-based; None refers to the whole instance


class _Slab(NamedTuple):
    low: float
    high: float
    region: Region


@dataclass(frozen=True, eq=False)
class Structure:
    """A named 3D region, stored as parallel sections that each represent a slab."""

    name: str
    sections: list[Section]  # sorted by ascending height; empty for an empty structure
    axes: Floats  # 4x4 affine from (u, v, height) to LPS
    thickness: float | None  # of a section, in mm; None if it cannot be derived from the file
    is_thickness_explicit: bool = True  # False if `thickness` is inferred from the section spacing
    value: int | None = None  # voxel value in a label map; None for probability maps and named structures
    frame_of_reference: str | None = None
    # Section height -> slab extent (below, above) in mm. The default is half of `thickness` on each side.
    slab_extents: Mapping[float, tuple[float, float]] = field(default_factory=dict)
    image_keys: frozenset[ImageKey] = frozenset()  # the referenced source images
    source_modality: str | None = None  # modality of the source images
    has_listed_spacing: bool = False  # the file's image references confirm the inferred thickness
    is_exported: bool = False  # its description still has the tag of an sfada export

    @classmethod
    def from_mask(cls, name: str, mask: Mask, grid: Grid, value: int | None = None) -> Self:
        """Create a structure from a (z, y, x) `mask` on `grid`, with one section per nonempty slice."""
        order = [*(axis for axis in range(3) if axis != grid.slice_axis), grid.slice_axis]
        axes = np.eye(4)
        axes[:3, :3], axes[:3, 3] = grid.axes[:, order], grid.origin
        spacing = np.array(grid.spacing)[order]
        planes = np.moveaxis(mask, 2 - grid.slice_axis, 0)
        sections = [
            Section(index * spacing[2], Pixels.from_mask(planes[index], np.zeros(2), spacing[:2]))
            for index in np.flatnonzero(planes.any(axis=(1, 2)))
        ]
        return cls(name, sections, axes, float(spacing[2]), value=value)

    @property
    def volume_ml(self) -> float | None:
        """The volume on the structure's native grid or polygons. None if `thickness` is unknown."""
        if self.thickness is None:
            return None if self.sections else 0.0
        thickness = self.thickness
        return (
            sum(region.area * sum(self._get_extent(height, thickness)) for height, region in self.sections)
            / 1000
        )

    def _get_extent(self, height: float, thickness: float) -> tuple[float, float]:
        return self.slab_extents.get(height, (thickness / 2, thickness / 2))

    def resolve_slabs(self, grid: Grid, is_from_other_image: bool = False) -> Self:
        """Return a copy of the structure with its slab thickness resolved for `grid`.

        Sections on the grid's slices take the slice thickness, unless `is_from_other_image` is true.
        """
        if self.thickness is None or (self._represents_grid_slices(grid) and not is_from_other_image):
            return replace(self, thickness=self.get_thickness(grid), slab_extents={})
        return replace(self, is_thickness_explicit=True)

    def _get_slabs(self, grid: Grid) -> list[_Slab]:
        resolved = self.resolve_slabs(grid)
        extents = (resolved._get_extent(height, resolved.thickness or 0.0) for height, _ in self.sections)
        return [
            _Slab(height - below, height + above, region)
            for (height, region), (below, above) in zip(self.sections, extents, strict=True)
        ]

    def apply_transform(self, transform: Floats) -> Self:
        """Return a copy of the structure, transformed by the 4x4 LPS affine `transform`."""
        return replace(self, axes=transform @ self.axes)

    def _compute_grid_indices(self, section: Section, grid: Grid) -> Floats:
        samples = section.region.samples
        local = np.column_stack([samples, np.full(len(samples), section.height)])
        return apply_affine(np.linalg.inv(grid.affine) @ self.axes, local)

    def is_on_slices(self, grid: Grid) -> bool:
        """Return whether every section is coplanar with a slice of `grid`, within the tolerance."""
        slice_indices = (
            self._compute_grid_indices(section, grid)[:, grid.slice_axis] for section in self.sections
        )
        return all(np.abs(index - np.round(index[0])).max() <= _ON_SLICE_TOLERANCE for index in slice_indices)

    def compute_outside_fraction(self, grid: Grid) -> float:
        """Return the fraction of the structure, from 0 to 1, outside the field of view of `grid`."""
        size = np.array(grid.size)
        outside_fractions = [
            (
                np.abs(self._compute_grid_indices(section, grid) - (size - 1) / 2)
                > size / 2 + _ON_SLICE_TOLERANCE
            )
            .any(axis=1)
            .mean()
            for section in self.sections
        ]
        areas = [section.region.area + 1e-9 for section in self.sections]
        return float(np.average(outside_fractions, weights=areas)) if outside_fractions else 0.0

    def _represents_grid_slices(self, grid: Grid) -> bool:
        """Return whether each section represents exactly one slice of `grid`."""
        return not self.is_thickness_explicit and self.is_on_slices(grid)

    def get_thickness(self, grid: Grid) -> float:
        """Return the section thickness in mm that applies when the structure is rasterised on `grid`."""
        if self.thickness is None or self._represents_grid_slices(grid):
            steps = np.abs(self.axes[:3, 2] @ grid.affine[:3, :3])
            return float(steps.max())
        return self.thickness

    def rasterise(self, grid: Grid) -> Mask:
        """Return the (z, y, x) mask of the voxels of `grid` whose centres are inside the structure."""
        slabs = self._get_slabs(grid)
        if self._represents_grid_slices(grid):  # two sections on one slice are both rasterised
            return self._fill_slabs(slabs, grid)
        for index, (below, above) in enumerate(itertools.pairwise(self.sections)):
            distance = above.height - below.height
            extent = distance - (slabs[index + 1].low - slabs[index].high)
            is_same_slice = bool(self.slab_extents) and distance < 0.25 * extent
            if distance < 1.5 * extent and not is_same_slice:
                middle = (slabs[index].high + slabs[index + 1].low) / 2
                slabs[index] = slabs[index]._replace(high=middle)
                slabs[index + 1] = slabs[index + 1]._replace(low=middle)
        return self._fill_slabs(slabs, grid)

    def find_skipped_slices(self, grid: Grid) -> list[int]:
        """Return the indices of the slices of `grid` between sections that were left for interpolation."""
        section_slabs = self._get_slabs(grid)
        gaps = np.array([above.low - below.high for below, above in itertools.pairwise(section_slabs)])
        thicknesses = np.diff([section.height for section in self.sections]) - gaps
        steps = 1 + np.round(gaps / thicknesses)
        gap_slabs = []
        for index, (below, above) in enumerate(itertools.pairwise(self.sections)):
            step = steps[index]
            is_small_gap = 1 < step <= max(2, _MAX_SKIPPED_MM / thicknesses[index] + 1e-6)
            # Planning systems interpolate polygons across any gap. In a mask, only periodic gaps count.
            is_periodic = np.count_nonzero(steps[max(index - 1, 0) : index + 2] == step) > 1
            if (
                is_small_gap
                and (is_periodic or isinstance(below.region, Outlines))
                and _has_overlap(below, above)
            ):
                gap_slabs.append(_Slab(section_slabs[index].high, section_slabs[index + 1].low, below.region))
        if not gap_slabs:
            return []
        return np.flatnonzero(grid.to_stack(self._fill_slabs(gap_slabs, grid)).any(axis=(1, 2))).tolist()

    def _fill_slabs(self, slabs: Sequence[_Slab], grid: Grid) -> Mask:
        mask = np.zeros(grid.shape, dtype=bool)
        to_local = np.linalg.inv(self.axes) @ grid.affine
        to_index = np.linalg.inv(to_local)
        for low, high, region in slabs:
            lower_bounds, upper_bounds = region.bounds
            box = apply_affine(to_index, compute_box_corners([*lower_bounds, low], [*upper_bounds, high]))
            start = np.clip(np.floor(box.min(axis=0)), 0, grid.size).astype(int)
            stop = np.clip(np.ceil(box.max(axis=0)) + 1, 0, grid.size).astype(int)
            x, y, z = (np.arange(first, last) for first, last in zip(start, stop, strict=True))
            height_row = to_local[2]
            height = (
                height_row[0] * x
                + height_row[1] * y[:, None]
                + (height_row[2] * z + height_row[3])[:, None, None]
            )
            height += BORDER_EPSILON
            index = np.argwhere((height >= low) & (height < high))[:, ::-1] + start
            inside_indices = index[region.contains(apply_affine(to_local, index)[:, :2])]
            mask[inside_indices[:, 2], inside_indices[:, 1], inside_indices[:, 0]] = True
        return mask


def _has_overlap(below: Section, above: Section) -> bool:
    first, second = below.region, above.region
    return bool(first.contains(second.samples).any() or second.contains(first.samples).any())


@dataclass(eq=False)
class Contours:
    """The structures of one contour file, with its references and provenance."""

    structures: list[Structure]
    named: bool = True  # False for a label map, whose structures have values but no names
    grid: Grid | None = None  # the file's native grid; None for DICOM contours
    case_id: str | None = None
    patient_id: str | None = None
    frame_of_reference: str | None = None
    series_uids: frozenset[str] = frozenset()  # the referenced image series
    automatic: bool = False  # the file is an unedited model prediction
    has_unedited_draft: bool = False  # the file also contains an unedited, nonempty draft
    notes: list[str] = field(default_factory=list)
    registrations: list[Registration] = field(default_factory=list)  # supplied with the file
    contour_series_uid: str | None = None  # the contour file's Series Instance UID
    approved: bool = False  # ApprovalStatus is APPROVED
    review_time: str = ""  # YYYYMMDDHHMMSS of the review, or else of the last change; empty if unknown
    model_id: str | None = None  # the model that an exported prediction names
    reviewed_bitmaps: dict[str, str] | None = None  # set only for a partial annotation; see partial_review
    encoding_hint: str | None = None  # why a structure's name may have been decoded wrongly
    field_of_view: Grid | None = (
        None  # of the image that they were drawn on, if it is not the case's reference
    )

    @property
    def image_keys(self) -> frozenset[ImageKey]:
        """The DICOM images that the structures were drawn on."""
        return frozenset().union(*(structure.image_keys for structure in self.structures))

    def exclude_unedited_draft(self, draft: Sequence[Structure]) -> None:
        """Remove `draft` from `structures`, or set `automatic` if no other structure has content.

        `draft` lists the exported structures that are unedited. Adding other structures to the file does not
        make them a manual annotation.
        """
        added = [item for item in self.structures if item not in draft]
        self.automatic = not any(item.sections for item in added)
        if not self.automatic:
            self.structures, self.has_unedited_draft = added, any(item.sections for item in draft)
            names = ", ".join(f'"{item.name}"' for item in draft)
            self.notes.append(f"The model's draft ({names}) is unedited, and was excluded.")


@dataclass(frozen=True, eq=False)
class Registration:
    """One DICOM Spatial Registration: for each frame of reference, its matrix into a common frame."""

    matrices: dict[str, Floats]
    patient_id: str | None = None
    is_automatic: bool = False  # sfada computed it, and it awaits review

    def compute_transform(self, source: str | None, target: str | None) -> Floats | None:
        """Return the 4x4 affine from the frame of reference `source` to `target`.

        Return None if the frames are equal or either is absent from the registration.
        """
        if source == target or source not in self.matrices or target not in self.matrices:
            return None
        return np.asarray(np.linalg.inv(self.matrices[target]) @ self.matrices[source], dtype=np.float64)
