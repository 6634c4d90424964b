"""Read an RT Structure Set."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from shared.imaging.dicom.references import get_image_keys, get_referenced_modality
from shared.imaging.dicom.slabs import SectionImages, infer_slabs
from shared.imaging.dicom.tags import get_ascii, get_encoding_hint, get_float, get_floats, get_items, get_text
from shared.imaging.model.contours import Contours, Section, Structure
from shared.imaging.model.grid import Floats
from shared.imaging.model.limits import MAX_STRUCTURES, check_limit
from shared.imaging.model.partial_review import read_partial_review
from shared.imaging.model.provenance import ProvenanceTag
from shared.imaging.model.regions import Outlines

SLICE_SPACING_KEY = "slice spacing "
_XOR_TYPE = "CLOSEDPLANAR_XOR"
_CLOSED_TYPES = ("CLOSED_PLANAR", _XOR_TYPE, "INTERPOLATED_PLANAR")  # the last is not in the standard
_PLANE_TOLERANCE_MM = 0.2  # above the rounding of coordinates, below any slice spacing
_MAX_PLANE_DEVIATION_MM = 0.5
_REFERENCED_SERIES = (
    "ReferencedFrameOfReferenceSequence",
    "RTReferencedStudySequence",
    "RTReferencedSeriesSequence",
)


class _Outline(NamedTuple):
    points: Floats  # (n, 3) LPS
    is_xor: bool
    references: list[Dataset]  # ContourImageSequence


def read_rtstruct(dataset: Dataset) -> Contours:
    """Parse the closed planar outlines of each ROI in `dataset`, in LPS millimetres.

    Points, lines and non-planar ROIs are skipped with a note. Raise `EOFError` if `dataset` is truncated.
    """
    rois = get_items(dataset, "StructureSetROISequence")
    check_limit(len(rois), 4 * MAX_STRUCTURES, "structures in one structure set")
    if "ROIContourSequence" not in dataset:
        raise EOFError
    contours_by_roi: dict[float | None, list[Dataset]] = {}
    for item in get_items(dataset, "ROIContourSequence"):
        contours_by_roi.setdefault(get_float(item, "ReferencedROINumber"), []).extend(
            get_items(item, "ContourSequence")
        )
    references = get_items(dataset, "ReferencedFrameOfReferenceSequence")
    default_frame = get_ascii(references[0] if len(references) == 1 else dataset, "FrameOfReferenceUID")
    series = get_items(dataset, *_REFERENCED_SERIES)
    image_lists = [get_items(item, "ContourImageSequence") for item in series]
    # For contours that do not refer to their images. With several series the source is unknown.
    default_references = image_lists[0] if len(series) == 1 else []
    default_keys = frozenset(get_image_keys(default_references))
    default_modality = get_referenced_modality(default_references)
    structures, section_images, notes, polygons_by_structure, descriptions = [], [], [], [], []
    for roi in rois:
        name, roi_contours = get_text(roi, "ROIName"), contours_by_roi.get(get_float(roi, "ROINumber"), [])
        outlines = [outline for outline in map(_read_outline, roi_contours) if outline]
        polygons = [outline.points for outline in outlines]
        if skipped_count := len(roi_contours) - len(polygons):
            notes.append(f'"{name}": points or lines enclose no area, and were skipped ({skipped_count}).')
        elif not roi_contours:
            notes.append(f'"{name}" is empty.')
        axes = _compute_polygon_axes(polygons)
        if any(np.ptp(points @ axes[:3, 2]) > _MAX_PLANE_DEVIATION_MM for points in polygons):
            notes.append(f'"{name}" was skipped: its contours do not lie on parallel planes.')
        elif polygons or not roi_contours:
            frame = get_ascii(roi, "ReferencedFrameOfReferenceUID") or default_frame or None
            sections, images = _build_sections(outlines, axes)
            image_references = [reference for outline in outlines for reference in outline.references]
            structures.append(
                Structure(
                    name,
                    sections,
                    axes,
                    _read_stated_thickness(roi),
                    is_thickness_explicit=False,
                    frame_of_reference=frame,
                    image_keys=frozenset(get_image_keys(image_references)),
                    source_modality=get_referenced_modality(image_references) or default_modality,
                    is_exported=bool(ProvenanceTag.from_text(get_text(roi, "ROIDescription")).case_id),
                )
            )
            section_images.append(images)
            polygons_by_structure.append(polygons)
            descriptions.append(get_text(roi, "ROIDescription"))
    if not any(structure.image_keys for structure in structures):
        structures = [replace(structure, image_keys=default_keys) for structure in structures]
    encoding_hint = get_encoding_hint(dataset, (get_text(roi, "ROIName") for roi in rois), "ROIName")
    provenance = ProvenanceTag.from_text(
        " ".join([get_text(dataset, "StructureSetDescription"), *descriptions])
    )
    contours = Contours(
        infer_slabs(structures, section_images, list(map(get_image_keys, image_lists))),
        case_id=provenance.case_id,
        contour_series_uid=get_ascii(dataset, "SeriesInstanceUID") or None,
        approved=get_ascii(dataset, "ApprovalStatus") == "APPROVED",
        review_time=_read_timestamp(dataset, "Review") or _read_timestamp(dataset, "StructureSet"),
        model_id=_read_model_id(dataset, rois),
        patient_id=get_text(dataset, "PatientID") or None,
        frame_of_reference=next((item.frame_of_reference for item in structures), default_frame or None),
        series_uids=frozenset(get_ascii(item, "SeriesInstanceUID") for item in series) - {""},
        notes=[*notes, *filter(None, [encoding_hint])],
        encoding_hint=encoding_hint,
    )
    read_partial_review(contours, descriptions)
    tagged_indices = ProvenanceTag.find_tagged_indices(descriptions)
    # An APPROVED structure set was reviewed by a clinician, even if its contours are unedited.
    if not contours.approved and provenance.matches_content(
        points for index in tagged_indices for points in polygons_by_structure[index]
    ):
        contours.exclude_unedited_draft([contours.structures[index] for index in tagged_indices])
    return contours


def _read_timestamp(dataset: Dataset, prefix: str) -> str:
    """Return the tags `prefix`Date and `prefix`Time as YYYYMMDDHHMMSS, or "" if there is no valid date."""
    date, time = (re.sub(r"[^0-9]", "", get_ascii(dataset, prefix + suffix)) for suffix in ("Date", "Time"))
    return date + time[:6].ljust(6, "0") if len(date) == 8 else ""


def _read_model_id(dataset: Dataset, rois: list[Dataset]) -> str | None:
    """Return the model ID in any description that an export writes. Planning systems keep only some."""
    texts = [get_text(dataset, keyword) for keyword in ("StructureSetDescription", "SeriesDescription")]
    texts += [get_text(roi, "ROIGenerationDescription") for roi in rois]
    match = re.search(r"model-[0-9a-f]{12}", " ".join(texts))
    return match[0] if match else None


def _read_outline(contour: Dataset) -> _Outline | None:
    """Parse one ContourSequence item. Return None for points, lines and open contours."""
    points = np.reshape(get_floats(contour, "ContourData"), (-1, 3))
    if not np.isfinite(points).all() or len(points) < (get_float(contour, "NumberOfContourPoints") or 0) - 1:
        raise EOFError
    geometric_type = get_ascii(contour, "ContourGeometricType")
    if (
        geometric_type not in _CLOSED_TYPES
        or len(points) < 3
        or np.linalg.norm(_compute_area_vector(points)) <= 1e-6
    ):
        return None
    return _Outline(points, geometric_type == _XOR_TYPE, get_items(contour, "ContourImageSequence"))


def _compute_area_vector(points: Floats) -> Floats:
    centred = points - points[0]
    return np.asarray(np.cross(centred, np.roll(centred, -1, axis=0)).sum(axis=0) / 2)


def _read_stated_thickness(roi: Dataset) -> float | None:
    """Return the slice spacing in mm that sfada writes to ROIDescription, or None if it is absent.

    The spacing cannot be inferred reliably from a structure with few planes.
    """
    _, separator, remainder = get_text(roi, "ROIDescription").partition(SLICE_SPACING_KEY)
    return float(remainder.split()[0]) if separator else None


def _compute_polygon_axes(polygons: list[Floats]) -> Floats:
    """Return a 4 x 4 rotation whose columns are two in-plane directions and the polygons' normal."""
    axes = np.eye(4)
    if polygons:
        areas = np.array([_compute_area_vector(points) for points in polygons])
        largest = areas[np.linalg.norm(areas, axis=1).argmax()]
        normal = np.sign(areas @ largest) @ areas
        normal *= np.sign(normal[np.abs(normal).argmax()]) / np.linalg.norm(normal)
        column_direction = np.cross(normal, np.eye(3)[int(np.abs(normal).argmax() == 0)])
        column_direction /= np.linalg.norm(column_direction)
        axes[:3, :3] = np.column_stack([np.cross(column_direction, normal), column_direction, normal])
    return axes


def _build_sections(outlines: list[_Outline], axes: Floats) -> tuple[list[Section], SectionImages]:
    """Group `outlines` into sections by ascending height, and return them with their images."""
    planes: list[tuple[float, list[_Outline]]] = []
    heights = [float((outline.points @ axes[:3, 2]).mean()) for outline in outlines]
    for height, outline in sorted(zip(heights, outlines, strict=True), key=lambda pair: pair[0]):
        if not planes or height - planes[-1][0] > _PLANE_TOLERANCE_MM:
            planes.append((height, []))
        planes[-1][1].append(outline)
    sections, images = [], []
    for height, plane_outlines in planes:
        polygons = [outline.points @ axes[:3, :2] for outline in plane_outlines]
        sections.append(
            Section(height, Outlines(polygons, any(outline.is_xor for outline in plane_outlines)))
        )
        images += get_image_keys(reference for outline in plane_outlines for reference in outline.references)[
            :1
        ]
    return sections, images if len(set(images)) == len(sections) else None
