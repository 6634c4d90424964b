"""Export contours and images in the file formats of clinical tools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared.core.errors import InvalidInputError
from shared.imaging.dicom.writers.derived import require_dicom_source
from shared.imaging.dicom.writers.node_splitting import split_node_labels
from shared.imaging.dicom.writers.rtstruct_writer import write_rtstruct
from shared.imaging.dicom.writers.seg_writer import write_seg
from shared.imaging.files.labelmaps import build_slicer_fields
from shared.imaging.files.nifti import write_nifti
from shared.imaging.files.nrrd import write_nrrd
from shared.imaging.files.raster import write_png
from shared.imaging.files.raster_masks import WHITE, write_mask_png
from shared.imaging.model.export_metadata import DEFAULT_METADATA, ExportMetadata
from shared.imaging.model.formats import ContourFormat, resolve_format
from shared.imaging.model.labels import Label
from shared.imaging.model.mask_fingerprint import compute_mask_fingerprint
from shared.imaging.model.partial_review import PARTIAL_TOKEN, describe_review
from shared.imaging.model.provenance import ProvenanceTag
from shared.imaging.model.scan import Scan, describe_slices


def write_contours(
    classes: NDArray[np.uint8],
    scan: Scan,
    labels: Sequence[Label],
    format: ContourFormat,
    case_id: str,
    requested_slices: Sequence[int] = (),
    automatic: bool = True,
    metadata: ExportMetadata = DEFAULT_METADATA,
    split_nodes: bool = False,
) -> bytes:
    """Encode `classes` as a contour file in `format`.

    `classes` is (z, y, x) on the grid of `scan`, with i + 1 for `labels[i]`. `requested_slices` are listed in
    the header for review. If `automatic` is true, the file is tagged as a model prediction. If
    `split_nodes` is true, each lymph node is a separate structure.
    """
    if classes.shape != scan.grid.shape or classes.max() > len(labels):
        raise ValueError("`classes` must have the shape of `scan.grid` and values of at most `len(labels)`.")
    format = resolve_format(format, scan.grid.has_spacing)
    if format == "png" and scan.grid.has_spacing:
        raise InvalidInputError("The format png is for 2D images, and this case is a volume. Request nifti.")
    if format in ("rtstruct", "seg") and not scan.grid.has_spacing:
        raise InvalidInputError(
            "RTSTRUCT and SEG refer to DICOM slices, and this case is a 2D image. Request png."
        )
    notes = describe_slices(scan, sorted(requested_slices))
    if format in ("rtstruct", "seg"):
        source = require_dicom_source(scan)
        if split_nodes:
            classes, labels, metadata = split_node_labels(classes, labels, metadata)
        write_dicom = write_rtstruct if format == "rtstruct" else write_seg
        return write_dicom(classes, scan, source, labels, case_id, notes, automatic, metadata)
    if split_nodes:
        raise InvalidInputError(f"split_nodes requires the format rtstruct or seg, not {format}.")
    is_binary_png = format == "png" and len(labels) == 1  # white, so that any viewer shows it
    values = [0, WHITE] if is_binary_png else [0, *(label.value for label in labels)]
    if values == list(range(len(values))):
        voxels: NDArray[Any] = np.ascontiguousarray(classes)
    else:
        voxels = np.array(values, dtype=np.uint8 if max(values) < 256 else np.uint16)[classes]
    tag = ProvenanceTag(case_id, compute_mask_fingerprint(voxels, scan.grid) if automatic else None)
    note = "\n".join(["Slices to review:", *(note.text for note in notes)]) if notes else ""
    review_texts = describe_review(metadata.reviewed, labels, scan.grid)
    if format == "png":
        comment = "\n".join([str(tag), *(review.description for review in review_texts)]).strip()
        return write_png(voxels[0], comment) if is_binary_png else write_mask_png(voxels[0], labels, comment)
    if format == "nifti":
        # ITK keeps the description field and drops the comment extension.
        description = f"{tag} {PARTIAL_TOKEN}" if metadata.is_partial else str(tag)
        comment = "\n".join([note, *(review.description for review in review_texts)]).strip()
        return write_nifti(voxels, scan.grid, description, comment, compress=True)
    named_labels = [
        replace(label, name=label.name + review.name_suffix)
        for label, review in zip(labels, review_texts, strict=True)
    ]
    fields = build_slicer_fields(named_labels, scan.grid, tag, note)
    for index, review in enumerate(review_texts):
        if review.description:
            fields[f"Segment{index}_Tags"] += f"Review:{review.description}|"
    return write_nrrd(voxels, scan.grid, fields)


def write_image(scan: Scan, case_id: str, compress: bool = True) -> bytes:
    """Encode `scan` as NIfTI, or as PNG if it is 2D, with its `case_id` and no patient attributes."""
    if not scan.grid.has_spacing:
        return write_png(scan.get_display_slice(0), str(ProvenanceTag(case_id)))
    return write_nifti(np.asarray(scan.voxels), scan.grid, str(ProvenanceTag(case_id)), "", compress)
