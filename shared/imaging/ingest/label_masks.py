"""Rasterise aligned structures into one class array, and record the unreviewed slices and voxels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import affine_transform

from shared.core.errors import InvalidInputError
from shared.imaging.ingest.matching import StructuresByLabel, format_names, list_structures, match_labels
from shared.imaging.model.contours import Contours, Structure
from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import Label
from shared.imaging.model.partial_review import get_listed_slices
from shared.imaging.model.regions import Mask


@dataclass(eq=False)
class RasterisedLabels:
    """The class of each voxel on a grid, with the review state and notes for the import report."""

    classes: NDArray[np.uint8]  # (z, y, x); i + 1 for labels[i]
    reviewed: NDArray[np.bool_]  # (slices, labels)
    notes: list[str]
    unknown: Mask | None = None  # (z, y, x); voxels that are neither a label nor background

    def compute_volumes_ml(self, grid: Grid, labels: Sequence[Label]) -> dict[str, float]:
        """Return the volume of each label of `count_voxels`, or no entries if `grid` has no spacing."""
        counts = self.count_voxels(grid, labels) if grid.has_spacing else {}
        return {name: round(count * grid.voxel_ml, 6) for name, count in counts.items()}

    def count_voxels(self, grid: Grid, labels: Sequence[Label]) -> dict[str, int]:
        """Return the size of each reviewed label on its reviewed slices, which is what an import stores."""
        stack = grid.to_stack(self.classes)
        return {
            label.name: int(np.count_nonzero(stack[reviewed] == value))
            for value, (label, reviewed) in enumerate(zip(labels, self.reviewed.T, strict=True), start=1)
            if reviewed.any()
        }

    def add_unknown(self, mask: Mask) -> None:
        """Mark the voxels of `mask` that have no label as unknown."""
        if (unlabelled := mask & (self.classes == 0)).any():
            self.unknown = unlabelled if self.unknown is None else self.unknown | unlabelled


def describe_skipped_slices(structure: Structure, gaps: Sequence[int]) -> str:
    """Return the import note for the 0-based slice indices `gaps` that `structure` skips."""
    numbers = ", ".join(str(index + 1) for index in gaps)
    return f'"{structure.name}" skips slices {numbers} (counted from 1); they stay unknown.'


def rasterise_labels(
    contours: Contours, matched: StructuresByLabel, grid: Grid, labels: Sequence[Label]
) -> RasterisedLabels:
    """Return each label as the union of its `matched` structures, which are in the grid's coordinates."""
    reviewed = np.full((grid.slice_count, len(labels)), not contours.named)
    rasterised = RasterisedLabels(np.zeros(grid.shape, dtype=np.uint8), reviewed, [])
    voxel_counts = np.zeros(len(labels) + 1, dtype=np.intp)
    for index, structures in sorted(matched.items()):
        mask = _rasterise_union(structures, grid, rasterised.notes)
        if len(structures) > 1:
            rasterised.notes.append(f'"{labels[index].name}" is the union of {format_names(structures)}.')
        overlap_counts = np.bincount(rasterised.classes[mask], minlength=len(voxel_counts))
        # A label that encloses an earlier one must not erase it, or that one would train as absent.
        for enclosed in np.flatnonzero((overlap_counts == voxel_counts) & (voxel_counts > 0)).tolist():
            mask &= rasterised.classes != enclosed
            overlap_counts[enclosed] = 0
            rasterised.notes.append(
                f'"{labels[index].name}" encloses "{labels[enclosed - 1].name}", which keeps its voxels.'
            )
        if overlap := overlap_counts[1:].sum():
            rasterised.notes.append(
                f'"{labels[index].name}" takes {overlap} voxels from labels listed before it.'
            )
        rasterised.classes[mask] = index + 1
        voxel_counts[1:] -= overlap_counts[1:]
        voxel_counts[index + 1] = np.count_nonzero(mask)
        reviewed[:, index] = voxel_counts[index + 1] > 0 or not any(item.sections for item in structures)
    if not voxel_counts.any() and any(item.sections for item in list_structures(matched)):
        raise InvalidInputError(
            "The contours are too small or thin to cover the centre of any voxel of this image."
        )
    if not contours.automatic:
        _mark_skipped_slices(rasterised, matched, grid, contours.named)
    return rasterised


def rasterise_on_native_grid(contours: Contours, grid: Grid, labels: Sequence[Label]) -> RasterisedLabels:
    """Rasterise `contours` without alignment on `grid`, which is the native grid of their file."""
    return rasterise_labels(contours, match_labels(contours, labels), grid, labels)


def restrict_to_reviewed(
    rasterised: RasterisedLabels, contours: Contours, labels: Sequence[Label], grid: Grid
) -> None:
    """If `contours` is partial, mark its unlisted slices as unreviewed in `rasterised`, in place.

    On an unlisted slice with a contour, the contour is kept and the other voxels are unknown. So are the
    voxels outside the field of view that the contours were drawn on.
    """
    if contours.field_of_view:
        _restrict_to_field_of_view(rasterised, contours.field_of_view, grid)
    if contours.reviewed_bitmaps is None:
        return
    stack = grid.to_stack(rasterised.classes)
    unknown = np.zeros(grid.shape, dtype=bool)
    for index, label in enumerate(labels):
        is_listed = get_listed_slices(contours, label, grid)
        has_contour = (stack == index + 1).any(axis=(1, 2))
        rasterised.reviewed[:, index] &= is_listed | has_contour
        grid.to_stack(unknown)[has_contour & ~is_listed] = True
    rasterised.add_unknown(unknown)
    rasterised.notes.append("The file is a partial annotation. Its unreviewed slices stay unknown.")


def _restrict_to_field_of_view(rasterised: RasterisedLabels, field_of_view: Grid, grid: Grid) -> None:
    zyx = [2, 1, 0, 3]
    transform = (np.linalg.inv(field_of_view.affine) @ grid.affine)[zyx][:, zyx]
    is_inside = affine_transform(
        np.ones(field_of_view.shape, bool), transform, output_shape=grid.shape, order=0, mode="grid-constant"
    )
    has_inside_voxels = grid.to_stack(is_inside).any(axis=(1, 2))
    rasterised.reviewed &= has_inside_voxels[:, None]
    grid.to_stack(is_inside)[~has_inside_voxels] = True  # unreviewed slices need no unknown voxels
    rasterised.add_unknown(~is_inside)


def mark_unmatched_lesion(rasterised: RasterisedLabels, structure: Structure, grid: Grid) -> None:
    """Make the unlabelled voxels of `structure` unknown, and add a note that names it."""
    mask = structure.rasterise(grid)
    unlabelled_count = np.count_nonzero(mask & (rasterised.classes == 0))
    if unlabelled_count:
        volume = (
            f"{unlabelled_count * grid.voxel_ml:.3g} ml" if grid.has_spacing else f"{unlabelled_count} pixels"
        )
        rasterised.notes.append(
            f'"{structure.name}" looks like a tumour but matches no label, so its {volume} outside the '
            "labels are unknown, not background. To learn from it, add its name to a label as an alias."
        )
    elif mask.any():
        rasterised.notes.append(f'"{structure.name}" is a sum or a copy of the labels, and adds no voxels.')
    else:
        rasterised.notes.append(f'"{structure.name}" looks like a tumour but covers no voxel of this image.')
    # The structure continues through the slices that it skips, within its in-plane extent.
    stack = grid.to_stack(mask)
    stack[structure.find_skipped_slices(grid)] |= stack.any(axis=0)
    rasterised.add_unknown(mask)


def _rasterise_union(structures: list[Structure], grid: Grid, notes: list[str]) -> Mask:
    union = np.zeros(grid.shape, dtype=bool)
    for structure in structures:
        mask = structure.rasterise(grid)
        if structure.sections and not mask.any():
            notes.append(f'"{structure.name}" covers no voxel centre of this image, and stays unknown.')
        union |= mask
    return union


def _mark_skipped_slices(
    rasterised: RasterisedLabels, matched: StructuresByLabel, grid: Grid, is_named: bool
) -> None:
    stack = grid.to_stack(rasterised.classes)
    for label_index, structures in sorted(matched.items()):
        for structure in structures:
            gaps = [
                index for index in structure.find_skipped_slices(grid) if is_named or not stack[index].any()
            ]
            if not gaps:
                continue
            rasterised.notes.append(describe_skipped_slices(structure, gaps))
            # Where another structure of the label is drawn, that contour stays and the rest is unknown.
            drawn_gaps = [
                index for index in gaps if len(structures) > 1 and (stack[index] == label_index + 1).any()
            ]
            rasterised.reviewed[[index for index in gaps if index not in drawn_gaps], label_index] = False
            if drawn_gaps:
                mask = np.zeros(grid.shape, dtype=bool)
                grid.to_stack(mask)[drawn_gaps] = True
                rasterised.add_unknown(mask)
