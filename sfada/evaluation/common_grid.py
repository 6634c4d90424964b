"""Rasterise a prediction and its ground truth on one grid, aligned by physical position."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sfada.evaluation.unknown_voxels import UnknownVoxels
from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.files.file_index import get_filesystem_root
from shared.imaging.ingest.alignment import align_matched_structures, align_structures
from shared.imaging.ingest.mask_geometry import check_mask_geometry
from shared.imaging.ingest.matching import StructuresByLabel, list_structures
from shared.imaging.ingest.readers import read_scan
from shared.imaging.model.contours import Contours, Structure
from shared.imaging.model.grid import Grid, apply_affine, compute_box_corners
from shared.imaging.model.labels import Label
from shared.imaging.model.limits import check_voxel_count
from shared.imaging.model.regions import Mask, Pixels
from shared.imaging.model.scan import Scan

_OUTLINE_PIXEL_MM = 0.5
_UNKNOWN_THICKNESS_MM = 1.0


@dataclass(frozen=True)
class MatchedContours:
    """The contours of one file, and its structures by label index."""

    contours: Contours
    structures: StructuresByLabel
    unmatched_lesions: Sequence[Structure] = ()

    def align_to_scan(self, scan: Scan) -> MatchedContours:
        """Return a copy whose structures are in the frame of reference of `scan`."""
        structures, _ = align_matched_structures(self.contours, self.structures, scan)
        lesions = []
        for lesion in self.unmatched_lesions:
            with suppress(SfadaError):  # as in an import, a lesion of another image is ignored
                lesions += align_structures(self.contours, [lesion], scan)[0]
        return replace(self, structures=structures, unmatched_lesions=lesions)

    def rasterise_masks(self, grid: Grid, label_count: int) -> list[Mask]:
        """Return one (z, y, x) mask on `grid` for each label."""
        masks = [np.zeros(grid.shape, bool) for _ in range(label_count)]
        for index, structures in self.structures.items():
            for structure in structures:
                masks[index] |= structure.rasterise(grid)
        return masks


@dataclass(frozen=True)
class CommonGrid:
    """The (z, y, x) masks of one case on `grid`."""

    grid: Grid
    prediction: list[Mask]  # one for each label; named structures may overlap
    truth: list[Mask]
    unknown: UnknownVoxels
    notes: list[str]


def rasterise_on_common_grid(
    prediction: MatchedContours, truth: MatchedContours, labels: Sequence[Label], image: Path | None
) -> CommonGrid:
    """Rasterise both files on the ground truth's voxel lattice.

    DICOM contours have no lattice, so that of `image` is used, or else that of the prediction.
    """
    notes = []
    lattice, image_grid = truth.contours.grid, None
    if image and not (lattice and prediction.contours.grid):
        scan = read_scan(image, root=get_filesystem_root(image))
        prediction, truth = prediction.align_to_scan(scan), truth.align_to_scan(scan)
        lattice, image_grid = lattice or scan.grid, scan.grid
    else:
        _check_position(prediction, truth)
        lattice = lattice or prediction.contours.grid
    structures = [
        item
        for matched in (truth, prediction)
        for item in list_structures(matched.structures)
        if item.sections
    ]
    if lattice is None:
        lattice = _derive_lattice(structures)
        size = " x ".join(f"{step:.3g}" for step in lattice.spacing)
        notes.append(f"Neither file has a grid and there is no image; scored on voxels of {size} mm.")
    elif prediction.contours.grid and not prediction.contours.grid.matches(lattice):
        notes.append("The prediction is on another grid than the truth, and was aligned by position.")
    if prediction.contours.grid and not (lattice.has_spacing and prediction.contours.grid.has_spacing):
        check_mask_geometry(prediction.contours.grid, lattice)
    grid = _compute_enclosing_grid(structures, lattice) if lattice.has_spacing else lattice
    truth_masks = truth.rasterise_masks(grid, len(labels))
    unknown = UnknownVoxels(grid, truth_masks)
    if not truth.contours.automatic:
        unknown.add_skipped_slices(truth.structures, truth.contours.named)
    for lesion in truth.unmatched_lesions:
        unknown.add_unmatched_lesion(lesion)
    if truth.contours.reviewed_bitmaps is not None:
        candidate_grids = filter(None, (image_grid, truth.contours.grid, prediction.contours.grid))
        unknown.add_unreviewed_slices(truth.contours, labels, list(candidate_grids))
    predicted_masks = prediction.rasterise_masks(grid, len(labels))
    return CommonGrid(grid, predicted_masks, truth_masks, unknown, notes + unknown.notes)


def _check_position(prediction: MatchedContours, truth: MatchedContours) -> None:
    predicted_contours, true_contours = prediction.contours, truth.contours
    if predicted_contours.frame_of_reference and true_contours.frame_of_reference not in (
        None,
        predicted_contours.frame_of_reference,
    ):
        raise InvalidInputError(
            "The prediction and the truth were drawn in different frames of reference. "
            "Score against a data set directory with the image, and the registration beside the contours."
        )
    # The larger label map's grid substitutes for the image's. Files with named structures are often cropped.
    larger, smaller = sorted((truth, prediction), key=_compute_field_of_view_ml, reverse=True)
    if (grid := larger.contours.grid) and not larger.contours.named:
        smaller.align_to_scan(Scan(np.broadcast_to(0, grid.shape), grid))


def _compute_field_of_view_ml(matched: MatchedContours) -> float:
    grid = matched.contours.grid
    return grid.voxel_ml * float(np.prod(grid.size)) if grid else 0.0


def _derive_lattice(structures: list[Structure]) -> Grid:
    """Return a one-voxel grid that is aligned with the pixels and planes of the first structure."""
    if not structures:
        return Grid.from_affine((1, 1, 1), np.eye(4))
    structure = structures[0]
    height, region = structure.sections[0]
    pixel_spacing = region.spacing if isinstance(region, Pixels) else np.full(2, _OUTLINE_PIXEL_MM)
    local = np.diag([*pixel_spacing, structure.thickness or _UNKNOWN_THICKNESS_MM, 1.0])
    local[:3, 3] = [*(region.bounds[0] + pixel_spacing / 2), height]
    return Grid.from_affine((1, 1, 1), structure.axes @ local, slice_axis=2)


def _compute_enclosing_grid(structures: Collection[Structure], lattice: Grid) -> Grid:
    """Crop or extend `lattice` to contain `structures`, including those outside a cropped truth."""
    corners = []
    for structure in structures:
        to_index, margin_mm = np.linalg.inv(lattice.affine) @ structure.axes, structure.thickness or 0.0
        for height, region in structure.sections:
            low, high = region.bounds
            corners.append(
                apply_affine(
                    to_index, compute_box_corners([*low, height - margin_mm], [*high, height + margin_mm])
                )
            )
    indices = np.concatenate(corners or [np.zeros((1, 3))])
    first, last = np.floor(indices.min(axis=0)), np.ceil(indices.max(axis=0))
    size = tuple(int(count) for count in last - first + 1)
    check_voxel_count(size)
    affine = lattice.affine
    affine[:3, 3] = apply_affine(affine, first)
    return Grid.from_affine(size, affine, lattice.slice_axis)
