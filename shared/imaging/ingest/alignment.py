"""Align contours with a scan by physical position, and reject those that belong to another image."""

from collections.abc import Sequence

import numpy as np

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.dicom.registration import REGISTRATION_HINT
from shared.imaging.ingest.label_masks import (
    RasterisedLabels,
    mark_unmatched_lesion,
    rasterise_labels,
    restrict_to_reviewed,
)
from shared.imaging.ingest.mask_geometry import check_mask_geometry
from shared.imaging.ingest.matching import (
    StructuresByLabel,
    find_unmatched_lesions,
    format_names,
    list_structures,
    match_labels,
)
from shared.imaging.model.contours import Contours, Registration, Structure
from shared.imaging.model.grid import Floats, apply_affine
from shared.imaging.model.labels import Label
from shared.imaging.model.scan import Scan

_FRAME_ONLY_NOTE = (
    "The contours do not refer to this image's series, and were paired with it by frame of reference alone."
)
_FRAME_MISMATCH_CAUSE = "The contours refer to this image's series but give another Frame of Reference UID"
_FRAME_MISMATCH_NOTE = (
    f"{_FRAME_MISMATCH_CAUSE}. They lie on its slices, and were read in its frame of reference."
)
_MAX_OUTSIDE_FRACTION = 0.1  # applies if no DICOM reference links the contours to the image
_REGISTRATION_TOLERANCE_MM = 0.1


def rasterise_contours(
    contours: Contours, scan: Scan, labels: Sequence[Label], registrations: Sequence[Registration] = ()
) -> RasterisedLabels:
    """Match the structures of `contours` to `labels`, and rasterise them on the grid of `scan`."""
    _check_patient(contours, scan)
    try:
        matched = match_labels(contours, labels)
    except SfadaError as error:
        if contours.encoding_hint:
            error.args = (f"{error} {contours.encoding_hint}",)
        raise
    aligned, notes = align_matched_structures(contours, matched, scan, registrations)
    rasterised = rasterise_labels(contours, aligned, scan.grid, labels)
    restrict_to_reviewed(rasterised, contours, labels, scan.grid)
    lesions = find_unmatched_lesions(contours, matched, labels)
    for lesion in lesions:
        try:
            is_in_scan_frame = not scan.frame_of_reference or lesion.frame_of_reference in (
                None,
                scan.frame_of_reference,
            )
            if is_in_scan_frame:
                aligned_lesion = _resolve_slabs(contours, lesion, scan)
            else:
                (aligned_lesion,), _ = align_structures(contours, [lesion], scan, registrations)
        except SfadaError as error:
            rasterised.notes.append(f'"{lesion.name}" looks like a tumour, but cannot be positioned: {error}')
        else:
            mark_unmatched_lesion(rasterised, aligned_lesion, scan.grid)
    used = {*list_structures(matched), *lesions}
    if ignored := [item for item in contours.structures if item not in used]:
        notes.append(f"Excluded, because they are empty or match no label: {format_names(ignored)}.")
    rasterised.notes[:0] = [*contours.notes, *notes]
    return rasterised


def align_matched_structures(
    contours: Contours, matched: StructuresByLabel, scan: Scan, registrations: Sequence[Registration] = ()
) -> tuple[StructuresByLabel, list[str]]:
    """Apply `align_structures` to the structures of every label in `matched`."""
    structures = list_structures(matched)
    aligned, notes = align_structures(contours, structures, scan, registrations)
    replacements = dict(zip(structures, aligned, strict=True))
    return {index: [replacements[item] for item in items] for index, items in matched.items()}, notes


def align_structures(
    contours: Contours, structures: list[Structure], scan: Scan, registrations: Sequence[Registration] = ()
) -> tuple[list[Structure], list[str]]:
    """Return `structures` in the coordinates of `scan`, and notes for the import report.

    Raise `InvalidInputError` if the patient, the frame of reference or the position does not match `scan`.
    """
    _check_patient(contours, scan)
    grid, notes = scan.grid, []
    if contours.grid:
        check_mask_geometry(contours.grid, grid)
        if not contours.grid.matches(grid):
            notes.append("The contours are on another grid than the image, and were placed by position.")
    aligned = []
    has_dicom_reference = True
    for structure in structures:
        frame = structure.frame_of_reference
        if frame and scan.frame_of_reference:
            all_registrations = [*registrations, *contours.registrations]
            is_registered = any(
                item.compute_transform(frame, scan.frame_of_reference) is not None
                for item in all_registrations
            )
            if (
                frame != scan.frame_of_reference
                and not is_registered
                and _refers_to_scan(contours, structure, scan)
            ):
                if not structure.is_on_slices(grid):
                    raise InvalidInputError(
                        f"{_FRAME_MISMATCH_CAUSE}, and do not lie on its slices. Export them again."
                    )
                if _FRAME_MISMATCH_NOTE not in notes:
                    notes.append(_FRAME_MISMATCH_NOTE)
            elif frame != scan.frame_of_reference:
                matrix = find_registration_matrix(frame, scan, all_registrations)
                if matrix is None:
                    raise InvalidInputError(
                        "The contours were drawn in another frame of reference than this image's. "
                        + REGISTRATION_HINT
                    )
                structure = structure.apply_transform(matrix)
                notes.append(f'"{structure.name}" was transformed by the rigid registration.')
            elif scan.series_uid not in contours.series_uids and _FRAME_ONLY_NOTE not in notes:
                notes.append(_FRAME_ONLY_NOTE)
        elif scan.series_uid not in contours.series_uids:
            has_dicom_reference = False
            if contours.grid is None and not structure.is_on_slices(grid):
                raise InvalidInputError(
                    "The contours were not drawn on this image's slices, and a frame of reference that "
                    "would tie them to it is missing. Import the DICOM series they were drawn on."
                )
        aligned.append(_resolve_slabs(contours, structure, scan))
    outside_fractions = {item: item.compute_outside_fraction(grid) for item in aligned if item.sections}
    limit = 0.999 if has_dicom_reference else _MAX_OUTSIDE_FRACTION
    outside_structures = [item for item, fraction in outside_fractions.items() if fraction > limit]
    if outside_structures and (not has_dicom_reference or len(outside_structures) == len(outside_fractions)):
        first = outside_structures[0]
        raise InvalidInputError(
            f'The contours lie outside the image: {outside_fractions[first]:.0%} of "{first.name}" is beyond '
            "its field of view. They belong to another image, or their header has lost its position."
        )
    notes += [
        f'About {fraction:.0%} of "{item.name}" lies outside the image.'
        for item, fraction in outside_fractions.items()
        if fraction >= 0.01
    ]
    return aligned, notes


def _refers_to_scan(contours: Contours, structure: Structure, scan: Scan) -> bool:
    """Return whether `structure` references the images of `scan`, or only its series."""
    if scan.dicom and not {key.instance_uid for key in structure.image_keys}.isdisjoint(
        scan.dicom.instance_uids
    ):
        return True
    frames = {item.frame_of_reference for item in contours.structures}
    is_same_modality = not _has_value_mismatch(structure.source_modality, scan.modality)
    return contours.series_uids == {scan.series_uid} and len(frames) == 1 and is_same_modality


def _resolve_slabs(contours: Contours, structure: Structure, scan: Scan) -> Structure:
    """Return `structure` with the slabs of the image that it was drawn on, which may not be `scan`."""
    # A different series UID is not sufficient evidence, because anonymisers replace UIDs.
    is_from_other_image = not _refers_to_scan(contours, structure, scan) and (
        structure.has_listed_spacing
        or _has_value_mismatch(structure.source_modality, scan.modality)
        or _has_value_mismatch(structure.frame_of_reference, scan.frame_of_reference)
    )
    return structure.resolve_slabs(scan.grid, is_from_other_image)


def _has_value_mismatch(first: str | None, second: str | None) -> bool:
    return bool(first and second and first != second)


def _check_patient(contours: Contours, scan: Scan) -> None:
    if contours.patient_id and scan.patient_id and contours.patient_id != scan.patient_id:
        raise InvalidInputError(
            "The contours belong to another patient: their Patient ID is not the image's."
        )


def find_registration_matrix(frame: str, scan: Scan, registrations: Sequence[Registration]) -> Floats | None:
    """Return the 4x4 affine from `frame` to the frame of reference of `scan`, or None if there is none.

    Raise `InvalidInputError` if `registrations` disagree, or if the affine is not rigid.
    """
    matrices = [
        matrix
        for registration in registrations
        if (matrix := registration.compute_transform(frame, scan.frame_of_reference)) is not None
        and registration.patient_id in (None, scan.patient_id)
    ]
    if not matrices:
        return None
    corners = [apply_affine(np.linalg.inv(matrix), scan.grid.corners) for matrix in matrices]
    if np.ptp(corners, axis=0).max() > _REGISTRATION_TOLERANCE_MM:
        raise InvalidInputError(
            f"{len(matrices)} different registrations link the two frames of reference. "
            "Export only the one that is used for contouring."
        )
    rotation = matrices[0][:3, :3]
    if not np.allclose(rotation.T @ rotation, np.eye(3), atol=2e-3) or np.linalg.det(rotation) < 0:
        raise InvalidInputError(
            "The registration scales, shears or mirrors; it is not rigid. Export a rigid registration."
        )
    return matrices[0]
