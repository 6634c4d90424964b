"""Audited export of images and contours as files that embed their case ID."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import Response

from shared.imaging.model.export_metadata import DEFAULT_METADATA, ExportMetadata
from shared.imaging.model.formats import ContourFormat, get_suffix, resolve_format
from shared.imaging.model.labels import Label
from shared.imaging.writers import write_contours, write_image
from shared.learning.config.cases import Labels
from shared.service import audit
from shared.service.cases import annotations
from shared.service.cases.exported_contours import record_export
from shared.service.cases.labels import extend_labels, get_site_labels
from shared.service.cases.records import load_case_channel, load_case_scan
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import Annotation, CaseRow


@dataclass(frozen=True)
class Download:
    """A file to send as an HTTP attachment."""

    name: str  # contains only IDs and constants, so it needs no quoting
    content: bytes

    def to_response(self) -> Response:
        disposition = {"Content-Disposition": f'attachment; filename="{self.name}"'}
        return Response(self.content, media_type="application/octet-stream", headers=disposition)


@dataclass(frozen=True, eq=False)
class StoredContour:
    """A prediction or merged annotation, with the arguments that `export_contour` takes for it."""

    case_id: str
    content_name: str
    classes: Labels  # (slices, rows, columns)
    labels: Sequence[Label]
    automatic: bool
    metadata: ExportMetadata

    def export_file(
        self, site: Site, actor: str, file_format: ContourFormat, split_nodes: bool = False
    ) -> Download:
        """Encode the contour in `file_format`, and audit the export."""
        return export_contour(site, actor, file_format=file_format, split_nodes=split_nodes, **vars(self))


def export_image(
    site: Site, actor: str, case_id: str, compress: bool = True, channel_index: int = 0
) -> Download:
    """Return one channel of a case's image as NIfTI, gzipped if `compress`, and audit the download.

    A 2D image is returned as PNG, with all of its colours.
    """
    with site.db.write() as session:
        case = get_row(session, CaseRow, case_id)
        audit.record_entry(session, actor, "downloaded image", case.id)
    if not case.grid.has_spacing:
        return Download(f"{case_id}-image.png", write_image(load_case_scan(site, case_id), case_id))
    content = write_image(load_case_channel(site, case_id, channel_index), case_id, compress)
    suffix = f"_{channel_index:04}" if channel_index else ""
    return Download(f"{case_id}-image{suffix}.nii" + (".gz" if compress else ""), content)


def export_contour(
    site: Site,
    actor: str,
    case_id: str,
    content_name: str,
    classes: Labels,
    labels: Sequence[Label],
    file_format: ContourFormat,
    requested_slices: Sequence[int] = (),
    automatic: bool = True,
    metadata: ExportMetadata = DEFAULT_METADATA,
    split_nodes: bool = False,
) -> Download:
    """Encode the (slices, rows, columns) stack `classes` in `file_format`, and audit the export.

    `content_name` appears in the file name and the audit action. If `automatic` is true, the contour is
    marked as model output and its fingerprint is stored.
    """
    scan = load_case_scan(site, case_id)
    file_format = resolve_format(file_format, scan.grid.has_spacing)
    voxels = scan.grid.from_stack(classes)
    content = write_contours(
        voxels, scan, labels, file_format, case_id, requested_slices, automatic, metadata, split_nodes
    )
    if automatic:
        record_export(site, case_id, voxels, scan.grid, labels)
    audit.record_access(site, actor, f"exported {content_name}", case_id, file_format)
    return Download(f"{case_id}-{content_name}{get_suffix(file_format)}", content)


def export_annotation(
    site: Site, actor: str, annotation_id: str, file_format: ContourFormat, split_nodes: bool = False
) -> Download:
    """Export the case's merged annotations up to and including the version `annotation_id`."""
    return load_annotation_contour(site, annotation_id).export_file(site, actor, file_format, split_nodes)


def load_annotation_contour(site: Site, annotation_id: str) -> StoredContour:
    """Load the case's merged annotations up to and including the version `annotation_id`."""
    with site.db.read() as session:
        last_version = get_row(session, Annotation, annotation_id)
        case = get_row(session, CaseRow, last_version.case_id)
        site_labels = get_site_labels(session, case.task_id)
    versions = [
        *(row for row in annotations.get_annotations_in_use(case) if row.version < last_version.version),
        last_version,
    ]
    labels = extend_labels(site_labels, (name for row in versions for name in row.drawn))
    classes = annotations.load_merged_labels(site, case, versions, labels)
    reviewed = annotations.compute_reviewed_mask(case, versions, labels)
    # No format can store unknown voxels, so a slice that has any is not listed as reviewed.
    reviewed[annotations.load_unknown_mask(site, case, versions, labels).any(axis=(1, 2))] = False
    metadata = ExportMetadata(last_version.created, reviewed=reviewed)
    return StoredContour(case.id, f"annotation-{last_version.version}", classes, labels, False, metadata)
