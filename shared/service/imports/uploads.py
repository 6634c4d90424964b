"""Import of uploaded files: an image with its contours, or contours for a stored case."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastapi import UploadFile

from shared.core.errors import InvalidInputError
from shared.imaging.dicom.pairing import PairingOptions
from shared.imaging.ingest.candidates import DiscoveryResult, mark_referenced_volumes
from shared.imaging.ingest.datasets import parse_case_name, parse_frame_video
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.ingest.mask_files import apply_file_name
from shared.imaging.ingest.readers import read_contours
from shared.imaging.model.contours import Contours
from shared.imaging.model.labels import Label
from shared.service.cases import segmentations
from shared.service.cases.annotations import Submission
from shared.service.cases.exported_contours import reject_exported_contour
from shared.service.cases.labels import get_site_labels
from shared.service.cases.records import load_case_scan
from shared.service.cases.tasks import resolve_task_id
from shared.service.imports.import_choices import choose_series
from shared.service.imports.importer import import_candidates, require_cases
from shared.service.imports.returned_contours import import_with_returned_contours
from shared.service.schemas.cases import AnnotationInfo, ImportChoices, ImportOptions, ImportReport
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow

STORED_NAME = "upload"


@contextmanager
def save_temporary_upload(site: Site, upload: UploadFile) -> Iterator[Path]:
    """Copy `upload` to a scratch file, and yield its path."""
    with site.create_scratch_directory() as directory:
        with (directory / STORED_NAME).open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        yield directory / STORED_NAME


def import_upload(
    site: Site,
    actor: str,
    image: UploadFile,
    label: UploadFile | None,
    name: str | None,
    options: ImportOptions,
    choices: ImportChoices | None = None,
) -> ImportReport:
    """Import an uploaded image, archive or export. `choices` is populated even if an error is raised."""
    choices = choices or ImportChoices()
    pairing_options = PairingOptions(
        options.contour_series if label is None else (), allows_missing_images=label is None
    )
    with (
        save_temporary_upload(site, image) as path,
        discover_cases(path, pairing_options=pairing_options) as discovery,
    ):
        import_images = partial(_import_images, site, actor, discovery, image, label, name, options, choices)
        return require_cases(import_with_returned_contours(site, actor, discovery, options, import_images))


def _import_images(
    site: Site,
    actor: str,
    discovery: DiscoveryResult,
    image: UploadFile,
    label: UploadFile | None,
    name: str | None,
    options: ImportOptions,
    choices: ImportChoices,
) -> ImportReport:
    contours = None
    if label is not None:
        with site.db.read() as session:
            labels = get_site_labels(session, resolve_task_id(session, options.task))
        contours = _read_uploaded_contours(site, label, labels, options.contour_series)
        contours.case_id = contours.case_id or segmentations.parse_case_id(label.filename or "")
        mark_referenced_volumes(discovery.candidates, contours)
    candidates = choose_series(site, discovery, options, choices)
    if len(candidates) == 1:
        candidate = candidates[0]
        if name or candidate.name == STORED_NAME:
            file_name = Path(image.filename or STORED_NAME).name
            patient = candidate.patient or parse_frame_video(file_name)
            candidate = replace(candidate, name=name or parse_case_name(file_name), patient=patient)
        if contours is not None:
            candidate = replace(candidate, read_contours=lambda: [contours])
            options = options.model_copy(update={"contours": True})
        candidates = [candidate]
    elif candidates and (name or label):
        raise InvalidInputError(
            f"A name or a label file applies to one image, but this upload contains {len(candidates)}."
        )
    selection = replace(discovery, candidates=candidates, is_selected=True)
    return require_cases(import_candidates(site, actor, selection, options, choices))


def read_segmentation(
    site: Site, case_id: str, upload: UploadFile, labels: Sequence[Label], accept_automatic: bool
) -> segmentations.Segmentation:
    """Rasterise uploaded contours on a case's grid. Unedited model output needs `accept_automatic`."""
    contours = _read_uploaded_contours(site, upload, labels)
    segmentations.require_matching_case(case_id, contours, upload.filename or "")
    return _rasterise_upload(site, case_id, contours, labels, accept_automatic)


def _rasterise_upload(
    site: Site, case_id: str, contours: Contours, labels: Sequence[Label], accept_automatic: bool
) -> segmentations.Segmentation:
    if not accept_automatic:
        segmentations.reject_unedited_prediction(contours)
    scan = load_case_scan(site, case_id)
    segmentation = segmentations.create_segmentation(contours, scan, labels)
    reject_exported_contour(site, case_id, contours, segmentation, scan.grid, accept_automatic)
    return segmentation


def import_annotation(
    site: Site, actor: str, case_id: str, upload: UploadFile, slices: Collection[int], accept: bool
) -> AnnotationInfo:
    """Store uploaded contours as an annotation of `slices`, or of the whole case if `slices` is empty."""
    with site.db.read() as session:
        labels = get_site_labels(session, get_row(session, CaseRow, case_id).task_id)
    contours = _read_uploaded_contours(site, upload, labels)
    segmentations.require_matching_case(case_id, contours, upload.filename or "")
    if contours.approved and not slices and (row := site.record_returned_contours(actor, contours, case_id)):
        return AnnotationInfo.model_validate(row)
    segmentation = _rasterise_upload(site, case_id, contours, labels, accept)
    submission = Submission(
        segmentation.restrict_to_slices(slices) if slices else segmentation, actor, "correction"
    )
    with site.db.write() as session:
        return AnnotationInfo.model_validate(
            submission.append_version(site, session, get_row(session, CaseRow, case_id))
        )


def _read_uploaded_contours(
    site: Site, upload: UploadFile, labels: Sequence[Label], contour_series: Collection[str] = ()
) -> Contours:
    with save_temporary_upload(site, upload) as path:
        return apply_file_name(
            read_contours(path, contour_series=contour_series), upload.filename or "", labels
        )
