"""Retrieval, confirmation and deletion of a site's cases."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import ColumnElement, select
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from shared.core.base_models import Page
from shared.core.errors import ConflictError, InvalidInputError, NotFoundError
from shared.imaging.model.scan import Scan, load_scan
from shared.release.manifest import Acquisition
from shared.service import audit
from shared.service.cases import annotations
from shared.service.cases.acquisitions import describe_channel_mismatch, describe_mismatch, is_colour
from shared.service.cases.case_filters import select_cases
from shared.service.cases.tasks import get_tasks
from shared.service.integrity import verify_files
from shared.service.maintenance.deletion import begin_deletion
from shared.service.maintenance.orphan_cleanup import delete_orphaned_files
from shared.service.maintenance.redaction import redact_jobs
from shared.service.maintenance.stored_files import get_image_files
from shared.service.schemas.cases import CaseFilter, CaseInfo, DeletedPatient
from shared.service.site import Site
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import CaseRow, Job
from shared.service.storage.vacuum import DELETION_ACTION, vacuum_after_deletions

log = logging.getLogger(__name__)


def load_case_scan(site: Site, case_id: str) -> Scan:
    """Load a case's image, or raise `IntegrityError`."""
    verify_files(site, get_image_files(site, case_id))
    return load_scan(site.get_case_directory(case_id))


def load_case_header(site: Site, case_id: str) -> Scan:
    """Load a case's geometry and metadata with empty voxels, which avoids hashing the voxel file."""
    header_file, _ = get_image_files(site, case_id)
    verify_files(site, [header_file])
    return load_scan(site.get_case_directory(case_id), header_only=True)


def get_all_cases(session: Session) -> Sequence[CaseRow]:
    """Return every case ordered by digest, so that results do not depend on import order or IDs."""
    return session.scalars(select(CaseRow).order_by(CaseRow.digest)).all()


def load_case_channel(site: Site, case_id: str, channel_index: int) -> Scan:
    """Load one channel of a case's image. Raise `InvalidInputError` if it has no such channel."""
    scan = load_case_scan(site, case_id)
    if not 0 <= channel_index < len(scan.channels):
        raise InvalidInputError(
            f"channel_index must be from 0 to {len(scan.channels) - 1}, not {channel_index}."
        )
    names = scan.channel_names[channel_index : channel_index + 1]
    return replace(scan, voxels=scan.channels[channel_index], extra_channels=(), channel_names=names)


def get_task_cases(session: Session, task_id: str) -> Sequence[CaseRow]:
    """Return the task's cases, in the order of `get_all_cases`."""
    return session.scalars(select(CaseRow).filter_by(task_id=task_id).order_by(CaseRow.digest)).all()


def get_exclusion_reason(case: CaseRow, expected: Acquisition | None) -> str | None:
    """Return why a model for the `expected` acquisition must exclude `case`, or None."""
    if expected and (mismatch := describe_channel_mismatch(case, expected)):
        if is_colour(case) or is_colour(expected):
            return f"{mismatch} Import it into another task."
        return f"{mismatch} If it is one of them, import it again and state its sequence."
    if expected is None or case.confirmed:
        return None
    mismatch = describe_mismatch(case, expected)
    return mismatch and f"{mismatch} An admin can confirm the case, or its whole group."


def describe_case(case: CaseRow, expected: Acquisition | None) -> CaseInfo:
    """Return the response model of `case`, with its exclusion reason for the `expected` acquisition."""
    return CaseInfo(
        id=case.id,
        task_id=case.task_id,
        name=case.name,
        patient=case.patient,
        created=case.created,
        size=case.grid.size,
        spacing=case.grid.spacing,
        has_spacing=case.grid.has_spacing,
        plane=case.plane,
        slice_axis=case.grid.slice_axis,
        slices=case.grid.slice_count,
        modality=case.modality,
        sequence=case.sequence,
        contrast=case.contrast,
        channel_names=case.channel_names,
        body_part=case.body_part,
        scanner=case.scanner,
        protocol=case.protocol,
        description=case.description,
        study_date=case.study_date,
        is_dicom=case.series_uid is not None,
        reviewed_slices=len(annotations.get_reviewed_slices(case)),
        commissioning=case.is_commissioning,
        left_out=get_exclusion_reason(case, expected),
    )


def get_case(site: Site, case_id: str) -> CaseInfo:
    with site.db.read() as session:
        case = get_row(session, CaseRow, case_id)
        return describe_case(case, site.get_expected_acquisition(session, case.task_id))


def list_cases(site: Site, filters: CaseFilter) -> Page[CaseInfo]:
    with site.db.read() as session:
        expected = {task.id: site.get_expected_acquisition(session, task.id) for task in get_tasks(session)}
        return fetch_page(
            session,
            select_cases(session, filters),
            filters,
            lambda case: describe_case(case, expected.get(case.task_id)),
        )


def confirm_cases(site: Site, actor: str, case_ids: Sequence[str]) -> None:
    """Allow models to use the cases in `case_ids` despite an acquisition mismatch."""
    with site.db.write() as session:
        for case_id in case_ids:
            get_row(session, CaseRow, case_id).confirmed = True
            audit.record_entry(session, actor, "confirmed case", case_id)


def delete_patient(site: Site, actor: str, patient: str) -> DeletedPatient:
    """Delete every case of `patient`, with all derived data."""
    return _delete_cases(
        site, actor, CaseRow.patient == patient, "No case at this site belongs to that patient.", patient
    )


def delete_case(site: Site, actor: str, case_id: str) -> DeletedPatient:
    """Delete one case with all derived data. The patient's other cases remain."""
    return _delete_cases(site, actor, CaseRow.id == case_id, f"There is no case {case_id} at this site.")


def _delete_cases(
    site: Site, actor: str, condition: ColumnElement[bool], not_found_message: str, patient: str = ""
) -> DeletedPatient:
    with begin_deletion(site) as (session, paths):
        cases = session.scalars(select(CaseRow).where(condition)).all()
        if cases or patient:
            paths += site.delete_spooled_data(session, cases[0].patient if cases else patient, cases)
        if not cases:
            if not paths:
                raise NotFoundError(not_found_message)
            audit.record_entry(session, actor, DELETION_ACTION, paths[0].name)
        deleted = _delete_rows(site, session, actor, cases)
        paths += [
            path
            for case in cases
            for path in (site.get_case_directory(case.id), site.cache_directory / case.id)
        ]
    # Restoring an older backup undoes the deletion and its audit entry, but not this log line.
    log.warning("Deleted a patient", extra={"fields": {"cases": deleted.cases}})
    try:
        delete_orphaned_files(site)
        vacuum_after_deletions(site.db)
    except OperationalError, OSError:
        log.warning("Cleanup after the deletion failed; the worker will retry it", exc_info=True)
    return deleted


def _delete_rows(site: Site, session: Session, actor: str, cases: Sequence[CaseRow]) -> DeletedPatient:
    conflicting_jobs = select(Job).where(
        Job.state == "running", Job.kind.not_in(site.deletion_tolerant_job_kinds)
    )
    if job := session.scalar(conflicting_jobs):
        raise ConflictError(
            f"The {job.kind} job {job.id} may be using this patient. Let it end, or cancel it, first."
        )
    case_ids = [case.id for case in cases]
    model_ids = site.list_models_trained_on(session, set(case_ids))
    redact_jobs(session, cases)
    for case in cases:
        session.delete(case)
        audit.record_entry(session, actor, DELETION_ACTION, case.id, " ".join(model_ids))
    return DeletedPatient(cases=case_ids, models=model_ids)
